"""Matrix products, convolutions and attention, each in the form that is fastest on the platform."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.models import cpu_kernels
from mcua_jax.models.cpu_kernels import Maps


def _is_cpu_bfloat16(x: Array) -> bool:
    return x.dtype == jnp.bfloat16 and devices.platform() == "cpu"


def _precision(x: Array) -> str | None:
    """By default an accelerator rounds float32 operands to 16 or 19 bits."""
    return "highest" if x.dtype == jnp.float32 and devices.platform() != "cpu" else None


def contract(subscripts: str, left: Array, right: Array, result_type: DTypeLike | None = None) -> Array:
    """A two-operand `einsum` in the type of `left`, which is also the result's unless another is named."""
    right, result_type = right.astype(left.dtype), result_type or left.dtype
    if _is_cpu_bfloat16(left):
        return cpu_kernels.contract(subscripts, left, right).astype(result_type)
    return jnp.einsum(subscripts, left, right, precision=_precision(left), preferred_element_type=result_type)


def moments(x: Maps) -> Float[Array, "2 channel"]:
    """Each channel's mean and variance, in one pass."""
    rows = x.reshape(-1, x.shape[-1])
    if _is_cpu_bfloat16(x):
        mean, mean_square = cpu_kernels.sums_and_squares(rows) / len(rows)
    else:
        mean, mean_square = rows.mean(0, jnp.float32), jnp.square(rows.astype(jnp.float32)).mean(0)
    return jnp.stack([mean, jnp.maximum(mean_square - mean**2, 0)])


def scale_and_shift(x: Array, scale: Float[Array, " channel"], shift: Float[Array, " channel"]) -> Array:
    return cpu_kernels.scale_and_shift(x, scale, shift) if _is_cpu_bfloat16(x) else (x * scale + shift).astype(x.dtype)


def add_bias(x: Array, bias: Float[Array, " channel"]) -> Array:
    return scale_and_shift(x, jnp.ones_like(bias), bias) if _is_cpu_bfloat16(x) else x + bias.astype(x.dtype)


def matmul(x: Float[Array, "*batch inputs"], weight: Float[Array, "inputs outputs"]) -> Float[Array, "*batch outputs"]:
    return contract("ni,io->no", x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)


def convolve(x: Maps, kernel: Float[Array, "side side inputs outputs"], stride: int, padding: int) -> Maps:
    """Padding is explicit, because `SAME` pads a strided convolution on other sides than PyTorch does."""
    side = kernel.shape[0]
    if side == 1:
        return matmul(x[:, ::stride, ::stride], kernel[0, 0])
    if side == stride and not padding:
        squares = tiles(x, side)
        return matmul(squares.reshape(*squares.shape[:3], -1), kernel.reshape(-1, kernel.shape[-1]))
    if devices.platform() == "cpu":
        return cpu_kernels.convolve(x, kernel.astype(x.dtype), stride, padding)
    pads = [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride, stride),
        pads,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=_precision(x),
    )


def tiles(x: Maps, side: int) -> Float[Array, "batch rows columns side side channel"]:
    """Squares that do not overlap. An odd row or column at the end is lost."""
    batch, height, width, channels = x.shape
    rows, columns = height // side, width // side
    return x[:, : rows * side, : columns * side].reshape(batch, rows, side, columns, side, channels).swapaxes(2, 3)


def max_pool(x: Maps) -> Maps:
    """3x3 with stride 2."""
    pads = (0, 0), (1, 1), (1, 1), (0, 0)
    if devices.platform() == "cpu":
        return cpu_kernels.max_pool(jnp.pad(x, pads, constant_values=-jnp.inf))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)


def attend(qkv: Float[Array, "batch token 3 head size"], frozen: bool) -> Float[Array, "batch token head size"]:
    # cuDNN's backward pass refuses a ViT's odd token count, so it serves frozen blocks alone.
    if frozen and _has_cudnn_attention(qkv):
        return jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), implementation="cudnn")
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
