"""Convolutions and dense layers together with the elementwise work around them, which can cost as much as they do.

Our own kernels do both at once on a Hopper GPU, and oneDNN's on a CPU. Elsewhere the plain forms below run, and they
also supply any derivative that a kernel lacks.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.kernels import hardware, onednn, ops
from mcua_jax.kernels.derivatives import as_bits, unless_differentiated
from mcua_jax.kernels.hopper import tilings
from mcua_jax.kernels.shapes import Affine, Kernel, Maps, Sums, Vector

# Smaller maps take the plain gradient, which spares compiling two more kernels for each shape.
_FUSED_GRADIENT_PIXELS = 2**16


class LazyMaps(NamedTuple):
    """Stands for `relu(maps * scale + shift)`, or for `maps` without an `affine`. Channels past its own are spare."""

    maps: Maps
    affine: Affine | None = None

    def compute(self, residual: Maps | None = None, relu: bool = True) -> Maps:
        if self.affine is None:
            return self.maps
        scale, shift = self.affine[0], self.affine[1]
        return ops.rescale(self.maps[..., : len(scale)], scale, shift, residual, relu)


def _convolve_and_add(
    x: Maps, kernel: Kernel, bias: Vector | None, residual: Maps | None, stride: int, relu: bool
) -> Maps:
    def plain(x: Maps, kernel: Kernel, bias: Vector | None, residual: Maps | None) -> Maps:
        return ops.add_bias(ops.convolve(x, kernel, stride), bias, residual, relu)

    def fast(x: Maps, kernel: Kernel, bias: Vector | None, residual: Maps | None) -> Maps:
        epilogue = onednn.Epilogue(bias, residual, "RELU" if relu else None)
        padding = ops.padding_of(len(kernel), stride)
        return onednn.convolve(x, kernel.astype(x.dtype), stride, padding, epilogue)

    function = unless_differentiated(fast, plain) if onednn.serves(x.dtype) else plain
    return function(x, kernel, bias, residual)


def _plain(x: LazyMaps, kernel: Kernel, after: Affine | None, residual: Maps | None, stride: int, relu: bool) -> Maps:
    # With the scale in the weights, cuDNN and oneDNN can do the rest as they write the result.
    kernel, bias = (kernel, None) if after is None else (kernel * after[0], after[1])
    return _convolve_and_add(x.compute(), kernel, bias, residual, stride, relu)


def _plain_with_sums(x: LazyMaps, kernel: Kernel, stride: int) -> tuple[Maps, Sums]:
    function: Callable[..., Maps] = partial(_plain, after=None, residual=None, stride=stride, relu=False)
    # Redoing the ReLU for the gradient is what lets the papers' largest network train in float32 on a 16 GB card.
    if x.maps.dtype == jnp.float32 and devices.platform() != "cpu":
        function = jax.checkpoint(function)
    y = function(x, kernel)
    return y, ops.sums(y)


def _hopper_for(x: LazyMaps, kernel: Kernel, stride: int) -> ModuleType | None:
    """The GPU kernels, if they take this layer. Importing them is slow."""
    if not (x.maps.dtype == jnp.bfloat16 and hardware.is_one_hopper() and tilings.fits(x.maps, kernel, stride)):
        return None
    from mcua_jax.kernels.hopper import operations

    return operations


def dense(
    x: Float[Array, "*batch inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Vector,
    residual: Float[Array, "*batch outputs"] | None = None,
    gelu: bool = False,
) -> Float[Array, "*batch outputs"]:
    """Multiplies, adds `bias` and `residual`, and perhaps applies a GELU."""

    def plain(x: Array, kernel: Array, bias: Vector, residual: Array | None) -> Array:
        y = ops.add_bias(ops.matmul(x, kernel), bias, residual)
        return ops.gelu(y) if gelu else y

    def fast(x: Array, kernel: Array, bias: Vector, residual: Array | None) -> Array:
        epilogue = onednn.Epilogue(bias, residual, "GELU_ERF" if gelu else None)
        return onednn.product("ni,io->no", x, kernel.astype(x.dtype), x.dtype, epilogue)

    function = unless_differentiated(fast, plain) if onednn.serves(x.dtype) else plain
    rows, residual = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, residual))
    return function(rows, kernel, bias, residual).reshape(*x.shape[:-1], -1)


def write_channels(buffer: Maps, part: Maps, first: int) -> Maps:
    """`buffer` with `part` from channel `first` on, changed in place."""

    def plain(buffer: Maps, part: Maps) -> Maps:
        return jax.lax.dynamic_update_slice_in_dim(buffer, part, first, axis=-1)

    def fast(buffer: Maps, part: Maps) -> Maps:
        if devices.platform() == "cpu":
            return plain(as_bits(buffer), as_bits(part)).view(buffer.dtype)
        # Without these XLA may rebuild the buffer, or turn it, for each kernel that reads it.
        buffer = jax.lax.optimization_barrier(plain(buffer, part))
        return with_layout_constraint(buffer, Layout((2, 1, 0, 3))) if hardware.is_one_hopper() else buffer

    return unless_differentiated(fast, plain)(buffer, part)


def convolve(
    x: LazyMaps,
    kernel: Kernel,
    stride: int,
    after: Affine | None = None,
    residual: Maps | None = None,
    relu: bool = False,
) -> Maps:
    """Convolves, applies `after`, adds `residual` and applies the ReLU, in that order."""
    function: Callable[..., Maps] = partial(_plain, stride=stride, relu=relu)
    if hopper := _hopper_for(x, kernel, stride):
        function = unless_differentiated(partial(hopper.convolve, stride=stride, relu=relu), function)
    return function(x, kernel, after, residual)


def convolve_with_sums(x: LazyMaps, kernel: Kernel, stride: int) -> tuple[Maps, Sums]:
    """Also gives each channel's sum and sum of squares."""
    plain = partial(_plain_with_sums, stride=stride)
    hopper = _hopper_for(x, kernel, stride)
    if hopper is None:
        return plain(x, kernel)
    fast = partial(hopper.convolve_with_sums, stride=stride)
    is_large = math.prod(x.maps.shape[:3]) >= _FUSED_GRADIENT_PIXELS
    if is_large and tilings.has_gradient(x.maps, x.affine, kernel, stride):
        return fast(x, kernel)
    return unless_differentiated(fast, plain)(x, kernel)


def sums_alone(x: LazyMaps, kernel: Kernel, stride: int) -> Sums | None:
    """The sums without the result, where convolving twice is quicker than storing it once. Elsewhere None."""
    hopper = _hopper_for(x, kernel, stride) if len(kernel) == stride == 1 else None
    if hopper is None:
        return None

    def plain(x: LazyMaps, kernel: Kernel) -> Sums:
        return _plain_with_sums(x, kernel, stride)[1]

    return unless_differentiated(hopper.sums, plain)(x, kernel)
