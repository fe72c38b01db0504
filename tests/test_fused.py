"""Each fused bfloat16 form against the same function in float32.

The Hopper kernels run on such a GPU if there is one, and in `hopper_simulator` if not.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import seeded_variables
from hopper_simulator import simulated

from mcua_jax import devices
from mcua_jax.kernels import accelerate, fused, hardware, onednn, ops
from mcua_jax.kernels.fused import LazyMaps
from mcua_jax.kernels.hopper import tilings
from mcua_jax.models import densenet, resnet, small_cnn
from mcua_jax.models.graph import Graph, Variables
from mcua_jax.models.layers import Block


@pytest.fixture(params=["native", "hopper"])
def backend(request, monkeypatch):
    """Gives a context in which bfloat16 takes the platform's own path, or the Hopper kernels."""
    is_real = request.param == "native" or hardware.is_one_hopper()
    monkeypatch.setattr(hardware, "is_one_hopper", lambda: request.param == "hopper")
    monkeypatch.setattr(fused, "_FUSED_GRADIENT_PIXELS", 0)
    # With few blocks, each takes several tiles even of a small map.
    tiling, walk = tilings.for_convolution, tilings.for_gradient
    monkeypatch.setattr(tilings, "for_convolution", lambda *layer: tiling(*layer)._replace(blocks=3))
    monkeypatch.setattr(tilings, "for_gradient", lambda outputs: walk(outputs)._replace(blocks=9))
    return long_job if is_real else simulated


def long_job():
    """On a CPU with bfloat16 this lets in oneDNN. tests/test_kernels.py has the forms that run without it."""
    return onednn.for_job(math.inf)


def normal(*shape, dtype=jnp.float32, size=1):
    return jnp.asarray(size * np.random.default_rng(shape).normal(size=shape), dtype)


def assert_close(function, operands, backend=long_job, tolerance=0.01):
    widened = jax.tree.map(lambda x: x.astype("f"), operands)
    expected = jax.jit(function)(*widened)
    with backend():
        results = jax.jit(function)(*operands)
    for ours, exact in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.ravel(ours.astype("f") - exact)) <= tolerance * np.linalg.norm(np.ravel(exact))


def with_gradients(function):
    def both(*operands):
        result, backward = jax.vjp(function, *operands)
        return result, backward(jax.tree.map(lambda x: normal(*x.shape, dtype=x.dtype), result))

    return both


def convolution(side, inputs, outputs, normalises=True, shape=(8, 10, 5), spare=0):
    # Scales and shifts that bfloat16 holds exactly, so that the ReLU passes the same values on both sides.
    affine = normal(2, inputs, dtype=jnp.bfloat16).astype("f") if normalises else None
    x = LazyMaps(normal(*shape, inputs + spare, dtype=jnp.bfloat16), affine)
    return x, normal(side, side, inputs, outputs, size=0.05)


@pytest.mark.parametrize(
    ("stride", "operands"),
    [
        (1, convolution(3, 64, 64, shape=(8, 10, 3))),
        (1, convolution(3, 7, 64, normalises=False, shape=(16, 3, 5))),
        (2, convolution(2, 64, 128, shape=(8, 18, 3))),
        pytest.param(1, convolution(3, 128, 128, shape=(16, 9, 7)), marks=pytest.mark.slow),
    ],
)
def test_convolution_with_sums_and_its_gradients(stride, operands, backend):
    assert_close(with_gradients(lambda x, kernel: fused.convolve_with_sums(x, kernel, stride)), operands, backend)


@pytest.mark.parametrize(
    ("stride", "operands"),
    [
        (1, convolution(1, 80, 192, spare=48)),
        (2, convolution(1, 64, 64, normalises=False)),
        (2, convolution(3, 32, 128)),
        (1, convolution(3, 32, 48)),
        (1, convolution(3, 16, 16, shape=(3, 4, 4))),
    ],
)
def test_convolution_with_scaling_residual_and_relu(stride, operands, backend):
    shape = ops.convolve(operands[0].compute(), operands[1], stride).shape
    more = normal(2, shape[-1]), normal(*shape, dtype=jnp.bfloat16)
    assert_close(lambda x, kernel, *more: fused.convolve(x, kernel, stride, *more, True), (*operands, *more), backend)


