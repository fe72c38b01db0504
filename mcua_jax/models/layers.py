"""The few layers that the networks share. Feature maps have their channels last."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

Maps = Float[Array, "batch height width channel"]
_HE_NORMAL = nnx.initializers.variance_scaling(2, "fan_in", "normal")


def conv(inputs: int, outputs: int, side: int, stride: int = 1, bias: bool = False, *, rngs: nnx.Rngs) -> nnx.Conv:
    """A square convolution. Its padding is explicit, because `SAME` pads a strided one on other sides than PyTorch.

    >>> conv(3, 8, 3, stride=2, rngs=nnx.Rngs(0))(jnp.ones((1, 10, 10, 3))).shape
    (1, 5, 5, 8)
    """
    padding = 0 if side == stride else side // 2
    return nnx.Conv(
        inputs, outputs, (side, side), stride, padding=padding, use_bias=bias, kernel_init=_HE_NORMAL, rngs=rngs
    )


class BatchNorm(nnx.BatchNorm):
    """Flax's batch norm, with PyTorch's momentum and its unbiased running variance."""

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(channels, momentum=0.9, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        decayed_var = self.momentum * self.var[...]
        y = super().__call__(x)
        if not self.use_running_average:
            count = x.size // self.num_features
            self.var[...] += (self.var[...] - decayed_var) / max(count - 1, 1)
        return y


class ConvUnit(nnx.Module):
    """Convolution, batch norm and ReLU."""

    def __init__(
        self, inputs: int, outputs: int, side: int, stride: int = 1, bias: bool = False, *, rngs: nnx.Rngs
    ) -> None:
        self.conv = conv(inputs, outputs, side, stride, bias, rngs=rngs)
        self.norm = BatchNorm(outputs, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        return nnx.relu(self.norm(self.conv(x)))


class Block(nnx.Sequential):
    """Layers in a row. A backbone is frozen or trained block by block, and any block's output can be pooled.

    >>> rngs = nnx.Rngs(0)
    >>> block = Block(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs))
    >>> block.pool(block(jnp.ones((2, 16, 16, 3)))).shape
    (2, 8)
    """

    layers: Any

    def pool(self, x: Float[Array, "batch *place channel"]) -> Float[Array, "batch feature"]:
        """The features that the heads read: by default, each channel's mean."""
        places = tuple(range(1, x.ndim - 1))
        return at_least_float32(x).mean(places)

    def as_maps(self, x: Array) -> Maps:
        """The output in the form that `explain` draws."""
        return x if x.ndim == 4 else x.reshape(len(x), 1, -1, x.shape[-1])


class Standardise(nnx.Module):
    """Centres and scales pooled features. Training sets the statistics from the fold's training images."""

    def __init__(self, features: int) -> None:
        self.mean = nnx.BatchStat(jnp.zeros(features, jnp.float32))
        self.std = nnx.BatchStat(jnp.ones(features, jnp.float32))

    def __call__(self, pooled: Float[Array, "*batch feature"]) -> Float[Array, "*batch feature"]:
        return (pooled - self.mean[...]) / self.std[...]


def at_least_float32(x: Array) -> Array:
    """Widens bfloat16, and leaves float64 as it is.

    >>> at_least_float32(jnp.ones(1, jnp.bfloat16)).dtype
    dtype('float32')
    """
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def set_compute_dtype(module: nnx.Module, dtype: DTypeLike) -> None:
    """Makes the module's convolutions and dense layers compute in bfloat16, or else in the full type of their inputs.

    >>> layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    >>> set_compute_dtype(layer, jnp.bfloat16)
    >>> layer(jnp.ones(2)).dtype
    dtype(bfloat16)
    """
    if dtype == jnp.bfloat16:
        module.set_attributes(nnx.Conv, nnx.Linear, dtype=jnp.bfloat16, raise_if_not_found=False)
    else:
        # By default an accelerator rounds float32 operands to 16 or 19 bits.
        module.set_attributes(precision="highest", raise_if_not_found=False)


def call_with_key(module: nnx.Module, x: Any, key: PRNGKeyArray | None) -> Any:
    """Calls a module with all its randomness taken from `key`, whether it holds random streams or takes `rngs`.

    >>> dropout, key = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jax.random.key(1)
    >>> bool((call_with_key(dropout, jnp.ones(9), key) == call_with_key(dropout, jnp.ones(9), key)).all())
    True
    """
    nodes = [node for _, node in nnx.iter_graph(module)]
    if key is None and any(isinstance(node, nnx.Dropout) and not node.deterministic for node in nodes):
        raise ValueError("Dropout is on, so the call needs a key. Pass one, or call eval() on the module.")
    rngs = nnx.Rngs(jax.random.key(0) if key is None else key)
    tags = {node.tag for node in nodes if isinstance(node, nnx.RngStream)}
    stream_keys: dict[str, Any] = {tag: rngs() for tag in sorted(tags)}
    nnx.reseed(module, policy="match_shape", **stream_keys)
    # `Sequential` passes `rngs` only to a module that takes it.
    return nnx.Sequential(module)(x, rngs=rngs)
