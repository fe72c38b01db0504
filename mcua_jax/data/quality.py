"""Referring pictures that are unlike the training images in ways that a classifier would not notice."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

MEASURES = ("brightness", "contrast", "sharpness", "structure", "colour")
BLANK, UNFAMILIAR_COLOURS = "blank", "unfamiliar colours"
HUE_BINS = 36
UNMEASURED = np.zeros(len(MEASURES) + HUE_BINS, np.float32)  # for feature files; limits fitted to these refer nothing
_SIDE = 224
_BLANK_CONTRAST = 5
# An image is referred when a measure falls below this share of the training images' low value.
_SHARE_OF_LOW = {"brightness": 0.4, "contrast": 0.2, "sharpness": 0.65, "structure": 0.55, "colour": 0.2}
# Stains vary between labs, so a hue counts as known this many bins either side of the training images' hues.
_HUE_SLACK = 2
# From violet to pink. One lab covers only part of it, so training mainly in these hues makes all of them known.
_H_AND_E = np.arange(HUE_BINS) >= 24


def measure(picture: Image.Image) -> Float[np.ndarray, " measure"]:
    """The `MEASURES`, then the share of the picture's colour in each hue bin."""
    scale = min(_SIDE / min(picture.size), 8 * _SIDE / max(picture.size))
    width = max(round(picture.width * scale), 8)
    height = max(round(picture.height * scale), 8)
    # Only the grey values are enlarged, since enlarging adds nothing to the colours.
    small = picture if scale > 1 else picture.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    grey = np.asarray(small.convert("L").resize((width, height), Image.Resampling.BICUBIC), np.float32)
    # Curvature and not variance, because uneven lighting gives blank glass plenty of variance.
    contrast = _curvature(grey, lag=6)
    # Two pixels and not one, because sensor and JPEG noise make a blurred field look sharp at one.
    sharpness = _curvature(grey, lag=2) / max(contrast, 1e-3)
    # Tissue keeps much of its variance when averaged over blocks, and noise loses nearly all.
    block_means = np.asarray(Image.fromarray(grey).reduce(8))
    structure = block_means.std() / max(grey.std(), 1e-3)
    hsv = np.asarray(small.convert("HSV")).reshape(-1, 3)
    hue, saturation, value = hsv.T.astype(np.int32)
    chroma = saturation * value / 255
    hue_bin = hue * HUE_BINS // 256
    hue_shares = np.bincount(hue_bin, weights=chroma, minlength=HUE_BINS) / max(chroma.sum(), 1)
    return np.array([grey.mean(), contrast, sharpness, structure, chroma.mean(), *hue_shares], np.float32)


def _curvature(grey: Float[np.ndarray, "height width"], lag: int) -> float:
    lag = min(lag, (min(grey.shape) - 1) // 2)
    stds = []
    for pixels in (grey, grey.T):
        second_difference = pixels[2 * lag :] - 2 * pixels[lag:-lag] + pixels[: -2 * lag]
        stds.append(second_difference.std())
    return float(np.mean(stds))


def is_blank(measures: Float[np.ndarray, "image measure"]) -> np.ndarray:
    """Featureless by any standard; `Limits` judges against the training images instead."""
    return measures[:, MEASURES.index("contrast")] < _BLANK_CONTRAST


@dataclass(frozen=True)
class Limits:
    """A low but usual value of each measure in the training images, and the hues they contain."""

    low: Float[np.ndarray, " measure"]
    known_hues: np.ndarray

    @classmethod
    def fit(cls, measures: Float[np.ndarray, "image measure"], labels: Int[np.ndarray, " image"]) -> "Limits":
        """Quantiles within each class: a class of empty fields lowers the limits, but a stray blank does not."""

        def extreme(rows: np.ndarray, quantile: float) -> Float[np.ndarray, "class measure"]:
            groups = [measures[rows & (labels == label)] for label in np.unique(labels[rows])]
            return np.stack([np.quantile(group, quantile, axis=0, method="nearest") for group in groups])

        everything = np.ones(len(labels), bool)
        textured = ~is_blank(measures)
        if not textured.any():
            textured = everything
        # Empty fields say how dark or flat an image may be, and nothing about the texture or colour of tissue.
        low_overall = extreme(everything, 0.1).min(axis=0)
        low_textured = extreme(textured, 0.1).min(axis=0)
        low = np.concatenate([low_overall[:2], low_textured[2 : len(MEASURES)]])

        high_textured = extreme(textured, 0.9).max(axis=0)
        common = high_textured[len(MEASURES) :] > 0.03
        shifted = [np.roll(common, shift) for shift in range(-_HUE_SLACK, _HUE_SLACK + 1)]
        known = np.any(shifted, axis=0)
        mean_hue_shares = measures[textured, len(MEASURES) :].mean(axis=0)
        is_h_and_e = mean_hue_shares @ _H_AND_E > 0.5
        return cls(low, known | (is_h_and_e & _H_AND_E))

    def reasons(self, measures: Float[np.ndarray, "image measure"]) -> np.ndarray:
        """Why each image is referred, or an empty string."""
        measured = dict(zip(MEASURES, measures.T, strict=False))
        usual = dict(zip(MEASURES, self.low, strict=True))
        too_low = {name: measured[name] < _SHARE_OF_LOW[name] * usual[name] for name in MEASURES}
        hue_shares = measures[:, len(MEASURES) :]
        unknown_share = hue_shares[:, ~self.known_hues].sum(axis=1)
        unknown_hues = (measured["colour"] > 4) & (unknown_share > 0.3)
        expects_texture = usual["contrast"] > _BLANK_CONTRAST
        # A featureless image has only sensor noise to measure, so it is judged by its contrast alone.
        textured = ~is_blank(measures)
        checks = {
            "too dark": too_low["brightness"],
            BLANK: (too_low["contrast"] | ~textured) & expects_texture,
            "noise": textured & too_low["structure"],
            "blurred": textured & too_low["sharpness"],
            UNFAMILIAR_COLOURS: textured & (too_low["colour"] | unknown_hues),
        }
        return np.select(list(checks.values()), list(checks), default="")
