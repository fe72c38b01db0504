"""DenseNet (Huang et al., 2017). The last feature map is taken before its ReLU."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.models import fused, kernels
from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.fused import Pending
from mcua_jax.models.layers import BatchNorm, Block, Conv, Mode, convolve_and_normalise
from mcua_jax.models.resnet import Stem
from mcua_jax.models.shapes import Maps, Sums

_CHANNEL_TILE = 64
_KEY_MAP = (
    (r"^features\.(conv|norm)0\.", r"0.layers.0.\1."),
    (r"^features\.denseblock(\d)\.denselayer(\d+)\.(conv|norm)\.?(\d)\.", r"\1.dense.\2.\3\4."),
    (r"^features\.transition(\d)\.", r"\1."),
    (r"^features\.norm5\.", "4.norm."),
)


class DenseLayer(nnx.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        self.norm1, self.conv1 = BatchNorm(inputs), Conv(inputs, 4 * growth, 1)
        self.norm2, self.conv2 = BatchNorm(4 * growth), Conv(4 * growth, growth, 3)

    def __call__(self, x: Maps, sums: Sums | None, mode: Mode) -> tuple[Maps, Sums | None]:
        """The new channels, and `sums` with theirs added: every later layer normalises the same channels again."""
        y = convolve_and_normalise(self.conv1, self.norm2, Pending(x, self.norm1.affine(sums, x)), mode)
        if sums is None:
            return fused.convolve(y, self.conv2.weight[...], 1), None
        new, new_sums = fused.convolve_with_sums(y, self.conv2.weight[...], 1)
        return new, jnp.concatenate([sums, new_sums], -1)


class DenseBlock(Block):
    """Dense layers and the transition after them. The last block ends at its batch norm."""

    def __init__(self, inputs: int, growth: int, depth: int, last: bool) -> None:
        self.dense = nnx.Dict({str(n + 1): DenseLayer(inputs + n * growth, growth) for n in range(depth)})
        channels = inputs + depth * growth
        self.norm = BatchNorm(channels)
        self.conv = None if last else Conv(channels, channels // 2, 1)

    def __call__(self, x: Maps, mode: Mode) -> Maps:
        sums, filled = kernels.sums(x) if mode.batch_statistics else None, x.shape[-1]
        # With no gradient to keep the earlier maps for, new channels are written in place.
        if not mode.trains:
            room = math.ceil(len(self.norm.bias[...]) / _CHANNEL_TILE) * _CHANNEL_TILE
            x = fused.written(jnp.zeros((*x.shape[:3], room), x.dtype), x, 0)
        for number in range(len(self.dense)):
            new, sums = self.dense[str(number + 1)](x, sums, mode)
            x = jnp.concatenate([x, new], -1) if mode.trains else fused.written(x, new, filled)
            filled += new.shape[-1]
        x = Pending(x, self.norm.affine(sums, x)).settle(rectify=self.conv is not None)
        # Averaging commutes with a 1x1 convolution, and going first leaves it a quarter of the work.
        return x if self.conv is None else self.conv(kernels.average_pool(x))

    def pool(self, x: Maps) -> Float[Array, "batch feature"]:
        return super().pool(jax.nn.relu(x) if self.conv is None else x)


def build(channels: int, growth: int, depths: tuple[int, ...], spec: Spec, patch: int) -> list[Block]:
    blocks = [Block(Stem(channels))]
    for number, depth in enumerate(depths, 1):
        blocks.append(DenseBlock(channels, growth, depth, last=number == len(depths)))
        channels = (channels + depth * growth) // 2
    return blocks


BACKBONES.update(
    densenet121=Architecture(partial(build, 64, 32, (6, 12, 24, 16)), _KEY_MAP),
    densenet161=Architecture(partial(build, 96, 48, (6, 12, 36, 24)), _KEY_MAP),
    densenet169=Architecture(partial(build, 64, 32, (6, 12, 32, 32)), _KEY_MAP),
)
