"""One vision transformer for DINOv2 and the pathology models built like it."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcua_jax.models import vit_weights
from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.kernels import attend
from mcua_jax.models.layers import Block, Conv, Dense, LayerNorm, Mode, standardise
from mcua_jax.models.net import parameter
from mcua_jax.models.shapes import Maps

Tokens = Float[Array, "batch token channel"]


class TokenBlock(Block):
    """A block whose output is the class token, the registers, and then the grid of patch tokens."""

    prefix_length: int

    def pool(self, x: Tokens) -> Float[Array, "batch feature"]:
        """The class token, and the patch tokens' mean and deviation: a tissue's variety tells as much as its mean."""
        tokens = standardise(x)
        grid = tokens[:, self.prefix_length :]
        return jnp.concatenate([tokens[:, 0], grid.mean(1), jnp.sqrt(grid.var(1) + 1e-6)], -1)

    def as_maps(self, x: Tokens) -> Maps:
        side = math.isqrt(x.shape[1] - self.prefix_length)
        return x[:, self.prefix_length :].reshape(len(x), side, side, -1)


class Embedding(TokenBlock):
    def __init__(self, spec: Spec, patch: int) -> None:
        width, cell, self.prefix_length = spec["width"], spec["cell"], 1 + spec["registers"]
        self.project = Conv(3, width, cell, cell, bias=True)
        self.prefix = parameter(1, self.prefix_length, width, normal=0.02)
        self.positions = parameter(1, (patch // cell) ** 2, width, normal=0.02)

    def __call__(self, x: Maps, mode: Mode) -> Tokens:
        tokens = self.project(x).reshape(len(x), *self.positions.shape[1:]) + self.positions[...]
        return jnp.concatenate([jnp.repeat(self.prefix[...], len(x), 0), tokens], 1).astype(x.dtype)


class Transformer(TokenBlock):
    def __init__(self, spec: Spec, last: bool) -> None:
        width, hidden, epsilon = spec["width"], spec["hidden"], spec["epsilon"]
        self.heads, self.gated, self.prefix_length = spec["heads"], spec["gated"], 1 + spec["registers"]
        self.norm1, self.norm2 = LayerNorm(width, epsilon), LayerNorm(width, epsilon)
        self.qkv, self.proj = Dense(width, 3 * width, 0.02), Dense(width, width, 0.02)
        self.fc1, self.fc2 = Dense(width, hidden * (1 + self.gated), 0.02), Dense(hidden, width, 0.02)
        self.scale1 = parameter(width, value=1) if spec["layer_scale"] else None
        self.scale2 = parameter(width, value=1) if spec["layer_scale"] else None
        self.norm = LayerNorm(width, epsilon) if last else None

    def __call__(self, x: Tokens, mode: Mode) -> Tokens:
        qkv = self.qkv.after(self.norm1, x, mode).reshape(*x.shape[:2], 3, self.heads, -1)
        x = self.proj.added_to(x, attend(qkv, mode.trains).reshape(x.shape), self.scale1)
        hidden = self.fc1.after(self.norm2, x, mode, gelu=not self.gated)
        if self.gated:
            gate, value = jnp.split(hidden.astype(jnp.float32), 2, -1)
            hidden = (jax.nn.silu(gate) * value).astype(x.dtype)
        x = self.fc2.added_to(x, hidden, self.scale2)
        return x if self.norm is None else self.norm(x)


def build(spec: Spec, patch: int) -> list[Block]:
    return [Embedding(spec, patch), *(Transformer(spec, n == spec["depth"] - 1) for n in range(spec["depth"]))]


BACKBONES["vit"] = Architecture(
    build, vit_weights.KEY_MAP, vit_weights.IGNORED, vit_weights.describe, vit_weights.adapt
)
