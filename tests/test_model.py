"""`mcua_jax.load` and `mcua_jax.init`, used as a researcher would."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT, held_out_logits, read_csv
from PIL import Image

import mcua_jax
from mcua_jax import UserError
from mcua_jax.data import synthetic

PICTURES = [synthetic.draw(label, 500) for label in range(3)]


@pytest.fixture(scope="module")
def model(trained):
    return mcua_jax.load(trained, fold=1)


@pytest.fixture(scope="module")
def inputs(model):
    return model.prepare(PICTURES)


@pytest.mark.parametrize("kernels", ["reference", "fast"])
def test_a_loaded_fold_gives_its_saved_held_out_logits(kernels, trained, manifest):
    model, rows = mcua_jax.load(trained, fold=1, kernels=kernels), read_csv(trained / "folds.csv")
    in_fold = np.array([row["fold"] == "1" for row in rows])
    inputs = model.prepare(manifest.parent / row["path"] for row in rows if row["fold"] == "1")
    np.testing.assert_allclose(model.apply(model.params, inputs), held_out_logits(trained)[in_fold], atol=1e-4)
    assert model.classes == ("crowded", "glandular", "sparse") and model.members[1] == "tiny/pairs"


def test_paths_pictures_and_arrays_prepare_alike(model, inputs, tmp_path):
    PICTURES[0].save(tmp_path / "a.png")
    mixed = [str(tmp_path / "a.png"), np.asarray(PICTURES[1]), PICTURES[2].convert("RGBA")]
    for images in (mixed, np.stack(PICTURES), jnp.asarray(np.stack(PICTURES))):
        np.testing.assert_array_equal(model.prepare(images)["tiny"], inputs["tiny"])
    for image in (tmp_path / "a.png", Image.open(tmp_path / "a.png"), np.asarray(PICTURES[0])):
        np.testing.assert_array_equal(model.prepare(image)["tiny"], inputs["tiny"][:1])


def test_a_key_gives_fresh_masks_that_are_the_same_for_every_image(model, inputs):
    own, fresh = (model.apply(model.params, inputs, key) for key in (None, jax.random.key(7)))
    assert own.shape == fresh.shape == (3, 4, 6, 3) and np.abs(own - fresh).max() > 1e-3
    assert len(np.unique(fresh[0, 0], axis=0)) == 6
    np.testing.assert_array_equal(model.apply(model.params, inputs, jax.random.key(7)), fresh)
    np.testing.assert_allclose(model.apply(model.params, inputs, jax.random.key(model.config.seed)), own, atol=1e-6)
    one_by_one = jax.vmap(model.apply, (None, 0, None))(model.params, inputs, jax.random.key(7))
    np.testing.assert_allclose(one_by_one, fresh, atol=1e-5)
    by_key = jax.jit(jax.vmap(model.apply, (None, None, 0)))(model.params, inputs, jax.random.split(jax.random.key(0)))
    assert np.abs(by_key[0] - by_key[1]).max() > 1e-3


def test_embed_gives_what_the_patch_head_reads(model, inputs):
    features = jax.jit(model.embed)(model.params, inputs)["tiny"]
    backbone = model.backbone(model.params, "tiny")
    assert features.shape == (3, 6, 32)
    np.testing.assert_allclose(backbone.head(features[:, 4]), backbone(inputs["tiny"][:, 32:, 32:64]), atol=1e-4)


def test_every_parameter_has_a_gradient_and_optax_lowers_a_loss(model, inputs):
    @jax.jit
    @jax.value_and_grad
    def loss_fn(params):
        logits = model.apply(params, inputs).mean((1, 2))
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(3)).mean()

    loss, grads = loss_fn(model.params)
    assert all(np.abs(grad).max() > 0 for grad in jax.tree.leaves(grads))
    optimiser = optax.sgd(1e-3)
    updates, _ = optimiser.update(grads, optimiser.init(model.params))
    assert loss_fn(optax.apply_updates(model.params, updates))[0] < loss


def test_the_hessian_through_the_whole_model_matches_finite_differences(model, inputs):
    own_samples = model.apply(model.params, inputs)
    with jax.enable_x64():
        params, wide = jax.tree.map(lambda x: x.astype(jnp.float64), (model.params, inputs))

        def logits_of(scales):
            scaled = jax.tree.map(lambda x: x * scales[0], params)
            return model.apply(scaled, {"tiny": wide["tiny"] * scales[1:]})

        def loss(scales):
            return jax.nn.logsumexp(logits_of(scales), -1).mean()

        ones, gradient = np.ones(4), jax.jit(jax.grad(loss))
        differences = [(gradient(ones + step) - gradient(ones - step)) / 2e-9 for step in 1e-9 * np.eye(4)]
        np.testing.assert_allclose(jax.jit(jax.hessian(loss))(ones), differences, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(jax.jit(logits_of)(ones), own_samples, atol=1e-4)


def test_parameters_with_a_sample_axis_are_a_posterior(trained, inputs):
    model = mcua_jax.load(trained, fold=1, sampler="deterministic")
    plain = model.apply(model.params, inputs)
    params = jax.tree.map(lambda x: x, model.params)
    last = params["tiny"]["networks"][0]["head"]["last"]
    last["bias"] = last["bias"] + np.arange(5.0)[:, None, None]
    assert plain.shape == (3, 4, 1, 3)
    np.testing.assert_allclose(model.apply(params, inputs), plain + np.arange(5.0)[:, None], atol=1e-5)
    assert model.apply(params, inputs, jax.random.key(0)).shape == (3, 4, 5, 3)


def test_a_fresh_model_depends_on_its_key_and_has_a_loaded_ones_layout(model, inputs):
    first, again, other = (mcua_jax.init(model.config, 3, (96, 64), jax.random.key(seed)) for seed in (0, 0, 1))
    assert jax.tree.map(np.shape, first.params) == jax.tree.map(np.shape, model.params)
    logits = [fresh.apply(fresh.params, inputs) for fresh in (first, again, other)]
    assert logits[0].shape == (3, 4, 6, 3) and (logits[0] == logits[1]).all() and (logits[0] != logits[2]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, model: mcua_jax.load(run, fold=3), "no fold 3.*0 to 2"),
        (lambda run, model: mcua_jax.load(run, fold=-1), "no fold -1"),
        (lambda run, model: mcua_jax.load(run, sampler="swag"), "mc_dropout, deterministic"),
        (lambda run, model: mcua_jax.load(run, kernels="plain"), "'fast' or 'reference'"),
        (lambda run, model: mcua_jax.init("demo", 1), "at least 2"),
        (lambda run, model: model.prepare([]), "no images"),
        (lambda run, model: model.prepare(["absent.png"]), r"absent\.png: No such file"),
        (lambda run, model: model.apply(model.params, np.stack(PICTURES)), r"model\.prepare"),
        (lambda run, model: model.apply(model.params, {"tiny": np.stack(PICTURES)}), "float array"),
        (lambda run, model: model.embed(model.params, {"tiny": np.zeros((1, 32, 32, 3))}), "64, 96, 3"),
    ],
)
def test_a_mistake_is_named(call, message, trained, model):
    with pytest.raises(UserError, match=message):
        call(trained, model)


UNTOUCHED = """
import ctypes, os, sys, warnings
import jax, numpy as np, orbax.checkpoint, flax.nnx
from PIL import Image, ImageFile, TiffImagePlugin

