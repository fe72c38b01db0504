"""Scales and patch grids. Sizes are (width, height); grids are (rows, columns)."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

Size = tuple[int, int]
Grid = tuple[int, int]
_PATCH_STEP = 56  # four of DINOv2's cells


def grid_shape(size: Size, patch: int, stride: int, cover: bool = False) -> Grid:
    """Rows and columns of patches: `1 + floor((side - patch) / stride)` each, as in MCUa's Eq. 1.

    With `cover` the stride is a guide, and the count is the nearest one that can reach every pixel.

    >>> grid_shape((448, 336), 224, 112)
    (2, 3)
    """
    width, height = size
    if min(size) < patch:
        raise ValueError(f"a {width}x{height} image is smaller than a {patch}-pixel patch")

    def count(side: int) -> int:
        room = side - patch
        if not cover:
            return 1 + room // stride
        nearest_steps = round(room / stride)
        fewest_steps = math.ceil(room / patch)
        return 1 + max(nearest_steps, fewest_steps)

    return count(height), count(width)


def patch_origins(size: Size, patch: int, stride: int, cover: bool = False) -> Int[np.ndarray, "patch 2"]:
    """The (top, left) corner of every patch, in row-major order. With `cover` they spread from edge to edge.

    >>> patch_origins((296, 224), 224, 36).tolist()
    [[0, 0], [0, 36], [0, 72]]
    """

    def offsets(side: int, count: int) -> np.ndarray:
        if cover:
            return np.linspace(0, side - patch, count).round()
        return np.arange(count) * stride

    width, height = size
    rows, columns = grid_shape(size, patch, stride, cover)
    tops = offsets(height, rows)
    lefts = offsets(width, columns)
    return np.array([(top, left) for top in tops for left in lefts], np.int32)


def typical_size(sizes: Sequence[Size]) -> Size:
    """The median size, with portrait images turned to landscape.

    >>> typical_size([(700, 460), (460, 700), (2048, 1536)])
    (700, 460)
    """
    sorted_sides = np.sort(np.asarray(sizes), axis=1)
    short, long = np.median(sorted_sides, axis=0)
    return round(long), round(short)


def fitted_patch(native: Size, patch: int, max_zoom: float) -> int:
    """`patch`, or a smaller one if an image would have to be enlarged by more than about `max_zoom` to fill it.

    >>> fitted_patch((448, 336), 224, 2), fitted_patch((50, 50), 224, 2), fitted_patch((256, 256), 168, 0.5)
    (224, 112, 112)
    """
    steps = round(min(native) * max_zoom / _PATCH_STEP)
    return min(patch, max(steps, 1) * _PATCH_STEP)


def scaled_size(native: Size, short_side: int, patch: int, stride: int) -> Size:
    """`native` at its own aspect ratio, with a short side of a patch plus whole strides, up to `short_side`.

    >>> scaled_size((2048, 1536), 336, 224, 112), scaled_size((96, 96), 336, 224, 112)
    ((448, 336), (224, 224))
    """
    native_width, native_height = native
    strides = max(round((native_height - patch) / stride), 0)
    max_height = max(short_side, patch)
    height = min(patch + stride * strides, max_height)
    width = round(height * native_width / native_height)
    return width, height
