"""Layers with PyTorch's arithmetic and names, channels last. Each computes in the type of its input."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.models.kernels import Maps, add_bias, convolve, matmul, moments, scale_and_shift
from mcua_jax.models.net import parameter, statistic

Moments = Float[Array, "2 channel"]


class Mode(NamedTuple):
    """`batch_statistics` normalises by the batch and moves the running statistics. `frozen` promises no gradient."""

    batch_statistics: bool = False
    frozen: bool = False


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, deviation: float | None = None) -> None:
        """Normal weights of this `deviation` and no offset, or else both uniform in +-1 / sqrt(inputs)."""
        bound = inputs**-0.5 if deviation is None else 0
        self.weight = parameter(inputs, outputs, normal=deviation or 0, uniform=bound)
        self.bias = parameter(outputs, uniform=bound)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return add_bias(matmul(x, self.weight[...]), self.bias[...])


class Conv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int = 1, bias: bool = False) -> None:
        self.weight = parameter(side, side, inputs, outputs, normal=math.sqrt(2 / (side * side * inputs)))
        self.bias = parameter(outputs) if bias else None
        self.stride, self.padding = stride, 0 if side == stride else side // 2

    def without_bias(self, x: Maps) -> Maps:
        return convolve(x, self.weight[...], self.stride, self.padding)

    def __call__(self, x: Maps) -> Maps:
        y = self.without_bias(x)
        return y if self.bias is None else add_bias(y, self.bias[...])


class BatchNorm(nnx.Module):
    def __init__(self, channels: int) -> None:
        self.weight, self.bias = parameter(channels, value=1), parameter(channels)
        self.running_mean, self.running_var = statistic(channels), statistic(channels, value=1)

    def __call__(self, x: Maps, mode: Mode, known: Moments | None = None, offset: Array | float = 0) -> Maps:
        """Normalises `x + offset`, which only moves the mean. `known` spares computing the moments of `x` again."""
        if mode.batch_statistics:
            mean, variance = moments(x) if known is None else known
            count = x.size // x.shape[-1]
            self.running_mean[...] = 0.9 * self.running_mean[...] + 0.1 * (mean + offset)
            self.running_var[...] = 0.9 * self.running_var[...] + 0.1 * variance * (count / max(count - 1, 1))
        else:
            mean, variance = self.running_mean[...] - offset, self.running_var[...]
        scale = self.weight[...] * jax.lax.rsqrt(variance + 1e-5)
        return scale_and_shift(x, scale, self.bias[...] - mean * scale)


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

    def __call__(self, x: Maps, mode: Mode) -> Maps:
        bias = 0 if self.conv.bias is None else self.conv.bias[...]
        return jax.nn.relu(self.norm(self.conv.without_bias(x), mode, offset=bias))


class Block(nnx.Module):
    """Layers in a row: the unit by which a backbone is frozen or trained, and whose output can be pooled."""

    def __init__(self, *layers: nnx.Module) -> None:
        self.layers = nnx.List(layers)

    def __call__(self, x: Array, mode: Mode) -> Array:
        for layer in self.layers:
            x = layer(x, mode)
        return x

    def pool(self, x: Array) -> Float[Array, "batch feature"]:
        return x.mean((1, 2), jnp.float32)

    def as_maps(self, x: Array) -> Maps:
        return x
