"""Reading a whole slide field by field, so that memory does not depend on its size."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mcua_jax.errors import UserError
from mcua_jax.tiling import Size

_MIN_TISSUE = 0.1
_PLAUSIBLE_MICRONS = (0.05, 20)
_STRIP_PIXELS = 4_000_000


@dataclass(frozen=True)
class Slide:
    """Positions and sizes are in pixels of the finest level."""

    path: Path
    reader: Any

    @classmethod
    def open(cls, path: Path) -> "Slide":
        try:
            import openslide
        except ImportError as error:
            raise UserError("Slides need the `slide` extra. In the checkout: pip install '.[slide]'") from error
        try:
            return cls(path, openslide.OpenSlide(path))
        except openslide.OpenSlideError as error:
            raise UserError(f"OpenSlide cannot open {path}: {error}. For a plain image, use `mcua predict`.") from error

    @property
    def microns_per_pixel(self) -> float | None:
        """None if the slide does not say, or says what only a printing resolution such as 72 dpi would."""
        stated = float(self.reader.properties.get("openslide.mpp-x", 0))
        return stated if _PLAUSIBLE_MICRONS[0] <= stated <= _PLAUSIBLE_MICRONS[1] else None

    @property
    def scan_origin(self) -> Size:
        """Where the scanned region starts, in formats that have a margin around it."""
        return int(self.reader.properties.get("openslide.bounds-x", 0)), int(
            self.reader.properties.get("openslide.bounds-y", 0)
        )

    def field_starts(self, field: Size) -> tuple[list[int], list[int]]:
        """The columns' and rows' first pixels. The last field moves back so that it ends at the slide's edge."""
        lefts, tops = (
            [min(start, side - step) for start in range(0, side, step)]
            for side, step in zip(self.reader.dimensions, field, strict=True)
        )
        return lefts, tops

    def read(self, left: int, top: int, field: Size, size: Size) -> Image.Image:
        """A field scaled to `size`, from the coarsest level that has the detail. Unscanned parts are white."""
        import openslide

        level = self.reader.get_best_level_for_downsample(1.01 * field[0] / size[0])
        factor = self.reader.level_downsamples[level]
        width, height = (max(round(side / factor), 1) for side in field)
        # A level can be far finer than needed, so it is read in strips that shrink one by one.
        shrink = max(width // (2 * size[0]), 1)
        rows = shrink * max(_STRIP_PIXELS // (width * shrink), 1)
        picture = Image.new("RGB", (math.ceil(width / shrink), math.ceil(height / shrink)))
        for start in range(0, height, rows):
            try:
                strip = self.reader.read_region(
                    (left, top + round(start * factor)), level, (width, min(rows, height - start))
                )
            except openslide.OpenSlideError as error:
                raise UserError(f"{self.path} is damaged near x={left}, y={top}: {error}. Copy it again.") from error
            glass = Image.new("RGB", strip.size, "white")
            glass.paste(strip, mask=strip)
            picture.paste(glass.reduce(shrink), (0, start // shrink))
        return picture.resize(size, Image.Resampling.BICUBIC)


def has_tissue(preview: Image.Image) -> bool:
    """Stained tissue has colour; glass, dust and a scanner's black border have none."""
    pixels = np.asarray(preview)
    return bool(np.mean(np.ptp(pixels, axis=-1) > 18) >= _MIN_TISSUE)
