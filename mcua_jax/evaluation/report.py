"""`report.html`: one page that needs no network."""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from mcua_jax.evaluation import wording
from mcua_jax.evaluation.comparison_tables import TITLES, as_text
from mcua_jax.evaluation.metrics import Metrics
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.presets import to_dict
from mcua_jax.uncertainty.gate import Decisions

_GALLERY = 8


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _spread(cell: Metrics) -> str:
    if cell["mean"] is None:
        return "n/a"
    return f"{100 * cell['mean']:.1f}" + ("" if cell["deviation"] is None else f" ± {100 * cell['deviation']:.1f}")


def _bounds(bounds: Sequence[float] | None, scale: float = 100, digits: int = 1) -> str:
    return "no interval" if bounds is None else " to ".join(f"{scale * bound:.{digits}f}" for bound in bounds)


def render_report(metrics: Metrics, scored: ScoredSet, decisions: Decisions, charts: Mapping[str, bytes]) -> str:
    labels = scored.images.labels
    classes = metrics["classes"]

    def gallery(rows: np.ndarray) -> list[Metrics]:
        return [
            {
                "picture": _data_uri(thumbnail, "jpeg"),
                "path": scored.images.paths[row],
                "label": classes[labels[row]],
                "guess": classes[decisions.classes[row]],
                "probability": decisions.probabilities[row].max(),
                "referral": decisions.referrals[row],
            }
            for row, thumbnail in zip(rows, scored.thumbnails(rows), strict=True)
        ]

    surest_first = np.argsort(decisions.votes.uncertainty, kind="stable")
    is_error = decisions.answered & (decisions.classes != labels)
    errors = surest_first[is_error[surest_first]]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": wording.percent, "interval": wording.interval, "spread": _spread}
    environment.filters |= {"bounds": _bounds}
    return environment.get_template("report.html").render(
        metrics,
        measure_titles=TITLES,
        as_text=as_text,
        metrics=metrics,
        wording=wording,
        charts={name: _data_uri(svg, "svg+xml") for name, svg in charts.items()},
        most_uncertain=gallery(surest_first[::-1][:_GALLERY]),
        confident_errors=gallery(errors[:_GALLERY]),
        config=json.dumps(to_dict(scored.run.config)),
    )
