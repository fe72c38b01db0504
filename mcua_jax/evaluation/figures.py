"""The report's charts, as SVG that a paper can use as it is."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mcua_jax.evaluation import metrics as m
from mcua_jax.evaluation.metrics import Metrics
from mcua_jax.evaluation.wording import score_label
from mcua_jax.uncertainty.gate import Decisions

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000")
# For painting over tissue: none is near the pink and purple of H&E.
_OVERLAYS = ("#00c853", "#00b8ff", "#ffe600", "#ff5e00", "#0033ff", "#00705a", "#b4ff6e", "#8a5a00", "#9ff5f0")
_STYLE = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse the default Type 3 fonts
    "svg.hashsalt": "mcua",
    "font.size": 9,
    "text.parse_math": False,  # a class may have dollar signs in its name
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def class_colour(index: int) -> str:
    colours = [*PALETTE, *map(matplotlib.colors.to_hex, matplotlib.colormaps["tab20b"](range(20)))]
    return colours[index % len(colours)]


def overlay_colour(index: int) -> str:
    colours = [*_OVERLAYS, *map(matplotlib.colors.to_hex, matplotlib.colormaps["tab20c"](range(12)))]
    return colours[index % len(colours)]


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _percent(value: float, position: float) -> str:
    return f"{round(100 * value, 6):g}%"


def charts(metrics: Metrics, labels: m.Labels, decisions: Decisions) -> dict[str, bytes]:
    answered, classes = decisions.answered, metrics["classes"]
    drawers: dict[str, Callable[[Axes], None]] = {
        "wa_acc": partial(_sweep, metrics, "wa_acc", "Accuracy of answered (WA-ACC)"),
        "abstain": partial(_sweep, metrics, "abstain", "Referred as uncertain (Abstain)"),
        "referred_accuracy": partial(_sweep, metrics, "referred_accuracy", "Static accuracy of referred"),
        "roc_static": partial(_roc, classes, labels, decisions.votes.static),
        "roc_selective": partial(_roc, classes, labels[answered], decisions.probabilities[answered]),
        "risk_coverage": partial(_risk_coverage, metrics),
        "reliability": partial(_reliability, metrics),
    }
    drawn = {}
    with styled():
        for name, draw in drawers.items():
            figure, file = Figure((3.3, 2.7) if name in metrics["sweep"][0] else (4.6, 3.3)), io.BytesIO()
            width, height = figure.get_size_inches()
            figure.subplots_adjust(0.72 / width, 0.48 / height, 0.96, 0.93)
            axes = figure.subplots()
            axes.grid(color="#e8e8e8", linewidth=0.6)
            axes.yaxis.set_major_formatter(_percent)
            draw(axes)
            if metrics["synthetic"] or metrics["leaks"]:
                stamp = "synthetic data" if metrics["synthetic"] else "leaking split"
                axes.set_title(stamp, loc="right", fontsize=8, color="#a33", pad=3)
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
            drawn[name] = file.getvalue()
    return drawn


def _sweep(metrics: Metrics, key: str, title: str, axes: Axes) -> None:
    rows = metrics["sweep"]
    thresholds = [row["threshold"] for row in rows]
    axes.plot(thresholds, np.array([row[key] for row in rows], float), ".-", color=PALETTE[0], markersize=4)
    axes.update_datalim([(thresholds[0], 0), (thresholds[-1], 0)], updatey=False)
    axes.set(xlabel=f"Threshold: {score_label(metrics['gate']['score'])}", ylabel=title)
    if thresholds[-1] > 100 * thresholds[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    used = np.median(metrics["gate"]["thresholds"])
    if thresholds[0] <= used <= thresholds[-1]:
        axes.axvline(used, color="#777", linestyle="--", linewidth=0.8)


def _roc(classes: Sequence[str], labels: m.Labels, probabilities: m.Probabilities, axes: Axes) -> None:
    lines, names = [], []
    for label, name in enumerate(classes):
        if curve := m.roc(labels == label, probabilities[:, label]):
            lines += axes.plot(curve.false_positive_rate, curve.true_positive_rate, color=class_colour(label))
            names.append(f"{name[:30]} (AUC {curve.auc:.3f})")
    axes.plot([0, 1], [0, 1], ":", color="#999", linewidth=0.8)
    axes.xaxis.set_major_formatter(_percent)
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    if 0 < len(lines) <= 12:
        axes.legend(lines, names, loc="lower right")


def _risk_coverage(metrics: Metrics, axes: Axes) -> None:
    names = ("Patch vote, top probability", "Static ensemble, top probability", "The run's gate")
    for row, name, colour, dashes in zip(metrics["ablation"], names, PALETTE[2::-1], (":", "--", "-"), strict=True):
        axes.plot(row["curve"]["coverage"], row["curve"]["risk"], dashes, color=colour, label=name)
    axes.xaxis.set_major_formatter(_percent)
    axes.set(xlabel="Coverage: share of images answered", ylabel="Risk: error among answered", xlim=(0, 1))
    axes.legend(loc="upper left")


def _reliability(metrics: Metrics, axes: Axes) -> None:
    for when, colour in zip(("before", "after"), PALETTE[1::-1], strict=True):
        count, confidence, accuracy = np.array(metrics["calibration"][when]["reliability"]).T
        axes.plot(confidence, accuracy, color=colour, linewidth=1, label=f"{when.capitalize()} temperature scaling")
        axes.scatter(confidence, accuracy, 6 + 150 * count / count.sum(), colour, zorder=3)
    axes.plot([0, 1], [0, 1], ":", color="#999", linewidth=0.8)
    axes.xaxis.set_major_formatter(_percent)
    axes.set(xlabel="Probability of the top class", ylabel="Accuracy")
    axes.legend(loc="lower right")
