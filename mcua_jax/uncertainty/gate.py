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
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool, Float, Int

from mcua_jax.uncertainty.combiners import Ballot, Combiner, Members, Record, StaticBallot
from mcua_jax.uncertainty.scores import Score
from mcua_jax.uncertainty.temperature import Probabilities, Temperatures, apply_temperature

Thresholds = Float[np.ndarray, " image"] | float
UNCERTAIN, DISPUTED = "uncertain", "disputed"


def _static_weights(ballot: Ballot) -> Float[np.ndarray, "image member"]:
    return ballot.weights if isinstance(ballot, StaticBallot) else np.ones(ballot.weights.shape)


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), sys.float_info.min)


@dataclass(frozen=True)
class Votes:
    """The ballots of one or more fold models. Each is gated on its own, and a majority must give one answer."""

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
        """A majority of the fold models are sure of an image exactly when this is below the threshold."""
        surest = np.sort(self.member_uncertainty.min(axis=2), axis=1)
        return surest[:, surest.shape[1] // 2]

    @cached_property
    def all_voting(self) -> Probabilities:
        """The combiner's probabilities when no member is left out."""
        return _normalised(self._by_model(np.ones(self.member_weights.shape, bool)).sum(axis=1))

    def _by_model(self, voting: Bool[np.ndarray, "image model member"]) -> Float[np.ndarray, "image model class"]:
        """The weighted mean of each fold model's voters, or zeros if it has none."""
        weights = _normalised(self.member_weights * voting)
        return (weights[:, :, None] @ self.means)[:, :, 0]

    def decide(self, threshold: Thresholds, quality: np.ndarray | str = "") -> "Decisions":
        """`quality` holds, for each image, a reason to refer it whatever the members say, or an empty string."""
        images, models, *_ = self.means.shape
        is_sure = self.member_uncertainty < np.reshape(threshold, (-1, 1, 1))
        by_model = self._by_model(is_sure)
        pooled = _normalised(by_model.sum(axis=1))
        agrees = is_sure.any(axis=2) & (by_model.argmax(axis=2) == pooled.argmax(axis=1)[:, None])
        answered = (agrees.sum(axis=1) > models // 2) & (quality == "")
        probabilities = np.where(answered[:, None], pooled, self.static)
        voting = is_sure & answered[:, None, None]
        return Decisions(self, threshold, np.broadcast_to(quality, images), answered, probabilities, voting)

    @cached_property
    def _by_voters(self) -> tuple[Float[np.ndarray, "member image"], Int[np.ndarray, "member image"]]:
        """The first model's uncertainties in rising order, and the class once each member has joined the vote."""
        order = np.argsort(self.member_uncertainty[:, 0], axis=1, kind="stable")
        images = np.arange(len(order))[:, None]
        weighted = self.member_weights[images, 0, order, None] * self.means[images, 0, order]
        classes = weighted.cumsum(axis=1).argmax(axis=2)
        return self.member_uncertainty[images, 0, order].T.copy(), classes.T.copy()

    def answers(self, threshold: float) -> tuple[Bool[np.ndarray, " image"], Int[np.ndarray, " image"]]:
        """Which images are answered, and with what class. Quicker than `decide` over many thresholds."""
        if self.means.shape[1] > 1:
            decisions = self.decide(threshold)
            return decisions.answered, decisions.classes
        uncertainty, classes = self._by_voters
        if self._vote_as_one:
            return uncertainty[0] < threshold, classes[-1]
        voters = (uncertainty < threshold).sum(axis=0)
        return voters > 0, classes[voters - 1, np.arange(len(voters))]

    @cached_property
    def _vote_as_one(self) -> bool:
        return not np.ptp(self.member_uncertainty, axis=2).any()


@dataclass(frozen=True)
class Decisions:
    """`probabilities` are the voters' for an answered image, and the static ensemble's for a referred one.

    They have been scaled by `temperatures`.
    """

    votes: Votes
    thresholds: Thresholds
    quality: np.ndarray
    answered: Bool[np.ndarray, " image"]
    probabilities: Float[np.ndarray, "image class"]
    voting: Bool[np.ndarray, "image model member"]
    temperatures: Temperatures = 1.0

    def calibrated(self, temperatures: Temperatures) -> "Decisions":
        """The same classes and referrals, with temperature-scaled probabilities."""
        scaled = apply_temperature(self.probabilities, temperatures)
        return replace(self, probabilities=scaled, temperatures=self.temperatures * temperatures)

    @cached_property
    def classes(self) -> Int[np.ndarray, " image"]:
        return self.probabilities.argmax(axis=-1)

    @cached_property
    def referrals(self) -> np.ndarray:
        """Why each image is referred, or an empty string."""
        is_sure = self.votes.uncertainty < self.thresholds
        by_gate = np.select([self.answered, is_sure], ["", DISPUTED], UNCERTAIN)
        return np.where(self.quality == "", by_gate, self.quality)


def referral_threshold(uncertainty: Float[np.ndarray, " image"], share: float) -> float:
    """The threshold that refers `share` of these images, or fewer where they tie.

    >>> round(referral_threshold(np.arange(101.0), share=0.1), 6)
    90.0
    """
    if not share:
        return sys.float_info.max
    return float(np.nextafter(np.quantile(uncertainty, 1 - share), np.inf))


def cast_votes(score: Score, combiner: Combiner, record: Record, models: Sequence[Members]) -> Votes:
    """The votes of each model's members.

    >>> cast_votes(entropy, hard_gate, Record(members.means, labels), [members, members]).means.shape
    (4, 2, 1, 2)
    """
    return Votes.of(models, [combiner(model, score, record) for model in models])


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
    return [cast_votes(score, combiner, record, [members]) for record in records]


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
    members: Members,
    labels: Int[np.ndarray, " image"],
    score: Score,
    combiner: Combiner,
    target_referral: float,
    rows: Bool[np.ndarray, " image"] | slice = slice(None),
) -> tuple[Callable[[Sequence[Members]], Votes], float]:
    """For new images: a function from each fold model's members to votes, and a threshold.

    Both are learnt from the held-out images in `rows`, by default all.

    >>> vote, threshold = fit_gate(members, labels, entropy, hard_gate, target_referral=0.25)
    >>> vote([Members.from_logits(np.reshape([0, 20], (1, 1, 1, 2)))]).decide(threshold).answered.tolist()
    [True]
    """
    vote = partial(cast_votes, score, combiner, Record(members.means[rows], labels[rows]))
    return vote, referral_threshold(vote([members]).uncertainty[rows], target_referral)
