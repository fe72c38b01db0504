import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, noisy_logits, read_csv, run_from_logits, write_images

from mcua_jax import UserError, compare, evaluate
from mcua_jax.cli.main import main
from mcua_jax.evaluation import metrics as m
from mcua_jax.run import CROSS_VALIDATION, write_arrays
from mcua_jax.uncertainty.scores import to_probabilities

LABELS, FOLDS, PATIENTS = np.arange(150) % 3, np.arange(150) // 30, np.arange(150) // 10


def made(folder, logits_seed=0, scale=1, **changes):
    return run_from_logits(folder, scale * noisy_logits(LABELS, seed=logits_seed), LABELS, FOLDS, **changes).folder


def test_the_measures_are_those_of_the_runs_own_report(tmp_path):
    metrics = evaluate(made(tmp_path)).metrics
    (method,) = compare(tmp_path).methods.values()
    expected = {name: metrics["static"][name] for name in ("accuracy", "balanced_accuracy")}
    expected |= {"aurc": metrics["ablation"][-1]["aurc"]}
    expected |= {name: metrics["calibration"]["before"][name] for name in ("nll", "brier", "ece")}
    assert {name: estimate.value for name, estimate in method.measures.items()} == pytest.approx(expected)
    (scaled,) = compare(tmp_path, calibrated=True).methods.values()
    assert scaled.measures["nll"].value == pytest.approx(metrics["calibration"]["after"]["nll"])


def test_a_difference_is_paired_and_resampled_by_patient(tmp_path):
    table = compare([made(tmp_path / "first"), made(tmp_path / "sharper", scale=1.05, **{"context.width": 7})])
    losses = [m.log_losses(to_probabilities(k * noisy_logits(LABELS)).mean((1, 2)), LABELS) for k in (1, 1.05)]
    by_patient = np.bincount(PATIENTS, losses[1] - losses[0]) / 10
    draws = np.random.default_rng(1).choice(by_patient, (20_000, 15)).mean(1)
    value, (low, high), _ = table.methods["sharper"].differences["nll"]
    assert value == pytest.approx(by_patient.mean())
    assert [low, high] == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.1 * (high - low))
    assert high - low < np.ptp(table.methods["sharper"].measures["nll"].interval) / 5


def test_seeds_share_a_row_and_other_recipes_and_copies_do_not(tmp_path):
    seeds = [{"seed": 0}, {"seed": 1}, {"context.seed": 2}]
    runs = [made(tmp_path / f"plain-seed{n}", n, **changes) for n, changes in enumerate(seeds)]
    runs += [made(tmp_path / "wide", **{"context.width": 99}), made(tmp_path / "copy"), made(tmp_path / "rerun", 9)]
    methods = compare(runs, baseline="wide").methods
    assert {name: len(method.runs) for name, method in methods.items()} == {"plain": 3, "wide": 1, "rerun": 1}
    alone = [compare(run).methods[run.name].measures["brier"].value for run in runs[:3]]
    value, _, seed_std = methods["plain"].measures["brier"]
    assert (value, seed_std) == pytest.approx((np.mean(alone), np.std(alone, ddof=1)))
    assert methods["plain"].differences and not methods["wide"].differences


def test_variants_of_a_sampler_are_told_apart_by_their_settings(tmp_path):
    trials = [("cold", 0), ("cold", 1), ("hot", 0), ("hot", 1), ("hot", 2)]
    runs = [
        made(tmp_path / f"{name}{seed}", n, **{"seed": seed, "samplers.mc_dropout.heat": name})
        for n, (name, seed) in enumerate(trials)
    ]
    seeds = {name: len(method.runs) for name, method in compare(runs).methods.items()}
    assert seeds == {"mc_dropout (heat=cold)": 2, "mc_dropout (heat=hot)": 3}


def test_the_order_of_the_images_does_not_matter(tmp_path):
    first = run_from_logits(tmp_path / "first", noisy_logits(LABELS), LABELS, FOLDS)
    second, order = replace(first, folder=tmp_path / "second"), np.random.default_rng(0).permutation(150)
    second = replace(second, config=replace(second.config, name="other"))
    second.save_config()
    write_arrays(second.folder / "images.npz", vars(first.images()[order]))
    second.save_logits(CROSS_VALIDATION, first.logits(CROSS_VALIDATION)[order])
    differences = compare([first.folder, second.folder]).methods["second"].differences
    assert np.abs([estimate.value for estimate in differences.values()]).max() < 1e-12
    assert np.abs([differences[name].interval for name in ("aurc", "nll", "brier", "ece")]).max() < 1e-12


def test_the_files_keep_a_users_text_as_text_and_no_model_is_imported(tmp_path):
    runs = [made(tmp_path / "=a_1 & 50%"), made(tmp_path / "[$b^{]", 1, **{"context.width": 7})]
    arguments = ["compare", f"--out={tmp_path}/out", "--combiners=hard_gate,stacking", *map(str, runs)]
    script = (
        f"import sys; from mcua_jax.cli.main import main; assert not main({arguments}); assert 'jax' not in sys.modules"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    rows, latex = read_csv(tmp_path / "out/comparison.csv"), (tmp_path / "out/comparison.tex").read_text()
    assert [row["method"] for row in rows[1:3]] == ["'=a_1 & 50% / stacking", "[$b^{] / hard_gate"]
    assert rows[0]["nll_difference"] == "" and float(rows[2]["nll_difference_low"]) < float(
        rows[2]["nll_difference_high"]
    )
    assert r"=a\_1 \& 50\% / stacking & 1" in latex and r"{[}\$b\textasciicircum{}\{{]} / hard\_gate" in latex
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines() if line.endswith(r"\\")} == {0, 7}
    assert f"{float(rows[2]['nll']):.3f}" in printed and "held out by patient" in printed
    assert len(list(tmp_path.glob("out/*.svg"))) == len(list(tmp_path.glob("out/*.pdf"))) == 3


@pytest.mark.parametrize(
    ("choices", "message"),
    [({"samplers": ["sgld"]}, "mcua sample"), ({"scores": ["nope"]}, "no score"), ({"baseline": "x"}, "not a row")],
)
def test_a_wrong_name_is_explained(choices, message, tmp_path):
    with pytest.raises(UserError, match=message):
        compare(made(tmp_path), **choices)


def test_an_external_set_is_scored_as_eval_scores_it(run_copy, manifest, tmp_path):
    write_images(tmp_path / "new", 3, first_seed=50)
    assert main(["compare", f"--out={tmp_path}/out", f"--data={tmp_path}/new", str(run_copy)]) == 0
    (row,), metrics = read_csv(tmp_path / "out/comparison.csv"), evaluate(run_copy, tmp_path / "new").metrics
    assert (row["split"], float(row["nll"])) == ("given", pytest.approx(metrics["calibration"]["before"]["nll"]))
    with pytest.raises(UserError, match="allow_leaks"):
        compare(run_copy, data=manifest)
