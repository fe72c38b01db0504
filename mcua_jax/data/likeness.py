"""Where two aligned pictures show the same fine detail.

One correlation over the whole picture is ruled by its strongest edge, which may be a frame that every image shares.
So each neighbourhood has one vote whatever its contrast, and flat ground and plain edges have none.
"""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8

Grey = UInt8[np.ndarray, "height width"]
Plane = Float[np.ndarray, "height width"]
Mask = Bool[np.ndarray, "height width"]
_MIN_CORRELATION = 0.75
_MIN_SLOPE = 0.4  # in grey levels per pixel, above the noise of empty glass
_MIN_ISOTROPY = 0.12


class Likeness(NamedTuple):
    """The pixels that are `textured` in both pictures, and those among them that are `alike`."""

    textured: Mask
    alike: Mask

    @property
    def share(self) -> float:
        """Of the textured pixels."""
        return self.alike.sum() / max(self.textured.sum(), 1)

    def fullest_square(self, side: int) -> float:
        """The largest share of such a square that is alike. A line of text is too thin to fill one."""
        return float(cv2.blur(self.alike.astype(np.float32), (side, side), borderType=cv2.BORDER_CONSTANT).max())


def likeness(one: Grey, other: Grey, window: int, within: Mask | bool = True) -> Likeness:
    """`window` is the side of a neighbourhood."""
    details = _detail(one), _detail(other)
    textured = within & _is_textured(details[0], window) & _is_textured(details[1], window)
    covariance = _local_mean(details[0] * details[1], window)
    variances = _local_mean(details[0] ** 2, window) * _local_mean(details[1] ** 2, window)
    correlated = covariance > _MIN_CORRELATION * np.sqrt(np.abs(variances))
    return Likeness(textured, textured & correlated)


def _detail(picture: Grey) -> Plane:
    """Without the lighting, and without the finest grain, which resampling and JPEG change."""
    levels = picture.astype(np.float32)
    return cv2.GaussianBlur(levels, (5, 5), 0.8) - cv2.GaussianBlur(levels, (9, 9), 2)


def _is_textured(detail: Plane, window: int) -> Mask:
    """Whether it varies in every direction, by the eigenvalues of the structure tensor."""
    across = cv2.Sobel(detail, cv2.CV_32F, 1, 0, scale=1 / 8)
    down = cv2.Sobel(detail, cv2.CV_32F, 0, 1, scale=1 / 8)
    xx, xy, yy = (_local_mean(product, window) for product in (across**2, across * down, down**2))
    gap = np.sqrt((xx - yy) ** 2 + 4 * xy**2)
    weakest = (xx + yy - gap) / 2
    strongest = (xx + yy + gap) / 2
    return weakest > np.maximum(_MIN_SLOPE**2, _MIN_ISOTROPY * strongest)


def _local_mean(plane: Plane, window: int) -> Plane:
    return cv2.blur(plane, (window, window))
