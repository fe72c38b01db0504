"""The tile sizes that suit each shape. Two blocks share a core, so that one multiplies while the other waits."""

import math

from mcua_jax.models.hopper.convolution import Tiling
from mcua_jax.models.hopper.kernel_gradient import Walk
from mcua_jax.models.hopper.limits import GROUP

_CORES, _SHARED_BYTES = 132, 228 * 1024


def fitted(side, lines, pixels, inputs, outputs, per_core=2, staged=0, *more):
    staged = staged or lines
    reach = lines + 2 if side == 3 else lines * side
    slot = 2 * inputs * (reach * pixels * GROUP + side * outputs)
    room = _SHARED_BYTES // per_core - 4096 - 2 * staged * pixels * GROUP * outputs
    return Tiling(lines, pixels, inputs, outputs, min(room // slot, 6), per_core * _CORES, staged, *more)


def for_convolution(side: int, inputs: int, target: tuple[int, ...], beside: bool) -> Tiling:
    outputs = next(size for size in (128, 96, 64, 48, 32, 16) if target[-1] % size == 0)
    lines, pixels = (1, 16) if side == 1 else (2 if outputs > 64 else 4 if side == 3 else 2, 8)
    if side == 1 and target[0] > 1:
        lines, pixels = 2, 8
    if side == 3 and beside and outputs > 64:
        lines, outputs = 4, math.gcd(outputs, 64)
    return fitted(
        side,
        lines,
        pixels,
        math.gcd(inputs, 32),
        outputs,
        2,
        1 if side > 1 and outputs > 64 and not beside else 0,
        False,
        True,
    )


def for_gradient(side: int, outputs: int) -> Walk:
    return Walk(8, next(size for size in (64, 48, 32, 16) if outputs % size == 0), 6, 2 * _CORES, True)
