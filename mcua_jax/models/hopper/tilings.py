"""The tile sizes for each kind of layer. Several blocks share a core, so that one multiplies while another waits."""

import math

from mcua_jax.models.hopper.convolution import Tiling
from mcua_jax.models.hopper.kernel_gradient import Walk
from mcua_jax.models.hopper.limits import GROUP

_CORES, _SHARED_BYTES, _RESERVED_BYTES = 132, 228 * 1024, 4096
_MOST_SLOTS = 6
LAG, HALF, WARPS = False, True, True
# Lines, pixels, inputs, outputs, blocks per core, and staged lines. The first row that divides the outputs is taken.
_TILES = {
    "1x1": [(1, 16, 64, 128, 2, 1), (1, 16, 64, 96, 2, 1), (1, 16, 64, 64, 2, 1), (1, 16, 32, 16, 2, 1)],
    "1x1 beside": [(1, 16, 64, 128, 2, 1), (1, 16, 64, 64, 2, 1), (1, 16, 32, 16, 2, 1)],
    "1x1 spread": [(2, 8, 64, 64, 2, 2), (2, 8, 32, 16, 2, 2)],
    "2x2": [(1, 8, 32, 128, 2, 1), (2, 8, 32, 64, 2, 2), (2, 8, 32, 16, 2, 2)],
    "3x3": [(4, 8, 32, 64, 2, 4), (4, 8, 32, 48, 2, 4), (4, 8, 32, 32, 2, 4), (4, 8, 32, 16, 2, 4)],
    "3x3 beside": [(4, 8, 32, 64, 2, 4), (4, 8, 32, 16, 2, 4)],
    "3x3 strided": [(1, 8, 32, 128, 2, 1), (2, 8, 32, 16, 2, 2)],
}


def fitted(
    side: int, stride: int, lines: int, pixels: int, inputs: int, outputs: int, per_core: int, staged: int, *more: bool
) -> Tiling:
    """With as many slots as shared memory has room for."""
    staged = staged or lines
    slot = 2 * inputs * (((lines - 1) * stride + side) * pixels * GROUP + side * outputs)
    room = _SHARED_BYTES // per_core - _RESERVED_BYTES - 2 * staged * pixels * GROUP * outputs
    return Tiling(lines, pixels, inputs, outputs, min(room // slot, _MOST_SLOTS), per_core * _CORES, staged, *more)


def for_convolution(side: int, stride: int, spread: int, inputs: int, outputs: int, beside: bool) -> Tiling:
    kind = " spread" if spread > 1 else " strided" if 1 < stride < side else " beside" if beside and side != 2 else ""
    lines, pixels, chunk, width, per_core, staged = next(
        t for t in _TILES[f"{side}x{side}{kind}"] if outputs % t[3] == 0
    )
    return fitted(
        side,
        stride,
        lines,
        pixels,
        math.gcd(inputs, chunk),
        width,
        per_core,
        lines if beside else staged,
        LAG,
        HALF,
        WARPS,
    )


def for_gradient(side: int, outputs: int) -> Walk:
    width = next(size for size in (128, 64, 32, 16) if outputs % size == 0)
    return Walk(8, width, 4, (2 if width == 128 else 3) * _CORES, HALF, WARPS)
