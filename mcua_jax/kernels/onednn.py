"""Calls into the oneDNN library inside jaxlib, whose bfloat16 kernels are two to four times as fast as XLA's own.

XLA offers them only behind an experimental flag, not in every release, and without a fused ReLU. So we write the calls
that its rewriter would. Their form is XLA's own and not a promise, so they run only after they pass a self-check.

XLA cannot store a program that makes them, and they are slow to start. So only a long job uses them.
"""

import functools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.kernels import hardware
from mcua_jax.kernels.shapes import Kernel, Maps

# DINOv2-small gains least of our backbones, and wins back its compilation after about this many patches of 224x224.
LONG_JOB_PIXELS = 1000 * 224**2
_CACHE_SETTING = "jax_persistent_cache_min_compile_time_secs"
_TOLERANCE = 0.02
# Part of the key of `jit`'s own cache, so that a program traced for a long job never serves a short one.
_in_long_job = jax.make_user_context(False)


class Epilogue(NamedTuple):
    """What is added to a result, and the activation after that: `RELU` or `GELU_ERF`."""

    bias: Float[Array, " outputs"] | None = None
    residual: Array | None = None
    activation: str | None = None


_NOTHING = Epilogue()


def serves(dtype: DTypeLike) -> bool:
    return dtype == jnp.bfloat16 and _in_long_job.value


@contextmanager
def for_job(pixels: float) -> Iterator[None]:
    """Lets the fast forms call oneDNN inside the block, if backbones will read enough pixels to repay it."""
    # XLA cannot divide the calls among devices.
    suits = devices.platform() == "cpu" and jax.device_count() == 1 and hardware.has_fast_bfloat16()
    if pixels < LONG_JOB_PIXELS or not suits or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        yield
        return
    with _programs_unstored(), _in_long_job(passes_self_check(jnp.bfloat16)):
        yield


@contextmanager
def _programs_unstored() -> Iterator[None]:
    """XLA reads wild memory when it stores a program that calls oneDNN."""
    earlier = getattr(jax.config, _CACHE_SETTING)
    jax.config.update(_CACHE_SETTING, math.inf)
    try:
        yield
    finally:
        jax.config.update(_CACHE_SETTING, earlier)


@functools.cache
def passes_self_check(dtype: DTypeLike) -> bool:
    """Whether each kind of call compiles, and gives XLA's own result. A jaxlib built from source may lack them."""
    rng = np.random.default_rng(0)
    shapes = (2, 6, 4, 8), (3, 3, 8, 16), (2, 3, 2, 16)
    x, kernel, residual = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    bias = rng.normal(size=16).astype(np.float32)
    try:
        with _programs_unstored():
            pairs = jax.device_get(jax.jit(_both_ways)(x, kernel, bias, residual))
    except jax.errors.JaxRuntimeError:
        return False
    return all(np.linalg.norm(ours - exact) <= _TOLERANCE * np.linalg.norm(exact) for ours, exact in pairs)


def _both_ways(x: Maps, kernel: Kernel, bias: Array, residual: Maps) -> list[tuple[Array, Array]]:
    """Pairs of oneDNN's result and XLA's, in float32."""

    def widen(array: Array) -> Array:
        return array.astype(jnp.float32)

    layout = "NHWC", "HWIO", "NHWC"
    exact = jax.lax.conv_general_dilated(widen(x), widen(kernel), (2, 2), [(1, 1)] * 2, dimension_numbers=layout)
    pairs = [(convolve(x, kernel, 2, 1, Epilogue(bias, residual, "RELU")), jax.nn.relu(exact + bias + residual))]

    rows, matrix, added = x.reshape(-1, 8)[:12], kernel[0, 0], residual.reshape(12, 16)
    exact = jax.nn.gelu(widen(rows) @ widen(matrix) + bias + added, approximate=False)
    pairs.append((product("ni,io->no", rows, matrix, x.dtype, Epilogue(bias, added, "GELU_ERF")), exact))

    # The transposed and batched forms, which gradients and attention use.
    for subscripts, left, right in (("ni,no->io", rows, added), ("bhqd,bhkd->bhqk", x, x[:, :, :3])):
        exact = jnp.einsum(subscripts, widen(left), widen(right))
        pairs.append((product(subscripts, left, right, jnp.float32), exact))
    return jax.tree.map(widen, pairs)


def _call(target: str, config: dict[str, Any], result: jax.ShapeDtypeStruct, *operands: Array | None) -> Array:
    """JAX raises if a derivative is taken through it."""
    call = jax.ffi.ffi_call(
        f"__onednn${target}",
        result,
        vmap_method="sequential",
        custom_call_api_version=1,
        legacy_backend_config=json.dumps(config),
    )
    return call(*(operand for operand in operands if operand is not None))  # type: ignore[return-value]


def _fusions(epilogue: Epilogue) -> dict[str, list[str]]:
    operands = {"BIAS": epilogue.bias, "BINARY_ADD": epilogue.residual}
    additions = [name for name, operand in operands.items() if operand is not None]
    return {"ops": additions + ([epilogue.activation] if epilogue.activation else [])}


def product(subscripts: str, left: Array, right: Array, result_type: DTypeLike, epilogue: Epilogue = _NOTHING) -> Array:
    """An `einsum` of matrices, with any batch axes first."""
    left_axes, right_axes, result_axes = subscripts.replace("->", ",").split(",")
    if result_axes[-1] in left_axes:
        left, right = right, left
        left_axes, right_axes = right_axes, left_axes
    sizes = dict(zip(left_axes + right_axes, left.shape + right.shape, strict=True))
    result = jax.ShapeDtypeStruct([sizes[axis] for axis in result_axes], result_type)
    config = {
        "transpose_a": left_axes[-1] in result_axes,
        "transpose_b": right_axes[-1] not in result_axes,
        "fusions": _fusions(epilogue),
    }
    bias = None if epilogue.bias is None else epilogue.bias[None]
    return _call("matmul", {"onednn_matmul_config": config}, result, left, right, bias, epilogue.residual)


def convolve(x: Maps, kernel: Kernel, stride: int, padding: int, epilogue: Epilogue = _NOTHING) -> Maps:
    map_axes = {"data": {"batch_dim": 0, "spatial_dims": [1, 2], "feature_dim": 3}}
    kernel_axes = {"spatial_dims": [0, 1], "input_feature_dim": 2, "output_feature_dim": 3, "shape": kernel.shape}
    window = {"pad_left": padding, "pad_right": padding, "strides": stride, "window_dilations": 1}
    config = {
        "dims": 4,
        "feature_groups": 1,
        "input": map_axes,
        "kernel": {"filter": kernel_axes},
        "output": map_axes,
        "window": {name: [size, size] for name, size in window.items()},
        "fusions": _fusions(epilogue),
    }
    sides = [(size + 2 * padding - len(kernel)) // stride + 1 for size in x.shape[1:3]]
    result = jax.ShapeDtypeStruct((len(x), *sides, kernel.shape[-1]), x.dtype)
    return _call("convolution", {"onednn_conv_config": config}, result, x, kernel, epilogue.bias, epilogue.residual)
