import doctest
import importlib
import json
import runpy

import pytest
from helpers import ROOT, TINY_FLAGS, mcua, read_csv


def test_a_plugins_score_and_combiner_join_the_comparison(run_copy):
    command = mcua("eval", f"--workdir={run_copy}", "--plugin=examples/disagreement_score.py")
    assert "Report:" in command.communicate()[0]
    rules = json.loads((run_copy / "metrics.json").read_text())["rules"]
    assert ("disagreement", "by_accuracy") in {(row["score"], row["combiner"]) for row in rules}


def test_a_backbone_pattern_and_sampler_from_a_users_file(manifest, tmp_path):
    file, run = "examples/own_network.py", tmp_path / "run"
    output, _ = mcua("train", *TINY_FLAGS, f"--config={file}", f"--data={manifest}", f"--workdir={run}").communicate()
    assert "Report:" in output, output
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["members"][0]["name"] == "tiny/steps" and metrics["rules"][-1]["sampler"] == "noisy_bias"
    mcua(
        "predict", f"--plugin={file}", f"--workdir={run}", f"--out={tmp_path}/a.csv", manifest.with_suffix("")
    ).communicate()
    assert len(read_csv(tmp_path / "a.csv")) == 36


def test_gates_on_logits_from_elsewhere():
    names = runpy.run_path(str(ROOT / "examples/own_logits.py"))
    assert names["accuracy"] > 0.9 and names["referred"] == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("module", ["tiling", "patterns", "presets", "uncertainty.scores", "models.context"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"mcua_jax.{module}"))
    assert attempted and not failed
