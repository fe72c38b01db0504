"""A slide's predictions as heatmaps and as GeoJSON for QuPath."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from mcua_jax.evaluation.figures import class_colour, styled
from mcua_jax.evaluation.predictions import Prediction
from mcua_jax.run import Run
from mcua_jax.tiling import Size

_REFERRED, _REFERRED_COLOUR = "Referred", "#6b6b6b"


class Field(NamedTuple):
    """In pixels of the slide's finest level, from its top left corner."""

    x: int
    y: int
    width: int
    height: int

    def outline(self) -> list[list[int]]:
        right, bottom = self.x + self.width, self.y + self.height
        return [[self.x, self.y], [right, self.y], [right, bottom], [self.x, bottom], [self.x, self.y]]

    def unshared(self) -> "Field":
        """A field at the slide's edge overlaps its neighbour. This is the part that is its alone."""
        right, down = -self.x % self.width, -self.y % self.height
        return Field(self.x + right, self.y + down, self.width - right, self.height - down)


def _colours(classes: Sequence[str]) -> dict[str, str]:
    """By `Prediction.prediction`, which is empty for a referral."""
    return {name: class_colour(index) for index, name in enumerate(classes)} | {"": _REFERRED_COLOUR}


def to_geojson(results: Mapping[Field, Prediction], classes: Sequence[str], origin: Size = (0, 0)) -> dict[str, Any]:
    """QuPath crops a slide to its scanned region, which starts at `origin`."""
    rgb = {name: [round(255 * x) for x in colors.to_rgb(colour)] for name, colour in _colours(classes).items()}
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x - origin[0], y - origin[1]] for x, y in field.outline()]],
            },
            "properties": {
                "objectType": "tile",
                "name": result.referral or result.prediction,
                "classification": {"name": result.prediction or _REFERRED, "color": rgb[result.prediction]},
                "measurements": {"uncertainty": result.uncertainty, "voters": result.voters}
                | {f"p_{name}": value for name, value in result.probabilities.items()},
            },
        }
        for field, result in results.items()
    ]
    return {"type": "FeatureCollection", "features": features}


def draw_heatmaps(
    results: Mapping[Field, Prediction], overview: Image.Image, size: Size, microns_per_pixel: float, run: Run
) -> tuple[Figure, Figure]:
    """The class of each field, and its uncertainty."""
    millimetres = microns_per_pixel / 1000
    outlines = [[(x * millimetres, y * millimetres) for x, y in field.unshared().outline()] for field in results]
    stamp = " [model trained on synthetic data]" if run.data.synthetic else ""

    def canvas(title: str) -> tuple[Figure, Axes]:
        figure = Figure((8, 8))
        axes = figure.subplots()
        axes.imshow(
            overview.convert("L"), "gray", vmin=0, vmax=255, extent=(0, size[0] * millimetres, size[1] * millimetres, 0)
        )
        axes.set(title=title + stamp, xlabel="mm", ylabel="mm")
        return figure, axes

    with styled():
        by_class, axes = canvas("Class of each field with tissue")
        colours, names = _colours(run.classes), [result.prediction for result in results.values()]
        axes.add_collection(PolyCollection(outlines, facecolors=[colours[name] for name in names], alpha=0.55))
        labels = [f"{name or _REFERRED} ({names.count(name)})" for name in colours]
        axes.legend(
            [Patch(color=c, alpha=0.7) for c in colours.values()], labels, loc="upper left", bbox_to_anchor=(1, 1)
        )
        by_uncertainty, axes = canvas("Uncertainty of each field with tissue")
        fields = PolyCollection(outlines, array=[result.uncertainty for result in results.values()], alpha=0.6)
        fields.set_clim(0, None if results else 1)
        by_uncertainty.colorbar(axes.add_collection(fields), ax=axes, shrink=0.5, label=run.config.gate.score)
    return by_class, by_uncertainty
