"""A slide's predictions, painted over its tissue."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from mcua_jax.evaluation.figures import styled
from mcua_jax.evaluation.metrics import Metrics
from mcua_jax.evaluation.predictions import Prediction
from mcua_jax.evaluation.slide_outputs import REFERRED, REFERRED_COLOUR, Field, field_colours
from mcua_jax.evaluation.wording import percent, score_label
from mcua_jax.run import Run
from mcua_jax.tiling import Size
from mcua_jax.uncertainty.gate import DISPUTED, UNCERTAIN

_UNSURE_COLOUR = "#a0a0a0"
_OPACITY = 0.72
_SCALE = colors.LinearSegmentedColormap.from_list("over_tissue", colormaps["viridis"](np.linspace(0.25, 1)))
_PANEL_INCHES = 5.5


@dataclass(frozen=True)
class Overview:
    """A small picture of the slide, and a mask of its tissue. `size` is the slide's own."""

    picture: Image.Image
    tissue: Image.Image
    size: Size
    microns_per_pixel: float

    @property
    def millimetres(self) -> Float[np.ndarray, "2"]:
        return np.array(self.size) * self.microns_per_pixel / 1000

    def field_numbers(self, fields: Iterable[Field]) -> Int[np.ndarray, "height width"]:
        """The number of the field that each pixel of tissue belongs to, and -1 elsewhere."""
        numbers = np.full(self.picture.size[::-1], -1)
        scale = np.divide(self.picture.size, self.size)
        for number, field in enumerate(fields):
            (left, top), _, (right, bottom), *_ = np.round(field.unshared().outline() * scale).astype(int)
            numbers[top:bottom, left:right] = number
        return np.where(np.asarray(self.tissue), numbers, -1)

    def tissue_areas(self, fields: Mapping[Field, object]) -> list[float]:
        """In square millimetres."""
        numbers = self.field_numbers(fields)
        pixels = np.bincount(numbers[numbers >= 0], minlength=len(fields))
        return (pixels * self.millimetres.prod() / numbers.size).tolist()


def paint(overview: Overview, numbers: Int[np.ndarray, "height width"], fills: Sequence) -> Image.Image:
    """Each field's tissue in its fill, through which the texture shows. All else stays as it is."""
    picture = np.array(overview.picture)
    painted = numbers >= 0
    fill = 255 * colors.to_rgba_array(fills)[numbers[painted], :3]
    grey = np.asarray(overview.picture.convert("L"))[painted, None]
    picture[painted] = _OPACITY * fill + (1 - _OPACITY) * grey
    return Image.fromarray(picture)


def draw_heatmaps(
    results: Mapping[Field, Prediction], overview: Overview, summary: Metrics, run: Run
) -> dict[str, Figure]:
    """The class of each field, its uncertainty, and its probability of each class."""
    predictions = list(results.values())
    numbers = overview.field_numbers(results)
    outlines = [np.array(field.unshared().outline()) * overview.microns_per_pixel / 1000 for field in results]
    stamp = " [model trained on synthetic data]" if run.data.synthetic else ""

    def draw(axes: Axes, title: str, fills: Sequence) -> None:
        _show(axes, overview, paint(overview, numbers, fills), title)
        line_width = 0.6 if len(outlines) < 1000 else 0.15
        axes.add_collection(PolyCollection(outlines, facecolors="none", edgecolors="black", linewidths=line_width))

    def on_scale(values: Sequence[float | None], scale: ScalarMappable) -> list:
        return [
            fill if one.is_assessed else REFERRED_COLOUR
            for fill, one in zip(scale.to_rgba(np.array(values, float)), predictions, strict=True)
        ]

    def explain_scale(figure: Figure, panels: Sequence[Axes], scale: ScalarMappable, label: str) -> None:
        figure.colorbar(scale, ax=panels, shrink=0.6, label=label)
        figure.legend([Patch(color=REFERRED_COLOUR, alpha=0.8)], ["Poor or unfamiliar"], loc="outside lower right")

    with styled():
        outcome = summary["diagnosis"] or f"referred ({summary['referral']})"
        title = f"Slide: {outcome}. {summary['fields']} fields, {summary['tissue_mm2']:.3g} mm² of tissue{stamp}"
        by_class, (plain, axes) = _figure(overview, 2, title)
        _show(plain, overview, overview.picture, "Slide")
        colours = field_colours(run.classes)
        draw(
            axes,
            "Class of each field",
            [colours[one.prediction] if one.prediction else _grey(one.referral) for one in predictions],
        )
        by_class.legend(*_legend(summary, colours), loc="outside right center", title="Share of the tissue (fields)")

        by_uncertainty, (axes,) = _figure(overview, 1, f"Uncertainty of each field{stamp}")
        uncertainty = [one.uncertainty for one in predictions]
        scale = ScalarMappable(colors.Normalize(0, max(filter(None, uncertainty), default=1)), _SCALE)
        draw(axes, "", on_scale(uncertainty, scale))
        explain_scale(by_uncertainty, [axes], scale, score_label(run.config.gate.score))

        by_probability, panels = _figure(overview, len(run.classes), f"Probability of each class{stamp}")
        scale = ScalarMappable(colors.Normalize(0, 1), _SCALE)
        for axes, name in zip(panels, run.classes, strict=True):
            draw(axes, name, on_scale([one.probabilities[name] for one in predictions], scale))
        explain_scale(by_probability, panels, scale, "calibrated probability")
    return {"classes": by_class, "uncertainty": by_uncertainty, "probabilities": by_probability}


def _grey(referral: str) -> str:
    return _UNSURE_COLOUR if referral in (UNCERTAIN, DISPUTED) else REFERRED_COLOUR


def _figure(overview: Overview, count: int, title: str) -> tuple[Figure, list[Axes]]:
    shape = overview.millimetres / overview.millimetres.max()
    width, height = np.maximum(_PANEL_INCHES * shape, 2)
    columns = min(count, math.ceil(math.sqrt(count * height / width)))
    rows = math.ceil(count / columns)
    figure = Figure((columns * (width + 0.6) + 2.6, rows * (height + 0.6) + 0.6), layout="constrained")
    figure.suptitle(title, fontsize=12)
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _show(axes: Axes, overview: Overview, picture: Image.Image, title: str) -> None:
    width, height = overview.millimetres
    axes.imshow(picture, extent=(0, width, height, 0))
    axes.set(title=title, xlabel="mm", ylabel="mm", xlim=(0, width), ylim=(height, 0))


def _legend(summary: Metrics, colours: Mapping[str, str]) -> tuple[list[Patch], list[str]]:
    entries = [(name, colours[name], extent) for name, extent in summary["classes"].items()]
    entries += [(f"{REFERRED}, {reason}", _grey(reason), extent) for reason, extent in summary["referred"].items()]
    handles = [Patch(color=colour, alpha=0.8) for _, colour, _ in entries]
    return handles, [f"{name}: {percent(extent['share'], 0)} ({extent['fields']})" for name, _, extent in entries]
