"""Calls into the oneDNN library inside jaxlib, whose bfloat16 kernels are two to four times as fast as XLA's own.

XLA offers them only behind an experimental flag, not in every release, and without a fused ReLU. So we write the calls
that its rewriter would. Their form is XLA's own and not a promise: `tests/test_fused.py` checks it.
"""

import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mcua_jax import devices


class Finish(NamedTuple):
    """What is added to a result, and the activation after that: `RELU` or `GELU_ERF`."""

    bias: Float[Array, " outputs"] | None = None
    skip: Array | None = None
    activation: str | None = None


NOTHING = Finish()


def serves(x: Array) -> bool:
    return x.dtype == jnp.bfloat16 and devices.suits_onednn() and _is_built_in()


@functools.cache
def _is_built_in() -> bool:
    """A jaxlib built from source may lack it."""
    matrix = jax.ShapeDtypeStruct((8, 8), jnp.bfloat16)
    try:
        jax.jit(lambda x: product("ni,io->no", x, x, x.dtype)).lower(matrix).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _call(target: str, config: dict[str, Any], result: jax.ShapeDtypeStruct, *operands: Array | None) -> Array:
    call = jax.ffi.ffi_call(
        f"__onednn${target}",
        result,
        vmap_method="sequential",
        custom_call_api_version=1,
        legacy_backend_config=json.dumps(config),
    )
    return call(*(operand for operand in operands if operand is not None))  # type: ignore[return-value]


def _fusions(finish: Finish) -> dict[str, list[str]]:
    additions = [name for name, operand in (("BIAS", finish.bias), ("BINARY_ADD", finish.skip)) if operand is not None]
    return {"ops": additions + ([finish.activation] if finish.activation else [])}


def product(subscripts: str, left: Array, right: Array, result_type: DTypeLike, finish: Finish = NOTHING) -> Array:
    """An `einsum` of matrices, with any batch axes first."""
    first, second, result = subscripts.replace("->", ",").split(",")
    if result[-1] in first:
        first, second, left, right = second, first, right, left
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    turned = {"transpose_a": first[-1] in result, "transpose_b": second[-1] not in result}
    shape = jax.ShapeDtypeStruct([sizes[axis] for axis in result], result_type)
    bias = None if finish.bias is None else finish.bias[None]
    config = {"onednn_matmul_config": turned | {"fusions": _fusions(finish)}}
    return _call("matmul", config, shape, left, right, bias, finish.skip)


def convolve(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "side side inputs outputs"],
    stride: int,
    padding: int,
    finish: Finish = NOTHING,
) -> Float[Array, "batch rows columns outputs"]:
    maps = {"data": {"batch_dim": 0, "spatial_dims": [1, 2], "feature_dim": 3}}
    axes = {"spatial_dims": [0, 1], "input_feature_dim": 2, "output_feature_dim": 3, "shape": kernel.shape}
    window = {"pad_left": padding, "pad_right": padding, "strides": stride, "window_dilations": 1}
    config = {"dims": 4, "feature_groups": 1, "input": maps, "kernel": {"filter": axes}, "output": maps}
    config |= {"window": {name: [size, size] for name, size in window.items()}, "fusions": _fusions(finish)}
    sides = [(size + 2 * padding - len(kernel)) // stride + 1 for size in x.shape[1:3]]
    shape = jax.ShapeDtypeStruct((len(x), *sides, kernel.shape[-1]), x.dtype)
    return _call("convolution", {"onednn_conv_config": config}, shape, x, kernel, finish.bias, finish.skip)
