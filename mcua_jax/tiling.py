"""Scales and patch grids. Sizes are (width, height); grids are (rows, columns)."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

Size = tuple[int, int]
Grid = tuple[int, int]


def grid_shape(size: Size, patch: int, stride: int, cover: bool = False) -> Grid:
    """Rows and columns of patches: `1 + floor((side - patch) / stride)` each, as in MCUa's Eq. 1.

    With `cover` the stride is a guide, and the count is the nearest one that can reach every pixel.

    >>> grid_shape((448, 336), 224, 112)
    (2, 3)
    """
    if min(size) < patch:
        raise ValueError(f"a {size[0]}x{size[1]} image is smaller than a {patch}-pixel patch")

    def count(side: int) -> int:
        room = side - patch
        return 1 + (max(round(room / stride), math.ceil(room / patch)) if cover else room // stride)

    return count(size[1]), count(size[0])


def patch_origins(size: Size, patch: int, stride: int, cover: bool = False) -> Int[np.ndarray, "patch 2"]:
    """The (top, left) corner of every patch, in row-major order. With `cover` they spread from edge to edge.

    >>> patch_origins((296, 224), 224, 36).tolist()
    [[0, 0], [0, 36], [0, 72]]
    """
    tops, lefts = (
        np.linspace(0, side - patch, count).round() if cover else np.arange(count) * stride
        for side, count in zip(size[::-1], grid_shape(size, patch, stride, cover), strict=True)
    )
    return np.array([(top, left) for top in tops for left in lefts], np.int32)


def typical_size(sizes: Sequence[Size]) -> Size:
    """The median size, with portrait images turned to landscape."""
    short, long = np.median(np.sort(np.asarray(sizes), axis=1), axis=0)
    return round(long), round(short)


def scaled_size(native: Size, short_side: int, patch: int, stride: int) -> Size:
    """`native` at its own aspect ratio, with a short side of a patch plus whole strides, up to `short_side`.

    >>> scaled_size((2048, 1536), 336, 224, 112), scaled_size((96, 96), 336, 224, 112)
    ((448, 336), (224, 224))
    """
    height = min(patch + stride * max(round((native[1] - patch) / stride), 0), max(short_side, patch))
    return round(height * native[0] / native[1]), height
