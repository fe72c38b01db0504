"""Matrix products, convolutions and attention, each in the form that is fastest on the platform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.models import cpu_kernels
from mcua_jax.models.shapes import Kernel, Maps, Sums, Vector

_SMALL_MAP = 8


def _is_cpu_bfloat16(x: Array) -> bool:
    return x.dtype == jnp.bfloat16 and devices.platform() == "cpu"


def _precision(x: Array) -> str | None:
    """By default an accelerator rounds float32 operands to 16 or 19 bits."""
    return "highest" if x.dtype == jnp.float32 and devices.platform() != "cpu" else None


def contract(subscripts: str, left: Array, right: Array, result_type: DTypeLike | None = None) -> Array:
    """A two-operand `einsum` in the type of `left`, which is also the result's unless another is named."""
    right, result_type = right.astype(left.dtype), result_type or left.dtype
    if _is_cpu_bfloat16(left):
        return cpu_kernels.contract(subscripts, left, right, result_type)
    return jnp.einsum(subscripts, left, right, precision=_precision(left), preferred_element_type=result_type)


def sums(x: Maps) -> Sums:
    """Each channel's sum and sum of squares, in one pass."""
    if _is_cpu_bfloat16(x):
        return cpu_kernels.sums(x)
    return jnp.stack([(x.astype(jnp.float32) ** power).sum((0, 1, 2)) for power in (1, 2)])


def rescale(x: Array, scale: Vector, shift: Vector, skip: Array | None = None, rectify: bool = False) -> Array:
    """`x * scale + shift + skip`, and perhaps a ReLU, rounded once."""

    def plain(scale: Vector, shift: Vector, x: Array, *skip: Array) -> Array:
        total = sum(skip, x * scale + shift)
        return (jax.nn.relu(total) if rectify else total).astype(x.dtype)

    operands = (scale, shift, x) if skip is None else (scale, shift, x, skip)
    return cpu_kernels.rescale(plain, rectify, *operands) if _is_cpu_bfloat16(x) else plain(*operands)


def add_bias(x: Array, bias: Vector | None, skip: Array | None = None, rectify: bool = False) -> Array:
    """Then adds `skip` and rectifies, in the form that XLA merges into a GPU library's call."""
    if bias is not None and _is_cpu_bfloat16(x):
        return rescale(x, jnp.ones_like(bias), bias, skip, rectify)
    x = sum((term.astype(x.dtype) for term in (bias, skip) if term is not None), x)
    return jax.nn.relu(x) if rectify else x


def gelu(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * (1 + jax.lax.erf(wide * 0.5**0.5)) / 2).astype(x.dtype)


def matmul(x: Float[Array, "*batch inputs"], weight: Float[Array, "inputs outputs"]) -> Float[Array, "*batch outputs"]:
    if weight.shape[1] == 1 and devices.platform() != "cpu":
        # A sum reads its rows in whichever order they are stored, and a product would sort them first.
        return (x * weight[:, 0].astype(jnp.float32)).sum(-1, keepdims=True).astype(x.dtype)
    return contract("ni,io->no", x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)


def padding_of(kernel: Kernel, stride: int) -> int:
    return 0 if len(kernel) == stride else len(kernel) // 2


