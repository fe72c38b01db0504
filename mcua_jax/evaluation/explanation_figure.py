"""The picture that `mcua explain` draws for an image."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from mcua_jax.evaluation.figures import PALETTE, styled
from mcua_jax.evaluation.predictions import Prediction
from mcua_jax.run import Run


@dataclass(frozen=True)
class Explanation:
    """`evidence` is for the class numbered `label`. `feature_maps` are a patch, then first and last layer maps."""

    picture: Image.Image
    prediction: Prediction
    label: int
    evidence: Float[np.ndarray, "row column"]
    doubt: Float[np.ndarray, "height width"]
    member_classes: Int[np.ndarray, " member"]
    member_uncertainty: Float[np.ndarray, "member model"]
    voting: Bool[np.ndarray, "member model"]
    threshold: float
    feature_maps: list[np.ndarray]


def draw_explanation(explanation: Explanation, name: str, run: Run) -> Figure:
    prediction, guess = explanation.prediction, run.classes[explanation.label]
    outcome = f"referred ({prediction.referral}); best guess {guess}" if prediction.referral else guess
    heights = [3.6, 1.0 + 0.2 * len(run.config.member_names), 2.9]
    with styled():
        figure = Figure((12, sum(heights) + 0.4), layout="constrained")
        stamp = " [synthetic data]" if run.data.synthetic else ""
        figure.suptitle(f"{name}: {outcome}, probability {prediction.probabilities[guess]:.0%}{stamp}", fontsize=13)
        top, middle, bottom = figure.subfigures(3, squeeze=False, height_ratios=heights).flat
        _draw_maps(top, explanation, guess)
        _draw_members(middle.subplots(), explanation, run)
        _draw_features(bottom, explanation.feature_maps)
    return figure


def _draw_maps(figure: SubFigure, explanation: Explanation, guess: str) -> None:
    plain, evidence, doubt = figure.subplots(1, 3)
    extent = (0, explanation.picture.width, explanation.picture.height, 0)
    plain.imshow(explanation.picture, extent=extent)
    plain.set_title("Image")
    reach = max(np.abs(explanation.evidence).max(), 1e-6)
    overlays = (
        (
            evidence,
            f"Evidence for {guess}",
            explanation.evidence,
            "RdBu_r",
            -reach,
            reach,
            "Fall in log odds when hidden",
        ),
        (doubt, "Where patches are unsure", explanation.doubt, "viridis", 0, 1, "Entropy, as a share of the largest"),
    )
    for axes, title, values, colours, low, high, label in overlays:
        axes.imshow(explanation.picture.convert("L"), "gray", extent=extent, vmin=0, vmax=255)
        shown = axes.imshow(values, colours, alpha=0.55, vmin=low, vmax=high, extent=extent, interpolation="bilinear")
        figure.colorbar(shown, ax=axes, location="bottom", shrink=0.7, pad=0.02, aspect=30, label=label)
        axes.set_title(title)
    for axes in (plain, evidence, doubt):
        axes.set_axis_off()


def _draw_members(axes: Axes, explanation: Explanation, run: Run) -> None:
    uncertainty, voting, threshold = explanation.member_uncertainty, explanation.voting, explanation.threshold
    kinds = (
        (voting, "voted", "o", PALETTE[0]),
        (uncertainty >= threshold, "left out: too uncertain", "x", PALETTE[5]),
        (~voting & (uncertainty < threshold), "sure, but the image is referred", "s", "#777777"),
    )
    for chosen, label, marker, colour in kinds:
        if chosen.any():
            axes.scatter(uncertainty[chosen], np.nonzero(chosen)[0], 22, color=colour, marker=marker, label=label)
    if threshold < 1e300:
        axes.axvline(threshold, color="#555", linestyle="--", linewidth=1, label=f"threshold {threshold:.3g}")
    says = zip(run.config.member_names, explanation.member_classes, strict=True)
    axes.set_yticks(range(len(voting)), [f"{member} says {run.classes[label]}" for member, label in says])
    axes.set(ylim=(len(voting) - 0.5, -0.5), title="Which members voted: one mark for each fold model")
    gate = run.config.gate
    whose = "the member" if gate.combiner == "hard_gate" else f"the fold model's members together ({gate.combiner})"
    axes.set_xlabel(f"Uncertainty ({gate.score}) of {whose}")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_features(figure: SubFigure, maps: list[np.ndarray]) -> None:
    patch, *layers = maps
    grid = figure.subplots(2, 1 + max(layer.shape[-1] for layer in layers))
    figure.suptitle("Feature maps of the first patch, in the first fold's first backbone", fontsize=11)
    for row, layer, title in zip(grid, layers, ("First layer", "Last layer"), strict=True):
        row[0].imshow(patch)
        row[0].set_ylabel(title)
        for axes, channel in zip(row[1:], np.moveaxis(layer, -1, 0), strict=False):
            axes.imshow(channel, "gray")
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
