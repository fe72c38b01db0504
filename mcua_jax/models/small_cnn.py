"""Networks that train from random weights: the patch network of 3E-Net version B, and the demo's."""

import itertools

from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.layers import Block, ConvUnit, Maps, at_least_float32, conv


def stage(inputs: int, outputs: int, halve: bool = True, *, rngs: nnx.Rngs) -> list[ConvUnit]:
    """Two 3x3 units, then a strided 2x2 one or a third 3x3. The planes context network uses it too.

    >>> [unit.conv.kernel_size for unit in stage(3, 8, rngs=nnx.Rngs(0))]
    [(3, 3), (3, 3), (2, 2)]
    """
    side, stride = (2, 2) if halve else (3, 1)
    return [
        ConvUnit(inputs, outputs, 3, bias=True, rngs=rngs),
        ConvUnit(outputs, outputs, 3, bias=True, rngs=rngs),
        ConvUnit(outputs, outputs, side, stride, bias=True, rngs=rngs),
    ]


class PlaneBlock(Block):
    """Reduces the channels to one plane, all of which the head reads."""

    def __init__(self, inputs: int, *, rngs: nnx.Rngs) -> None:
        self.conv = conv(inputs, 1, 1, bias=True, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        return self.conv(x)

    def pool(self, x: Maps) -> Float[Array, "batch feature"]:
        return at_least_float32(x).reshape(len(x), -1)


def _build_two_stage(spec: Spec, patch: int, rngs: nnx.Rngs) -> list[Block]:
    stem, *first_stage = stage(3, 16, rngs=rngs)
    return [
        Block(stem),
        Block(*first_stage),
        Block(*stage(16, 32, rngs=rngs)),
        Block(*stage(32, 64, rngs=rngs)),
        Block(*stage(64, 128, halve=False, rngs=rngs)),
        Block(*stage(128, 256, halve=False, rngs=rngs)),
        PlaneBlock(256, rngs=rngs),
    ]


def _build_tiny(spec: Spec, patch: int, rngs: nnx.Rngs) -> list[Block]:
    channels = itertools.pairwise((3, 16, 32, 32))
    return [Block(ConvUnit(inputs, outputs, 3, stride=2, rngs=rngs)) for inputs, outputs in channels]


BACKBONES.update(two_stage_cnn=Architecture(_build_two_stage, head_std=0.01), tiny_cnn=Architecture(_build_tiny))
