"""The three kinds of slide file, each as levels from which a region can be read."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from PIL import Image

from mcua_jax.data.colour import require_full_range, to_srgb
from mcua_jax.data.images import SLIDE_SUFFIXES, decode_jpeg_2000, has_16_bits
from mcua_jax.data.tiff import Samples, Tiff, is_tiff
from mcua_jax.errors import UnreadableImage
from mcua_jax.tiling import Size

_MOST_WHOLE_PIXELS = 500_000_000  # 2 GB once decoded
_MICRONS_PER_INCH = 25_400


class Pyramid(Protocol):
    """`origin` is where the scanned region starts, in formats that have a margin around it."""

    size: Size
    downsamples: list[float]
    microns_per_pixel: float | None
    origin: Size

    def read(self, level: int, corner: Size, size: Size) -> Image.Image:
        """A region in sRGB. Its `corner` is in pixels of the finest level, and its `size` in those of `level`."""


class ScannerPyramid:
    """A scanner's own format, or a tiled TIFF, of which OpenSlide decodes only the tiles that it needs."""

    def __init__(self, slide: Any) -> None:
        properties = slide.properties
        self.size = slide.dimensions
        self.downsamples = list(slide.level_downsamples)
        self.microns_per_pixel = float(properties.get("openslide.mpp-x", 0)) or None
        self.origin = int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0))
        self._slide = slide

    def read(self, level: int, corner: Size, size: Size) -> Image.Image:
        import openslide

        try:
            region = self._slide.read_region(corner, level, size)
        except openslide.OpenSlideError as error:
            raise UnreadableImage(f"it is damaged near x={corner[0]}, y={corner[1]} ({error})") from error
        return to_srgb(region, region.info.get("icc_profile"))


class TiffPyramid:
    """A plain TIFF or an OME-TIFF. A level is decoded on first use, into a temporary file in `scratch`."""

    def __init__(self, tiff: Tiff, scratch: Path) -> None:
        self.size = tiff.size
        self.downsamples = [tiff.size[0] / width for width, _ in tiff.sizes]
        self.microns_per_pixel = tiff.microns_per_pixel
        self.origin = 0, 0
        self._tiff, self._scratch = tiff, scratch
        self._levels: dict[int, Samples] = {}
        self._lock = threading.Lock()

    def _samples(self, level: int) -> Samples:
        with self._lock:
            if level not in self._levels:
                # A mapped file that outgrows its disk kills the process.
                if (needed := self._tiff.levels[level].nbytes) > shutil.disk_usage(self._scratch).free:
                    raise UnreadableImage(f"decoding it needs {needed / 1e9:.1f} GB free in {self._scratch}")
                samples = self._tiff.samples(level, out=f"memmap:{self._scratch}")
                if self._tiff.is_deep:
                    step = max(len(samples) // 256, 1)
                    require_full_range(np.asarray(self._tiff.picture(samples[::step, ::step])))
                self._levels[level] = samples
            return self._levels[level]

    def read(self, level: int, corner: Size, size: Size) -> Image.Image:
        samples = self._samples(level)
        height, width, _ = samples.shape
        # Rounding can carry a region a pixel past the level's edge.
        left = max(min(round(corner[0] / self.downsamples[level]), width - size[0]), 0)
        top = max(min(round(corner[1] / self.downsamples[level]), height - size[1]), 0)
        region = self._tiff.picture(samples[top : top + size[1], left : left + size[0]])
        return to_srgb(region, self._tiff.page.iccprofile)


class WholePicture:
    """A stitched JPEG, PNG or the like, which can only be decoded whole."""

    def __init__(self, file: IO[bytes]) -> None:
        image = _open_large(file)
        if image.width * image.height > _MOST_WHOLE_PIXELS:
            raise UnreadableImage(f"it has more than {_MOST_WHOLE_PIXELS:,} pixels. Save it as a tiled TIFF")
        dpi, _ = image.info.get("dpi", (0, 0))
        self.size = image.size
        self.downsamples = [1.0]
        self.microns_per_pixel = _MICRONS_PER_INCH / float(dpi) if dpi else None
        self.origin = 0, 0
        self._profile = image.info.get("icc_profile")
        image, is_deep = decode_jpeg_2000(file) if image.format == "JPEG2000" else (image, has_16_bits(image))
        image.load()
        self._image = image
        if is_deep:
            require_full_range(np.asarray(to_srgb(image.resize((256, 256), Image.Resampling.NEAREST), None)))

    def read(self, level: int, corner: Size, size: Size) -> Image.Image:
        left, top = corner
        return to_srgb(self._image.crop((left, top, left + size[0], top + size[1])), self._profile)


def _open_large(file: IO[bytes]) -> Image.Image:
    """Pillow's own limit on size is lower than ours, and can only be lifted for the whole process."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        return Image.open(file)
    finally:
        Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def open_pyramid(path: Path, scratch: Path) -> Iterator[Pyramid]:
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        slide = _open_with_openslide(path)
        if slide is not None:
            stack.enter_context(slide)
        if slide is not None and slide.properties["openslide.vendor"] != "generic-tiff":
            yield ScannerPyramid(slide)
        elif not is_tiff(file):
            yield WholePicture(file)
        else:
            tiff = Tiff.open(file)
            tiff.check()
            yield ScannerPyramid(slide) if slide is not None and tiff.is_plain_rgb else TiffPyramid(tiff, scratch)


def _open_with_openslide(path: Path) -> Any:
    """None for a file that may be read without it."""
    is_required = path.suffix.lower() in SLIDE_SUFFIXES
    try:
        import openslide
    except ImportError as error:
        if is_required:
            raise UnreadableImage("it needs the `slide` extra. In the checkout: pip install '.[slide]'") from error
        return None
    try:
        return openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        if is_required:
            raise UnreadableImage(f"OpenSlide cannot open it ({error})") from error
        return None
