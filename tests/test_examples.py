import json
import runpy
from contextlib import ExitStack
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, TINY_FLAGS, held_out_logits, mcua, read_csv

import mcua_jax
from mcua_jax.bayes.samplers import SAMPLERS
from mcua_jax.models import BACKBONES, CONTEXT_NETWORKS, Architecture, per_member
from mcua_jax.patterns import PATTERNS
from mcua_jax.training import checkpoints


def test_a_plugins_score_and_combiner_join_the_comparison(run_copy):
    command = mcua("eval", f"--workdir={run_copy}", "--plugin=examples/disagreement_score.py")
    assert "Report:" in command.communicate()[0]
    rules = json.loads((run_copy / "metrics.json").read_text())["rules"]
    assert ("disagreement", "by_accuracy") in {(row["score"], row["combiner"]) for row in rules}


def test_a_backbone_context_network_pattern_and_sampler_from_a_users_file(manifest, tmp_path):
    """Both networks are stock Flax layers, with dropout and batch norm."""
    file, run = "examples/own_network.py", tmp_path / "run"
    flags = [*TINY_FLAGS, "--config.context.steps=40", f"--config={file}", f"--data={manifest}", f"--workdir={run}"]
    output, _ = mcua("train", *flags).communicate()
    assert "Report:" in output, output
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["members"][0]["name"] == "tiny/steps" and metrics["rules"][-1]["sampler"] == "noisy_bias"
    assert metrics["static"]["accuracy"] > 0.6 and held_out_logits(run).std(2).min() > 0
    stored = checkpoints.load(run / "checkpoints/tiny/backbone")["folds"]
    stored |= checkpoints.load(run / "checkpoints/tiny/fold0/context0")
    means = [array for name, array in stored.items() if name.endswith("batch_norm.mean")]
    assert len(means) == 3 and all(array.all() for array in means)
    mcua(
        "predict", f"--plugin={file}", f"--workdir={run}", f"--out={tmp_path}/a.csv", manifest.with_suffix("")
    ).communicate()
    assert len(read_csv(tmp_path / "a.csv")) == 36


@pytest.fixture
def own_network():
    """The example's config, with its parts registered for one test."""
    with ExitStack() as stack:
        for registry in (BACKBONES, CONTEXT_NETWORKS, PATTERNS, SAMPLERS):
            stack.enter_context(mock.patch.dict(registry))
        yield mcua_jax.load_config(ROOT / "examples/own_network.py")


def test_a_users_backbone_follows_the_seed_and_drops_out_only_in_training(own_network):
    first, second = (mcua_jax.init(own_network, 3, (96, 64), jax.random.key(seed)) for seed in (0, 1))
    backbone, other = first.backbone(first.params, "tiny"), second.backbone(second.params, "tiny")
    patches = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    assert (backbone(patches) != other(patches)).all()
    assert (backbone(patches, jax.random.key(0)) == backbone(patches, jax.random.key(1))).all()
    backbone.set_attributes(deterministic=False)
    once, again, another = (backbone(patches, jax.random.key(seed)) for seed in (0, 0, 1))
    assert (once == again).all() and (once != another).all()


def test_a_sampler_that_needs_a_head_is_refused_before_training(own_network, manifest, tmp_path):
    with pytest.raises(mcua_jax.UserError, match=r"laplace.*tuple_mlp"):
        mcua_jax.train(mcua_jax.load_config(own_network, {"gate.samplers": "laplace"}), manifest, tmp_path)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("outputs", "message"), [(10, r"must return logits \[image, 3\]"), (3, "no dropout.*score=entropy")]
)
def test_a_context_network_that_would_mislead_is_refused_before_training(outputs, message, own_network, tmp_path):
    class Plain(nnx.Module):
        def __init__(self, member, spec, settings, rngs):
            self.linear = nnx.Linear(spec.features, outputs, rngs=rngs)

        def __call__(self, features):
            return self.linear(features.pooled.mean(1))

    CONTEXT_NETWORKS["tuple_mlp"] = per_member(Plain)
    with pytest.raises(mcua_jax.UserError, match=message):
        mcua_jax.train(own_network, workdir=tmp_path)
    assert not (tmp_path / "config.json").exists()


class Unusual(nnx.Module):
    """Holds a plain array, a list, and a stack of layers that each have their own random stream."""

    def __init__(self, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def build(rngs):
            return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

        self.stack, self.gain, self.sizes = build(rngs), jnp.full(3, 2.0), [1, 2]

    def __call__(self, x):
        return self.gain * nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.stack)


def test_a_backbone_may_be_one_module_with_plain_attributes_and_scanned_layers(own_network):
    BACKBONES["shallow"] = Architecture(lambda spec, patch, rngs: Unusual(rngs))
    model = mcua_jax.init(own_network, 3, (96, 64), kernels="fast")
    inputs = model.prepare(np.full((64, 96, 3), 200, np.uint8))
    assert np.isfinite(model.apply(model.params, inputs)).all()
    backbone = model.backbone(model.params, "tiny")
    backbone.train()
    first, second = (backbone(inputs["tiny"], jax.random.key(seed)) for seed in (0, 1))
    assert (first != second).all()
    with pytest.raises(ValueError, match="needs a key"):
        backbone(inputs["tiny"])


def test_a_build_function_without_rngs_is_told_what_to_take():
    with pytest.raises(mcua_jax.UserError, match="spec, patch, rngs"):
        Architecture(lambda spec, patch: [])


def test_gates_on_logits_from_elsewhere():
    names = runpy.run_path(str(ROOT / "examples/own_logits.py"))
    assert names["accuracy"] > 0.9 and names["referred"] == pytest.approx(0.1, abs=0.02)
