"""Decoding an image file to 8-bit RGB, and scaling it to a branch's frame."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mcua_jax.data.colour import TOO_DEEP, require_full_range, to_8_bits, to_srgb
from mcua_jax.data.dataset import ImageSource
from mcua_jax.data.tiff import Tiff, is_tiff
from mcua_jax.errors import UnreadableImage, WholeSlide
from mcua_jax.tiling import Size

Pixels = UInt8[np.ndarray, "height width 3"]
MAX_PIXELS = 50_000_000
SLIDE_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide"})
BAG_SUFFIXES = frozenset({".h5", ".hdf5", ".npy", ".pt", ".npz"})  # of feature files; the last two are refused by name
_CODEC_ERRORS = (
    *(OSError, EOFError, SyntaxError, RuntimeError, struct.error),
    *(ValueError, TypeError, LookupError, ArithmeticError),  # from the numbers of a damaged header
)
_USE_SLIDE = "Classify whole slides with `mcua slide`"
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels. {_USE_SLIDE}"


@contextmanager
def decoding() -> Iterator[None]:
    """Turns whatever a codec raises into the reason why a file cannot be used."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise WholeSlide(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("it is damaged, or not a TIFF, PNG, JPEG, JPEG 2000 or BMP") from error
    except _CODEC_ERRORS as error:
        raise UnreadableImage(getattr(error, "strerror", None) or f"it is truncated or damaged ({error})") from error


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image | Tiff]:
    """An image of our own, which may be changed. Of a file, only the header has been read."""
    if isinstance(source, Path) and source.suffix.lower() in SLIDE_SUFFIXES:
        raise WholeSlide(f"it is a whole slide. {_USE_SLIDE}")
    if isinstance(source, Path) and source.suffix.lower() in BAG_SUFFIXES:
        raise UnreadableImage("it is a feature file, and this needs an image")
    with decoding(), ExitStack() as stack:
        image: Image.Image | Tiff
        if isinstance(source, np.ndarray):
            image = Image.fromarray(source)
        elif isinstance(source, Image.Image):
            image = source.copy()
        else:
            file = stack.enter_context(source.open("rb") if isinstance(source, Path) else source())
            image = Tiff.open(file) if is_tiff(file) else Image.open(file)
        if image.size[0] * image.size[1] > MAX_PIXELS:
            raise WholeSlide(_TOO_LARGE)
        yield image


def read_size(source: ImageSource) -> Size:
    """Reads the header alone."""
    with _opened(source) as image:
        return image.size


def decode(source: ImageSource) -> Image.Image:
    """The picture as 8-bit sRGB, upright, with anything transparent shown as glass."""
    with _opened(source) as opened:
        if isinstance(opened, Tiff):
            opened.check()
            image, profile, is_deep = opened.picture(opened.samples()), opened.page.iccprofile, opened.is_deep
            image.getexif()[ExifTags.Base.Orientation] = opened.page.tags.valueof("Orientation", 1)
        elif opened.format == "JPEG2000" and opened.mode != "CMYK":
            profile = opened.info.get("icc_profile")
            image, is_deep = decode_jpeg_2000(opened.fp)  # type: ignore[attr-defined]
        else:
            image, profile, is_deep = opened, opened.info.get("icc_profile"), has_16_bits(opened)
        if image.mode in ("I", "F"):
            raise UnreadableImage(TOO_DEEP)
        image.load()
        # Sound pixels are still a picture when the camera's notes are damaged.
        with suppress(*_CODEC_ERRORS):
            ImageOps.exif_transpose(image, in_place=True)
        picture = to_srgb(image, profile)
    if is_deep:
        require_full_range(np.asarray(picture))
    return picture


def has_16_bits(image: Image.Image) -> bool:
    """Before it is loaded, since Pillow keeps only the upper 8 bits of each colour."""
    return image.mode.startswith("I;16") or any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def decode_jpeg_2000(file: IO[bytes]) -> tuple[Image.Image, bool]:
    """And whether it has 16 bits. Pillow would round their white over to black."""
    import imagecodecs

    file.seek(0)
    content = file.read()
    # The codestream's SIZ segment states the depth of its first channel, less one.
    bits = 1 + content[content.index(b"\xff\x4f\xff\x51") + 42]
    if bits > 16:
        raise UnreadableImage(TOO_DEEP)
    return Image.fromarray(to_8_bits(imagecodecs.jpeg2k_decode(content), bits)), bits == 16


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
