"""Applying what a run learnt from its held-out logits: to those same folds, or to new images."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mcua_jax.config import Gate
from mcua_jax.data.folds import TEST
from mcua_jax.data.quality import Limits
from mcua_jax.errors import UserError
from mcua_jax.run import CROSS_VALIDATION, Logits, Run
from mcua_jax.uncertainty.combiners import COMBINERS, Members
from mcua_jax.uncertainty.gate import Decisions, FittedGate, Thresholds, Votes, by_model, cross_fit
from mcua_jax.uncertainty.scores import NEED_SAMPLES, SCORES, to_probabilities
from mcua_jax.uncertainty.temperature import cross_fit_temperature, fit_temperature

PATCH_VOTE = "patch vote"  # in place of a sampler: each branch's mean patch prediction is a member
UNCERTAIN = "uncertain"


class Rule(NamedTuple):
    """One way to get from logits to decisions, by its parts' names."""

    sampler: str
    score: str
    combiner: str

    @classmethod
    def of(
        cls, gate: Gate, sampler: str | None = None, score: str | None = None, combiner: str | None = None
    ) -> "Rule":
        """The config's own rule, with any part replaced."""
        if sampler and sampler not in gate.samplers:
            raise UserError(f"This run drew no {sampler} samples. It has {', '.join(gate.samplers)} (gate.samplers).")
        rule = cls(sampler or gate.samplers[0], score or gate.score, combiner or gate.combiner)
        SCORES[rule.score], COMBINERS[rule.combiner]
        if rule.score in NEED_SAMPLES and (rule.sampler == "deterministic" or gate.samples == 1):
            flag = "--score" if sampler or score else "--config.gate.score"
            raise UserError(f"The score {rule.score} is 0 for a single pass. Set {flag}=entropy.")
        return rule


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold < np.inf:
        raise UserError(f"--threshold={threshold} must be a finite number of at least 0.")


def members_of(logits: Logits, sampler: str) -> list[Members]:
    """One entry for each fold model."""
    if sampler != PATCH_VOTE:
        return by_model(logits.members[sampler])
    means = np.stack([to_probabilities(patches).mean(2) for patches in logits.patches.values()], 2)
    return [Members(model[:, :, None]) for model in means.swapaxes(0, 1)]


@dataclass(frozen=True)
class Verdicts:
    """The outcome for each image. `quality` is a reason to refer it whatever the model says, or empty."""

    votes: Votes
    thresholds: Thresholds
    quality: np.ndarray

    @cached_property
    def decisions(self) -> Decisions:
        return self.votes.decide(np.where(self.quality == "", self.thresholds, -np.inf))

    @cached_property
    def referrals(self) -> np.ndarray:
        return np.where(self.quality != "", self.quality, np.where(self.decisions.answered, "", UNCERTAIN))


class Judge:
    """Holds a run's held-out images and logits. Where a method's images are None, it means those, cross-fitted."""

    def __init__(self, run: Run) -> None:
        everything = run.images()
        self.run, self.images, self.logits = run, everything[everything.folds != TEST], run.logits(CROSS_VALIDATION)
        self._members: dict[str, Members] = {}
        self._gates: dict[Rule, FittedGate] = {}

    def members(self, sampler: str) -> Members:
        if sampler not in self._members:
            (self._members[sampler],) = members_of(self.logits, sampler)
        return self._members[sampler]

    def gate(self, rule: Rule) -> FittedGate:
        if rule not in self._gates:
            parts = SCORES[rule.score], COMBINERS[rule.combiner], self.run.config.gate.target_referral
            self._gates[rule] = FittedGate.fit(self.members(rule.sampler), self.images.labels, *parts)
        return self._gates[rule]

    def votes(self, rule: Rule, new: list[Members] | None = None) -> tuple[Votes, Thresholds]:
        if new is not None:
            return self.gate(rule).votes(new), self.gate(rule).threshold
        parts = SCORES[rule.score], COMBINERS[rule.combiner], self.run.config.gate.target_referral
        return cross_fit(self.members(rule.sampler), self.images.labels, self.images.folds, *parts)

    @cached_property
    def limits(self) -> Limits:
        return Limits.fit(self.images.measures, self.images.labels)

    def quality(self, new: Float[np.ndarray, "image measure"] | None = None) -> np.ndarray:
        if new is not None:
            return self.limits.reasons(new)
        reasons = np.full(len(self.images.labels), "", object)
        for fold in np.unique(self.images.folds):
            own = self.images.folds == fold
            others = self.images.measures[~own], self.images.labels[~own]
            reasons[own] = Limits.fit(*others).reasons(self.images.measures[own])
        return reasons

    def temperature(self, sampler: str, new: bool) -> Float[np.ndarray, " image"] | float:
        static, labels = self.members(sampler).means.mean(1), self.images.labels
        return fit_temperature(static, labels) if new else cross_fit_temperature(static, labels, self.images.folds)

    def verdicts(
        self, rule: Rule, logits: Logits, measures: Float[np.ndarray, "image measure"], threshold: float | None = None
    ) -> Verdicts:
        """For new images."""
        votes, fitted = self.votes(rule, members_of(logits, rule.sampler))
        return Verdicts(votes, fitted if threshold is None else threshold, self.quality(measures))
