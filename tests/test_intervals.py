"""The intervals cover the truth in simulated cohorts, and are no wider than they need be."""

import numpy as np
import pytest
from scipy import special, stats

from mcua_jax.evaluation import metrics as m
from mcua_jax.evaluation.comparison import Entrant, Outcome, _tally, compare_entrants
from mcua_jax.evaluation.intervals import Resamples, one_hot
from mcua_jax.uncertainty.gate import Votes

SKILLS = {
    "alike": lambda rng, patients: np.full(patients, 1.3),
    "varied": lambda rng, patients: rng.normal(1.6, 1, patients),
    "a few wholly wrong": lambda rng, patients: np.where(rng.random(patients) < 0.12, -4, 2.5),
}


def cohort(rng, count, skill, uneven):
    """Each image's patient, label and probabilities. A patient has one class and one skill."""
    sizes = np.ceil(rng.lognormal(1.5, 1.1, count)).astype(int) if uneven else 10
    patients = np.repeat(np.arange(count), sizes)
    labels = rng.integers(2, size=count)[patients]
    lead = (SKILLS[skill](rng, count)[patients] + rng.normal(size=len(patients))) * (2 * labels - 1)
    return patients, labels, special.expit(np.stack([-lead, lead], axis=1))


def votes_of(probabilities):
    return Votes(probabilities[:, None, None], np.ones((len(probabilities), 1, 1)), probabilities.min(1)[:, None, None])


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in filter(None, intervals)])


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("skill", SKILLS)
@pytest.mark.parametrize("count", [5, 12, 40])
def test_accuracy_and_balanced_accuracy_are_covered(count, skill, uneven):
    rng = np.random.default_rng(0)
    _, labels, probabilities = cohort(rng, 20_000, skill, uneven)
    truth = np.mean(probabilities.argmax(1) == labels)
    plain, balanced = [], []
    for _ in range(200):
        patients, labels, probabilities = cohort(rng, count, skill, uneven)
        resamples, right = Resamples(patients), probabilities.argmax(1) == labels
        by_class = labels[:, None] == np.unique(labels)
        recalls = resamples.sums(by_class & right[:, None]) / resamples.sums(by_class)
        plain.append(resamples.share(right, np.ones_like(right)))
        balanced.append(resamples.balanced(recalls.mean(axis=1), by_class))
    assert min(coverage(plain, truth), coverage(balanced, truth)) >= 0.92


@pytest.mark.slow
@pytest.mark.parametrize("skill", SKILLS)
@pytest.mark.parametrize("count", [5, 16])
def test_aurc_and_auc_are_covered(count, skill):
    rng = np.random.default_rng(0)
    _, labels, probabilities = cohort(rng, 20_000, skill, uneven=False)
    aurc, auc = m.risk_coverage(votes_of(probabilities), labels).aurc, m.roc(labels == 1, probabilities[:, 1]).auc
    aurcs, aucs = [], []
    for _ in range(100):
        patients, labels, probabilities = cohort(rng, count, skill, uneven=False)
        by_image = _tally(votes_of(probabilities), probabilities, labels)
        outcome = Outcome({name: one_hot(patients).T @ x for name, x in by_image.items()}, 0, probabilities, labels)
        aurcs.append(compare_entrants([Entrant("", [], None, [outcome])], count)[0].measures["aurc"].interval)
        aucs.append(Resamples(patients).auc(labels == 1, labels == 0, probabilities[:, 1]))
    assert coverage(aurcs, aurc) >= 0.92
    assert coverage(aucs, auc) >= 0.92 if count == 16 else not any(aucs)


@pytest.mark.parametrize(("right", "count"), [(5, 5), (18, 20), (320, 400), (45_000, 50_000)])
def test_independent_images_get_about_clopper_and_pearsons_interval(right, count):
    low, high = Resamples(np.arange(count)).share(np.arange(count) < right, np.ones(count, bool))
    exact = stats.binomtest(right, count).proportion_ci()
    assert (low, high) == pytest.approx(exact, abs=0.1 * (exact.high - exact.low))


def test_two_patients_or_one_answered_image_get_no_interval():
    right, everything = np.arange(120) % 10 > 0, np.ones(120, bool)
    assert Resamples(np.arange(120) // 60).share(right, everything) is None
    assert Resamples(np.arange(120) // 10).share(np.arange(120) == 1, np.arange(120) == 1) is None
    low, high = Resamples(np.arange(120) // 20).share(right, everything)
    assert low < 0.6 and high > 0.93


def test_equal_answers_leave_room_for_a_difference():
    low, high = Resamples(np.arange(10)).symmetric(0, np.zeros(2000), np.ones(10), unseen_effect=1)
    assert -low == high > 0.15
