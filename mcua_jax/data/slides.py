"""Reading a whole slide field by field, at the detail that is asked for."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from mcua_jax.data.images import decoding
from mcua_jax.data.pyramids import Pyramid, open_pyramid
from mcua_jax.errors import UnreadableImage, UserError
from mcua_jax.tiling import Size

_PLAUSIBLE_MICRONS = (0.05, 20)
_STRIP_PIXELS = 4_000_000


@dataclass(frozen=True)
class Slide:
    """Positions and sizes are in pixels of the finest level."""

    path: Path
    pyramid: Pyramid

    @property
    def microns_per_pixel(self) -> float | None:
        """None if the slide does not say, or says what only a printing resolution such as 72 dpi would."""
        stated = self.pyramid.microns_per_pixel or 0
        return stated if _PLAUSIBLE_MICRONS[0] <= stated <= _PLAUSIBLE_MICRONS[1] else None

    def field_starts(self, field: Size) -> tuple[list[int], list[int]]:
        """The columns' and rows' first pixels. The last field moves back so that it ends at the slide's edge."""
        lefts, tops = (
            [min(start, side - step) for start in range(0, side, step)]
            for side, step in zip(self.pyramid.size, field, strict=True)
        )
        return lefts, tops

    def read(self, left: int, top: int, field: Size, size: Size) -> Image.Image:
        """A field scaled to `size`, from the coarsest level that has the detail. Unscanned parts are white."""
        downsamples = self.pyramid.downsamples
        factor = max((factor for factor in downsamples if factor <= 1.01 * field[0] / size[0]), default=downsamples[0])
        width, height = (max(round(side / factor), 1) for side in field)
        # A level can be far finer than needed, so it is read in strips that shrink one by one.
        shrink = max(width // (2 * size[0]), 1)
        rows = shrink * max(_STRIP_PIXELS // (width * shrink), 1)
        picture = Image.new("RGB", (math.ceil(width / shrink), math.ceil(height / shrink)), "white")
        for start in range(0, height, rows):
            corner = left, top + round(start * factor)
            with _reading(self.path):
                strip = self.pyramid.read(downsamples.index(factor), corner, (width, min(rows, height - start)))
            picture.paste(strip.reduce(shrink), (0, start // shrink))
        return picture.resize(size, Image.Resampling.BICUBIC)


@contextmanager
def open_slide(path: Path, scratch: Path) -> Iterator[Slide]:
    """`scratch` is a folder with room for a decoded level."""
    with ExitStack() as stack:
        with _reading(path):
            pyramid = stack.enter_context(open_pyramid(path, scratch))
        yield Slide(path, pyramid)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with decoding():
            yield
    except UnreadableImage as error:
        raise UserError(f"Cannot use {path}: {error}.") from error
