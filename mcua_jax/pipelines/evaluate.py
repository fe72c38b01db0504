"""`mcua eval`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mcua_jax.data.sources import Source
from mcua_jax.errors import UserError
from mcua_jax.evaluation.predictions import columns, predictions
from mcua_jax.evaluation.report import render_report
from mcua_jax.evaluation.rule import Rule, check_threshold
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.evaluation.summary import Metrics, headline_blocks, summarise
from mcua_jax.files import PathLike, write_csv, write_json, write_text
from mcua_jax.run import IDENTITY_COLUMNS, Run, write_arrays


@dataclass(frozen=True)
class Evaluation:
    """`folder` holds `metrics.json`, `predictions.csv` and the report."""

    metrics: Metrics
    folder: Path

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


def evaluate(
    workdir: PathLike,
    data: Source | None = None,
    threshold: float | None = None,
    compare: Sequence[PathLike] = (),
    sampler: str | None = None,
    score: str | None = None,
    combiner: str | None = None,
    allow_leaks: bool = False,
) -> Evaluation:
    """Recomputes a run's results from its saved logits, or scores `data` with its checkpoints.

    With other data, another threshold or another rule, the results go under `evaluations/` and the run's own stay.

    >>> metrics = evaluate("runs/demo", score="entropy").metrics
    >>> metrics["gate"]["score"], metrics["data"]["images"]
    ('entropy', 240)
    """
    run = Run.open(workdir)
    rule = Rule.of(run.config.gate, sampler, score, combiner)
    check_threshold(threshold)
    if compare and data is not None:
        raise UserError("--compare needs runs' own folds, so it cannot go with --data. Drop one of the two.")
    others = [_comparison_row(run, Run.open(other)) for other in compare]
    variant = [*rule] if rule != Rule.of(run.config.gate) else []
    variant += [] if threshold is None else [f"threshold_{threshold!r}"]
    if data is None:
        scored = ScoredSet.of_run(run)
    else:
        # Imported here, so that evaluating saved logits never loads JAX.
        from mcua_jax.pipelines.new_data import open_unseen, score_unseen

        scored = score_unseen(run, open_unseen(run, data), allow_leaks)
        variant = [scored.data.name[:40], scored.data.fingerprint[:8], *variant]
    folder = run.folder / "evaluations" / re.sub(r"[^\w.-]", "_", "-".join(variant)) if variant else run.folder

    decisions = scored.decide(rule, threshold)
    metrics = summarise(scored, rule, decisions, threshold is not None)
    own_row = {"run": run.folder.name, "static": metrics["static"], "selective": metrics["selective"]}
    metrics["comparison"] = [own_row, *others] if others else []
    stamp = {"warning": "leaking split"} if scored.data.leaks else {}
    rows = zip(scored.images.identities(run.classes), predictions(decisions, run.classes), strict=True)
    write_csv(
        folder / "predictions.csv",
        [*IDENTITY_COLUMNS, *columns(run.classes), *stamp],
        ([*identity, *prediction.cells(run.classes), *stamp.values()] for identity, prediction in rows),
    )
    write_json(folder / "metrics.json", metrics)
    write_text(folder / "report.html", render_report(metrics, scored, decisions))
    if data is not None:
        write_arrays(folder / "logits.npz", scored.logits.flat())
    return Evaluation(metrics, folder)


def _comparison_row(run: Run, other: Run) -> Metrics:
    if other.data.fingerprint != run.data.fingerprint:
        raise UserError(
            f"{other.folder} has other images or folds than {run.folder}. "
            "Compare runs with the same data, seed, folds and split."
        )
    scored = ScoredSet.of_run(other)
    return {"run": other.folder.name} | headline_blocks(scored.images, scored.decide(Rule.of(other.config.gate)))
