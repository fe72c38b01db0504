"""A 3x3 convolution for CPUs, as matrix products over strips of pixels that stay in the cache.

XLA's own CPU convolution does not use bfloat16 instructions, and its kernel gradient is slow in any type.
With the pixels in one line, and a zero after each row and a row of zeros after each image, every tap is a shift.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Maps = Float[Array, "batch height width channel"]
Kernel = Float[Array, "3 3 inputs outputs"]
_STRIP = 4096


def _bits(x: Array) -> Array:
    """XLA would widen bfloat16 to float32 and back just to move it."""
    return x.view(f"uint{8 * x.dtype.itemsize}")


def _layout(x: Maps) -> tuple[int, int, int]:
    """The length of a padded row, the number of strips, and their length."""
    batch, height, width, _ = x.shape
    pixels = batch * (height + 1) * (width + 1)
    strips = math.ceil(pixels / _STRIP)
    return width + 1, strips, math.ceil(pixels / strips)


def _line(x: Maps) -> Array:
    """Pixel `p` is at `p + row + 1`, so that its taps start at `p`."""
    row, strips, length = _layout(x)
    line = jnp.pad(_bits(x), ((0, 0), (0, 1), (0, 1), (0, 0))).reshape(-1, x.shape[-1])
    return jnp.pad(line, ((row + 1, strips * length - len(line) + row + 1), (0, 0)))


def _side_by_side(line: Array, starts: list[Array], length: int, dtype: jnp.dtype) -> Array:
    return jnp.concatenate([jax.lax.dynamic_slice_in_dim(line, start, length) for start in starts], -1).view(dtype)


def _convolve(x: Maps, kernel: Kernel) -> Maps:
    (row, strips, length), line = _layout(x), _line(x)
    (batch, height, width, inputs), outputs = x.shape, kernel.shape[-1]
    matrix = kernel.swapaxes(1, 2).reshape(3 * inputs, 3 * outputs)

    def strip(start: Array) -> Array:
        # The three rows join the product's inner axis; the three columns come out side by side, and are added.
        rows = _side_by_side(line, [start + down * row for down in range(3)], length + 2, x.dtype)
        columns = jnp.split(jnp.dot(rows, matrix, preferred_element_type=jnp.float32), 3, -1)
        return _bits((columns[0][:-2] + columns[1][1:-1] + columns[2][2:]).astype(x.dtype))

    result = jax.lax.map(strip, jnp.arange(strips) * length).reshape(-1, outputs)
    return result[: batch * (height + 1) * row].reshape(batch, -1, row, outputs)[:, :height, :width].view(x.dtype)


def _backward(saved: tuple[Maps, Kernel], gradient: Maps) -> tuple[Maps, Kernel]:
    x, kernel = saved
    (row, strips, length), line, gradient_line = _layout(x), _line(x), _line(gradient)
    inputs, outputs = kernel.shape[2:]

    def add_strip(total: Array, start: Array) -> tuple[Array, None]:
        rows = _side_by_side(line, [start + down * row for down in range(3)], length, x.dtype)
        columns = _side_by_side(gradient_line, [start + row + 1 - right for right in range(3)], length, x.dtype)
        return total + jnp.einsum("pi,po->io", rows, columns, preferred_element_type=jnp.float32), None

    total, _ = jax.lax.scan(add_strip, jnp.zeros((3 * inputs, 3 * outputs)), jnp.arange(strips) * length)
    kernel_gradient = total.reshape(3, inputs, 3, outputs).swapaxes(1, 2).astype(kernel.dtype)
    return _convolve(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), kernel_gradient


convolve_3x3 = jax.custom_vjp(_convolve)
convolve_3x3.defvjp(lambda x, kernel: (_convolve(x, kernel), (x, kernel)), _backward)