@pytest.mark.parametrize("batch_statistics", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: densenet.DenseBlock(32, 32, 2, last=False, rngs=rngs),
        lambda rngs: Block(resnet.Bottleneck(32, 32, 1, rngs=rngs)),
        lambda rngs: Block(*small_cnn.stage(32, 64, rngs=rngs)),
    ],
    ids=["dense", "bottleneck", "units"],
)
def test_blocks_and_their_running_statistics(build, batch_statistics, backend):
    """In bfloat16 the fast form runs, and in float32 the reference."""
    reference = Graph.of(build)

    def run(variables, x):
        block = (reference.edited(accelerate) if x.dtype == jnp.bfloat16 else reference).bind(variables)
        block.set_attributes(use_running_average=not batch_statistics)
        return block(x), Variables.of(block).batch_stats

    assert_close(run, (seeded_variables(reference), normal(8, 4, 4, 32, dtype=jnp.bfloat16)), backend, 0.02)


@pytest.mark.parametrize("shared", [None, "maps", "kernel"])
def test_the_kernels_mapped_over_folds_give_each_folds_own_result(shared, backend):
    """Folds share their input in the first trained layer, and their weights in the frozen part."""
    axes = tuple(None if name == shared else 0 for name in ("maps", "kernel"))
    x, kernel = convolution(3, 64, 64, shape=(8, 4, 3))
    if shared != "maps":
        x = jax.tree.map(lambda array: jnp.stack([array, array[::-1]]), x)
    if shared != "kernel":
        kernel = jnp.stack([kernel, -2 * kernel[::-1]])
    layer = with_gradients(lambda x, kernel: fused.convolve_with_sums(x, kernel, 1))
    assert_close(jax.vmap(layer, axes), (x, kernel), backend)


def test_the_hopper_kernels_refuse_a_second_derivative(monkeypatch):
    monkeypatch.setattr(hardware, "is_one_hopper", lambda: True)
    monkeypatch.setattr(fused, "_FUSED_GRADIENT_PIXELS", 0)
    x, kernel = convolution(3, 64, 64, shape=(8, 4, 3))
    gradient = jax.grad(lambda kernel: fused.convolve_with_sums(x, kernel, 1)[1].sum())
    with simulated(), pytest.raises(NotImplementedError, match="reference"):
        jax.grad(lambda kernel: gradient(kernel).sum())(kernel)


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("transform", [lambda function: function, with_gradients])
def test_dense_layer(gelu, transform):
    x, skip = normal(2, 9, 24, dtype=jnp.bfloat16), normal(2, 9, 40, dtype=jnp.bfloat16)
    assert_close(
        transform(lambda *operands: fused.dense(*operands, gelu)), (x, normal(24, 40, size=0.2), normal(40), skip)
    )


@pytest.mark.parametrize("trains", [False, True])
def test_attention_of_several_folds(trains):
    attend = jax.vmap(lambda qkv: ops.attend(qkv, trains))
    assert_close(with_gradients(attend) if trains else attend, [normal(2, 3, 17, 3, 2, 64, dtype=jnp.bfloat16)])


@pytest.mark.parametrize(
    ("shape", "side", "stride"), [((2, 16, 12, 3), 7, 2), ((2, 7, 7, 5), 3, 1), ((2, 9, 20, 5), 3, 2)]
)
def test_an_accelerator_convolves_as_the_cpu_does(shape, side, stride, monkeypatch):
    operands = normal(*shape), normal(side, side, shape[-1], 4)
    results = []
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(devices, "platform", lambda platform=platform: platform)
        results.append(
            jax.tree.leaves(with_gradients(lambda x, k: fused.convolve_with_sums(LazyMaps(x), k, stride))(*operands))
        )
    for on_cpu, on_gpu in zip(*results, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-5 * np.abs(on_cpu).max())


def test_the_kernels_lower_for_an_h100_when_mapped_over_folds(monkeypatch):
    monkeypatch.setattr(hardware, "is_one_hopper", lambda: True)
    monkeypatch.setattr(fused, "_FUSED_GRADIENT_PIXELS", 0)
    folds = jax.tree.map(lambda x: jnp.stack([x, x]), convolution(3, 64, 64))
    step = jax.jit(jax.vmap(with_gradients(lambda x, kernel: fused.convolve_with_sums(x, kernel, 1))))
    h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        program = step.trace(*folds).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("custom_call @mosaic_gpu") == 3