def settings():
    modules = Image, ImageFile, TiffImagePlugin
    pillow = [[item for item in vars(m).items() if isinstance(item[1], int) and item[0].isupper()] for m in modules]
    filters = [item for item in warnings.filters if item[2] is Image.DecompressionBombWarning]
    return dict(jax.config.values), pillow, filters, dict(os.environ)

def load_library(name, *arguments, load=ctypes.CDLL, **options):
    assert name is not None, "the allocator is being tuned"
    return load(name, *arguments, **options)

device = jax.devices()[1]
before, ctypes.CDLL = settings(), load_library
import mcua_jax
model = mcua_jax.load(sys.argv[1])
pixels = np.zeros((3, 64, 96, 3), np.uint8)
inputs = jax.device_put(model.prepare(pixels), device)
params = jax.device_put(model.params, device)
results = model.apply(model.params, inputs), jax.jit(model.apply)(params, inputs), model.embed(params, inputs)["tiny"]
assert all(result.devices() == {device} for result in results)

sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("mine",)), jax.P("mine"))
divided = jax.jit(model.apply)(model.params, jax.device_put(model.prepare(pixels[:2]), sharding))
assert len(divided.devices()) == 2 and np.allclose(divided, results[0][:2], atol=1e-4)
mcua_jax.predict(sys.argv[1], pixels)
assert settings() == before
"""


def test_the_library_runs_on_the_callers_devices_and_changes_no_setting(trained):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", UNTOUCHED, trained]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


TUNED_FIRST = """
import sys, jax
from jax._src import xla_bridge
from mcua_jax.cli.main import main

def start(*arguments):
    now = jax.config.values
    sys.exit(f"cache {bool(now['jax_compilation_cache_dir'])}, async {now['jax_cpu_enable_async_dispatch']}")

xla_bridge._init_backend = start
main(sys.argv[1:])
"""


@pytest.mark.parametrize("flags", [["--data=synthetic"], ["--config=demo"]])
def test_the_command_line_tunes_the_process_before_the_backend_starts(flags, tmp_path):
    command = [sys.executable, "-c", TUNED_FIRST, "train", *flags, f"--workdir={tmp_path}"]
    assert "cache True, async False" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
