"""A slide's predictions as a summary, and as GeoJSON for QuPath."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib import colors

from mcua_jax.evaluation.diagnosis import Diagnosis, Pooling
from mcua_jax.evaluation.figures import overlay_colour
from mcua_jax.evaluation.metrics import Metrics, ratio
from mcua_jax.evaluation.predictions import Prediction
from mcua_jax.run import Run
from mcua_jax.tiling import Size

REFERRED, REFERRED_COLOUR = "Referred", "#303030"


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


def field_colours(classes: Sequence[str]) -> dict[str, str]:
    """By `Prediction.prediction`, which is empty for a referral."""
    return {name: overlay_colour(index) for index, name in enumerate(classes)} | {"": REFERRED_COLOUR}


def to_geojson(results: Mapping[Field, Prediction], classes: Sequence[str], origin: Size = (0, 0)) -> dict[str, Any]:
    """QuPath crops a slide to its scanned region, which starts at `origin`."""
    rgb = {name: [round(255 * x) for x in colors.to_rgb(colour)] for name, colour in field_colours(classes).items()}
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
                "classification": {"name": result.prediction or REFERRED, "color": rgb[result.prediction]},
                "measurements": {"uncertainty": result.uncertainty, "voters": result.voters}
                | {f"p_{name}": value for name, value in result.probabilities.items()},
            },
        }
        for field, result in results.items()
    ]
    return {"type": "FeatureCollection", "features": features}


def summarise_slide(
    results: Mapping[Field, Prediction], areas: Sequence[float], diagnosis: Diagnosis, pooling: Pooling, run: Run
) -> Metrics:
    """`areas` are those of each field's tissue, in square millimetres."""
    total = sum(areas)

    def extent(chosen: list[bool]) -> Metrics:
        area = sum(area for area, is_chosen in zip(areas, chosen, strict=True) if is_chosen)
        return {"fields": sum(chosen), "tissue_mm2": area, "share": ratio(area, total)}

    predictions = results.values()
    reasons = sorted({one.referral for one in predictions} - {""})
    return {
        "diagnosis": diagnosis.diagnosis,
        "referral": diagnosis.referral,
        "best_guess": diagnosis.best_guess,
        "pooling": pooling.method,
        "synthetic": run.data.synthetic,
        "checks_familiarity": run.familiarity_file.exists(),
        "fields": len(results),
        "tissue_mm2": total,
        "classes": {name: extent([one.prediction == name for one in predictions]) for name in run.classes},
        "referred": {reason: extent([one.referral == reason for one in predictions]) for reason in reasons},
    }
