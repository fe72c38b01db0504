"""Adding samplers to runs, and parts from a user's file."""

import json
import runpy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import TINY_FLAGS, contents, held_out_logits, tiny

import mcua_jax
from mcua_jax import UserError, sample, train
from mcua_jax.bayes.samplers import SAMPLERS, Draws
from mcua_jax.cli.main import main
from mcua_jax.data.sources import open_source
from mcua_jax.models import CONTEXT_NETWORKS, Standardise, per_member
from mcua_jax.run import Run
from mcua_jax.training.optimiser import OPTIMISERS
from mcua_jax.uncertainty.scores import to_probabilities

pytestmark = pytest.mark.usefixtures("registries")
PLUGIN = """
import jax
from mcua_jax.bayes.samplers import SAMPLERS, Draws
from mcua_jax.models import LOSSES

LOSSES["mine"] = LOSSES["cross_entropy"]

@SAMPLERS.register("noisy")
def noisy(trained, count, key, *, std: float = 1):
    bias = trained.params["head"]["last"]["bias"]
    drawn = bias + {factor} * std * jax.random.normal(key, (count, *bias.shape))
    return Draws({{"head": {{"last": {{"{name}": drawn}}}}}})
"""


def plugin(folder, factor="1", name="bias"):
    (file := folder / "plugin.py").write_text(PLUGIN.format(factor=factor, name=name))
    runpy.run_path(str(file))
    return file


def test_a_sampler_added_later_equals_one_drawn_in_training_and_the_rest_stays(trained, run_copy, manifest, tmp_path):
    with pytest.raises(UserError, match="--data"):
        sample(run_copy, "swag")
    dataset = open_source(manifest)
    with pytest.raises(UserError, match=r"lacks 1 of the run's images.*sparse/0\.png"):
        sample(run_copy, "swag", data=replace(dataset, examples=dataset.examples[1:]))
    result = sample(run_copy, "swag", {"spacing": 2}, replace(dataset, examples=dataset.examples[::-1]))
    assert result.metrics["rules"][-1]["sampler"] == "swag" and not (run_copy / "in_progress").exists()
    np.testing.assert_array_equal(held_out_logits(run_copy), held_out_logits(trained))
    train(tiny(gate__samplers="mc_dropout,swag", samplers__swag__spacing=2), manifest, tmp_path / "both")
    np.testing.assert_array_equal(held_out_logits(run_copy, "swag"), held_out_logits(tmp_path / "both", "swag"))
    train(tiny(gate__samplers="mc_dropout,deterministic"), manifest, run_copy)
    assert Run.open(run_copy).config.gate.samplers == ("mc_dropout", "swag", "deterministic")


def test_other_settings_or_an_edited_file_draw_again_and_nothing_else_does(run_copy, manifest, tmp_path, capsys):
    def spread(*flags, factor="1"):
        file = plugin(tmp_path, factor)
        assert main(["sample", f"--workdir={run_copy}", "--sampler=noisy", f"--plugin={file}", *flags]) == 0
        return held_out_logits(run_copy, "noisy").std(2).mean()

    first = spread(f"--data={manifest}")
    assert spread() == first and "already has" in capsys.readouterr().err
    assert spread(f"--data={manifest}", "--config.samplers.noisy.std=2") == pytest.approx(2 * first, rel=1e-4)
    assert spread(f"--data={manifest}", "--config.samplers.noisy.std=2", factor="3") == pytest.approx(
        6 * first, rel=1e-4
    )
    assert main(["eval", f"--workdir={run_copy}", f"--plugin={plugin(tmp_path)}"]) == 0
    assert "plugin.py has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"name": "bais"}, r"noisy drew params\.head\.last\.bais"),
        ({"factor": "float('nan')"}, "noisy .* not finite"),
        ({"factor": "(1 / 0)"}, r"noisy failed at .*plugin\.py, line 11, with ZeroDivisionError"),
    ],
)
def test_a_sampler_that_fails_is_named_and_leaves_the_run_as_it_was(fault, message, run_copy, manifest, tmp_path):
    plugin(tmp_path, **fault)
    before = contents(run_copy)
    with pytest.raises(UserError, match=message):
        sample(run_copy, "noisy", data=manifest)
    assert contents(run_copy) == before


