"""Matrix products, convolutions and attention, each in the form that is fastest on the platform."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.models.cpu_convolution import convolve_3x3

Maps = Float[Array, "batch height width channel"]


def _is_cpu_bfloat16(x: Array) -> bool:
    return x.dtype == jnp.bfloat16 and devices.platform() == "cpu"


def _product(subscripts: str, left: Array, right: Array) -> Array:
    # XLA reaches a CPU's bfloat16 instructions only when the result is float32.
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def contract(subscripts: str, left: Array, right: Array, result_type: DTypeLike | None = None) -> Array:
    """A two-operand `einsum` in the type of `left`, which is also the result's unless another is named."""
    right, result_type = right.astype(left.dtype), result_type or left.dtype
    if not _is_cpu_bfloat16(left):
        return jnp.einsum(subscripts, left, right, preferred_element_type=result_type)
    first, second, result = subscripts.replace("->", ",").split(",")

    @jax.custom_gradient
    def product(left: Array, right: Array) -> tuple[Array, object]:
        def backward(gradient: Array) -> tuple[Array, Array]:
            gradient = gradient.astype(left.dtype)
            return (
                _product(f"{result},{second}->{first}", gradient, right).astype(left.dtype),
                _product(f"{first},{result}->{second}", left, gradient).astype(left.dtype),
            )

        return _product(subscripts, left, right).astype(result_type), backward

    return product(left, right)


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
    if (side, stride, padding) == (3, 1, 1) and _is_cpu_bfloat16(x):
        return convolve_3x3(x, kernel.astype(x.dtype))
    pads = [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride, stride), pads, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def tiles(x: Maps, side: int) -> Float[Array, "batch rows columns side side channel"]:
    """Squares that do not overlap. An odd row or column at the end is lost."""
    batch, height, width, channels = x.shape
    rows, columns = height // side, width // side
    return x[:, : rows * side, : columns * side].reshape(batch, rows, side, columns, side, channels).swapaxes(2, 3)


def max_pool(x: Maps) -> Maps:
    """3x3 with stride 2."""
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))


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
