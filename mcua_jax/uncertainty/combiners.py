"""Combiners: how much each member counts, and how unsure it must be to be left out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from mcua_jax.errors import Unscorable, UserError
from mcua_jax.registry import Registry
from mcua_jax.uncertainty.scores import FeatureScore, LogitScore, MemberScore, Score, to_probabilities

Distances = Callable[[FeatureScore], Float[np.ndarray, "image member"]]
_CHUNK = 1024
_STACKING_ITERATIONS = 100
_SHARPNESS = 12  # a member's earned weight halves for each 0.058 of log loss
_SMOOTHING = 0.01  # so that one confident error cannot undo a member


@dataclass(frozen=True, eq=False)
class Members:
    """The members' sampled class probabilities for some images, and what else a `MemberScore` may read."""

    samples: Float[np.ndarray, "image member sample class"]
    logits: Float[np.ndarray, "image member sample class"] | None = field(default=None, repr=False)
    distances: Distances | None = field(default=None, repr=False)
    _scored: dict[Score, np.ndarray] = field(default_factory=dict, repr=False)

    @classmethod
    def from_logits(
        cls, logits: Float[np.ndarray, "image member sample class"], distances: Distances | None = None
    ) -> "Members":
        logits = np.asarray(logits)
        if np.ndim(logits) != 4 or not np.isfinite(logits).all():
            raise ValueError("logits must be finite, with the axes [image, member, sample, class]")
        return cls(_in_chunks(to_probabilities, logits), logits, distances)

    @cached_property
    def means(self) -> Float[np.ndarray, "image member class"]:
        return self.samples.mean(axis=2)

    def uncertainty(self, score: Score) -> Float[np.ndarray, "image member"]:
        if score not in self._scored:
            self._scored[score] = self._score(score)
        return self._scored[score]

    def _score(self, score: Score) -> Float[np.ndarray, "image member"]:
        if isinstance(score, FeatureScore) and self.distances is not None:
            return _checked(self.distances(score), self.samples.shape[:2])
        if isinstance(score, LogitScore) and self.logits is not None:
            return _in_chunks(lambda x: _checked(score.of_logits(x.astype(np.float64)), x.shape[:2]), self.logits)
        if isinstance(score, MemberScore):
            raise Unscorable("The score reads logits or features, and these members were made without them.")
        return _in_chunks(lambda samples: _checked(score(samples), samples.shape[:2]), self.samples)


def _in_chunks(function: Callable[..., np.ndarray], *by_image: np.ndarray) -> np.ndarray:
    """Applies it to a few images at a time, so that its intermediate arrays do not grow with the set."""
    first = function(*(array[:_CHUNK] for array in by_image))
    result = np.empty((len(by_image[0]), *first.shape[1:]), first.dtype)
    result[:_CHUNK] = first
    for start in range(_CHUNK, len(result), _CHUNK):
        result[start : start + _CHUNK] = function(*(array[start : start + _CHUNK] for array in by_image))
    return result


