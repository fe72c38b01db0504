"""Layers with PyTorch's arithmetic and names, channels last. Each computes in the type of its input."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.models import fused
from mcua_jax.models.fused import Pending
from mcua_jax.models.kernels import add_bias, convolve
from mcua_jax.models.net import parameter, statistic
from mcua_jax.models.shapes import Affine, Maps, Sums, Vector


class Mode(NamedTuple):
    """`batch_statistics` normalises by the batch and moves the running statistics. `frozen` promises no gradient."""

    batch_statistics: bool = False
    frozen: bool = False

    @property
    def trains(self) -> bool:
        return self.batch_statistics and not self.frozen


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, deviation: float | None = None) -> None:
        """Normal weights of this `deviation` and no offset, or else both uniform in +-1 / sqrt(inputs)."""
        bound = inputs**-0.5 if deviation is None else 0
        self.weight = parameter(inputs, outputs, normal=deviation or 0, uniform=bound)
        self.bias = parameter(outputs, uniform=bound)

    def __call__(self, x: Float[Array, "*batch inputs"], gelu: bool = False) -> Float[Array, "*batch outputs"]:
        return fused.dense(x, self.weight[...], self.bias[...], gelu=gelu)

    def added_to(self, skip: Array, x: Array, scale: Vector | None) -> Float[Array, "*batch outputs"]:
        """`skip + scale * self(x)`. Scaling the weights is less work than scaling the result."""
        factor = 1 if scale is None else scale[...]
        return fused.dense(x, self._weight_to_scale() * factor, self.bias[...] * factor, skip)

    def after(self, norm: "LayerNorm", x: Array, mode: Mode, gelu: bool = False) -> Float[Array, "*batch outputs"]:
        """`self(norm(x))`. Moved into the weights, the norm's scale and shift get gradients with no pass over `x`."""
        if not mode.trains:
            return self(norm(x), gelu)
        weight = self._weight_to_scale()
        bias = self.bias[...] + (norm.bias[...][:, None] * weight).sum(0)
        return fused.dense(
            standardise(x, norm.epsilon).astype(x.dtype), norm.weight[...][:, None] * weight, bias, gelu=gelu
        )

    def _weight_to_scale(self) -> Float[Array, "inputs outputs"]:
        """Without the barrier, XLA fuses the optimiser's update into the scale's gradient, ten times as slowly."""
        return jax.lax.optimization_barrier(self.weight[...])


class Conv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int = 1, bias: bool = False) -> None:
        self.weight = parameter(side, side, inputs, outputs, normal=math.sqrt(2 / (side * side * inputs)))
        self.bias, self.stride = parameter(outputs) if bias else None, stride

    def __call__(self, x: Maps) -> Maps:
        return add_bias(convolve(x, self.weight[...], self.stride), None if self.bias is None else self.bias[...])


class BatchNorm(nnx.Module):
    def __init__(self, channels: int) -> None:
        self.weight, self.bias = parameter(channels, value=1), parameter(channels)
        self.running_mean, self.running_var = statistic(channels), statistic(channels, value=1)

    def affine(self, sums: Sums | None, maps: Maps, offset: Array | float = 0) -> Affine:
        """What normalises `maps + offset`: by their `sums`, which move the running statistics, or else by those."""
        if sums is None:
            mean, variance = self.running_mean[...] - offset, self.running_var[...]
        else:
            count = math.prod(maps.shape[:-1])
            mean, mean_square = sums / count
            variance = jnp.maximum(mean_square - mean**2, 0)
            self.running_mean[...] = 0.9 * self.running_mean[...] + 0.1 * (mean + offset)
            self.running_var[...] = 0.9 * self.running_var[...] + 0.1 * variance * (count / max(count - 1, 1))
        scale = self.weight[...] * jax.lax.rsqrt(variance + 1e-5)
        return jnp.stack([scale, self.bias[...] - mean * scale])


def convolve_and_normalise(
    conv: Conv, norm: BatchNorm, x: Pending, mode: Mode, skip: Maps | None = None, rectify: bool = True
) -> Pending:
    """Then adds `skip` and rectifies. With batch statistics, the next convolution is left to do what it can."""
    operands, bias = (x, conv.weight[...], conv.stride), 0 if conv.bias is None else conv.bias[...]
    settles = skip is not None or not rectify
    sums = fused.cheap_sums(*operands) if mode.batch_statistics and mode.frozen and settles else None
    if sums is not None or not mode.batch_statistics:
        return Pending(fused.convolve(*operands, norm.affine(sums, x.maps, bias), skip, rectify))
    y, sums = fused.convolve_with_sums(*operands)
    result = Pending(y, norm.affine(sums, y, bias))
    return Pending(result.settle(skip, rectify)) if settles else result


def standardise(x: Float[Array, "*batch channel"], epsilon: float = 1e-6) -> Float[Array, "*batch channel"]:
    """Zero mean and unit variance along the last axis, in float32."""
    centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)


class LayerNorm(nnx.Module):
    def __init__(self, channels: int, epsilon: float) -> None:
        self.weight, self.bias, self.epsilon = parameter(channels, value=1), parameter(channels), epsilon

    def __call__(self, x: Float[Array, "*batch channel"]) -> Float[Array, "*batch channel"]:
        return (standardise(x, self.epsilon) * self.weight[...] + self.bias[...]).astype(x.dtype)


class ConvUnit(nnx.Module):
    """Convolution, batch norm, ReLU."""

    def __init__(self, inputs: int, outputs: int, side: int, stride: int = 1, bias: bool = False) -> None:
        self.conv, self.norm = Conv(inputs, outputs, side, stride, bias), BatchNorm(outputs)

    def follow(self, x: Pending, mode: Mode, skip: Maps | None = None, rectify: bool = True) -> Pending:
        return convolve_and_normalise(self.conv, self.norm, x, mode, skip, rectify)

    def __call__(self, x: Maps, mode: Mode) -> Maps:
        return self.follow(Pending(x), mode).settle()


class Block(nnx.Module):
    """Layers in a row: the unit by which a backbone is frozen or trained, and whose output can be pooled."""

    def __init__(self, *layers: nnx.Module) -> None:
        self.layers = nnx.List(layers)

    def __call__(self, x: Array, mode: Mode) -> Array:
        y = Pending(x)
        for layer in self.layers:
            y = layer.follow(y, mode) if type(layer) is ConvUnit else Pending(layer(y.settle(), mode))
        return y.settle()

    def pool(self, x: Array) -> Float[Array, "batch feature"]:
        return x.mean((1, 2), jnp.float32)

    def as_maps(self, x: Array) -> Maps:
        return x
