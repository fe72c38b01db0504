"""Combiners: how much each member counts, and how unsure it must be to be left out."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from mcua_jax.registry import Registry
from mcua_jax.uncertainty.scores import Score, to_probabilities

_STACKING_ITERATIONS = 100


@dataclass(frozen=True, eq=False)
class Members:
    """The members' sampled class probabilities for some images."""

    samples: Float[np.ndarray, "image member sample class"]
    _scored: dict[Score, np.ndarray] = field(default_factory=dict, repr=False)

    @classmethod
    def from_logits(cls, logits: Float[np.ndarray, "image member sample class"]) -> "Members":
        if np.ndim(logits) != 4 or not np.isfinite(logits).all():
            raise ValueError("logits must be finite, with the axes [image, member, sample, class]")
        return cls(to_probabilities(logits))

    @cached_property
    def means(self) -> Float[np.ndarray, "image member class"]:
        return self.samples.mean(2)

    def uncertainty(self, score: Score) -> Float[np.ndarray, "image member"]:
        if score not in self._scored:
            self._scored[score] = score(self.samples)
        return self._scored[score]


class Record(NamedTuple):
    """How the members did on held-out images other than those being scored."""

    means: Float[np.ndarray, "image member class"]
    labels: Int[np.ndarray, " image"]


class Ballot(NamedTuple):
    """A member votes with its weight if its uncertainty is below the threshold. No voter means a referral."""

    weights: Float[np.ndarray, "image member"]
    uncertainty: Float[np.ndarray, "image member"]


class Combiner(Protocol):
    def __call__(self, members: Members, score: Score, record: Record, /) -> Ballot:
        """Positive weights and finite uncertainties. An image's row may not depend on the other images."""


COMBINERS: Registry[Combiner] = Registry("combiner")


def as_one(members: Members, score: Score, weights: Float[np.ndarray, "#image member"] | float) -> Ballot:
    """All members vote or none do, by the score of their weighted mean, taken sample by sample."""
    weights = np.broadcast_to(weights, members.samples.shape[:2])
    weights = weights / weights.sum(1, keepdims=True)
    mixed = np.einsum("im,imsc->isc", weights, members.samples)
    return Ballot(weights, np.broadcast_to(score(mixed)[:, None], weights.shape))


@COMBINERS.register("hard_gate")
def hard_gate(members: Members, score: Score, record: Record) -> Ballot:
    """The papers' dynamic ensemble: the plain mean of the members that are each sure enough."""
    return Ballot(np.ones(members.samples.shape[:2]), members.uncertainty(score))


@COMBINERS.register("static_mean")
def static_mean(members: Members, score: Score, record: Record) -> Ballot:
    return as_one(members, score, 1.0)


@COMBINERS.register("weighted_mean")
def weighted_mean(members: Members, score: Score, record: Record) -> Ballot:
    """Weights inversely proportional to each member's uncertainty."""
    return as_one(members, score, 1 / (members.uncertainty(score) + 1e-12))


@COMBINERS.register("stacking")
def stacking(members: Members, score: Score, record: Record) -> Ballot:
    return as_one(members, score, stacking_weights(record))


def stacking_weights(record: Record) -> Float[np.ndarray, " member"]:
    """The mixture with the best held-out log score, under a Dirichlet(2) prior, found by expectation-maximisation."""
    likelihood = record.means[np.arange(len(record.labels)), :, record.labels] + 1e-300
    weights = np.full(likelihood.shape[1], 1 / likelihood.shape[1])
    for _ in range(_STACKING_ITERATIONS):
        weights = weights * (likelihood.T @ (1 / (likelihood @ weights))) + 1
        weights /= weights.sum()
    return weights
