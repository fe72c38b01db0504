"""ResNet (He et al., 2016), with torchvision's stride on the 3x3 convolution."""

from functools import partial

from flax import nnx

from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.fused import Pending
from mcua_jax.models.kernels import max_pool
from mcua_jax.models.layers import Block, ConvUnit, Mode
from mcua_jax.models.shapes import Maps

_KEY_MAP = (
    (r"^conv1\.", "0.layers.0.conv."),
    (r"^bn1\.", "0.layers.0.norm."),
    (r"^layer(\d)\.", r"\1.layers."),
    (r"\.conv(\d)\.", r".unit\1.conv."),
    (r"\.bn(\d)\.", r".unit\1.norm."),
    (r"\.downsample\.0\.", ".shortcut.conv."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)


class Stem(ConvUnit):
    """DenseNet starts the same way."""

    def __init__(self, outputs: int) -> None:
        super().__init__(3, outputs, 7, 2)

    def __call__(self, x: Maps, mode: Mode) -> Maps:
        return max_pool(super().__call__(x, mode))


class Residual(nnx.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        bottleneck = outputs != width
        self.unit1 = ConvUnit(inputs, width, 1) if bottleneck else ConvUnit(inputs, width, 3, stride)
        self.unit2 = ConvUnit(width, width, 3, stride if bottleneck else 1)
        self.unit3 = ConvUnit(width, outputs, 1) if bottleneck else None
        self.shortcut = ConvUnit(inputs, outputs, 1, stride) if inputs != outputs or stride > 1 else None

    def __call__(self, x: Maps, mode: Mode) -> Maps:
        y, last = self.unit1.follow(Pending(x), mode), self.unit2
        if self.unit3 is not None:
            y, last = self.unit2.follow(y, mode), self.unit3
        if self.shortcut is not None:
            x = self.shortcut.follow(Pending(x), mode, rectify=False).settle()
        return last.follow(y, mode, skip=x).settle()


def build(depths: tuple[int, ...], expansion: int, spec: Spec, patch: int) -> list[Block]:
    blocks, inputs = [Block(Stem(64))], 64
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        outputs = width * expansion
        first = Residual(inputs, width, outputs, 2 if stage else 1)
        blocks.append(Block(first, *(Residual(outputs, width, outputs, 1) for _ in range(depth - 1))))
        inputs = outputs
    return blocks


BACKBONES.update(
    resnet18=Architecture(partial(build, (2, 2, 2, 2), 1), _KEY_MAP),
    resnet50=Architecture(partial(build, (3, 4, 6, 3), 4), _KEY_MAP),
    resnet152=Architecture(partial(build, (3, 8, 36, 3), 4), _KEY_MAP),
)