def _checked(uncertainty: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    uncertainty = np.asarray(uncertainty, np.float64)
    if uncertainty.shape != shape or not np.isfinite(uncertainty).all():
        raise UserError(f"A score must give one finite number for each set of samples, here of shape {shape}. Mend it.")
    return uncertainty


class Record(NamedTuple):
    """How the members did on held-out images other than those being scored."""

    means: Float[np.ndarray, "image member class"]
    labels: Int[np.ndarray, " image"]

    def __hash__(self) -> int:
        """By identity, so that what is learnt from a record can be cached."""
        return id(self)


class Ballot(NamedTuple):
    """A member votes with its weight if its uncertainty is below the threshold. No voter means a referral."""

    weights: Float[np.ndarray, "image member"]
    uncertainty: Float[np.ndarray, "image member"]


class StaticBallot(Ballot):
    """Its weights are the same for every image, and the static ensemble, which gives the best guess, takes them too."""


class Combiner(Protocol):
    def __call__(self, members: Members, score: Score, record: Record, /) -> Ballot:
        """Positive weights and finite uncertainties. An image's row may not depend on the other images."""


COMBINERS: Registry[Combiner] = Registry("combiner")


def as_one(members: Members, score: Score, weights: Float[np.ndarray, "#image member"] | float) -> Ballot:
    """All members vote or none do, by the score of their weighted mean, taken sample by sample.

    The weights are normalised to sum to 1 for each image. Here the mean is `[0.75, 0.25]`:

    >>> from mcua_jax.uncertainty.scores import top_probability
    >>> members = Members(np.array([[[[1.0, 0.0]], [[0.0, 1.0]]]]))
    >>> as_one(members, top_probability, np.array([[3.0, 1.0]])).uncertainty.tolist()
    [[0.25, 0.25]]
    """
    member_weights = np.broadcast_to(weights, members.samples.shape[:2])
    member_weights = member_weights / member_weights.sum(axis=1, keepdims=True)
    if isinstance(score, MemberScore):
        uncertainty = (member_weights * members.uncertainty(score)).sum(axis=1)
    else:
        uncertainty = _in_chunks(partial(_score_mixture, score), member_weights, members.samples)
    return Ballot(member_weights, np.broadcast_to(uncertainty[:, None], member_weights.shape))


def _score_mixture(
    score: Callable[[np.ndarray], np.ndarray],
    weights: Float[np.ndarray, "image member"],
    samples: Float[np.ndarray, "image member sample class"],
) -> Float[np.ndarray, " image"]:
    mixture = np.einsum("im,imsc->isc", weights, samples)
    return _checked(score(mixture), mixture.shape[:1])


@COMBINERS.register("hard_gate")
def hard_gate(members: Members, score: Score, record: Record) -> Ballot:
    """The papers' dynamic ensemble is the plain mean of the members that are each sure enough.

    Each member keeps its own uncertainty, so a threshold of 0.2 would leave out the second one here:

    >>> from mcua_jax.uncertainty.scores import top_probability
    >>> members = Members(np.array([[[[0.9, 0.1]], [[0.7, 0.3]]]]))
    >>> hard_gate(members, top_probability, Record(members.means, np.array([0]))).uncertainty.tolist()
    [[0.1, 0.3]]
    """
    member_weights = np.ones(members.samples.shape[:2])
    return Ballot(member_weights, members.uncertainty(score))


@COMBINERS.register("static_mean")
def static_mean(members: Members, score: Score, record: Record) -> Ballot:
    """Every member has the same weight, and all share the uncertainty of their mean.

    >>> from mcua_jax.uncertainty.scores import top_probability
    >>> members = Members(np.array([[[[0.9, 0.1]], [[0.7, 0.3]]]]))
    >>> static_mean(members, top_probability, Record(members.means, np.array([0]))).uncertainty.round(3).tolist()
    [[0.2, 0.2]]
    """
    return as_one(members, score, 1.0)


@COMBINERS.register("weighted_mean")
def weighted_mean(members: Members, score: Score, record: Record) -> Ballot:
    """The members vote as one, with weights inversely proportional to each member's uncertainty.

    >>> from mcua_jax.uncertainty.scores import top_probability
    >>> members = Members(np.array([[[[0.9, 0.1]], [[0.7, 0.3]]]]))
    >>> weighted_mean(members, top_probability, Record(members.means, np.array([0]))).weights.round(3).tolist()
    [[0.75, 0.25]]
    """
    member_weights = 1 / (members.uncertainty(score) + 1e-12)
    return as_one(members, score, member_weights)


@COMBINERS.register("earned_mean")
def earned_mean(members: Members, score: Score, record: Record) -> Ballot:
    """The members vote as one, with their `earned_weights`, which the static ensemble takes too.

    >>> from mcua_jax.uncertainty.scores import entropy
    >>> members = Members(np.array([[[[0.6, 0.4]], [[0.5, 0.5]]]]))
    >>> earned_mean(members, entropy, Record(members.means, labels=np.array([0]))).weights.round(2).tolist()
    [[0.9, 0.1]]
    """
    return StaticBallot(*as_one(members, score, earned_weights(record)))


@lru_cache(maxsize=1)  # every batch of new images comes with the same record
def earned_weights(record: Record) -> Float[np.ndarray, " member"]:
    """`softmax(-12 * loss)` of each member's held-out log loss, in which every class counts equally.

    Members that do about as well share the vote evenly, where stacking would chase the noise of a few patients.

    >>> means = np.array([[[0.9, 0.1], [0.88, 0.12], [0.5, 0.5]]])
    >>> earned_weights(Record(means, labels=np.array([0]))).round(2).tolist()
    [0.57, 0.43, 0.0]
    """
    labels = record.labels
    likelihood = record.means[np.arange(len(labels)), :, labels]
    losses = np.average(-np.log(likelihood + _SMOOTHING), axis=0, weights=1 / np.bincount(labels)[labels])
    return special.softmax(-_SHARPNESS * losses)


@COMBINERS.register("stacking")
def stacking(members: Members, score: Score, record: Record) -> Ballot:
    """The members vote as one, with the `stacking_weights` that their held-out record earns them.

    >>> from mcua_jax.uncertainty.scores import entropy
    >>> members = Members(np.array([[[[1.0, 0.0]], [[0.0, 1.0]]]]))
    >>> record = Record(members.means, labels=np.array([1]))  # the second member was right
    >>> stacking(members, entropy, record).weights.round(2).tolist()
    [[0.33, 0.67]]
    """
    return as_one(members, score, stacking_weights(record))


@lru_cache(maxsize=1)
def stacking_weights(record: Record) -> Float[np.ndarray, " member"]:
    """The mixture with the best held-out log score, under a Dirichlet(2) prior, found by expectation-maximisation.

    The prior keeps some weight even on a member that was wrong about all eight images:

    >>> means = np.tile([[1.0, 0.0], [0.0, 1.0]], (8, 1, 1))
    >>> stacking_weights(Record(means, labels=np.zeros(8, int))).round(3).tolist()
    [0.9, 0.1]
    """
    rows = np.arange(len(record.labels))
    likelihood = record.means[rows, :, record.labels] + 1e-300
    num_members = likelihood.shape[1]
    member_weights = np.full(num_members, 1 / num_members)
    for _ in range(_STACKING_ITERATIONS):
        mixture_likelihood = likelihood @ member_weights
        expected_counts = member_weights * (likelihood.T @ (1 / mixture_likelihood))
        member_weights = expected_counts + 1
        member_weights /= member_weights.sum()
    return member_weights
