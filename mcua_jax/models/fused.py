"""Convolutions and dense layers together with the elementwise work around them, which can cost as much as they do.

Our own kernels do both at once on a Hopper GPU, and oneDNN's on a CPU. Elsewhere the plain forms below run, and they
also supply any derivative that a kernel lacks.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.models import kernels, onednn
from mcua_jax.models.cpu_kernels import as_bits
from mcua_jax.models.hopper import tilings
from mcua_jax.models.shapes import Affine, Kernel, Maps, Sums, Vector

# Smaller maps take the plain gradient, which spares compiling two more kernels for each shape.
_FUSED_GRADIENT_PIXELS = 2**16


class Pending(NamedTuple):
    """Stands for `relu(maps * scale + shift)`, or for `maps` without an `affine`. Channels past its own are spare."""

    maps: Maps
    affine: Affine | None = None

    def settle(self, skip: Maps | None = None, rectify: bool = True) -> Maps:
        if self.affine is None:
            return self.maps
        return kernels.rescale(self.maps[..., : self.affine.shape[1]], self.affine[0], self.affine[1], skip, rectify)


def _convolve_and_add(
    x: Maps, kernel: Kernel, bias: Vector | None, skip: Maps | None, stride: int, rectify: bool
) -> Maps:
    def plain(x: Maps, kernel: Kernel, bias: Vector | None, skip: Maps | None) -> Maps:
        return kernels.add_bias(kernels.convolve(x, kernel, stride), bias, skip, rectify)

    def fast(x: Maps, kernel: Kernel, bias: Vector | None, skip: Maps | None) -> Maps:
        finish = onednn.Finish(bias, skip, "RELU" if rectify else None)
        return onednn.convolve(x, kernel.astype(x.dtype), stride, kernels.padding_of(kernel, stride), finish)

    return (_unless_differentiated(fast, plain) if onednn.serves(x) else plain)(x, kernel, bias, skip)


def _plain(x: Pending, kernel: Kernel, after: Affine | None, skip: Maps | None, stride: int, rectify: bool) -> Maps:
    # With the scale in the weights, cuDNN and oneDNN can do the rest as they write the result.
    kernel, bias = (kernel, None) if after is None else (kernel * after[0], after[1])
    return _convolve_and_add(x.settle(), kernel, bias, skip, stride, rectify)


def _plain_with_sums(x: Pending, kernel: Kernel, stride: int) -> tuple[Maps, Sums]:
    function: Callable[..., Maps] = partial(_plain, after=None, skip=None, stride=stride, rectify=False)
    # Rectifying again for the gradient is what lets the papers' largest network train in float32 on a 16 GB card.
    saves_memory = x.maps.dtype == jnp.float32 and devices.platform() != "cpu"
    y = (jax.checkpoint(function) if saves_memory else function)(x, kernel)
    return y, kernels.sums(y)


def _hopper_for(x: Pending, kernel: Kernel, stride: int) -> ModuleType | None:
    if not (x.maps.dtype == jnp.bfloat16 and devices.is_one_hopper() and tilings.fits(x.maps, kernel, stride)):
        return None
    from mcua_jax.models.hopper import operations

    return operations


def _unless_differentiated(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    function = jax.custom_jvp(lambda *operands: fast(*operands))
    function.defjvp(partial(jax.jvp, plain))
    return function


def dense(
    x: Float[Array, "*batch inputs"],
    weight: Float[Array, "inputs outputs"],
    bias: Vector,
    skip: Float[Array, "*batch outputs"] | None = None,
    gelu: bool = False,
) -> Float[Array, "*batch outputs"]:
    """Multiplies, adds `bias` and `skip`, and perhaps applies a GELU."""

    def plain(x: Array, weight: Array, bias: Vector, skip: Array | None) -> Array:
        y = kernels.add_bias(kernels.matmul(x, weight), bias, skip)
        return kernels.gelu(y) if gelu else y

    def fast(x: Array, weight: Array, bias: Vector, skip: Array | None) -> Array:
        finish = onednn.Finish(bias, skip, "GELU_ERF" if gelu else None)
        return onednn.product("ni,io->no", x, weight.astype(x.dtype), x.dtype, finish)

    rows, skip = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, skip))
    y = (_unless_differentiated(fast, plain) if onednn.serves(x) else plain)(rows, weight, bias, skip)
    return y.reshape(*x.shape[:-1], -1)


def written(buffer: Maps, part: Maps, first: int) -> Maps:
    """`buffer` with `part` from channel `first` on, changed in place."""

    def plain(buffer: Maps, part: Maps) -> Maps:
        return jax.lax.dynamic_update_slice_in_dim(buffer, part, first, -1)

    def fast(buffer: Maps, part: Maps) -> Maps:
        if devices.platform() == "cpu":
            return plain(as_bits(buffer), as_bits(part)).view(buffer.dtype)
        # Without these XLA may rebuild the buffer, or turn it, for each kernel that reads it.
        buffer = jax.lax.optimization_barrier(plain(buffer, part))
        return with_layout_constraint(buffer, Layout((2, 1, 0, 3))) if devices.is_one_hopper() else buffer

    return _unless_differentiated(fast, plain)(buffer, part)


def convolve(
    x: Pending,
    kernel: Kernel,
    stride: int,
    after: Affine | None = None,
    skip: Maps | None = None,
    rectify: bool = False,
) -> Maps:
    """Convolves, applies `after`, adds `skip` and rectifies, in that order."""
    function: Callable[..., Maps] = partial(_plain, stride=stride, rectify=rectify)
    if hopper := _hopper_for(x, kernel, stride):
        function = _unless_differentiated(partial(hopper.convolve, stride=stride, rectify=rectify), function)
    return function(x, kernel, after, skip)


def convolve_with_sums(x: Pending, kernel: Kernel, stride: int) -> tuple[Maps, Sums]:
    """Also gives each channel's sum and sum of squares."""
    if not (hopper := _hopper_for(x, kernel, stride)):
        return _plain_with_sums(x, kernel, stride)
    fast, plain = (partial(form, stride=stride) for form in (hopper.convolve_with_sums, _plain_with_sums))
    if math.prod(x.maps.shape[:3]) >= _FUSED_GRADIENT_PIXELS and tilings.has_gradient(*x, kernel, stride):
        return fast(x, kernel)
    return _unless_differentiated(fast, plain)(x, kernel)


def cheap_sums(x: Pending, kernel: Kernel, stride: int) -> Sums | None:
    """The sums alone, where convolving twice is quicker than storing the result once."""
    if len(kernel) > 1 or stride > 1 or not (hopper := _hopper_for(x, kernel, stride)):
        return None
    return _unless_differentiated(hopper.sums, lambda x, kernel: _plain_with_sums(x, kernel, 1)[1])(x, kernel)
