"""`mcua eval`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mcua_jax.data.sources import Source
from mcua_jax.errors import UserError
from mcua_jax.evaluation.comparison import Cohort, Entrant, compare_entrants, outcome_of
from mcua_jax.evaluation.predictions import columns, predictions
from mcua_jax.evaluation.report import render_report
from mcua_jax.evaluation.rule import Rule, check_threshold
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.evaluation.summary import Metrics, headline_blocks, summarise
from mcua_jax.files import PathLike, write_csv, write_json, write_text
from mcua_jax.pipelines.compare import scored_set
from mcua_jax.presets import load_config
from mcua_jax.run import IDENTITY_COLUMNS, Run, write_arrays


@dataclass(frozen=True)
class Evaluation:
    """`folder` holds `metrics.json`, `predictions.csv` and the report.

    `failed_samplers` has the cause for each sampler that `train` had to leave out.
    """

    metrics: Metrics
    folder: Path
    failed_samplers: dict[str, str] = field(default_factory=dict)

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
    target_referral: float | None = None,
) -> Evaluation:
    """Recomputes a run's results from its saved logits, or scores `data` with its checkpoints.

    With other data, another threshold or another rule, the results go under `evaluations/` and the run's own stay.

    >>> metrics = evaluate("runs/demo", score="entropy").metrics
    >>> metrics["gate"]["score"], metrics["data"]["images"]
    ('entropy', 240)
    """
    run, *others = map(Run.open, (workdir, *compare))
    rule = Rule.of(run.config.gate, sampler, score, combiner)
    check_threshold(threshold)
    variant = [*rule] if rule != Rule.of(run.config.gate) else []
    variant += [] if threshold is None else [f"threshold_{threshold!r}"]
    if target_referral is not None:
        if threshold is not None or not 0 <= target_referral < 1:
            raise UserError(f"--target_referral={target_referral} must be from 0 to below 1, and without --threshold.")
        run, *others = (_referring(one, target_referral) for one in (run, *others))
        variant += [f"referral_{target_referral!r}"]
    scored = scored_set(run, data, allow_leaks)
    if data is not None:
        variant = [scored.data.name[:40], scored.data.fingerprint[:8], *variant]
    folder = run.folder / "evaluations" / re.sub(r"[^\w.-]", "_", "-".join(variant)) if variant else run.folder

    decisions = scored.decide(rule, threshold)
    metrics = summarise(scored, rule, decisions, threshold is not None)
    compared = [scored_set(other, data, allow_leaks) for other in others]
    metrics["comparison"] = _comparison(scored, rule, metrics, compared) if others else []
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
        write_arrays(folder / "logits.npz", replace(scored.logits, features={}).flat())
    return Evaluation(metrics, folder)


def _referring(run: Run, share: float) -> Run:
    return replace(run, config=load_config(run.config, {"gate.target_referral": share}))


def _comparison(scored: ScoredSet, rule: Rule, metrics: Metrics, others: Sequence[ScoredSet]) -> list[Metrics]:
    """A row for each run, under its own rule, with this one as the baseline."""
    cohort = Cohort(scored)
    sets = [scored, *others]
    rules = [rule, *(Rule.of(other.run.config.gate) for other in others)]
    outcomes = [outcome_of(one, rule, cohort.patients_of(one)) for one, rule in zip(sets, rules, strict=True)]
    entrants = [Entrant("", [], rule, [outcome]) for rule, outcome in zip(rules, outcomes, strict=True)]
    rows = []
    for one, method in zip(sets, compare_entrants(entrants, cohort.patients), strict=True):
        blocks = metrics if one is scored else headline_blocks(one.images, one.decide(method.rule))
        row: Metrics = {"run": one.run.folder.name, "split": one.data.split, "leaks": one.data.leaks}
        row |= {name: blocks[name] for name in ("static", "selective")}
        for key, estimates in (("measures", method.measures), ("differences", method.differences)):
            row[key] = {name: {"value": value, "interval": bounds} for name, (value, bounds, _) in estimates.items()}
        rows.append(row)
    return rows
