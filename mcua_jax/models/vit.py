"""One vision transformer for DINOv2 and the pathology models built like it."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.models import vit_weights
from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.layers import Block, Maps, at_least_float32, conv

Tokens = Float[Array, "batch token channel"]
_INIT = nnx.initializers.normal(0.02)


class TokenBlock(Block):
    """A block whose output is the class token, the registers, and then the grid of patch tokens."""

    def __init__(self, spec: Spec) -> None:
        self.prefix_length = 1 + spec["registers"]
        self.pools_roughness = spec.get("pool_roughness", False)

    def pool(self, x: Tokens) -> Float[Array, "batch feature"]:
        """The class token, and the patch tokens' mean and spread: a tissue's variety tells as much as its mean."""
        x = at_least_float32(x)
        tokens = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=1e-6)
        grid = tokens[:, self.prefix_length :]
        std = jnp.sqrt(grid.var(axis=1) + 1e-6)
        pooled = [tokens[:, 0], grid.mean(axis=1), std]
        if self.pools_roughness:
            pooled.append(neighbour_distance(self.as_maps(tokens)) / std)
        return jnp.concatenate(pooled, axis=-1)

    def as_maps(self, x: Tokens) -> Maps:
        side = math.isqrt(x.shape[1] - self.prefix_length)
        return x[:, self.prefix_length :].reshape(len(x), side, side, -1)


def neighbour_distance(maps: Maps) -> Float[Array, "batch channel"]:
    """The root mean square step between neighbouring cells. Beside their spread, it tells glands from loose cells.

    >>> stripes = jnp.array([[0.0, 2.0], [0.0, 2.0]]).reshape(1, 2, 2, 1)
    >>> round(float(neighbour_distance(stripes)[0, 0]), 3)
    2.0
    """
    side = maps.shape[1]
    squares = sum(jnp.square(jnp.diff(maps, axis=axis)).sum(axis=(1, 2)) for axis in (1, 2))
    return jnp.sqrt(squares / max(side * (side - 1), 1) + 1e-6)


class Embedding(TokenBlock):
    """Cuts a patch into square cells, each of which becomes a token."""

    def __init__(self, spec: Spec, patch: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(spec)
        width, cell = spec["width"], spec["cell"]
        self.project = conv(3, width, cell, stride=cell, bias=True, rngs=rngs)
        self.prefix = nnx.Param(_INIT(rngs.params(), (1, self.prefix_length, width), jnp.float32))
        self.positions = nnx.Param(_INIT(rngs.params(), (1, (patch // cell) ** 2, width), jnp.float32))

    def __call__(self, x: Maps) -> Tokens:
        cells = self.project(x)
        grid = cells.reshape(len(x), *self.positions.shape[1:]) + self.positions[...]
        prefix = jnp.repeat(self.prefix[...], len(x), axis=0)
        return jnp.concatenate([prefix, grid], axis=1).astype(cells.dtype)


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.qkv = nnx.Linear(width, 3 * width, kernel_init=_INIT, rngs=rngs)
        self.proj = nnx.Linear(width, width, kernel_init=_INIT, rngs=rngs)

    def __call__(self, x: Tokens) -> Tokens:
        qkv = self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1)
        query, key, value = jnp.unstack(qkv, axis=2)
        # Not `jax.nn.dot_product_attention`, whose softmax rounds float64 to float32.
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, precision="highest")
        weights = nnx.softmax(at_least_float32(scores) / math.sqrt(query.shape[-1]))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value, precision="highest")
        return self.proj(mixed.reshape(x.shape))


class Mlp(nnx.Module):
    """Two dense layers around a GELU or, if `gated`, a SwiGLU."""

    def __init__(self, width: int, hidden: int, gated: bool, *, rngs: nnx.Rngs) -> None:
        self.gated = gated
        self.fc1 = nnx.Linear(width, 2 * hidden if gated else hidden, kernel_init=_INIT, rngs=rngs)
        self.fc2 = nnx.Linear(hidden, width, kernel_init=_INIT, rngs=rngs)

    def __call__(self, x: Tokens) -> Tokens:
        x = self.fc1(x)
        x = swiglu(x) if self.gated else nnx.gelu(x, approximate=False)
        return self.fc2(x)


def swiglu(x: Float[Array, "*batch double"]) -> Float[Array, "*batch half"]:
    """`silu(a) * b`, for the two halves of the last axis.

    >>> swiglu(jnp.array([100.0, 2.0])).tolist()
    [200.0]
    """
    gate, value = jnp.split(at_least_float32(x), 2, axis=-1)
    return (nnx.silu(gate) * value).astype(x.dtype)


class Transformer(TokenBlock):
    """A pre-norm block, with LayerScale if the spec has it. The last block ends with the network's final norm."""

    def __init__(self, spec: Spec, last: bool, *, rngs: nnx.Rngs) -> None:
        width = spec["width"]

        def layer_norm() -> nnx.LayerNorm:
            return nnx.LayerNorm(width, epsilon=spec["epsilon"], use_fast_variance=False, rngs=rngs)

        def layer_scale() -> nnx.Param | None:
            return nnx.Param(jnp.ones(width, jnp.float32)) if spec["layer_scale"] else None

        super().__init__(spec)
        self.norm1 = layer_norm()
        self.attention = Attention(width, spec["heads"], rngs=rngs)
        self.scale1 = layer_scale()
        self.norm2 = layer_norm()
        self.mlp = Mlp(width, spec["hidden"], spec["gated"], rngs=rngs)
        self.scale2 = layer_scale()
        self.norm = layer_norm() if last else None

    def __call__(self, x: Tokens) -> Tokens:
        x = x + _scaled(self.attention(self.norm1(x)), self.scale1)
        x = x + _scaled(self.mlp(self.norm2(x)), self.scale2)
        return x if self.norm is None else self.norm(x)


def _scaled(x: Tokens, scale: nnx.Param | None) -> Tokens:
    return x if scale is None else x * scale[...]


def _build(spec: Spec, patch: int, rngs: nnx.Rngs) -> list[Block]:
    depth = spec["depth"]
    embedding = Embedding(spec, patch, rngs=rngs)
    return [embedding, *(Transformer(spec, last=number == depth - 1, rngs=rngs) for number in range(depth))]


BACKBONES["vit"] = Architecture(
    _build, vit_weights.KEY_MAP, vit_weights.IGNORED, vit_weights.describe, vit_weights.adapt
)