def test_a_second_sampler_that_fails_costs_the_run_only_itself(trained, manifest, tmp_path, capsys):
    run, file = tmp_path / "run", plugin(tmp_path, "float('nan')")
    command = ["train", *TINY_FLAGS, "--config.gate.samplers=mc_dropout,noisy", f"--plugin={file}"]
    command += [f"--data={manifest}", f"--workdir={run}"]
    assert main(command) == 0 and "The run has no noisy" in capsys.readouterr().err
    assert (run / "report.html").exists() and Run.open(run).config.gate.samplers == ("mc_dropout",)
    np.testing.assert_array_equal(held_out_logits(run), held_out_logits(trained))
    plugin(tmp_path)
    assert main(command) == 0 and held_out_logits(run, "noisy").std(2).min() > 0


def test_a_deciding_sampler_without_spread_stops_the_run_until_it_is_mended_and_then_may_not_change(manifest, tmp_path):
    config, run = tiny(gate__samplers="noisy"), tmp_path / "run"
    plugin(tmp_path, "0")
    with pytest.raises(UserError, match="samples of noisy are all alike"):
        train(config, manifest, run)
    plugin(tmp_path)
    train(config, manifest, run)
    plugin(tmp_path, "2")
    with pytest.raises(UserError, match=r"plugin\.py has changed .* sampler noisy"):
        train(config, manifest, run)
    with pytest.raises(UserError, match="decides this run's predictions"):
        sample(run, "noisy", data=manifest)


def test_a_run_is_not_continued_with_an_edited_loss(run_copy, manifest, tmp_path):
    stored = json.loads((run_copy / "config.json").read_text())
    stored["config"]["context"]["loss"], stored["plugins"] = "mine", {"loss mine": "of the earlier text"}
    (run_copy / "config.json").write_text(json.dumps(stored))
    plugin(tmp_path)
    with pytest.raises(UserError, match=r"plugin\.py has changed .* loss mine"):
        train(tiny(context__loss="mine"), manifest, run_copy)


def test_a_plugin_in_place_of_a_built_in_part_is_noticed(run_copy, manifest):
    SAMPLERS["mc_dropout"] = lambda trained, count, key, **settings: Draws()
    with pytest.raises(UserError, match=r"test_sample\.py has changed .* sampler mc_dropout"):
        train(tiny(), manifest, run_copy)


@pytest.mark.slow
def test_a_fold_that_drew_an_earlier_version_of_a_sampler_draws_again(manifest, tmp_path):
    config = tiny(gate__samplers="noisy")
    plugin(tmp_path)
    train(config, manifest, tmp_path / "run", fold=0)
    plugin(tmp_path, "10")
    train(config, manifest, tmp_path / "run")
    spread = held_out_logits(tmp_path / "run", "noisy").std(2).mean((1, 2))
    assert spread.min() > 5


@pytest.mark.slow
def test_an_optimiser_is_tried_before_training_and_may_hold_a_key(manifest, tmp_path):
    OPTIMISERS["mine"] = optax.lion
    with pytest.raises(UserError, match=r"(?s)optimiser mine fails.*learning_rate, settings"):
        train(tiny(context__optimiser="mine"), manifest, tmp_path)
    OPTIMISERS["mine"] = lambda learning_rate, settings: optax.noisy_sgd(learning_rate, key=jax.random.key(0))
    train(tiny(context__optimiser="mine"), manifest, tmp_path, fold=0)
    assert (tmp_path / "checkpoints/tiny/fold0/optimiser0").exists()


def test_a_sampler_gets_the_loss_and_the_batches_of_training(manifest, tmp_path):
    dataset, found = open_source(manifest), []

    @SAMPLERS.register("spy")
    def spy(trained, count, key):
        batches = list(trained.batches())
        features, labels, weights = batch = next(trained.batches(key))
        logits = trained.graph.bind(trained.variables)(features, key)
        targets = 0.8 * np.eye(3)[labels] + 0.2 / 3
        expected = -(weights * np.einsum("imc,ic->i", np.log(to_probabilities(np.asarray(logits))), targets)).mean()
        all_labels, all_weights = (np.concatenate([one[n] for one in batches]) for n in (1, 2))
        found.append((trained.loss({}, batch, key), expected, np.bincount(all_labels, all_weights), trained.images))
        return Draws()

    config = tiny(gate__samplers="mc_dropout,spy", context__label_smoothing=0.2)
    train(config, replace(dataset, examples=dataset.examples[6:]), tmp_path, fold=0)
    ((loss, expected, class_totals, images),) = found
    assert images == 20 and loss == pytest.approx(expected, rel=1e-4) and class_totals == pytest.approx([20] * 3)


