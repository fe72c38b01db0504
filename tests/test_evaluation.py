import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, noisy_logits, read_csv, run_from_logits
from scipy import optimize
from sklearn import metrics as sk

from mcua_jax import UserError, compare, evaluate
from mcua_jax.evaluation import metrics as m
from mcua_jax.evaluation.summary import ENTROPY_SWEEP, MCUA_SWEEP, sweep
from mcua_jax.uncertainty.combiners import Members, hard_gate
from mcua_jax.uncertainty.gate import Votes
from mcua_jax.uncertainty.scores import entropy, standard_deviation, to_probabilities

LABELS, FOLDS = np.arange(150) % 3, np.arange(150) // 30
LOGITS = noisy_logits(LABELS)


def gated(logits, score=standard_deviation):
    members = Members.from_logits(logits)
    return Votes.of([members], [hard_gate(members, score, None)])


def test_the_sweep_reproduces_the_published_table_of_3enet_a():
    def logits_with(target):
        lead = optimize.brentq(lambda x: np.log(entropy(to_probabilities([[x, 0, 0]])) / target), 0.1, 40)
        return [lead, 0, 0]

    # Entropy, then how many images have it and how many of those are right.
    groups = [(4.9e-7, 286, 275), (5.1e-7, 1, 0), (4e-6, 5, 2), (9e-6, 2, 1), (0.02, 6, 1)]
    logits = np.float32([logits_with(value) for value, count, _ in groups for _ in range(count)])
    labels = np.concatenate([np.arange(count) >= right for _, count, right in groups]).astype(int)
    rows = {row["threshold"]: row for row in sweep(gated(logits[:, None, None], entropy), labels, ENTROPY_SWEEP)}
    table = {
        5e-7: (96.15, 4.67),
        9e-7: (95.82, 4.33),
        5e-6: (94.86, 2.67),
        1e-5: (94.56, 2.0),
        0.03: (93, 0),
        2: (93, 0),
    }
    assert {key: (round(100 * rows[key]["wa_acc"], 2), round(100 * rows[key]["abstain"], 2)) for key in table} == table


def test_the_sweeps_are_the_papers():
    assert (len(MCUA_SWEEP), MCUA_SWEEP[0], MCUA_SWEEP[-1]) == (27, 0.001, 1.75)
    assert (len(ENTROPY_SWEEP), ENTROPY_SWEEP[0], ENTROPY_SWEEP[-1]) == (45, 1e-8, 2)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, 80, p=[0.6, 0.3, 0.1])
    probabilities = to_probabilities(noisy_logits(labels, seed=seed)[:, 0, 0].round())
    predicted = probabilities.argmax(1)
    matrix = m.confusion(labels, predicted, 3)
    np.testing.assert_array_equal(matrix, sk.confusion_matrix(labels, predicted))
    ours = [[row[name] for row in m.class_measures(matrix)] for name in m.CLASS_MEASURES]
    np.testing.assert_allclose(ours[:3], sk.precision_recall_fscore_support(labels, predicted, average=None)[:3])
    assert ours[3][1] == pytest.approx(sk.accuracy_score(labels == 1, predicted == 1))
    assert m.balanced_accuracy(matrix) == pytest.approx(sk.balanced_accuracy_score(labels, predicted))
    assert m.roc(labels == 1, probabilities[:, 1]).auc == pytest.approx(
        sk.roc_auc_score(labels == 1, probabilities[:, 1])
    )
    assert m.negative_log_likelihood(probabilities, labels) == pytest.approx(sk.log_loss(labels, probabilities))
    assert m.brier(probabilities, labels) == pytest.approx(sk.brier_score_loss(labels, probabilities))


def test_calibration_error_on_a_worked_example():
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [1.0, 0.0]])
    expected = (3 * abs(2.9 / 3 - 2 / 3) + abs(0.65 - 1)) / 4
    assert m.expected_calibration_error(probabilities, np.array([0, 1, 1, 0])) == pytest.approx(expected)


def test_risk_coverage_on_a_worked_example():
    votes = Votes(np.tile([0.9, 0.1], (4, 1, 1, 1)), np.ones((4, 1, 1)), np.arange(4.0).reshape(4, 1, 1))
    curve = m.risk_coverage(votes, np.array([0, 0, 1, 0]))
    assert curve.risk.tolist() == pytest.approx([0, 0, 1 / 3, 1 / 4])
    assert (curve.aurc, curve.augrc) == pytest.approx(((1 / 3 + 1 / 4) / 4, 3 / 32))
    assert m.accuracy_at_coverage(votes, np.array([0, 0, 1, 0]), 0.75) == pytest.approx(2 / 3)


def test_backbones_vote_by_share_with_ties_to_the_highest_class():
    many, few = np.eye(3)[[[0, 0, 0, 1], [0, 0, 0, 0]]], np.eye(3)[[[1], [2]]]
    assert m.hard_vote([many, few]).tolist() == [1, 2]


