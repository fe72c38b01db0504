import math

import jax
import numpy as np
import pytest
from helpers import noisy_logits
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mcua_jax.uncertainty.combiners import COMBINERS, Ballot, Members, Record, hard_gate, stacking_weights
from mcua_jax.uncertainty.gate import Votes, cross_fit, fit_gate, referral_threshold, votes_by_fold
from mcua_jax.uncertainty.risk_control import certify
from mcua_jax.uncertainty.scores import SCORES, entropy, to_probabilities
from mcua_jax.uncertainty.temperature import cross_fit_temperature, fit_temperature

LABELS, FOLDS = np.arange(90) % 3, np.arange(90) // 18
seeds = st.integers(0, 10_000)


@pytest.mark.parametrize("name", list(SCORES))
@given(seeds, st.sampled_from([0.1, 5, 500]))
def test_every_score_conforms(name, seed, scale):
    score, rng = SCORES[name], np.random.default_rng(seed)
    samples = to_probabilities(scale * rng.normal(size=(6, 2, 5, 3)))
    values = score(samples)
    assert values.shape == (6, 2) and np.isfinite(values).all() and (values >= 0).all()
    np.testing.assert_allclose(score(samples[:, :, ::-1, ::-1]), values, atol=1e-12)
    np.testing.assert_allclose(score(samples[3, 1]), values[3, 1], atol=1e-12)
    assert score(np.eye(3)[[0, 0, 0]]) < score(np.eye(3))


@pytest.mark.parametrize("name", list(SCORES))
def test_every_score_works_under_jit_and_grad(name):
    def of_logits(logits):
        return SCORES[name](to_probabilities(logits)).sum()

    logits, direction = np.random.default_rng(0).normal(size=(2, 4, 5, 3))
    value_and_grad = jax.jit(jax.value_and_grad(of_logits))
    value, grad = value_and_grad(logits)
    slope = (of_logits(logits + 1e-6 * direction) - of_logits(logits - 1e-6 * direction)) / 2e-6
    assert (value, (grad * direction).sum()) == pytest.approx((of_logits(logits), slope), rel=1e-3)
    for degenerate in (np.zeros_like(logits), 1000 * logits):
        assert np.isfinite(value_and_grad(degenerate)[1]).all()


