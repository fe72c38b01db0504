"""Networks that train from random weights: the patch network of 3E-Net version B, and the demo's."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.layers import Block, Conv, ConvUnit, Mode
from mcua_jax.models.shapes import Maps


def stage(inputs: int, outputs: int, halve: bool = True) -> list[ConvUnit]:
    """Two 3x3 units, then a strided 2x2 one or a third 3x3. The planes context network uses it too."""
    side, stride = (2, 2) if halve else (3, 1)
    return [
        ConvUnit(inputs, outputs, 3, bias=True),
        ConvUnit(outputs, outputs, 3, bias=True),
        ConvUnit(outputs, outputs, side, stride, bias=True),
    ]


class PlaneBlock(Block):
    """Reduces the channels to one plane, all of which the head reads."""

    def __init__(self, inputs: int) -> None:
        self.conv = Conv(inputs, 1, 1, bias=True)

    def __call__(self, x: Maps, mode: Mode) -> Maps:
        return self.conv(x)

    def pool(self, x: Maps) -> Float[Array, "batch feature"]:
        return x.reshape(len(x), -1).astype(jnp.float32)


def build_two_stage(spec: Spec, patch: int) -> list[Block]:
    stem, *first = stage(3, 16)
    later = [stage(16, 32), stage(32, 64), stage(64, 128, halve=False), stage(128, 256, halve=False)]
    return [Block(stem), Block(*first), *(Block(*units) for units in later), PlaneBlock(256)]


def build_tiny(spec: Spec, patch: int) -> list[Block]:
    return [Block(ConvUnit(inputs, outputs, 3, 2)) for inputs, outputs in ((3, 16), (16, 32), (32, 32))]


BACKBONES.update(two_stage_cnn=Architecture(build_two_stage, head_deviation=0.01), tiny_cnn=Architecture(build_tiny))
