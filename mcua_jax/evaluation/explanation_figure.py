"""The picture that `mcua explain` draws for an image."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from PIL import Image

from mcua_jax.evaluation.figures import class_colour, styled
from mcua_jax.evaluation.predictions import Prediction
from mcua_jax.evaluation.wording import score_label
from mcua_jax.run import Run

_LEAST_DOUBT_RANGE = 0.2  # so that differences too small to matter do not fill the colour scale
_DOUBT_COLOURS = colors.LinearSegmentedColormap.from_list("doubt", ["#ffe60000", "#ffd000a0", "#ff3c00c0"])


@dataclass(frozen=True)
class Explanation:
    """`evidence` is for the class numbered `label`. The model axis runs over the `folds` whose models judged the image.

    `feature_maps` are a picture, then maps of its layers: single channels or, if `shows_tokens`, colours.
    """

    picture: Image.Image
    prediction: Prediction
    label: int
    evidence: Float[np.ndarray, "row column"]
    doubt: Float[np.ndarray, "height width"]
    member_classes: Int[np.ndarray, "member model"]
    member_uncertainty: Float[np.ndarray, "member model"]
    voting: Bool[np.ndarray, "member model"]
    threshold: float
    feature_maps: list[np.ndarray]
    shows_tokens: bool
    folds: list[int]
    is_new: bool

    @property
    def training_note(self) -> str:
        """Empty for a new image."""
        if self.is_new:
            return ""
        return f"The other models trained on this image, so only fold {self.folds[0]}, which held it out, is used."


def draw_explanation(explanation: Explanation, name: str, run: Run) -> Figure:
    prediction, guess = explanation.prediction, run.classes[explanation.label]
    outcome = f"{guess}, probability {prediction.probabilities[guess]:.0%}"
    outcome = f"referred ({prediction.referral}); best guess {outcome}" if prediction.referral else outcome
    heights = [3.8, 1.3 + 0.22 * max(len(run.config.member_names), len(run.classes)), 2.9]
    with styled():
        figure = Figure((12, sum(heights) + 0.6), layout="constrained")
        stamp = " [synthetic data]" if run.data.synthetic else ""
        figure.suptitle(f"{name}: {outcome}{stamp}\n{explanation.training_note}".strip(), fontsize=13)
        top, middle, bottom = figure.subfigures(3, squeeze=False, height_ratios=heights).flat
        plain, evidence, doubt = top.subplots(1, 3)
        _show(plain, explanation.picture, "Image")
        _draw_evidence(evidence, explanation, guess)
        _draw_doubt(doubt, explanation)
        classes, uncertainty, probabilities = middle.subplots(1, 3, width_ratios=(2, 2, 1))
        _draw_classes(classes, explanation, run)
        _draw_uncertainty(uncertainty, explanation, run)
        _draw_probabilities(probabilities, prediction)
        (_draw_tokens if explanation.shows_tokens else _draw_channels)(bottom, explanation.feature_maps)
    return figure


def _extent(picture: Image.Image) -> tuple[int, int, int, int]:
    return 0, picture.width, picture.height, 0


def _show(axes: Axes, picture: Image.Image, title: str) -> None:
    axes.imshow(picture, "gray", vmin=0, vmax=255, extent=_extent(picture))
    axes.set(title=title, anchor="N")
    axes.set_axis_off()


def _overlay(axes: Axes, picture: Image.Image, title: str, label: str, values: np.ndarray, **style: object) -> None:
    _show(axes, picture.convert("L"), title)
    shown = axes.imshow(values, extent=_extent(picture), interpolation="bilinear", **style)  # type: ignore[arg-type]
    axes.figure.colorbar(shown, ax=axes, location="bottom", shrink=0.7, pad=0.02, aspect=30, label=label)
    axes.set_anchor("N")  # the colour bar has moved it


def _draw_evidence(axes: Axes, explanation: Explanation, guess: str) -> None:
    reach = max(np.abs(explanation.evidence).max(), 1e-6)
    style = {"cmap": "RdBu_r", "alpha": 0.55, "vmin": -reach, "vmax": reach}
    title, label = f"Evidence for {guess}", "Fall in log odds when left out"
    _overlay(axes, explanation.picture, title, label, explanation.evidence, **style)


def _draw_doubt(axes: Axes, explanation: Explanation) -> None:
    doubt = explanation.doubt
    high = max(doubt.max(), _LEAST_DOUBT_RANGE)
    low = min(doubt.min(), high - _LEAST_DOUBT_RANGE)
    varies = np.ptp(doubt) > 0.01
    title = "Where patches are unsure" if varies else f"Patch doubt is {doubt.mean():.2f} throughout"
    style = {"cmap": _DOUBT_COLOURS, "vmin": low if varies else 0, "vmax": high if varies else 1}
    _overlay(axes, explanation.picture, title, "Entropy: 0 is sure, and 1 is an even guess", doubt, **style)
    if varies:
        lines = axes.contour(
            doubt, 4, colors="black", linewidths=0.8, origin="upper", extent=_extent(explanation.picture)
        )
        for text in axes.clabel(lines, fmt="%.2f", fontsize=8):
            text.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 1})


def _draw_classes(axes: Axes, explanation: Explanation, run: Run) -> None:
    """A cell for each member of each fold model."""
    fills = colors.to_rgba_array([class_colour(label) for label in explanation.member_classes.ravel()])
    fills[:, 3] = np.where(explanation.voting.ravel(), 0.5, 0.12)
    axes.pcolormesh(fills.reshape(*explanation.voting.shape, 4), edgecolors="white", linewidth=1)
    for (member, model), label in np.ndenumerate(explanation.member_classes):
        name = run.classes[label][: 56 // len(explanation.folds)]
        text = name if explanation.voting[member, model] else f"({name})"
        axes.text(model + 0.5, member + 0.5, text, ha="center", va="center", fontsize=7.5)
    models = list(map(run.config.model_name, explanation.folds))
    axes.set_xticks(np.arange(len(models)) + 0.5, models)
    axes.set_yticks(np.arange(len(explanation.voting)) + 0.5, run.config.member_names)
    axes.set(title="What each member says", xlabel="In brackets: did not vote", ylim=(len(explanation.voting), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_uncertainty(axes: Axes, explanation: Explanation, run: Run) -> None:
    uncertainty, voting, threshold = explanation.member_uncertainty, explanation.voting, explanation.threshold
    for chosen, marker in ((voting, "o"), (~voting, "x")):
        marks = [class_colour(label) for label in explanation.member_classes[chosen]]
        axes.scatter(uncertainty[chosen], np.nonzero(chosen)[0] + 0.5, 22, marks, marker=marker)
    handles = [Line2D([], [], color="#555", marker=marker, linestyle="") for marker in "ox"]
    labels = ["voted", "did not vote"]
    if threshold < 1e300:
        handles.append(axes.axvline(threshold, color="#555", linestyle="--", linewidth=1))
        labels.append(f"threshold {threshold:.3g}")
    gate = run.config.gate
    whose = "each member" if gate.combiner == "hard_gate" else "each model's members together"
    axes.set(title=f"Uncertainty of {whose}", xlabel=score_label(gate.score), yticks=[])
    axes.set_xlim(left=0)
    axes.set_ylim(len(voting), 0)
    axes.figure.legend(handles, labels, loc="outside lower center", ncols=3)


def _draw_probabilities(axes: Axes, prediction: Prediction) -> None:
    names, values = zip(*prediction.probabilities.items(), strict=True)
    rows = range(len(names))
    bars = axes.barh(rows, values, 0.6, color=[class_colour(row) for row in rows])
    axes.bar_label(bars, fmt="{:.0%}", padding=2)
    axes.set_yticks(rows, [name[:20] for name in names])
    axes.set(title="Calibrated probability", xlim=(0, 1.2), xticks=[], ylim=(len(names) - 0.5, -0.5))
    axes.spines["bottom"].set_visible(False)


def _draw_tokens(figure: SubFigure, maps: list[np.ndarray]) -> None:
    frame, *layers = maps
    figure.suptitle("What the first backbone tells apart: like colours mark tissue with like features", fontsize=11)
    titles = "Its input", "A third of the way in", "Two thirds in", "Last layer"
    for axes, picture, title in zip(figure.subplots(1, len(maps)), [frame, *layers], titles, strict=True):
        axes.imshow(picture, interpolation="bicubic", extent=(0, frame.shape[1], frame.shape[0], 0))
        axes.set_title(title)
        axes.set_axis_off()


def _draw_channels(figure: SubFigure, maps: list[np.ndarray]) -> None:
    patch, *layers = maps
    grid = figure.subplots(2, 1 + max(layer.shape[-1] for layer in layers))
    figure.suptitle("Feature maps of the first patch, in the first backbone", fontsize=11)
    for row, layer, title in zip(grid, layers, ("First layer", "Last layer"), strict=True):
        row[0].imshow(patch)
        row[0].set_ylabel(title)
        for axes, channel in zip(row[1:], np.moveaxis(layer, -1, 0), strict=False):
            axes.imshow(channel, "gray")
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
