"""Products, convolutions and sums in the forms that XLA runs well on a CPU. `ops.py` chooses when to use them.

XLA uses a CPU's bfloat16 instructions only for a matrix product with a float32 result. Its convolutions do not, and
their gradients can be a hundred times slower inside a loop. So everything here is such a product, or a call to oneDNN.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mcua_jax.kernels import onednn
from mcua_jax.kernels.derivatives import as_bits, without_derivative
from mcua_jax.kernels.shapes import Kernel, Maps, Sums

_STRIP = 4096


def _product(subscripts: str, left: Array, right: Array, result_type: DTypeLike = jnp.float32) -> Array:
    if onednn.serves(left.dtype):
        return onednn.product(subscripts, left, right, result_type)
    einsum: Callable[..., Array] = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
    if left.dtype == jnp.bfloat16:
        # XLA has no bfloat16 kernel for some of the shapes that `vmap` would make.
        einsum = without_derivative(jax.custom_batching.sequential_vmap(einsum))
    return einsum(left, right).astype(result_type)


def contract(subscripts: str, left: Array, right: Array, result_type: DTypeLike) -> Array:
    """An `einsum` of matrices, with any batch axes first."""
    first, second, result = subscripts.replace("->", ",").split(",")

    @jax.custom_gradient
    def product(left: Array, right: Array) -> tuple[Array, Callable]:
        def backward(gradient: Array) -> tuple[Array, Array]:
            gradient = gradient.astype(left.dtype)
            return (
                _product(f"{result},{second}->{first}", gradient, right, left.dtype),
                _product(f"{first},{result}->{second}", left, gradient, left.dtype),
            )

        return _product(subscripts, left, right, result_type), backward

    return product(left, right)


def _channel_sums(term: Callable[..., Array], *arrays: Array) -> Float[Array, " channel"]:
    """Sums `term` of bfloat16 arrays in float32. A plain sum would write out every term; this writes an eighth."""
    channels = arrays[0].shape[-1]
    stacks = [as_bits(x).reshape(math.gcd(x.size // channels, 8), -1, channels) for x in arrays]
    terms = [term(*map(_widen_bits, parts)) for parts in zip(*stacks, strict=True)]
    rows = functools.reduce(jnp.add, terms)
    ones = jax.lax.optimization_barrier(jnp.ones((2, len(rows))))
    return (ones @ rows)[0]


def _widen_bits(bits: Array) -> Array:
    """From bfloat16's bits to float32, by hand, because XLA would share one widened copy between two sums."""
    return (bits.astype(jnp.uint32) << 16).view(jnp.float32)


@jax.custom_gradient
def sums(x: Maps) -> tuple[Sums, Callable]:
    result = jnp.stack([_channel_sums(lambda x: x, x), _channel_sums(jnp.square, x)])
    return result, lambda gradient: (gradient[0] + 2 * gradient[1] * x).astype(x.dtype)


def rescale(plain: Callable[..., Array], relu: bool, *operands: Array) -> Array:
    """`plain(scale, shift, x, *residual)`, which is `x * scale + shift + residual` and perhaps a ReLU."""

    @jax.custom_gradient
    def function(scale: Array, shift: Array, x: Array, *residual: Array) -> tuple[Array, Callable]:
        def passed(gradient: Array, *maps: Array) -> Array:
            return jnp.where(plain(scale, shift, *maps) > 0, gradient, 0) if relu else gradient

        def backward(gradient: Array) -> tuple[Array, ...]:
            of_scale = _channel_sums(lambda *parts: passed(*parts) * parts[1], gradient, x, *residual)
            of_sum = passed(gradient, x, *residual)
            of_shift = _channel_sums(passed, gradient, x, *residual)
            of_x = (of_sum * scale).astype(x.dtype)
            return of_scale, of_shift, of_x, *[of_sum] * len(residual)

        return plain(scale, shift, x, *residual), backward

    return function(*operands)


def _layout(x: Maps) -> tuple[int, int, int]:
    """The length of a padded row, the number of strips, and their length."""
    batch, height, width, _ = x.shape
    pixels = batch * (height + 1) * (width + 1)
    strips = math.ceil(pixels / _STRIP)
    return width + 1, strips, math.ceil(pixels / strips)


def _line(x: Maps) -> Array:
    """The pixels in one line, with zeros after each row and image, so that each of a 3x3 kernel's taps is a shift.

    Pixel `p` is at `p + row + 1`, and its taps start at `p`.
    """
    row, strips, length = _layout(x)
    line = jnp.pad(as_bits(x), ((0, 0), (0, 1), (0, 1), (0, 0))).reshape(-1, x.shape[-1])
    return jnp.pad(line, ((row + 1, strips * length - len(line) + row + 1), (0, 0)))


def _side_by_side(line: Array, starts: list[Array], length: int, dtype: jnp.dtype) -> Array:
    return jnp.concatenate([jax.lax.dynamic_slice_in_dim(line, start, length) for start in starts], -1).view(dtype)


def _by_strips(x: Maps, kernel: Kernel) -> Maps:
    """A 3x3 convolution, over strips of pixels that stay in the cache."""
    if onednn.serves(x.dtype):
        return onednn.convolve(x, kernel, 1, 1)
    row, strips, length = _layout(x)
    line = _line(x)
    batch, height, width, inputs = x.shape
    outputs = kernel.shape[-1]
    matrix = kernel.swapaxes(1, 2).reshape(3 * inputs, 3 * outputs)

    def strip(start: Array) -> Array:
        # The three rows join the product's inner axis; the three columns come out side by side, and are added.
        rows = _side_by_side(line, [start + down * row for down in range(3)], length + 2, x.dtype)
        columns = jnp.split(_product("pi,io->po", rows, matrix), 3, -1)
        return as_bits((columns[0][:-2] + columns[1][1:-1] + columns[2][2:]).astype(x.dtype))

    pixels = jax.lax.map(strip, jnp.arange(strips) * length).reshape(-1, outputs)
    padded = pixels[: batch * (height + 1) * row].reshape(batch, -1, row, outputs)
    return padded[:, :height, :width].view(x.dtype)


def _backward(saved: tuple[Maps, Kernel], gradient: Maps) -> tuple[Maps, Kernel]:
    x, kernel = saved
    row, strips, length = _layout(x)
    line = _line(x)
    gradient_line = _line(gradient)
    inputs, outputs = kernel.shape[2:]

    def add_strip(total: Array, start: Array) -> tuple[Array, None]:
        rows = _side_by_side(line, [start + down * row for down in range(3)], length, x.dtype)
        columns = _side_by_side(gradient_line, [start + row + 1 - right for right in range(3)], length, x.dtype)
        return total + _product("pi,po->io", rows, columns), None

    total, _ = jax.lax.scan(add_strip, jnp.zeros((3 * inputs, 3 * outputs)), jnp.arange(strips) * length)
    kernel_gradient = total.reshape(3, inputs, 3, outputs).swapaxes(1, 2).astype(kernel.dtype)
    return _by_strips(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), kernel_gradient


convolve_3x3 = jax.custom_vjp(_by_strips)
convolve_3x3.defvjp(lambda x, kernel: (_by_strips(x, kernel), (x, kernel)), _backward)
