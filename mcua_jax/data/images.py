"""Decoding an image file to 8-bit RGB, and scaling it to a branch's frame."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from mcua_jax.data.dataset import ImageSource
from mcua_jax.errors import UserError
from mcua_jax.tiling import Size

Pixels = UInt8[np.ndarray, "height width 3"]
MAX_PIXELS = 50_000_000
SLIDE_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide"})
_USE_SLIDE = "Classify whole slides with `mcua slide`"
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels. {_USE_SLIDE}"

# MAX_PIXELS is lower than the size that Pillow warns of, so its warning would only repeat our error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow's own reader scrambles 16-bit TIFFs that store their channels as planes.
TiffImagePlugin.READ_LIBTIFF = True


class UnreadableImage(UserError):
    """The message is the reason alone; the caller adds the file's name."""


class WholeSlide(UnreadableImage):
    """Too large to be one field."""


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    if isinstance(source, Path) and source.suffix.lower() in SLIDE_SUFFIXES:
        raise WholeSlide(f"it is a whole slide. {_USE_SLIDE}")
    try:
        with Image.open(source if isinstance(source, Path) else source()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise WholeSlide(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError as error:
        raise WholeSlide(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("it is damaged, or not an 8- or 16-bit TIFF, PNG, JPEG or BMP") from error
    except (OSError, SyntaxError, ValueError, EOFError, TypeError) as error:
        raise UnreadableImage(getattr(error, "strerror", None) or f"it is truncated or damaged ({error})") from error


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
        deep = image.mode.startswith("I;16") or (
            isinstance(image, TiffImagePlugin.TiffImageFile) and 16 in image.tag_v2.get(258, ())
        )
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        picture = image.convert("RGB")
    if deep and 0 < np.asarray(picture).max() < 16:
        raise UnreadableImage("it uses at most 12 of its 16 bits, so white is unknown. Save it at full range")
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
