"""From ballots to a class or a referral, with thresholds that never see the images they are used on."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mcua_jax.uncertainty.combiners import Ballot, Combiner, Members, Record
from mcua_jax.uncertainty.scores import Score

Thresholds = Float[np.ndarray, " image"] | float


class Decisions(NamedTuple):
    """`probabilities` are the voters' for an answered image, and the static ensemble's for a referred one."""

    answered: Bool[np.ndarray, " image"]
    probabilities: Float[np.ndarray, "image class"]
    voting: Bool[np.ndarray, "image model member"]

    @property
    def classes(self) -> Int[np.ndarray, " image"]:
        return self.probabilities.argmax(-1)


@dataclass(frozen=True)
class Votes:
    """The ballots of one or more fold models. Each is gated on its own, and a majority of them must answer."""

    means: Float[np.ndarray, "image model member class"]
    weights: Float[np.ndarray, "image model member"]
    member_uncertainty: Float[np.ndarray, "image model member"]

    @classmethod
    def of(cls, models: Sequence[Members], ballots: Sequence[Ballot]) -> "Votes":
        weights, uncertainty = (np.stack(column, 1) for column in zip(*ballots, strict=True))
        return cls(np.stack([members.means for members in models], 1), weights, uncertainty)

    @cached_property
    def static(self) -> Float[np.ndarray, "image class"]:
        """The static ensemble: the mean of every member."""
        return self.means.mean((1, 2))

    @cached_property
    def uncertainty(self) -> Float[np.ndarray, " image"]:
        """An image is answered exactly when this is below the threshold."""
        surest = np.sort(self.member_uncertainty.min(2), 1)
        return surest[:, surest.shape[1] // 2]

    def decide(self, threshold: Thresholds) -> Decisions:
        answered = self.uncertainty < threshold
        voting = (self.member_uncertainty < np.reshape(threshold, (-1, 1, 1))) & answered[:, None, None]
        weights = self.weights * voting
        weights /= np.maximum(weights.sum(2, keepdims=True), sys.float_info.min)
        pooled = (weights.reshape(len(weights), 1, -1) @ self.means.reshape(len(weights), -1, self.means.shape[-1]))[
            :, 0
        ]
        pooled[~answered] = self.static[~answered]
        return Decisions(answered, pooled / pooled.sum(1, keepdims=True), voting)

    @cached_property
    def _unanimous_classes(self) -> Int[np.ndarray, " image"] | None:
        """The class at every threshold, if one model's members all vote together."""
        together = (self.member_uncertainty == self.uncertainty[:, None, None]).all()
        return self.decide(np.inf).classes if together else None

    def answers(self, threshold: float) -> tuple[Bool[np.ndarray, " image"], Int[np.ndarray, " image"]]:
        """Which images are answered, and with what class. Quicker than `decide` over many thresholds."""
        classes = self._unanimous_classes
        return self.uncertainty < threshold, self.decide(threshold).classes if classes is None else classes


def referral_threshold(uncertainty: Float[np.ndarray, " image"], share: float) -> float:
    """The threshold that refers `share` of these images, or fewer where they tie."""
    return float(np.nextafter(np.quantile(uncertainty, 1 - share), np.inf)) if share else sys.float_info.max


def cross_fit(
    members: Members,
    labels: Int[np.ndarray, " image"],
    folds: Int[np.ndarray, " image"],
    score: Score,
    combiner: Combiner,
    target_referral: float,
) -> tuple[Votes, Float[np.ndarray, " image"]]:
    """Votes and thresholds for held-out images. What a fold is judged by is learnt from the other folds alone."""
    if len(np.unique(folds)) < 2:
        raise ValueError("cross-fitting needs at least two folds")
    weights, uncertainty = np.empty((2, *members.samples.shape[:2]))
    thresholds = np.empty(len(labels))
    for fold in np.unique(folds):
        own = folds == fold
        ballot = combiner(members, score, Record(members.means[~own], labels[~own]))
        weights[own], uncertainty[own] = ballot.weights[own], ballot.uncertainty[own]
        thresholds[own] = referral_threshold(ballot.uncertainty[~own].min(1), target_referral)
    return Votes.of([members], [Ballot(weights, uncertainty)]), thresholds


@dataclass(frozen=True)
class FittedGate:
    """A gate for new images, learnt from all the held-out ones."""

    score: Score
    combiner: Combiner
    record: Record
    threshold: float

    @classmethod
    def fit(
        cls,
        members: Members,
        labels: Int[np.ndarray, " image"],
        score: Score,
        combiner: Combiner,
        target_referral: float,
    ) -> "FittedGate":
        record = Record(members.means, labels)
        uncertainty = combiner(members, score, record).uncertainty.min(1)
        return cls(score, combiner, record, referral_threshold(uncertainty, target_referral))

    def votes(self, models: Sequence[Members]) -> Votes:
        return Votes.of(models, [self.combiner(members, self.score, self.record) for members in models])


def by_model(logits: Float[np.ndarray, "image model member sample class"]) -> list[Members]:
    return [Members.from_logits(model) for model in logits.swapaxes(0, 1)]
