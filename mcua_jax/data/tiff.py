"""The picture in a TIFF, an OME-TIFF or an ImageJ file, read by tifffile."""

import math
from dataclasses import dataclass
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from jaxtyping import Shaped
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from mcua_jax.data.colour import TOO_DEEP, to_8_bits
from mcua_jax.errors import UnreadableImage
from mcua_jax.tiling import Size

Samples = Shaped[np.ndarray, "height width channel"]
_LARGEST_TILE = 4 * 8192**2  # in samples; a damaged header can ask for any amount of memory
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MICRONS = {
    **dict.fromkeys(("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "\\u00B5m", "micron", "microns"), 1.0),
    **{"nm": 1e-3, "mm": 1e3, "cm": 1e4, "inch": 25_400},
}
# The Pillow mode for each colour space and number of channels. Three grey channels are red, green and blue.
_MODES = {
    PHOTOMETRIC.MINISBLACK: {1: "L", 3: "RGB"},
    PHOTOMETRIC.MINISWHITE: {1: "L", 3: "RGB"},
    PHOTOMETRIC.PALETTE: {1: "RGB"},
    PHOTOMETRIC.RGB: {3: "RGB", 4: "RGB"},
    PHOTOMETRIC.YCBCR: {3: "YCbCr"},
    PHOTOMETRIC.SEPARATED: {4: "CMYK"},
}


def is_tiff(file: IO[bytes]) -> bool:
    signature = file.read(4)
    file.seek(0)
    return signature in _SIGNATURES


def _size(series: tifffile.TiffPageSeries) -> Size:
    return series.keyframe.imagewidth, series.keyframe.imagelength


@dataclass(frozen=True)
class Tiff:
    """The file's largest picture. Its other pages are previews, labels, or the coarser `levels` of a pyramid."""

    file: tifffile.TiffFile
    levels: list[tifffile.TiffPageSeries]

    @classmethod
    def open(cls, stream: IO[bytes]) -> "Tiff":
        """Reads the headers alone."""
        file = tifffile.TiffFile(stream)
        largest = max(file.series, key=lambda series: math.prod(_size(series)))
        return cls(file, largest.levels)

    @property
    def sizes(self) -> list[Size]:
        return [_size(level) for level in self.levels]

    @property
    def size(self) -> Size:
        return self.sizes[0]

    @property
    def is_deep(self) -> bool:
        return self.page.bitspersample == 16

    @property
    def is_plain_rgb(self) -> bool:
        """Whether any reader gets its colours, its levels and its scale right."""
        is_rgb = self.page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and self.page.bitspersample == 8
        return is_rgb and not (self.file.is_ome or self.file.is_imagej or self.page.subifds)

    @property
    def page(self) -> Any:
        return self.levels[0].keyframe

    @property
    def microns_per_pixel(self) -> float | None:
        if self.file.is_ome:
            described = ElementTree.fromstring(self.file.ome_metadata or "").findall(".//{*}Pixels[@PhysicalSizeX]")
            for pixels in (pixels for pixels in described if pixels.get("SizeX") == str(self.size[0])):
                unit = pixels.get("PhysicalSizeXUnit", "um")
                return float(pixels.attrib["PhysicalSizeX"]) * _MICRONS[unit] if unit in _MICRONS else None
        unit = (self.file.imagej_metadata or {}).get("unit") or {2: "inch", 3: "cm"}.get(self.page.resolutionunit, "")
        per_unit = self.page.resolution[0]
        return _MICRONS[unit] / per_unit if unit in _MICRONS and per_unit else None

    def check(self) -> None:
        """Refuses what is not one picture that we can read, and says what it is."""
        page, series = self.page, self.levels[0]
        others = [
            axis for axis, length in zip(series.axes, series.shape, strict=True) if axis not in "YX" and length > 1
        ]
        if others not in ([], ["C"], ["S"]) or [_size(one) for one in self.file.series].count(_size(series)) > 1:
            raise UnreadableImage("it holds several pages. Save the one to classify as an RGB image")
        if series.dtype.kind not in "ub" or series.dtype.itemsize > 2:
            raise UnreadableImage(TOO_DEEP)
        channels = series.size // math.prod(_size(series)) - self._has_alpha
        if channels not in _MODES.get(page.photometric, ()):
            space = getattr(page.photometric, "name", page.photometric)
            raise UnreadableImage(f"it has {channels} channels in the colour space {space}. Save it as RGB")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise UnreadableImage(f"its compression, {name}, is not one that we read. Save it with LZW or deflate")
        if any(part is None or not part.dataoffsets for part in series.pages):
            raise UnreadableImage("some of its channels are missing, or in other files. Save it as one RGB image")
        ends_in_file = max(np.add(page.dataoffsets, page.databytecounts)) <= self.file.filehandle.size
        if not ends_in_file or math.prod(page.chunks) > max(series.size, _LARGEST_TILE):
            raise UnreadableImage("it is truncated or damaged")

    def samples(self, level: int = 0, out: str | None = None) -> Samples:
        """`out` is tifffile's, where `memmap:FOLDER` decodes into a temporary file."""
        series = self.levels[level]
        array = np.moveaxis(series.asarray(out=out), (series.axes.index("Y"), series.axes.index("X")), (0, 1))
        return array.reshape(*array.shape[:2], -1)

    def picture(self, samples: Samples) -> Image.Image:
        """Some of the `samples` as an 8-bit image, before any colour profile."""
        page = self.page
        colours = samples[..., :-1] if self._has_alpha else samples
        mode = _MODES[page.photometric][colours.shape[-1]]
        if page.photometric == PHOTOMETRIC.PALETTE:
            pixels = to_8_bits(page.colormap, 16 if page.colormap.max() > 255 else 8).T[colours[..., 0].astype(int)]
        else:
            pixels = to_8_bits(colours[..., : Image.getmodebands(mode)], page.bitspersample)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            pixels = 255 - pixels
        if mode == "YCbCr" and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG2000):
            mode = "RGB"  # the codec has converted it
        picture = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
        if not self._has_alpha:
            return picture
        alpha = Image.fromarray(to_8_bits(samples[..., -1], page.bitspersample))
        is_premultiplied = page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA
        return Image.merge("RGBa" if is_premultiplied else "RGBA", [*picture.convert("RGB").split(), alpha])

    @property
    def _has_alpha(self) -> bool:
        return self.page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
