"""From ballots to a class or a referral, with thresholds that never see the images they are used on.

    logits -> Members -> a combiner's Ballot -> Votes of the fold models -> Decisions at a threshold

The examples use four images and one member, which is sure of the first three:

>>> from mcua_jax.uncertainty.combiners import hard_gate
>>> from mcua_jax.uncertainty.scores import entropy
>>> members = Members.from_logits(np.reshape([[9, 0], [0, 9], [9, 0], [0.1, 0]], (4, 1, 1, 2)))
>>> labels, folds = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from mcua_jax.uncertainty.combiners import Ballot, Combiner, Members, Record, StaticBallot
from mcua_jax.uncertainty.scores import Score

Thresholds = Float[np.ndarray, " image"] | float
UNCERTAIN = "uncertain"


def _static_weights(ballot: Ballot) -> Float[np.ndarray, "image member"]:
    return ballot.weights if isinstance(ballot, StaticBallot) else np.ones(ballot.weights.shape)


@dataclass(frozen=True)
class Votes:
    """The ballots of one or more fold models. Each is gated on its own, and a majority of them must answer."""

    means: Float[np.ndarray, "image model member class"]
    member_weights: Float[np.ndarray, "image model member"]
    member_uncertainty: Float[np.ndarray, "image model member"]
    static_weights: Float[np.ndarray, "image model member"] | float = 1.0

    @classmethod
    def of(cls, models: Sequence[Members], ballots: Sequence[Ballot]) -> "Votes":
        return cls(
            means=np.stack([members.means for members in models], axis=1),
            member_weights=np.stack([ballot.weights for ballot in ballots], axis=1),
            member_uncertainty=np.stack([ballot.uncertainty for ballot in ballots], axis=1),
            static_weights=np.stack([_static_weights(ballot) for ballot in ballots], axis=1),
        )

    @cached_property
    def static(self) -> Float[np.ndarray, "image class"]:
        """The static ensemble: the mean of every member, with weights that do not depend on the image."""
        weights = np.broadcast_to(np.expand_dims(self.static_weights, -1), self.means.shape)
        return np.average(self.means, axis=(1, 2), weights=weights)

    @cached_property
    def uncertainty(self) -> Float[np.ndarray, " image"]:
        """An image is answered exactly when this is below the threshold."""
        surest = np.sort(self.member_uncertainty.min(axis=2), axis=1)
        return surest[:, surest.shape[1] // 2]

    def decide(self, threshold: Thresholds, quality: np.ndarray | str = "") -> "Decisions":
        """`quality` holds, for each image, a reason to refer it whatever the members say, or an empty string."""
        answered = (self.uncertainty < threshold) & (quality == "")
        is_sure = self.member_uncertainty < np.reshape(threshold, (-1, 1, 1))
        voting = is_sure & answered[:, None, None]
        weights = self.member_weights * voting
        weights /= np.maximum(weights.sum(axis=2, keepdims=True), sys.float_info.min)
        images, *_, classes = self.means.shape
        pooled = (weights.reshape(images, 1, -1) @ self.means.reshape(images, -1, classes))[:, 0]
        pooled[~answered] = self.static[~answered]
        probabilities = pooled / pooled.sum(axis=1, keepdims=True)
        return Decisions(self, threshold, np.broadcast_to(quality, images), answered, probabilities, voting)

    @cached_property
    def _unanimous_classes(self) -> Int[np.ndarray, " image"] | None:
        """The class at every threshold, if one model's members all vote together."""
        together = (self.member_uncertainty == self.uncertainty[:, None, None]).all()
        return self.decide(np.inf).classes if together else None

    def answers(self, threshold: float) -> tuple[Bool[np.ndarray, " image"], Int[np.ndarray, " image"]]:
        """Which images are answered, and with what class. Quicker than `decide` over many thresholds."""
        classes = self._unanimous_classes
        if classes is None:
            classes = self.decide(threshold).classes
        return self.uncertainty < threshold, classes


