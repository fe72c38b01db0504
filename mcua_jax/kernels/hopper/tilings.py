"""Which layers the kernels take, and with what tile sizes. Unlike the kernels, this imports no GPU library.

Every size here has run on an H100. Two or three blocks share a core, so that one multiplies while another waits.
"""

import math
from typing import NamedTuple

from mcua_jax.kernels.shapes import Affine, Kernel, Maps

GROUP = 8  # images
FEWEST_INPUTS, FEWEST_OUTPUTS = 16, 32
_CORES = 132
_BYTES_PER_BLOCK = 110 * 1024  # half of a core's shared memory, less what the compiler takes
_MOST_SLOTS = 6


class Tiling(NamedTuple):
    """A tile has `lines` of `pixels` with `outputs` channels, and a step reads `inputs` channels.

    Shared memory holds `staged` lines of the result, and the operands of `slots` steps.
    """

    lines: int
    pixels: int
    inputs: int
    outputs: int
    staged: int
    slots: int = 0
    blocks: int = 2 * _CORES

    def reach(self, side: int, stride: int) -> int:
        """How many lines of the input a tile reads."""
        return (self.lines - 1) * stride + side


class Walk(NamedTuple):
    """The same for the gradient of the weights."""

    outputs: int
    blocks: int
    pixels: int = 8
    inputs: int = 64
    slots: int = 4


# The first whose `outputs` divide the layer's is taken.
_TILINGS = {
    "1x1": [Tiling(1, 16, 64, outputs, 1) for outputs in (128, 96, 64)],
    "1x1 spread": [Tiling(2, 8, 64, 64, 2)],
    "2x2": [Tiling(1, 8, 32, 128, 1), Tiling(2, 8, 32, 64, 2)],
    "3x3": [Tiling(4, 8, 32, outputs, 4) for outputs in (64, 48, 32)],
    "3x3 strided": [Tiling(1, 8, 32, 128, 1)],
}


def _choices(side: int, stride: int, spread: int, outputs: int) -> list[Tiling]:
    kind = " spread" if spread > 1 else " strided" if 1 < stride < side else ""
    return [tiling for tiling in _TILINGS.get(f"{side}x{side}{kind}", ()) if outputs % tiling.outputs == 0]


def fits(x: Maps, kernel: Kernel, stride: int) -> bool:
    (batch, height, _, channels), (side, _, _, outputs) = x.shape, kernel.shape
    whole_tiles = batch % GROUP == height % stride == max(channels, FEWEST_INPUTS) % FEWEST_INPUTS == 0
    return whole_tiles and stride <= 2 and (side, stride) != (2, 1) and bool(_choices(side, stride, 1, outputs))


def has_gradient(x: Maps, before: Affine | None, kernel: Kernel, stride: int) -> bool:
    side, _, inputs, outputs = kernel.shape
    is_first_layer = before is None and inputs <= FEWEST_INPUTS and stride == 1
    whole_tiles = outputs % 64 == 0 and (inputs % 64 == 0 or is_first_layer)
    return whole_tiles and inputs == x.shape[-1] and (side, stride) in ((3, 1), (2, 2))


def for_convolution(side: int, stride: int, spread: int, inputs: int, outputs: int) -> Tiling:
    tiling = _choices(side, stride, spread, outputs)[0]
    inputs, rows = math.gcd(inputs, tiling.inputs), tiling.pixels * GROUP
    slot_values = inputs * (tiling.reach(side, stride) * rows + side * tiling.outputs)
    spare_values = _BYTES_PER_BLOCK // 2 - tiling.staged * rows * tiling.outputs
    return tiling._replace(inputs=inputs, slots=min(spare_values // slot_values, _MOST_SLOTS))


def for_gradient(outputs: int) -> Walk:
    width = math.gcd(outputs, 128)
    return Walk(width, (2 if width == 128 else 3) * _CORES)
