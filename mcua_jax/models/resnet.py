"""ResNet (He et al., 2016), with torchvision's stride on the 3x3 convolution."""

from functools import partial

from flax import nnx

from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.layers import BatchNorm, Block, Maps, conv

_KEY_MAP = (
    (r"^conv1\.", "0.layers.0.conv."),
    (r"^bn1\.", "0.layers.0.norm."),
    (r"^layer(\d)\.", r"\1.layers."),
    (r"\.bn(\d)\.", r".norm\1."),
    (r"\.downsample\.0\.", ".shortcut.conv."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)


class Stem(nnx.Module):
    """DenseNet starts the same way."""

    def __init__(self, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.conv = conv(3, outputs, 7, stride=2, rngs=rngs)
        self.norm = BatchNorm(outputs, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        x = nnx.relu(self.norm(self.conv(x)))
        return nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))


class Projection(nnx.Module):
    """The shortcut of a block that changes the size of its maps."""

    def __init__(self, inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs) -> None:
        self.conv = conv(inputs, outputs, 1, stride, rngs=rngs)
        self.norm = BatchNorm(outputs, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        return self.norm(self.conv(x))


class BasicBlock(nnx.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, *, rngs: nnx.Rngs) -> None:
        self.conv1 = conv(inputs, width, 3, stride, rngs=rngs)
        self.norm1 = BatchNorm(width, rngs=rngs)
        self.conv2 = conv(width, width, 3, rngs=rngs)
        self.norm2 = BatchNorm(width, rngs=rngs)
        self.shortcut = Projection(inputs, width, stride, rngs=rngs) if inputs != width or stride > 1 else None

    def __call__(self, x: Maps) -> Maps:
        y = nnx.relu(self.norm1(self.conv1(x)))
        y = self.norm2(self.conv2(y))
        residual = x if self.shortcut is None else self.shortcut(x)
        return nnx.relu(y + residual)


class Bottleneck(nnx.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, *, rngs: nnx.Rngs) -> None:
        outputs = width * self.expansion
        self.conv1 = conv(inputs, width, 1, rngs=rngs)
        self.norm1 = BatchNorm(width, rngs=rngs)
        self.conv2 = conv(width, width, 3, stride, rngs=rngs)
        self.norm2 = BatchNorm(width, rngs=rngs)
        self.conv3 = conv(width, outputs, 1, rngs=rngs)
        self.norm3 = BatchNorm(outputs, rngs=rngs)
        self.shortcut = Projection(inputs, outputs, stride, rngs=rngs) if inputs != outputs or stride > 1 else None

    def __call__(self, x: Maps) -> Maps:
        y = nnx.relu(self.norm1(self.conv1(x)))
        y = nnx.relu(self.norm2(self.conv2(y)))
        y = self.norm3(self.conv3(y))
        residual = x if self.shortcut is None else self.shortcut(x)
        return nnx.relu(y + residual)


def _build(
    layer: type[BasicBlock | Bottleneck], depths: tuple[int, ...], spec: Spec, patch: int, rngs: nnx.Rngs
) -> list[Block]:
    channels = 64
    blocks = [Block(Stem(channels, rngs=rngs))]
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        layers = []
        for number in range(depth):
            stride = 2 if stage > 0 and number == 0 else 1
            layers.append(layer(channels, width, stride, rngs=rngs))
            channels = width * layer.expansion
        blocks.append(Block(*layers))
    return blocks


BACKBONES.update(
    resnet18=Architecture(partial(_build, BasicBlock, (2, 2, 2, 2)), _KEY_MAP),
    resnet50=Architecture(partial(_build, Bottleneck, (3, 4, 6, 3)), _KEY_MAP),
    resnet152=Architecture(partial(_build, Bottleneck, (3, 8, 36, 3)), _KEY_MAP),
)
