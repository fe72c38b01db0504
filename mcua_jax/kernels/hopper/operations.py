"""The kernels behind ordinary array shapes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcua_jax.kernels.derivatives import without_derivative
from mcua_jax.kernels.hopper import convolution, tilings
from mcua_jax.kernels.hopper.convolution import Finish, Operands
from mcua_jax.kernels.hopper.kernel_gradient import kernel_gradient
from mcua_jax.kernels.hopper.strips import to_lines, to_maps
from mcua_jax.kernels.hopper.tilings import FEWEST_INPUTS, FEWEST_OUTPUTS, Tiling
from mcua_jax.kernels.shapes import Affine, Kernel, Maps, Sums

Input = tuple[Maps, Affine | None]


def _widened(x: Array, axis: int, channels: int) -> Array:
    return jnp.pad(x, [(0, max(channels - size, 0) * (n == axis % x.ndim)) for n, size in enumerate(x.shape)])


def _run(
    x: Input,
    kernel: Float[Array, "*place side side inputs outputs"],
    stride: int,
    finish: Finish,
    after: Affine | None = None,
    beside: Maps | None = None,
    spread: int = 1,
) -> tuple[Any, Any]:
    """The result and the sums, where `finish` gives them. With `beside`, the result has its shape."""
    maps, before = x
    side, _, inputs, outputs = kernel.shape[-4:]
    has_spare_channels = inputs < maps.shape[-1]
    if side == 1:
        maps = maps[:, ::stride, ::stride]
        stride = 1
    maps = _widened(maps, -1, FEWEST_INPUTS)
    batch, height, width, channels = maps.shape
    width = (width + (side - 1) // 2 * 2 - side) // stride + 1
    shape = (batch, height // stride, width, outputs) if beside is None else beside.shape
    flat = side == spread == 1
    target = jax.eval_shape(lambda: to_lines(jnp.zeros(shape), spread, flat)).shape
    tiling = tilings.for_convolution(side, stride, spread, channels, outputs)
    operands = Operands(
        to_lines(maps, stride, flat),
        _widened(kernel.astype(maps.dtype), -2, channels).reshape(-1, side, side, channels, outputs),
        None if before is None else _widened(before, -1, channels),
        after,
        None if beside is None else to_lines(beside, spread, flat),
        # With the count of channels as data, all layers of a dense block share one compiled kernel.
        jnp.full(1, -(-inputs // tiling.inputs)) if has_spare_channels else None,
    )
    y, sums = without_derivative(_sharing_cores(target, finish, tiling))(operands)
    return y if y is None else to_maps(y, batch, shape[2]), sums


def _sharing_cores(shape: tuple[int, ...], finish: Finish, tiling: Tiling) -> Callable[[Operands], tuple[Any, Any]]:
    """The kernel, which gives each fold its share of the blocks when it is mapped over folds."""
    function = jax.custom_batching.custom_vmap(lambda operands: convolution.convolve(operands, shape, finish, tiling))

    @function.def_vmap
    def _(folds: int, is_mapped: list[Operands], operands: Operands) -> tuple[Any, Any]:
        share = tiling._replace(blocks=max(tiling.blocks // folds, 1))
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
        results = jax.vmap(lambda given: convolution.convolve(given, shape, finish, share), axes)(operands)
        return results, jax.tree.map(lambda _: True, results)

    return function


def _scaled(total: Array, residual: Array | None, scale: Array | None, shift: Array) -> tuple[Array, tuple]:
    total = total if scale is None else total * scale + shift
    return total if residual is None else total + residual, ()


def _rectified(*tiles: Array) -> tuple[Array, tuple]:
    return jnp.maximum(_scaled(*tiles)[0].astype(jnp.bfloat16), 0), ()


def _summed(total: Array, *_: object) -> tuple[Array, tuple]:
    return total, (total, total * total)


def _only_summed(total: Array, *_: object) -> tuple[None, tuple]:
    return None, _summed(total)[1]


def _through_rectifier(total: Array, x: Array, scale: Array, shift: Array) -> tuple[Array, tuple]:
    """From the gradient of `relu(x * scale + shift)` to those of its three operands."""
    passed = jnp.where(x * scale + shift > 0, total, 0)
    return passed * scale, (passed * x, passed)


def convolve(x: Input, kernel: Kernel, after: Affine | None, residual: Maps | None, stride: int, relu: bool) -> Maps:
    return _run(x, kernel, stride, _rectified if relu else _scaled, after, residual)[0]


def sums(x: Input, kernel: Kernel) -> Sums:
    return _run(x, kernel, 1, _only_summed)[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_with_sums(x: Input, kernel: Kernel, stride: int) -> tuple[Maps, Sums]:
    return _run(x, kernel, stride, _summed)


def _forward(x: Input, kernel: Kernel, stride: int) -> tuple[tuple[Maps, Sums], tuple[Input, Kernel, Maps]]:
    y, sums = convolve_with_sums(x, kernel, stride)
    return (y, sums), (x, kernel, y)


def _backward(stride: int, saved: tuple[Input, Kernel, Maps], gradients: tuple[Maps, Sums]) -> tuple[Input, Kernel]:
    x, kernel, y = saved
    maps, before = x
    side, _, inputs, outputs = kernel.shape
    direct, (of_sum, of_squares) = gradients
    gradient = (direct + of_sum + 2 * of_squares * y).astype(y.dtype)
    transposed = _widened(kernel, 2, FEWEST_OUTPUTS).swapaxes(2, 3)
    # Where windows do not overlap, each place in a window is a 1x1 convolution of its own.
    transposed = transposed[::-1, ::-1] if stride == 1 else transposed[:, :, None, None]
    blank = jnp.zeros_like(_widened(maps, -1, FEWEST_OUTPUTS))
    finish, beside = (_scaled, blank) if before is None else (_through_rectifier, maps)
    of_maps, of_before = _run((gradient, None), transposed, 1, finish, before, beside, stride)
    of_x = jax.tree.unflatten(jax.tree.structure(x), jax.tree.leaves((of_maps[..., :inputs], of_before)))

    input_lines = to_lines(_widened(maps, -1, FEWEST_INPUTS), stride, flat=False)
    gradient_lines = to_lines(gradient, 1, flat=False)
    walk = functools.partial(kernel_gradient, side=side, walk=tilings.for_gradient(outputs))
    of_kernel = without_derivative(walk)(input_lines, before, gradient_lines)
    return of_x, of_kernel[:, :, :inputs].astype(kernel.dtype)


convolve_with_sums.defvjp(_forward, _backward)
