"""Writes a pyramidal TIFF of 50,000 x 50,000 pixels at 0.25 microns, with generated tissue on glass.

    python benchmarks/large_slide.py FILE.tif

Run `mcua slide` on it under `/usr/bin/time -v` for the peak memory. Its levels agree only roughly.
"""

import sys
from collections.abc import Iterator

import imagecodecs
import numpy as np
import tifffile

from mcua_jax.data import synthetic

SIDE, TILE, MICRONS = 50_000, 512, 0.25


def tiles(side: int) -> Iterator[bytes]:
    glass = imagecodecs.jpeg8_encode(np.full((TILE, TILE, 3), 244, np.uint8))
    # A 512-pixel tile at this scale spans about 64 pixels of a generated picture.
    pictures = (synthetic.draw(n, 0, (64 * SIDE // side,) * 2).resize((TILE, TILE)) for n in range(3))
    tissue = [imagecodecs.jpeg8_encode(np.asarray(picture)) for picture in pictures]
    for top in range(0, side, TILE):
        for left in range(0, side, TILE):
            yield tissue[3 * left // side] if np.hypot(top / side - 0.5, left / side - 0.5) < 0.45 else glass


if __name__ == "__main__":
    with tifffile.TiffWriter(sys.argv[1], bigtiff=True) as writer:
        for level in (1, 4, 16):
            options = {
                "resolution": (1e4 / MICRONS / level,) * 2,
                "resolutionunit": "centimeter",
                "compression": "jpeg",
            }
            shape = SIDE // level, SIDE // level, 3
            writer.write(
                tiles(shape[0]), shape=shape, dtype=np.uint8, tile=(TILE, TILE), subfiletype=level > 1, **options
            )
