"""From a file's samples, in any depth and colour space, to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageCms

from mcua_jax.errors import UnreadableImage

TOO_DEEP = "it has 32-bit or signed samples. Save it with 8 or 16 bits"


def to_8_bits(samples: np.ndarray, bits: int) -> UInt8[np.ndarray, "*shape"]:
    """Scales unsigned samples so that the largest value of their depth is 255.

    >>> to_8_bits(np.array([0, 4095]), 12).tolist(), to_8_bits(np.array([0, 15]), 4).tolist()
    ([0, 255], [0, 255])
    """
    scaled = samples >> (bits - 8) if bits >= 8 else samples * (255 / (2**bits - 1))
    return scaled.astype(np.uint8)


def require_full_range(pixels: UInt8[np.ndarray, "*shape"]) -> None:
    """For pixels that were stored in 16 bits, of which many cameras fill only 10, 12 or 14."""
    is_dark = pixels < 64
    # A scale bar is drawn in full white, whatever the range of the rest.
    if is_dark.mean() > 0.5 and np.mean(~is_dark & (pixels < 255)) < 0.02:
        bits = 8 + int(np.quantile(pixels[is_dark], 0.99)).bit_length()
        raise UnreadableImage(f"it uses about {bits} of its 16 bits, so white is unknown. Save it at full range")


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Obeys an ICC profile, and shows anything transparent as glass."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray(to_8_bits(np.asarray(image), 16))
    with_alpha = image.convert("RGBA") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = (with_alpha or image).convert("RGB")
    transform = _transform(profile, image.mode) if profile else None
    picture = transform.apply(image) if transform else image.convert("RGB")
    if with_alpha is not None:
        picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), with_alpha)
    picture.info.pop("icc_profile", None)
    return picture


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do: for sRGB, and for a profile that is broken or of another colour space."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        # Without its one-pixel cache, a transform can be shared by the reader threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
