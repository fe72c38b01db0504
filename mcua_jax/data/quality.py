"""Referring pictures that are unlike the training images in ways that a classifier would not notice."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

MEASURES = ("brightness", "contrast", "sharpness", "colour")
HUE_BINS = 36
_SIDE = 224
# Stains vary between labs, so a hue counts as known this many bins either side of the training images' hues.
_HUE_SLACK = 2


def measure(picture: Image.Image) -> Float[np.ndarray, " measure"]:
    """The four `MEASURES`, then the share of the picture's colour in each hue bin."""
    scale = min(_SIDE / min(picture.size), 8 * _SIDE / max(picture.size))
    size = (max(round(picture.width * scale), 8), max(round(picture.height * scale), 8))
    small = picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    grey = np.asarray(small.convert("L"), np.float32)
    # Curvature over one pixel against that over three: near 0.1 when blurred, and 1 or more for noise.
    sharpness = _curvature(grey, 1) / max(_curvature(grey, 3), 1e-3)
    hue, saturation, value = np.asarray(small.convert("HSV")).reshape(-1, 3).T.astype(np.int32)
    chroma = saturation * value / 255
    hues = np.bincount(hue * HUE_BINS // 256, chroma, HUE_BINS) / max(chroma.sum(), 1)
    # Contrast between near pixels, because uneven lighting gives blank glass contrast between far ones.
    return np.array([grey.mean(), _curvature(grey, 6), sharpness, chroma.mean(), *hues], np.float32)


def _curvature(grey: Float[np.ndarray, "height width"], lag: int) -> float:
    lag = min(lag, (min(grey.shape) - 1) // 2)
    return float(np.mean([np.abs(g[2 * lag :] - 2 * g[lag:-lag] + g[: -2 * lag]).mean() for g in (grey, grey.T)]))


def is_blank(measures: Float[np.ndarray, "image measure"]) -> np.ndarray:
    """Featureless by any standard; `Limits` judges against the training images instead."""
    return measures[:, MEASURES.index("contrast")] < 3


@dataclass(frozen=True)
class Limits:
    """The usual range of each measure in the training images, and the hues they contain."""

    low: Float[np.ndarray, " 4"]
    high: Float[np.ndarray, " 4"]
    known_hues: np.ndarray

    @classmethod
    def fit(cls, measures: Float[np.ndarray, "image measure"], labels: Int[np.ndarray, " image"]) -> "Limits":
        """Quantiles within each class: a class of empty fields widens the range, but a stray blank does not."""
        by_class = np.stack(
            [np.quantile(measures[labels == label], [0.1, 0.9], axis=0, method="nearest") for label in set(labels)]
        )
        low, high = by_class[:, 0].min(0), by_class[:, 1].max(0)
        common = high[len(MEASURES) :] > 0.03
        known = np.any([np.roll(common, shift) for shift in range(-_HUE_SLACK, _HUE_SLACK + 1)], axis=0)
        return cls(low[: len(MEASURES)], high[: len(MEASURES)], known)

    def reasons(self, measures: Float[np.ndarray, "image measure"]) -> np.ndarray:
        """Why each image is referred, or an empty string."""
        brightness, contrast, sharpness, colour = measures[:, : len(MEASURES)].T
        foreign = measures[:, len(MEASURES) :][:, ~self.known_hues].sum(1)
        textured = ~is_blank(measures)
        checks = {
            "too dark": brightness < 0.4 * self.low[0],
            "blank": contrast < 0.2 * self.low[1] - 0.5,
            "noise": textured & (sharpness > min(max(0.9, 1.1 * self.high[2]), 2 * self.high[2])),
            "blurred": textured & (sharpness < 0.6 * self.low[2]),
            "unfamiliar colours": (colour < 0.2 * self.low[3] - 0.5) | ((colour > 4) & (foreign > 0.3)),
        }
        return np.select(list(checks.values()), list(checks), "")