def test_intervals_widen_when_errors_cluster_in_patients():
    right = np.arange(400) >= 80

    def width(patients):
        low, high = m.resampled_interval(lambda times: times @ right / times.sum(), patients)
        assert low < 0.8 < high
        return high - low

    assert m.resampled_interval(lambda times: 1.0, np.arange(40)) == pytest.approx([0.912, 1], abs=1e-2)
    assert width(np.arange(400)) == pytest.approx(2 * 1.96 * 0.02, rel=0.1)
    assert width(np.arange(400) // 20) > 3.5 * width(np.arange(400))


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    classes = "<b>x</b>", "=1+1", "$a_{$ 癌"
    return evaluate(run_from_logits(tmp_path_factory.mktemp("run"), LOGITS, LABELS, FOLDS, classes).folder)


def test_the_files_agree_with_each_other(evaluation):
    rows, stored = (
        read_csv(evaluation.folder / "predictions.csv"),
        json.loads((evaluation.folder / "metrics.json").read_text()),
    )
    assert ",".join(rows[0]).startswith("path,label,patient,fold,prediction,referral,best_guess,uncertainty,voters,p_")
    answered = [row for row in rows if row["prediction"]]
    assert all(bool(row["prediction"]) != bool(row["referral"]) == (row["voters"] == "0") for row in rows)
    assert stored["static"]["accuracy"] == np.mean([row["best_guess"] == row["label"] for row in rows])
    assert stored["static"]["accuracy"] == np.mean(to_probabilities(LOGITS).mean((1, 2)).argmax(1) == LABELS)
    assert stored["selective"]["wa_acc"] == np.mean([row["prediction"] == row["label"] for row in answered])
    assert stored["selective"]["abstain"] == pytest.approx(1 - len(answered) / 150) == pytest.approx(0.1, abs=0.03)
    assert sum(row["images"] for row in stored["patients"]) == 150 and len(stored["rules"]) >= 20


def test_users_text_stays_text(evaluation):
    page = evaluation.report.read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x</b>" not in page and "$a_{$ 癌" in page
    assert "http" not in page and "<script" not in page
    for name in ("predictions.csv", "folds.csv"):
        assert read_csv(evaluation.folder / name)[1]["label"] == "'=1+1"


def test_another_rule_leaves_the_runs_own_results(evaluation):
    before = (evaluation.folder / "metrics.json").read_bytes()
    other = evaluate(evaluation.folder, score="margin", combiner="stacking", threshold=0.5)
    assert other.folder.parent.name == "evaluations" and (evaluation.folder / "metrics.json").read_bytes() == before
    assert (other.metrics["gate"]["thresholds"], other.metrics["gate"]["score"]) == ([0.5], "margin")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("threshold", [None, 0.0])
def test_a_fold_that_answers_nothing_or_lacks_a_class(tmp_path, threshold):
    labels = np.where(FOLDS == 1, 0, LABELS)
    logits = 30 * noisy_logits(labels).mean(2, keepdims=True) + np.zeros((1, 1, 5, 1))
    logits[FOLDS == 0] = np.random.default_rng(0).normal(size=logits[FOLDS == 0].shape)
    result = evaluate(run_from_logits(tmp_path, logits, labels, FOLDS).folder, threshold=threshold)
    rows = read_csv(result.folder / "predictions.csv")
    assert all(row["referral"] == "uncertain" for row in rows if row["fold"] == "0")
    assert (result.metrics["selective"]["wa_acc"] is None) == (threshold == 0)
    assert "NaN" not in (result.folder / "metrics.json").read_text() and "nan%" not in result.report.read_text()


def test_the_target_referral_can_change_without_training(evaluation):
    other = evaluate(evaluation.folder, target_referral=0.4)
    assert other.folder.name == "referral_0.4" and other.metrics["gate"]["target_referral"] == 0.4
    assert other.metrics["selective"]["abstain"] == pytest.approx(0.4, abs=0.05)


def test_compare_tabulates_runs_on_the_same_images_only(tmp_path):
    first = run_from_logits(tmp_path / "first", LOGITS, LABELS, FOLDS).folder
    second = run_from_logits(tmp_path / "second", -LOGITS, LABELS, FOLDS).folder
    result = evaluate(first, compare=[second])
    assert [row["static"]["accuracy"] > 0.5 for row in result.metrics["comparison"]] == [True, False]
    assert "second, dynamic" in result.report.read_text()
    difference = compare([first, second]).methods["second"].differences["nll"]
    assert result.metrics["comparison"][1]["differences"]["nll"] == {"value": difference[0], "interval": difference[1]}
    with pytest.raises(UserError, match="other images, labels"):
        evaluate(first, compare=[run_from_logits(tmp_path / "third", LOGITS, LABELS[::-1], FOLDS).folder])


def test_eval_and_help_import_no_model(evaluation):
    script = (
        "import sys; from mcua_jax.cli.main import main; main(['--help']); assert 'numpy' not in sys.modules;"
        f"assert main(['eval', '--workdir={evaluation.folder}']) == 0; assert 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).returncode == 0
