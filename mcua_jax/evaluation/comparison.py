"""Several methods on the same images: each one's measures, and its paired differences from a baseline.

Every measure is a function of a few sums over images. So a method is tallied once, by patient, and all
resamples of the patients are one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mcua_jax.data.dataset import number_patients
from mcua_jax.errors import UserError
from mcua_jax.evaluation import metrics as m
from mcua_jax.evaluation.intervals import Draws, Interval, Resamples, one_hot
from mcua_jax.evaluation.rule import Rule
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.uncertainty.gate import Votes
from mcua_jax.uncertainty.temperature import apply_temperature

SHARES = ("accuracy", "balanced_accuracy")
MEASURES = (*SHARES, "aurc", "nll", "brier", "ece")
COVERAGES = np.linspace(0.01, 1, 100)
Tally = dict[str, sparse.csr_array]  # each is [image, term] or, once summed, [patient, term]
Sums = dict[str, Float[np.ndarray, "resample term"]]


class Estimate(NamedTuple):
    """The mean over seeds, its 95% interval over patients, and the sample standard deviation over seeds."""

    value: float
    interval: Interval
    seed_std: float | None = None


class Outcome(NamedTuple):
    """What one run gives under one rule."""

    tally: Tally
    risks: Float[np.ndarray, " coverage"]
    probabilities: m.Probabilities
    labels: m.Labels


@dataclass(frozen=True)
class Method:
    """A row of the table: one rule over the runs of one recipe. `differences` are empty for the baseline."""

    name: str
    runs: list[str]
    rule: Rule
    measures: dict[str, Estimate]
    differences: dict[str, Estimate]
    risks: Float[np.ndarray, " coverage"]
    reliability: Float[np.ndarray, "bin 3"]


class Entrant(NamedTuple):
    name: str
    runs: list[str]
    rule: Rule
    seeds: list[Outcome]


class Cohort:
    """The images that every compared set must have, in any order and in any folds.

    They are known by their pixels. Feature files from two models have only their names in common.
    """

    def __init__(self, first: ScoredSet) -> None:
        self._first = first
        self._patients = number_patients(first.images.patients)
        self.images = len(self._patients)
        self.patients = int(self._patients.max()) + 1

    def patients_of(self, scored: ScoredSet) -> Int[np.ndarray, " image"]:
        """The number of each image's patient, which is the same in every set."""
        by_name = scored.run.config.reads_bags or self._first.run.config.reads_bags
        (order, identity), (first_order, first_identity) = (_identify(one, by_name) for one in (scored, self._first))
        if identity != first_identity:
            raise UserError(
                f"{scored.run.folder} was scored on other images, labels or patients than {self._first.run.folder}. "
                "Compare runs of the same data, or pass a set that none of them has seen as --data."
            )
        return self._patients[first_order][np.argsort(order)]


def _identify(scored: ScoredSet, by_name: bool) -> tuple[Int[np.ndarray, " image"], list[list]]:
    """An order of the images that ignores their own, and what they are in that order."""
    images = scored.images
    ids = np.array([PurePosixPath(path).stem for path in images.paths]) if by_name else images.digests
    classes = np.array(scored.run.classes)[images.labels]
    order = np.lexsort((images.patients, classes, ids))
    return order, [column.tolist() for column in (ids[order], classes[order], number_patients(images.patients[order]))]


def outcome_of(scored: ScoredSet, rule: Rule, patients: Int[np.ndarray, " image"], calibrated: bool = False) -> Outcome:
    """The probabilities are those with every member voting. `calibrated` scales them by a cross-fitted temperature."""
    labels = scored.images.labels
    votes, _ = scored.votes(rule)
    probabilities = votes.all_voting
    if calibrated:
        probabilities = apply_temperature(probabilities, scored.temperature(rule, attrgetter("all_voting")))
    by_patient = one_hot(patients).T
    tally = {name: by_patient @ terms for name, terms in _tally(votes, probabilities, labels).items()}
    coverage, risk = (curve[0] for curve in _risk_coverage(_totals(tally)))
    return Outcome(
        tally, risk[np.searchsorted(np.maximum.accumulate(coverage), COVERAGES - 1e-9)], probabilities, labels
    )


