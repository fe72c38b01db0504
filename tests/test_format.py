"""Run folders that the release of format 1 wrote, made by format_1/make.py, opened by today's code."""

import json
import runpy
import shutil
import tarfile
from functools import partial

import jax
import numpy as np
import pytest
from helpers import ROOT, contents, held_out_logits, read_csv

import mcua_jax
from mcua_jax.models import BACKBONES, Architecture, Block, ConvUnit
from mcua_jax.pipelines.ensemble import Ensemble
from mcua_jax.run import FORMAT_VERSION, Run, read_arrays
from mcua_jax.workdir import continuing, earlier_run

SLOW = ("two_stage_cnn", "resnet18", "resnet50", "densenet121")
FINISHED = ["cnn", "vit", "planes", "plugin", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_1")
    with tarfile.open(ROOT / "tests/format_1/runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def upgraded_plugin(monkeypatch):
    """That release's example of a user's backbone, after the step in the changelog."""

    def build(spec, patch, rngs):
        return [Block(ConvUnit(3, 16, 5, 2, rngs=rngs)), Block(ConvUnit(16, 32, 3, 2, rngs=rngs))]

    monkeypatch.setitem(BACKBONES, "shallow", Architecture(build))


def assert_same(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("name", FINISHED)
def test_a_released_run_gives_the_same_logits_and_is_left_as_it_is(name, released):
    before = contents(released / name)
    run, files = Run.open(released / name), sorted(released.glob("new/*/*"))
    answers = read_arrays(released / f"answers/{name}.npz")
    # In this fixture the repeating weights cancel, and float32 alone is 0.2% away from float64 in either release.
    assert_near = partial(assert_same, tolerance=1e-2) if name == "resnet50" else assert_same
    for sampler in run.config.gate.samplers:
        model = mcua_jax.load(run.folder, fold=1, sampler=sampler)
        inputs = model.prepare(files)
        assert_near(model.apply(model.params, inputs), answers[f"members/{sampler}"][:, 1])
    frames = {(run.config.branches[0].frame, True): np.uint8(np.round(255 * inputs["tiny"]))}
    logits = Ensemble.load(run, run.config.gate.samplers, run.config.deciding_models).start(frames, votes=True)().flat()
    assert logits.keys() == answers.keys()
    jax.tree.map(assert_near, logits, answers)
    assert contents(released / name) == before


@pytest.mark.parametrize("name", ["cnn", "vit"])
def test_predict_gives_the_released_table(name, released, tmp_path, monkeypatch, caplog):
    """`cnn` has a given split and a certified threshold."""
    monkeypatch.chdir(released)
    caplog.set_level("INFO", "mcua_jax")
    mcua_jax.predict(name, "new", tmp_path / "answers.csv")
    assert ("certified" in caplog.text) == (name == "cnn")
    rows = read_csv(tmp_path / "answers.csv"), read_csv(f"answers/{name}.csv")
    assert "cannot refer unfamiliar" in caplog.text and list(rows[0][0]) == list(rows[1][0])
    powers = []
    for ours, theirs in zip(*rows, strict=True):
        assert float(ours["uncertainty"]) == pytest.approx(float(theirs["uncertainty"]), abs=1e-4)
        assert ours["best_guess"] == theirs["best_guess"]
        # The probabilities are now calibrated, and an image on which the fold models differ is referred.
        if ours["referral"] != "disputed":
            assert all(ours[column] == theirs[column] for column in ("prediction", "referral", "voters"))
            new, old = (np.log([float(row[key]) for key in row if key.startswith("p_")]) for row in (ours, theirs))
            powers.append(np.ptp(new) / np.ptp(old))
    assert powers == pytest.approx([powers[0]] * len(powers), rel=1e-2) and powers[0] != pytest.approx(1, abs=0.01)


def assert_holds(ours, theirs):
    """Every value of `theirs`, but for the intervals, whose method has been corrected."""
    if isinstance(theirs, dict):
        for key in (key for key in theirs if not key.endswith("_interval")):
            assert_holds(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_holds(*pair)
    else:
        assert ours == (pytest.approx(theirs) if isinstance(theirs, float) else theirs)


@pytest.mark.parametrize("name", ["cnn", "planes"])
def test_eval_gives_the_released_figures(name, released, tmp_path):
    """`cnn` has a test side, whose answers now need the fold models to agree."""
    theirs = json.loads((released / name / "metrics.json").read_text())
    ours = mcua_jax.evaluate(shutil.copytree(released / name, tmp_path / name)).metrics
    del theirs["calibration"]["after"], theirs["calibration"]["temperatures"], theirs["selective"]["auc"]
    # A plugin that another test has loaded adds rules of its own.
    ours["rules"], theirs["rules"] = ours["rules"][:5], theirs["rules"][:5]
    gated = ("selective", "sweep", "ablation", "rules", "members", "patients") if name == "cnn" else ()
    assert_holds(ours, {key: value for key, value in theirs.items() if key not in gated})
    assert ours["familiarity"] is None


def finish(name, released, tmp_path):
    folder = shutil.copytree(released / name, tmp_path / name)
    assert not Run.open(folder, finished=False).is_finished
    mcua_jax.train(folder / "config.json", released / "images", folder)
    assert json.loads((folder / "config.json").read_text())["format_version"] == FORMAT_VERSION
    assert len(mcua_jax.predict(folder, released / "new")) == 3
    return read_arrays(folder / "logits/cross_validation.npz"), read_arrays(released / f"answers/{name}.npz")


def test_a_run_stopped_in_finetuning_goes_on_from_its_step_to_the_same_backbones(released, tmp_path, caplog):
    caplog.set_level("INFO", "mcua_jax")
    ours, uninterrupted = finish("stopped_in_finetuning", released, tmp_path)
    assert "Resuming tiny/finetune from step 5" in caplog.text
    assert_same(ours["patches/tiny"], uninterrupted["patches/tiny"])


def test_a_run_stopped_among_its_members_keeps_what_was_finished(released, tmp_path, caplog):
    caplog.set_level("INFO", "mcua_jax")
    ours, uninterrupted = finish("stopped_in_members", released, tmp_path)
    assert "Resuming tiny/fold1/context0 from step 3" in caplog.text
    jax.tree.map(assert_same, ours, uninterrupted)


@pytest.mark.slow
def test_a_run_stopped_before_scoring_keeps_its_draws(released, tmp_path):
    folder = shutil.copytree(released / "cnn", tmp_path / "cnn")
    shutil.rmtree(folder / "logits")
    mcua_jax.train(folder / "config.json", released / "images/split.csv", folder)
    for name in ("logits/cross_validation.npz", "logits/test.npz"):
        jax.tree.map(assert_same, read_arrays(folder / name), read_arrays(released / "cnn" / name))


@pytest.mark.slow
def test_finetuning_over_random_frozen_blocks_starts_again(released, tmp_path, caplog):
    """Format 1 had not yet stored those blocks, and a seed draws others now."""
    caplog.set_level("INFO", "mcua_jax")
    ours, _ = finish("stopped_over_random_blocks", released, tmp_path)
    assert "Resuming" not in caplog.text
    mcua_jax.train(tmp_path / "stopped_over_random_blocks/config.json", released / "images", tmp_path / "fresh")
    jax.tree.map(np.testing.assert_array_equal, ours, read_arrays(tmp_path / "fresh/logits/cross_validation.npz"))


def test_a_released_run_takes_a_new_sampler_and_keeps_the_rest(released, tmp_path, registries):
    folder = shutil.copytree(released / "cnn", tmp_path / "cnn")
    runpy.run_path(str(ROOT / "examples/feature_distance.py"))
    with pytest.raises(mcua_jax.UserError, match="mcua sample"):
        mcua_jax.evaluate(folder, score="mahalanobis")
    with pytest.raises(mcua_jax.UserError, match="--data"):
        mcua_jax.sample(folder, "laplace")
    rules = mcua_jax.sample(folder, "laplace", data=released / "images").metrics["rules"]
    assert "mahalanobis" in {row["score"] for row in rules}
    for name in ("logits/cross_validation.npz", "logits/test.npz"):
        ours, theirs = read_arrays(folder / name), read_arrays(released / "cnn" / name)
        assert [key for key in theirs if not np.array_equal(ours[key], theirs[key])] == ["members/laplace"]
    run = Run.open(folder)
    images = run.images()[run.images().folds >= 0]
    model = mcua_jax.load(folder, fold=1, sampler="laplace")
    inputs = model.prepare([released / "images" / path for path in images.paths[images.folds == 1]])
    assert_same(model.apply(model.params, inputs), held_out_logits(folder, "laplace")[images.folds == 1])
    assert run.calibration_file.exists() and run.familiarity_file.exists()


def test_the_command_that_began_a_released_run_keeps_its_folds_and_adds_no_final_model(released, tmp_path):
    stored = json.loads((released / "stopped_in_members/config.json").read_text())
    stored["config"]["seed"] = 7
    (tmp_path / "config.json").write_text(json.dumps(stored))
    command = mcua_jax.load_config(tmp_path / "config.json", {"fold_seed": 0, "final_model": True})
    continued = continuing(earlier_run(tmp_path, command), command)
    assert (continued.fold_seed, continued.final_model) == (7, False)


def test_a_checkpoint_of_another_network_is_named(released):
    BACKBONES["shallow"] = Architecture(lambda spec, patch, rngs: [ConvUnit(3, 16, 3, rngs=rngs)] * 2)
    with pytest.raises(mcua_jax.UserError, match=r"tiny/backbone does not fit its network"):
        mcua_jax.load(released / "plugin")
