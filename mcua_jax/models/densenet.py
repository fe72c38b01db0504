"""DenseNet (Huang et al., 2017). The last feature map is taken before its ReLU."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.layers import BatchNorm, Block, Maps, conv
from mcua_jax.models.pretrained import KeyMap
from mcua_jax.models.resnet import Stem

_KEY_MAP: KeyMap = (
    (r"^features\.(conv|norm)0\.", r"0.layers.0.\1."),
    (r"\.(conv|norm)\.(\d)\.", r".\1\2."),
    (r"^features\.denseblock(\d)\.denselayer(\d+)", lambda match: f"{match[1]}.layers.{int(match[2]) - 1}"),
    (r"^features\.transition(\d)\.", r"\1."),
    (r"^features\.norm5\.", "4.norm."),
)


class DenseLayer(nnx.Module):
    """Makes `growth` new channels from all the earlier ones."""

    def __init__(self, inputs: int, growth: int, *, rngs: nnx.Rngs) -> None:
        self.norm1 = BatchNorm(inputs, rngs=rngs)
        self.conv1 = conv(inputs, 4 * growth, 1, rngs=rngs)
        self.norm2 = BatchNorm(4 * growth, rngs=rngs)
        self.conv2 = conv(4 * growth, growth, 3, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        x = self.conv1(nnx.relu(self.norm1(x)))
        return self.conv2(nnx.relu(self.norm2(x)))


class DenseBlock(Block):
    """Dense layers and the transition after them. The last block has no transition, and ends at its batch norm."""

    def __init__(self, inputs: int, growth: int, depth: int, last: bool, *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([DenseLayer(inputs + n * growth, growth, rngs=rngs) for n in range(depth)])
        channels = inputs + depth * growth
        self.norm = BatchNorm(channels, rngs=rngs)
        self.conv = None if last else conv(channels, channels // 2, 1, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        for layer in self.layers:
            x = jnp.concatenate([x, layer(x)], axis=-1)
        x = self.norm(x)
        if self.conv is None:
            return x
        x = self.conv(nnx.relu(x))
        return nnx.avg_pool(x, (2, 2), strides=(2, 2))

    def pool(self, x: Maps) -> Float[Array, "batch feature"]:
        return super().pool(nnx.relu(x) if self.conv is None else x)


def _build(channels: int, growth: int, depths: tuple[int, ...], spec: Spec, patch: int, rngs: nnx.Rngs) -> list[Block]:
    blocks = [Block(Stem(channels, rngs=rngs))]
    for number, depth in enumerate(depths, 1):
        blocks.append(DenseBlock(channels, growth, depth, last=number == len(depths), rngs=rngs))
        channels = (channels + depth * growth) // 2
    return blocks


BACKBONES.update(
    densenet121=Architecture(partial(_build, 64, 32, (6, 12, 24, 16)), _KEY_MAP),
    densenet161=Architecture(partial(_build, 96, 48, (6, 12, 36, 24)), _KEY_MAP),
    densenet169=Architecture(partial(_build, 64, 32, (6, 12, 32, 32)), _KEY_MAP),
)