def test_scores_on_a_worked_example():
    samples = np.array([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1]])
    expected = {
        "std": 0.2 / 3,
        "entropy": stats.entropy([0.6, 0.3, 0.1]),
        "mutual_information": stats.entropy([0.6, 0.3, 0.1]) - stats.entropy(samples, axis=1).mean(),
        "top_probability": 0.4,
        "margin": 0.7,
    }
    assert {name: SCORES[name](samples) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("lead", [17.4, 18, 40, 200])
def test_entropy_is_exact_where_softmax_rounds_to_one(lead):
    exact = math.log1p(math.exp(-lead)) + lead / (1 + math.exp(lead))
    assert entropy(to_probabilities(np.float32([[lead, 0, -1000]]))) == pytest.approx(exact, rel=1e-6, abs=0)


@pytest.mark.parametrize("score", list(SCORES))
@pytest.mark.parametrize("name", list(COMBINERS))
def test_every_combiner_conforms(name, score):
    logits = noisy_logits(LABELS)
    logits[0] *= 1000
    members = Members.from_logits(logits)
    record = Record(members.means[45:], LABELS[45:])
    ballot = COMBINERS[name](members, SCORES[score], record)
    assert ballot.weights.shape == ballot.uncertainty.shape == (90, 4)
    assert (ballot.weights > 0).all() and np.isfinite(ballot).all()
    alone = COMBINERS[name](Members.from_logits(logits[7:8]), SCORES[score], record)
    np.testing.assert_allclose(np.array(alone)[:, 0], np.array(ballot)[:, 7], rtol=1e-9)
    votes = Votes.of([members], [ballot])
    for threshold in (0, np.median(votes.uncertainty), np.inf):
        decisions, (answered, classes) = votes.decide(threshold), votes.answers(threshold)
        np.testing.assert_allclose(decisions.probabilities.sum(1), 1)
        assert (decisions.voting.any((1, 2)) == answered).all() and (classes == decisions.classes)[answered].all()


def test_the_hard_gate_averages_the_members_strictly_below_the_threshold():
    means = np.array([[[[0.9, 0.1], [0.1, 0.9], [0.4, 0.6]]]])
    votes = Votes(means, np.ones((1, 1, 3)), np.array([[[0.1, 0.2, 0.3]]]))
    assert not votes.decide(0.1).answered[0]
    np.testing.assert_allclose(votes.decide(0.2).probabilities, [[0.9, 0.1]])
    assert votes.decide(0.3).probabilities.tolist() == [[0.5, 0.5]] and votes.decide(0.3).classes[0] == 0


@pytest.mark.parametrize(("sure", "models", "answered"), [(2, 5, False), (3, 5, True), (2, 4, False), (3, 4, True)])
def test_a_majority_of_fold_models_must_answer(sure, models, answered):
    members = [Members(np.array([[[[0.2, 0.8] if n < sure else [1.0, 0.0]]]])) for n in range(models)]
    ballots = [Ballot(np.ones((1, 1)), np.full((1, 1), 0.0 if n < sure else 1.0)) for n in range(models)]
    decisions = Votes.of(members, ballots).decide(0.5)
    assert decisions.answered[0] == answered and decisions.classes[0] == answered


def test_the_threshold_refers_the_target_share_and_answers_ties():
    values = np.random.default_rng(0).random(200)
    assert np.mean(values >= referral_threshold(values, 0.1)) == 0.1
    assert referral_threshold(np.zeros(9), 0.1) > 0 and referral_threshold(values, 0) > 1e300


@pytest.mark.parametrize("name", list(COMBINERS))
def test_a_fold_has_no_say_in_its_own_threshold_weights_or_temperature(name):
    logits, own = noisy_logits(LABELS), FOLDS == 2
    changed_logits = np.where(own[:, None, None, None], 3 * noisy_logits(LABELS, seed=1), logits)
    changed_labels = np.where(own, (LABELS + 1) % 3, LABELS)

    def fitted(logits, labels):
        members = Members.from_logits(logits)
        votes, thresholds = cross_fit(members, labels, FOLDS, SCORES["std"], COMBINERS[name], 0.1)
        static = np.stack([one.static for one in votes_by_fold(members, labels, FOLDS, SCORES["std"], COMBINERS[name])])
        return thresholds, cross_fit_temperature(static, labels, FOLDS), votes.member_weights

    before, after = fitted(logits, LABELS), fitted(changed_logits, changed_labels)
    for old, new in zip(before[:2], after[:2], strict=True):
        assert (old[own] == new[own]).all() and (old[~own] != new[~own]).any()
    np.testing.assert_array_equal(fitted(logits, changed_labels)[2][own], before[2][own])


def test_stacking_favours_the_member_that_is_right():
    means = np.stack([0.8 * np.eye(3)[(LABELS + shift) % 3] + 0.2 / 3 for shift in (1, 0)], 1)
    assert stacking_weights(Record(means, LABELS))[1] > 0.95


def test_earned_weights_rescue_the_best_guess_from_a_majority_of_poor_members():
    logits = noisy_logits((LABELS + 1) % 3)
    logits[:, 0] = noisy_logits(LABELS)[:, 0]
    members = Members.from_logits(logits)

    def accuracy(combiner):
        held_out, _ = cross_fit(members, LABELS, FOLDS, entropy, COMBINERS[combiner], 0.1)
        vote, _ = fit_gate(members, LABELS, entropy, COMBINERS[combiner], 0.1)
        return [np.mean(votes.static.argmax(axis=1) == LABELS) for votes in (held_out, vote([members] * 2))]

    assert max(accuracy("static_mean")) < 0.3 and min(accuracy("earned_mean")) > 0.8


def test_temperature_undoes_a_known_sharpening():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(to_probabilities(3 * logits), labels) == pytest.approx(3, rel=0.05)


def test_logits_of_the_wrong_rank_or_one_fold_are_refused():
    with pytest.raises(ValueError, match="axes"):
        Members.from_logits(np.zeros((4, 3)))
    with pytest.raises(ValueError, match="two folds"):
        cross_fit(Members.from_logits(noisy_logits(LABELS)), LABELS, 0 * FOLDS, entropy, hard_gate, 0.1)


THRESHOLDS = np.linspace(0.2, 1, 17)


def clustered_sample(rng, patients, images=20):
    """A patient is wholly right or wholly wrong, and the error at the threshold `t` is 0.15 t^2."""
    level = rng.random(patients)
    wrong = np.repeat(rng.random(patients) < 0.45 * level**2, images)
    answered = np.repeat(level, images) < THRESHOLDS[:, None]
    return answered, np.broadcast_to(wrong, answered.shape), np.repeat(np.arange(patients), images)


@pytest.mark.parametrize("patients", [60, 1500])
def test_the_bound_holds_with_clustered_errors_and_would_not_by_image(patients):
    rng, broken, broken_by_image, certified = np.random.default_rng(0), 0, 0, 0
    for _ in range(200):
        answered, wrong, groups = clustered_sample(rng, patients)
        by_patient = certify(answered, wrong, groups, 0.05, 0.9).chosen
        by_image = certify(answered, wrong, np.arange(len(groups)), 0.05, 0.9).chosen
        certified += by_patient is not None
        broken += by_patient is not None and 0.15 * THRESHOLDS[by_patient] ** 2 > 0.05
        broken_by_image += by_image is not None and 0.15 * THRESHOLDS[by_image] ** 2 > 0.05
    assert broken <= 20 < broken_by_image
    assert patients == 60 or certified > 100


def test_the_estimate_of_more_patients_is_enough_and_not_wasteful():
    def flawless(patients):
        answered = np.ones((5, patients), bool)
        return certify(answered, ~answered, np.arange(patients), 0.05, 0.95)

    more = flawless(20).more_patients
    assert flawless(20 + more).chosen == 4 and flawless(15 + more).chosen is None


def test_no_number_of_patients_certifies_a_bad_model():
    answered = np.ones((5, 100), bool)
    assert certify(answered, answered & (np.arange(100) < 20), np.arange(100), 0.05, 0.95) == (None, None)
