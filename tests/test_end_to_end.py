"""Every preset from images to report, and the package as users install it."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, write_images

from mcua_jax import load_config, predict, train
from mcua_jax.presets import preset_names
from mcua_jax.run import CROSS_VALIDATION, Run

pytestmark = pytest.mark.slow
BRIEF = {
    "folds": 2,
    "branches.weights": "random",
    "finetune.steps": 1,
    "finetune.batch_size": 2,
    "context.steps": 1,
    "context.batch_size": 1,
    "context.clean_views": 1,
    "context.augmented_views": 0,
    "test_views": 1,
    "final_model": False,
}


def brief_run(config, folder):
    write_images(folder / "images", 2, size=(448, 336))
    for file in (folder / "images/crowded").iterdir():
        file.unlink()
    metrics = train(config, folder / "images", folder / "run").metrics
    (logits,) = Run.open(folder / "run").logits(CROSS_VALIDATION).members.values()
    assert np.isfinite(logits).all() and logits.shape[2] == len(metrics["members"])
    return logits.shape[2:4]


def test_mcua_runs_at_full_network_size(tmp_path):
    """Both backbones and both scales, with two members each. Every further branch or member adds a minute or so."""
    config = load_config("mcua", BRIEF)
    branches = tuple(replace(one, members=(one.members[0], one.members[-1])) for one in config.branches[1:])
    assert brief_run(replace(config, branches=branches), tmp_path) == (4, 50)


@pytest.mark.parametrize("preset", sorted(set(preset_names()) - {"mcua", "demo"}))
def test_a_preset_runs_end_to_end(preset, tmp_path):
    """At a seventh of the size, with each branch's first and last member, and ResNet-18 for the deep CNNs."""
    config = load_config(preset, BRIEF | {"final_model": preset == "3enet_b"})

    def shrunk(branch):
        size = branch.size and tuple(round(side / 7) if side != 296 else 40 for side in branch.size)
        strides = {
            name: max(getattr(branch, name) // 7, 1) for name in ("train_stride", "vote_stride", "context_stride")
        }
        members = tuple(dict.fromkeys([branch.members[0], branch.members[-1]]))
        deep = branch.architecture in ("densenet161", "densenet169", "resnet152")
        branch = replace(branch, architecture="resnet18") if deep else branch
        return replace(branch, size=size, short_side=48, patch=32, members=members, **strides)

    members, _ = brief_run(replace(config, branches=tuple(map(shrunk, config.branches))), tmp_path)
    assert members == sum(min(len(branch.members), 2) for branch in config.branches)
    if preset in ("laptop", "3enet_b"):
        assert not any(result.is_unreadable for result in predict(tmp_path / "run", tmp_path / "images").values())


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={tmp_path}/site", str(ROOT)]
    subprocess.run(install, check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [tmp_path / "site/bin/mcua", "train"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "SYNTHETIC" in done.stdout and (tmp_path / "runs/demo/report.html").exists(), done.stderr
    assert (tmp_path / "site/mcua_jax/configs/demo.py").exists()