def variational_newton(learning_rate, settings, examples=1000, decay=0.01):
    """In the manner of IVON: gradients at a random point, and a Hessian estimate that gives the posterior's width."""

    def update(grads, hessian, params, *, value_fn, key, **unused):
        std = jax.tree.map(lambda h: (examples * (h + decay)) ** -0.5, hessian)
        noise = optax.tree.random_like(key, params)
        grads = jax.grad(value_fn)(jax.tree.map(lambda p, s, n: p + s * n, params, std, noise))
        hessian = jax.tree.map(lambda h, g, s, n: jnp.abs(0.999 * h + 0.001 * g * n / s), hessian, grads, std, noise)
        return jax.tree.map(lambda g, h: -learning_rate * g / (h + decay), grads, hessian), hessian

    return optax.GradientTransformationExtraArgs(lambda params: optax.tree.full_like(params, 3.0), update)


class RandomFeatures(nnx.Module):
    """In the manner of SNGP: a spectrally normalised layer under fixed random features."""

    def __init__(self, member, spec, settings, rngs):
        self.standardise = Standardise(spec.features)
        self.hidden = nnx.SpectralNorm(nnx.Linear(spec.features, 16, rngs=rngs), rngs=rngs)
        self.frequencies = nnx.Variable(jax.random.normal(rngs.params(), (16, 64)))
        self.last = nnx.Linear(64, spec.classes, rngs=rngs)

    def embed(self, features):
        return jnp.sin(self.hidden(self.standardise(features.pooled).mean(1)) @ self.frequencies[...] / 8)

    def __call__(self, features):
        return self.last(self.embed(features))


@pytest.mark.slow
def test_an_ivon_like_optimiser_and_an_sngp_like_head_can_be_plugged_in(manifest, tmp_path):
    @SAMPLERS.register("from_optimiser")
    def from_optimiser(trained, count, key):
        (hessian,) = trained.opt_state()
        assert all(np.ptp(h) > 0 for h in jax.tree.leaves(hessian))
        noise = jax.vmap(optax.tree.random_like, (0, None))(jax.random.split(key, count), trained.params)
        return Draws(jax.tree.map(lambda p, h, n: p + n / np.sqrt(1000 * (h + 0.01)), trained.params, hessian, noise))

    @SAMPLERS.register("gaussian_process")
    def gaussian_process(trained, count, key):
        network = trained.graph.bind(trained.variables).network
        inputs = np.concatenate([network.embed(batch.features) for batch in trained.batches()])
        scale = np.linalg.cholesky(np.linalg.inv(np.eye(64) + inputs.T @ inputs))
        kernel = trained.params["network"]["last"]["kernel"]
        return Draws({"network": {"last": {"kernel": kernel + scale @ jax.random.normal(key, (count, 64, 3))}}})

    OPTIMISERS["newton"], CONTEXT_NETWORKS["random_features"] = variational_newton, per_member(RandomFeatures)
    changes = {"optimiser": "newton", "network": "random_features", "steps": 400, "learning_rate": 0.03}
    changes = {f"context.{name}": value for name, value in changes.items()} | {"branches.members": [{"name": "whole"}]}
    result = train(
        tiny(gate__samplers="gaussian_process,from_optimiser,sgld", samplers__sgld__steps=3, **changes),
        manifest,
        tmp_path,
    )
    assert not result.failed_samplers and min(row["accuracy"] for row in result.metrics["rules"]) > 0.5
    assert mcua_jax.load(tmp_path, sampler="from_optimiser").params["tiny"]["networks"][0]["network"]["last"][
        "bias"
    ].shape == (6, 3)
