"""A comparison as text for a terminal, as CSV, and as LaTeX."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mcua_jax.evaluation.comparison import MEASURES, SHARES, Estimate, Method
from mcua_jax.files import write_csv

TITLES = {
    "accuracy": "Accuracy (%)",
    "balanced_accuracy": "Balanced (%)",
    "aurc": "AURC",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
}
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: "{" + sign + "}" for sign in "[]*"},  # at the start of a row, LaTeX would take these for an option
}


def as_text(measure: str, estimate: Sequence, signed: bool = False) -> tuple[str, str]:
    """An estimate's value and its interval. Shares are in per cent."""
    value, bounds, *_ = estimate
    scale, digits = (100, 1) if measure in SHARES else (1, 4 if measure == "aurc" else 3)

    def number(x: float) -> str:
        return f"{scale * x:{'+' if signed else ''}z.{digits}f}"

    return number(value), "" if bounds is None else f"[{number(bounds[0])}, {number(bounds[1])}]"


def _blocks(methods: Sequence[Method]) -> Iterator[tuple[str, list[tuple[Method, list[tuple[str, str]]]]]]:
    """The measures and then, under a heading, the differences."""
    yield "", [(method, [as_text(*item) for item in method.measures.items()]) for method in methods]
    if others := [method for method in methods if method.differences]:
        baseline = next(method.name for method in methods if not method.differences)
        rows = [(method, [as_text(*item, signed=True) for item in method.differences.items()]) for method in others]
        yield f"Difference from {baseline}", rows


def to_text(methods: Sequence[Method]) -> str:
    """Each method takes two lines, with the intervals on the second."""
    lines: list[list[str]] = [["", "Seeds", *(TITLES[name] for name in MEASURES)]]
    for heading, rows in _blocks(methods):
        lines += [[""], [heading]] if heading else []
        for method, cells in rows:
            values, intervals = zip(*cells, strict=True)
            lines += [[method.name, str(len(method.runs)), *values], ["", "", *intervals]]
    widths = [max(map(len, column)) for column in zip(*(line for line in lines if len(line) > 1), strict=True)]
    padded = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def _escaped(text: str) -> str:
    return re.sub(r"\s+", " ", "".join(_LATEX.get(character, character) for character in text))


def to_latex(methods: Sequence[Method], caption: str) -> str:
    def row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    def small(interval: str) -> str:
        return interval and rf"{{\scriptsize ${interval}$}}"

    lines = [
        r"% Needs \usepackage{booktabs} and \usepackage{graphicx}.",
        r"\begin{table}",
        rf"\caption{{{_escaped(caption)}}}",
        r"\smallskip",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (1 + len(MEASURES))}}}",
        r"\toprule",
        row(["Method", "Seeds", *(_escaped(TITLES[name]) for name in MEASURES)]),
    ]
    for heading, rows in _blocks(methods):
        lines.append(r"\midrule")
        lines += (
            [row([rf"\multicolumn{{{2 + len(MEASURES)}}}{{l}}{{\emph{{{_escaped(heading)}}}}}"])] if heading else []
        )
        for method, cells in rows:
            lines.append(row([_escaped(method.name), str(len(method.runs)), *(f"${value}$" for value, _ in cells)]))
            lines.append(row(["", "", *(small(interval) for _, interval in cells)]))
            lines.append(r"\addlinespace[3pt]")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def write_table(path: Path, methods: Sequence[Method], facts: dict[str, object]) -> None:
    """One row for each method, in fractions. `facts` are columns that are the same in every row."""
    endings = "", "_low", "_high", "_seed_std", "_difference", "_difference_low", "_difference_high"
    columns = [name + ending for name in MEASURES for ending in endings]

    def cells(estimate: Estimate | None) -> list[float | None]:
        low, high = (estimate and estimate.interval) or (None, None)
        return [None if estimate is None else estimate.value, low, high]

    def row(method: Method) -> Iterator[object]:
        yield from (method.name, ";".join(method.runs), len(method.runs), *method.rule)
        for name, estimate in method.measures.items():
            yield from (*cells(estimate), estimate.seed_std, *cells(method.differences.get(name)))
        yield from facts.values()

    write_csv(
        path, ["method", "runs", "seeds", *methods[0].rule._fields, *columns, *facts], (list(row(m)) for m in methods)
    )