@dataclass(frozen=True)
class Decisions:
    """`probabilities` are the voters' for an answered image, and the static ensemble's for a referred one."""

    votes: Votes
    thresholds: Thresholds
    quality: np.ndarray
    answered: Bool[np.ndarray, " image"]
    probabilities: Float[np.ndarray, "image class"]
    voting: Bool[np.ndarray, "image model member"]

    @property
    def classes(self) -> Int[np.ndarray, " image"]:
        return self.probabilities.argmax(axis=-1)

    @cached_property
    def referrals(self) -> np.ndarray:
        """Why each image is referred, or an empty string."""
        by_gate = np.where(self.answered, "", UNCERTAIN)
        return np.where(self.quality == "", by_gate, self.quality)


def referral_threshold(uncertainty: Float[np.ndarray, " image"], share: float) -> float:
    """The threshold that refers `share` of these images, or fewer where they tie.

    >>> round(referral_threshold(np.arange(101.0), share=0.1), 6)
    90.0
    """
    if not share:
        return sys.float_info.max
    return float(np.nextafter(np.quantile(uncertainty, 1 - share), np.inf))


def votes_by_fold(
    members: Members,
    labels: Int[np.ndarray, " image"],
    folds: Int[np.ndarray, " image"],
    score: Score,
    combiner: Combiner,
) -> list[Votes]:
    """For each fold, the votes on all images of a combiner that has learnt from the other folds alone.

    >>> [votes.static.shape for votes in votes_by_fold(members, labels, folds, entropy, hard_gate)]
    [(4, 2), (4, 2)]
    """
    if len(np.unique(folds)) < 2:
        raise ValueError("cross-fitting needs at least two folds")
    records = (Record(members.means[folds != fold], labels[folds != fold]) for fold in np.unique(folds))
    return [Votes.of([members], [combiner(members, score, record)]) for record in records]


def cross_fit(
    members: Members,
    labels: Int[np.ndarray, " image"],
    folds: Int[np.ndarray, " image"],
    score: Score,
    combiner: Combiner,
    target_referral: float,
) -> tuple[Votes, Float[np.ndarray, " image"]]:
    """Votes and thresholds for held-out images. What a fold is judged by is learnt from the other folds alone.

    >>> votes, thresholds = cross_fit(members, labels, folds, entropy, hard_gate, target_referral=0.1)
    >>> votes.decide(thresholds).referrals.tolist()
    ['', '', '', 'uncertain']
    """
    by_fold = votes_by_fold(members, labels, folds, score, combiner)
    member_weights, uncertainty, static_weights = np.empty((3, *by_fold[0].member_weights.shape))
    thresholds = np.empty(len(labels))
    for fold, votes in zip(np.unique(folds), by_fold, strict=True):
        in_fold = folds == fold
        member_weights[in_fold] = votes.member_weights[in_fold]
        uncertainty[in_fold] = votes.member_uncertainty[in_fold]
        static_weights[in_fold] = np.asarray(votes.static_weights)[in_fold]
        thresholds[in_fold] = referral_threshold(votes.uncertainty[~in_fold], target_referral)
    return Votes(members.means[:, None], member_weights, uncertainty, static_weights), thresholds


def fit_gate(
    members: Members, labels: Int[np.ndarray, " image"], score: Score, combiner: Combiner, target_referral: float
) -> tuple[Callable[[Sequence[Members]], Votes], float]:
    """For new images: a function from each fold model's members to votes, and a threshold.

    Both are learnt from all the held-out images.

    >>> vote, threshold = fit_gate(members, labels, entropy, hard_gate, target_referral=0.25)
    >>> vote([Members.from_logits(np.reshape([0, 20], (1, 1, 1, 2)))]).decide(threshold).answered.tolist()
    [True]
    """
    record = Record(members.means, labels)

    def vote(models: Sequence[Members]) -> Votes:
        return Votes.of(models, [combiner(model, score, record) for model in models])

    return vote, referral_threshold(vote([members]).uncertainty, target_referral)
