"""Telling tissue from glass by its texture, which a tint, uneven lighting or a black border does not have."""

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image
from scipy import ndimage

from mcua_jax.data.duplicates import Sketches
from mcua_jax.tiling import Size

_MIN_CURVATURE = 6  # in grey levels; a sketch has averaged away the sensor's noise
_MIN_CHROMA = 10
_CHUNK = 4096


def is_textured(grey: UInt8[np.ndarray, "*batch height width"]) -> Bool[np.ndarray, "*batch height width"]:
    """Whether the brightness bends at or beside each pixel, which is about as wide as a few cells."""
    levels = grey.astype(np.int16)
    bends = [np.abs(ndimage.correlate1d(levels, [1, -2, 1], axis, mode="nearest")) for axis in (-2, -1)]
    return ndimage.maximum_filter(np.maximum(*bends) > _MIN_CURVATURE, size=2, axes=(-2, -1))


def tissue_shares(sketches: Sketches) -> Float[np.ndarray, " image"]:
    """The share of each picture that is tissue. Fat and wide lumens count as glass.

    >>> sketch = np.full((32, 32), 240, np.uint8)
    >>> sketch[:, :14] = np.random.default_rng(0).integers(100, 200, (32, 14))
    >>> tissue_shares(sketch[None]).round(1).tolist()
    [0.5]
    """
    chunks = (sketches[start : start + _CHUNK] for start in range(0, len(sketches), _CHUNK))
    return np.concatenate([is_textured(chunk).mean(axis=(1, 2)) for chunk in chunks])


def tissue_mask(picture: Image.Image, sketch_size: Size) -> Bool[np.ndarray, "height width"]:
    """Where a picture has both texture, judged at `sketch_size`, and colour, unless it is all grey. Dust has none."""
    grey = np.asarray(picture.convert("L").resize(sketch_size, Image.Resampling.BOX))
    # Closed, since smooth stroma amid tissue is tissue too.
    closed = ndimage.grey_closing(is_textured(grey), size=5)
    textured = Image.fromarray(closed).resize(picture.size, Image.Resampling.NEAREST)
    chroma = ndimage.uniform_filter(np.ptp(np.asarray(picture), axis=-1).astype(np.float32), 3)
    return np.asarray(textured) & ((chroma > _MIN_CHROMA) | ~chroma.any())