def convolve(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """Padding is explicit, because `SAME` pads a strided convolution on other sides than PyTorch does."""
    side, padding = len(kernel), padding_of(kernel, stride)
    if side == 1:
        return matmul(x[:, ::stride, ::stride], kernel[0, 0])
    if side == stride:
        squares = tiles(x, side)
        return matmul(squares.reshape(*squares.shape[:3], -1), kernel.reshape(-1, kernel.shape[-1]))
    on_cpu = devices.platform() == "cpu"
    if on_cpu and (side, stride) == (3, 1):
        return cpu_kernels.convolve_3x3(x, kernel.astype(x.dtype))
    margins = (0, 0), (padding, padding), (padding, padding), (0, 0)
    # With one set of weights for each fold, cuDNN is slow on small maps.
    if on_cpu or max(x.shape[1:3]) <= _SMALL_MAP * stride:
        windows = jnp.pad(x, margins)
        for axis in (2, 1):
            windows = jnp.concatenate(cpu_kernels.shifts(windows, side, stride, axis), -1)
        return matmul(windows, kernel.reshape(-1, kernel.shape[-1]))
    if stride == 2 and x.shape[-1] == 3 and side % 2 and not (x.shape[1] % 2 or x.shape[2] % 2):
        # Three channels are too few for an accelerator, so each square of four pixels becomes one pixel.
        filters = jnp.pad(jnp.moveaxis(kernel, -1, 0), [(0, 0), (0, 1), (0, 1), (0, 0)])
        x, filters = (tiles(jnp.pad(maps, [(0, 0)] * 3 + [(0, 1)]), 2) for maps in (jnp.pad(x, margins), filters))
        x, filters = (maps.reshape(*maps.shape[:3], -1) for maps in (x, filters))
        kernel, stride, padding = jnp.moveaxis(filters, 0, -1), 1, 0
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=_precision(x),
    )


def tiles(x: Maps, side: int) -> Float[Array, "batch rows columns side side channel"]:
    """Squares that do not overlap. An odd row or column at the end is lost."""
    batch, height, width, channels = x.shape
    rows, columns = height // side, width // side
    return x[:, : rows * side, : columns * side].reshape(batch, rows, side, columns, side, channels).swapaxes(2, 3)


def average_pool(x: Maps) -> Maps:
    """2x2 with stride 2."""
    rows, columns = x.shape[1] // 2 * 2, x.shape[2] // 2 * 2
    corners = (
        jax.lax.slice(x, (0, *first, 0), (len(x), rows, columns, x.shape[3]), (1, 2, 2, 1))
        for first in np.ndindex(2, 2)
    )
    return (functools.reduce(jnp.add, (corner.astype(jnp.float32) for corner in corners)) / 4).astype(x.dtype)


def max_pool(x: Maps) -> Maps:
    """3x3 with stride 2."""
    pads = (0, 0), (1, 1), (1, 1), (0, 0)
    if devices.platform() == "cpu":
        return cpu_kernels.max_pool(jnp.pad(x, pads, constant_values=-jnp.inf))
    # XLA would fuse it into a change of layout, which makes it several times as slow.
    return jax.lax.optimization_barrier(
        jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)
    )


def attend(qkv: Float[Array, "batch token 3 head size"], trains: bool) -> Float[Array, "batch token head size"]:
    # Earlier releases cannot map the token counts below over folds.
    if _has_cudnn_attention(qkv) and (not trains or jax.__version_info__ >= devices.HOPPER_JAX):
        # JAX refuses to differentiate cuDNN's attention over an odd count of tokens, so a masked one is added.
        tokens, lengths = qkv.shape[1], None
        if trains and tokens % 2:
            qkv, lengths = jnp.pad(qkv, [(0, 0), (0, 1), (0, 0), (0, 0), (0, 0)]), jnp.full(len(qkv), tokens)
        parts = jnp.unstack(qkv, axis=2)
        return jax.nn.dot_product_attention(*parts, key_value_seq_lengths=lengths, implementation="cudnn")[:, :tokens]
    query, key, value = jnp.unstack(qkv.transpose(2, 0, 3, 1, 4))
    scores = contract("bhqd,bhkd->bhqk", query, key, jnp.float32) * query.shape[-1] ** -0.5
    # Dividing after the product touches a head's few channels, and not every pair of tokens.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    mixed = contract("bhqk,bhkd->bhqd", weights.astype(qkv.dtype), value, jnp.float32) / weights.sum(-1, keepdims=True)
    return mixed.astype(qkv.dtype).swapaxes(1, 2)


def _has_cudnn_attention(qkv: Array) -> bool:
    fits = qkv.dtype == jnp.bfloat16 and qkv.shape[-1] % 8 == 0 and qkv.shape[-1] <= 128
    nvidia = devices.platform() == "gpu" and "NVIDIA" in devices.describe()
    return fits and nvidia and jax.device_count() == 1 and devices.has_fast_bfloat16()
