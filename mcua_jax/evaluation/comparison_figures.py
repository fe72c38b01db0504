"""A comparison's figures, as SVG and PDF."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mcua_jax.evaluation.comparison import COVERAGES, MEASURES, SHARES, Method
from mcua_jax.evaluation.comparison_tables import TITLES
from mcua_jax.evaluation.figures import class_colour, styled
from mcua_jax.files import replacing

_METADATA = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}


def write_figures(folder: Path, methods: Sequence[Method], stamp: str) -> list[Path]:
    """`stamp` is a warning for the corner of each, or empty."""
    files = []
    with styled():
        figures = {"risk_coverage": _risk_coverage(methods), "reliability": _reliability(methods)}
        if len(methods) > 1:
            figures["differences"] = _differences(methods)
        for name, figure in figures.items():
            if stamp:
                figure.suptitle(stamp, x=0.99, ha="right", fontsize=8, color="#a33")
            for kind, metadata in _METADATA.items():
                files.append(folder / f"{name}.{kind}")
                with replacing(files[-1]) as scratch:
                    figure.savefig(scratch, format=kind, metadata=metadata)
                # The layout is settled, and takes as long as the drawing.
                figure.set_layout_engine("none")
    return files


def _curves(methods: Sequence[Method], curves: Sequence[tuple[np.ndarray, np.ndarray]], marker: str = "") -> Axes:
    name_width = 0.065 * max(len(method.name) for method in methods)
    figure = Figure((4.8 + name_width, max(3.3, 0.18 * len(methods) + 0.5)), layout="constrained")
    axes = figure.subplots()
    axes.grid(color="#e8e8e8", linewidth=0.6)
    lines = [axes.plot(x, y, marker=marker, color=class_colour(n), linewidth=1.2)[0] for n, (x, y) in enumerate(curves)]
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(lines, [method.name for method in methods], loc="outside right center")
    return axes


def _risk_coverage(methods: Sequence[Method]) -> Figure:
    axes = _curves(methods, [(COVERAGES, method.risks) for method in methods])
    axes.set(xlabel="Coverage: share of images answered", ylabel="Risk: error among answered", xlim=(0, 1))
    return axes.figure  # type: ignore[return-value]


def _reliability(methods: Sequence[Method]) -> Figure:
    axes = _curves(methods, [(method.reliability[:, 1], method.reliability[:, 2]) for method in methods], marker=".")
    axes.plot([0, 1], [0, 1], ":", color="#999", linewidth=0.8)
    axes.set(xlabel="Top probability", ylabel="Accuracy")
    return axes.figure  # type: ignore[return-value]


def _differences(methods: Sequence[Method]) -> Figure:
    others = [(number, method) for number, method in enumerate(methods) if method.differences]
    baseline = next(method.name for method in methods if not method.differences)
    name_width = 0.07 * max(len(method.name) for _, method in others)
    figure = Figure((8.4 + name_width, 1.1 + 0.25 * len(others)), layout="constrained")
    figure.supxlabel(f"Difference from {baseline}, with its paired 95% interval", fontsize=9)
    panels = figure.subplots(1, len(MEASURES), sharey=True)
    for name, axes in zip(MEASURES, panels, strict=True):
        scale = 100 if name in SHARES else 1
        axes.axvline(0, color="#999", linewidth=0.8)
        for row, (number, method) in enumerate(others):
            value, interval, _ = method.differences[name]
            axes.plot(scale * np.array(interval or [value, value]), [row, row], color=class_colour(number))
            axes.plot(scale * value, row, "o", color=class_colour(number), markersize=4)
        axes.set_title(f"{TITLES[name]}\n{'higher' if name in SHARES else 'lower'} is better", fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(2))
    panels[0].set_yticks(range(len(others)), [method.name for _, method in others])
    panels[0].set_ylim(len(others) - 0.5, -0.5)
    return figure
