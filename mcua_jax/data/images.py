"""Decoding an image file to 8-bit RGB, and scaling it to a branch's frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from mcua_jax.data.dataset import ImageSource
from mcua_jax.errors import UserError
from mcua_jax.tiling import Size

Pixels = UInt8[np.ndarray, "height width 3"]
MAX_PIXELS = 50_000_000
SLIDE_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide"})
BAG_SUFFIXES = frozenset({".h5", ".hdf5", ".npy", ".pt", ".npz"})  # of feature files; the last two are refused by name
_USE_SLIDE = "Classify whole slides with `mcua slide`"
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels. {_USE_SLIDE}"


class UnreadableImage(UserError):
    """The message is the reason alone; the caller adds the file's name."""


class WholeSlide(UnreadableImage):
    """Too large to be one field."""


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    if isinstance(source, Path) and source.suffix.lower() in SLIDE_SUFFIXES:
        raise WholeSlide(f"it is a whole slide. {_USE_SLIDE}")
    if isinstance(source, Path) and source.suffix.lower() in BAG_SUFFIXES:
        raise UnreadableImage("it is a feature file, and this needs an image")
    try:
        with _open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise WholeSlide(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError as error:
        raise WholeSlide(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("it is damaged, or not an 8- or 16-bit TIFF, PNG, JPEG or BMP") from error
    except (OSError, SyntaxError, ValueError, EOFError, TypeError) as error:
        raise UnreadableImage(getattr(error, "strerror", None) or f"it is truncated or damaged ({error})") from error


def _open(source: ImageSource) -> Image.Image:
    """An image of our own, which may be changed and closed."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    if isinstance(source, Image.Image):
        return source.copy()
    return Image.open(source if isinstance(source, Path) else source())


def read_size(source: ImageSource) -> Size:
    """Reads the header alone."""
    with _opened(source) as image:
        return image.size


def decode(source: ImageSource) -> Image.Image:
    """The picture as 8-bit RGB, upright, with anything transparent shown as glass."""
    with _opened(source) as image:
        if _is_stack(image):
            raise UnreadableImage("it holds several pages. Save the one to classify as an RGB image")
        if image.mode in ("I", "F"):
            raise UnreadableImage("it has 32-bit or signed samples. Save it with 8 or 16 bits")
        deep = image.mode.startswith("I;16") or 16 in _tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE, ())
        if is_planar_16_bit(image):
            image = _read_planes(image)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        picture = image.convert("RGB")
    if deep and 0 < np.asarray(picture).max() < 16:
        raise UnreadableImage("it uses at most 12 of its 16 bits, so white is unknown. Save it at full range")
    return picture


def _tiff_tag(image: Image.Image, tag: int, default: Any) -> Any:
    return image.tag_v2.get(tag, default) if isinstance(image, TiffImagePlugin.TiffImageFile) else default


def is_planar_16_bit(image: Image.Image) -> bool:
    """Pillow scrambles an uncompressed 16-bit TIFF that stores its channels as planes."""
    is_planar = _tiff_tag(image, TiffImagePlugin.PLANAR_CONFIGURATION, 1) == 2 and len(image.getbands()) > 1
    is_deep = 16 in _tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE, ())
    return is_planar and is_deep and image.info.get("compression") == "raw"


def _read_planes(image: Any) -> Image.Image:
    import tifffile

    image.fp.seek(0)
    planes = tifffile.imread(image.fp, key=0)[: len(image.getbands())]
    picture = Image.merge(image.mode, [Image.fromarray((plane >> 8).astype(np.uint8)) for plane in planes])
    picture.getexif()[ExifTags.Base.Orientation] = _tiff_tag(image, ExifTags.Base.Orientation, 1)
    return picture


def _is_stack(image: Image.Image) -> bool:
    """A TIFF's smaller pages are previews; pages of one size are channels or focal planes."""
    if image.format != "TIFF":
        return False
    sizes = [page.size for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return sizes.count(sizes[0]) > 1


def landscape(picture: Image.Image) -> Image.Image:
    """Tissue has no upright, so a portrait frame is turned rather than squeezed."""
    return picture.transpose(Image.Transpose.ROTATE_90) if picture.height > picture.width else picture


def content_box(picture_size: Size, size: Size, keep_aspect: bool) -> tuple[int, int, int, int]:
    """Where a landscape picture lies in its frame: left, top, width, height."""
    width, height = size
    if keep_aspect:
        scale = min(size[0] / picture_size[0], size[1] / picture_size[1])
        width, height = (max(round(side * scale), 1) for side in picture_size)
    return (size[0] - width) // 2, (size[1] - height) // 2, width, height


def to_frame(picture: Image.Image, size: Size, keep_aspect: bool) -> Pixels:
    """Scales a picture to `size`. With `keep_aspect` all of it stays, and mirror images fill any margin."""
    picture = landscape(picture)
    left, top, width, height = content_box(picture.size, size, keep_aspect)
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))
    return np.pad(pixels, ((top, size[1] - height - top), (left, size[0] - width - left), (0, 0)), "symmetric")