def _tally(votes: Votes, probabilities: m.Probabilities, labels: m.Labels) -> Tally:
    right = probabilities.argmax(axis=1) == labels
    first = np.zeros_like(labels)
    # The voters change with the threshold, and so can an answer. Only each change is kept, which is sparse.
    changes, before = [], np.zeros((2, len(labels)), np.int8)
    for answered, classes in m.rising_answers(votes):
        now = np.array([answered, answered & (classes != labels)], np.int8)
        changes.append(sparse.csr_array(now - before))
        before = now
    by_threshold = sparse.vstack(changes, format="csr", dtype=float)
    return {
        "images": one_hot(labels),
        "right": one_hot(labels, right),
        "log_losses": one_hot(first, m.log_losses(probabilities, labels)),
        "squared_errors": one_hot(first, m.squared_errors(probabilities, labels)),
        "overconfidence": one_hot(m.confidence_bins(probabilities), probabilities.max(axis=1) - right),
        "newly_answered": by_threshold[0::2].T,
        "newly_wrong": by_threshold[1::2].T,
    }


def _totals(tally: Tally) -> Sums:
    """The sums over the patients as they are."""
    return {name: terms.sum(axis=0)[None] for name, terms in tally.items()}


def _risk_coverage(sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    answered, wrong = sums["newly_answered"].cumsum(axis=1), sums["newly_wrong"].cumsum(axis=1)
    return answered / answered[:, -1:], wrong / np.maximum(answered, 1e-12)


def _measures(sums: Sums) -> Float[np.ndarray, "resample measure"]:
    images, right = sums["images"], sums["right"]
    total = images.sum(axis=1)
    coverage, risk = _risk_coverage(sums)
    measures = {
        "accuracy": right.sum(axis=1) / total,
        "balanced_accuracy": (right / np.maximum(images, 1e-12)).mean(axis=1, where=images > 0),
        "aurc": (np.diff(coverage, prepend=0) * risk).sum(axis=1),
        "nll": sums["log_losses"][:, 0] / total,
        "brier": sums["squared_errors"][:, 0] / total,
        "ece": np.abs(sums["overconfidence"]).sum(axis=1) / total,
    }
    return np.stack([measures[name] for name in MEASURES], axis=1)


def _by_seed(entrant: Entrant, resamples: Resamples) -> Float[np.ndarray, "seed 1+resample measure"]:
    """The measures on the patients as they are, and then on each resample."""
    by_seed = []
    for outcome in entrant.seeds:
        resampled = {name: resamples.sums(terms) for name, terms in outcome.tally.items()}
        by_seed.append(np.concatenate([_measures(_totals(outcome.tally)), _measures(resampled)]))
    return np.stack(by_seed)


def _interval(
    name: str, value: float, draws: Draws, resamples: Resamples, by_class: Float[np.ndarray, "patient class"]
) -> Interval:
    images = by_class.sum(axis=1)
    if name == "balanced_accuracy":
        return resamples.balanced(draws, by_class)
    if name == "accuracy":
        return resamples.bounded(draws, images)
    if name == "aurc":
        return resamples.area(draws, images)
    bounds = resamples.symmetric(value, draws, images, unseen_effect=1)
    return bounds and [max(bounds[0], 0.0), bounds[1]]


def compare_entrants(entrants: Sequence[Entrant], patients: int, baseline: int = 0) -> list[Method]:
    """All entrants meet the same resamples."""
    resamples = Resamples(np.arange(patients))
    by_class = entrants[0].seeds[0].tally["images"].toarray()
    images = by_class.sum(axis=1)
    # Two methods that gave these patients the same classes may still differ on some images of the next.
    unseen_gap = np.sqrt(images.sum() / (images @ images))
    by_seed = [_by_seed(entrant, resamples) for entrant in entrants]
    baseline_means = by_seed[baseline].mean(axis=0)
    methods = []
    for number, (entrant, values) in enumerate(zip(entrants, by_seed, strict=True)):
        measures, differences = {}, {}
        for column, name in enumerate(MEASURES):
            means = values[..., column].mean(axis=0)
            seed_std = float(values[:, 0, column].std(ddof=1)) if len(values) > 1 else None
            mean = float(means[0])
            measures[name] = Estimate(mean, _interval(name, mean, means[1:], resamples, by_class), seed_std)
            if number != baseline:
                gaps = means - baseline_means[:, column]
                bounds = resamples.symmetric(float(gaps[0]), gaps[1:], images, unseen_gap * (name in SHARES))
                differences[name] = Estimate(float(gaps[0]), bounds)
        _, risks, probabilities, labels = zip(*entrant.seeds, strict=True)
        reliability = m.reliability(np.concatenate(probabilities), np.concatenate(labels))
        methods.append(Method(*entrant[:3], measures, differences, np.mean(risks, axis=0), reliability))
    return methods
