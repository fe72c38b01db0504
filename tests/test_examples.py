import json
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, TINY, TINY_FLAGS, held_out_logits, mcua, read_csv, write_images

import mcua_jax
from mcua_jax.models import BACKBONES, CONTEXT_NETWORKS, Architecture, per_member
from mcua_jax.run import Run
from mcua_jax.training import checkpoints
from mcua_jax.uncertainty.scores import SCORES, FeatureScore


def test_a_plugins_score_and_combiner_join_the_comparison(run_copy):
    command = mcua("eval", f"--workdir={run_copy}", "--plugin=examples/disagreement_score.py")
    assert "Report:" in command.communicate()[0]
    rules = json.loads((run_copy / "metrics.json").read_text())["rules"]
    assert ("disagreement", "by_accuracy") in {(row["score"], row["combiner"]) for row in rules}


@pytest.mark.slow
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
def own_network(registries):
    """The example's config, with its parts registered for one test."""
    return mcua_jax.load_config(ROOT / "examples/own_network.py")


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


@pytest.mark.parametrize("name", ["evidential_head", "feature_distance"])
def test_an_example_fits_on_a_screen(name):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 40


def test_an_evidential_head_learns_and_is_gated_by_its_vacuity(manifest, tmp_path, registries):
    changes = TINY | {"context.steps": 200, "context.learning_rate": 0.01, "branches.members": [{"name": "whole"}]}
    metrics = mcua_jax.train(
        mcua_jax.load_config(ROOT / "examples/evidential_head.py", changes), manifest, tmp_path
    ).metrics
    alpha = np.exp(held_out_logits(tmp_path, "deterministic")[:, 0, 0])
    vacuity = [float(row["uncertainty"]) for row in read_csv(tmp_path / "predictions.csv")]
    assert metrics["static"]["accuracy"] > 0.6 and alpha.min() >= 1
    assert vacuity == pytest.approx(3 / alpha.sum(1), rel=1e-5)


def test_a_feature_distance_gates_held_out_and_new_images_alike(run_copy, tmp_path, registries):
    runpy.run_path(str(ROOT / "examples/feature_distance.py"))
    stored = json.loads((run_copy / "config.json").read_text())
    stored["config"]["gate"]["score"] = "mahalanobis"
    (run_copy / "config.json").write_text(json.dumps(stored))
    write_images(tmp_path / "new", 2, first_seed=50)
    rows = read_csv(mcua_jax.evaluate(run_copy, tmp_path / "new").folder / "predictions.csv")
    noise = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    *familiar, strange = (one.uncertainty for one in mcua_jax.predict(run_copy, [tmp_path / "new", noise]).values())
    assert familiar == pytest.approx([float(row["uncertainty"]) for row in rows]) and strange > 3 * max(familiar)


def test_a_feature_score_is_fitted_on_the_folds_own_features_of_its_training_images(run_copy, manifest, registries):
    calls = []

    def fit(training, labels):
        calls.append((training, labels))
        return lambda features: np.abs(features[:, 0])

    SCORES["first"] = FeatureScore(fit)
    rows = read_csv(mcua_jax.evaluate(run_copy, score="first", combiner="stacking").folder / "predictions.csv")
    images, model = Run.open(run_copy).images(), mcua_jax.load(run_copy, fold=1)
    features = model.embed(model.params, model.prepare(manifest.parent / path for path in images.paths))["tiny"].mean(1)
    held_out = images.folds == 1
    np.testing.assert_allclose(calls[1][0], features[~held_out], atol=1e-4)
    assert len(calls) == 3 and (calls[1][1] == images.labels[~held_out]).all()
    uncertainty = np.array([float(row["uncertainty"]) for row in rows])
    np.testing.assert_allclose(uncertainty[held_out], np.abs(features[held_out, 0]), atol=1e-4)


def test_gates_on_logits_from_elsewhere():
    names = runpy.run_path(str(ROOT / "examples/own_logits.py"))
    assert names["accuracy"] > 0.9 and names["referred"] == pytest.approx(0.1, abs=0.02)
