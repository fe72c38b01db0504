"""`mcua compare`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mcua_jax.data.sources import Source
from mcua_jax.errors import UserError, first_few
from mcua_jax.evaluation.comparison import Cohort, Entrant, Method, compare_entrants, outcome_of
from mcua_jax.evaluation.comparison_figures import write_figures
from mcua_jax.evaluation.comparison_rows import plan_rows, run_names
from mcua_jax.evaluation.comparison_tables import to_latex, to_text, write_table
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.files import PathLike, write_text
from mcua_jax.plugins import note_changed_plugins
from mcua_jax.run import Run

_SPLITS = {
    "patient": "held out by patient",
    "partial": "held out partly by patient",
    "image": "held out image-wise",
    "given": "as a test set",
}


@dataclass(frozen=True)
class Comparison:
    """`methods` are the table's rows by name. `caption` says what was scored, and how."""

    methods: dict[str, Method]
    caption: str
    files: list[Path]

    def __str__(self) -> str:
        return f"{self.caption}\n\n{to_text(list(self.methods.values()))}"


def scored_set(run: Run, data: Source | None, allow_leaks: bool) -> ScoredSet:
    """The run's own results or, with `data`, that set as its checkpoints score it."""
    if data is None:
        note_changed_plugins(run)
        return ScoredSet.of_run(run)
    # Imported here, so that work on saved logits never loads JAX.
    from mcua_jax.pipelines.new_data import open_unseen, score_unseen

    return score_unseen(run, open_unseen(run, data), allow_leaks)


def compare(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    samplers: Sequence[str] = (),
    scores: Sequence[str] = (),
    combiners: Sequence[str] = (),
    data: Source | None = None,
    baseline: str | None = None,
    calibrated: bool = False,
    allow_leaks: bool = False,
) -> Comparison:
    """Tabulates every combination of the runs, samplers, scores and combiners, and writes it into `out` if given.

    By default these are all of each run's samplers, under its own score and combiner. Runs that differ only in their
    seeds share a row. `baseline` names a row, by default the first.

    >>> table = compare("runs/demo", "tables", scores=["std", "entropy"])
    >>> list(table.methods), table.files[1].name
    (['std', 'entropy'], 'comparison.tex')
    """
    folders = [runs] if isinstance(runs, str | os.PathLike) else runs
    opened = list({run.folder.resolve(): run for run in map(Run.open, folders)}.values())
    if not opened:
        raise UserError("Name at least one run to compare.")
    rows = plan_rows(opened, *([names] if isinstance(names, str) else names for names in (samplers, scores, combiners)))
    names = [row.name for row in rows]
    if baseline is not None and baseline not in names:
        raise UserError(f"--baseline={baseline} is not a row of the table. Choose from {first_few(names, 12)}.")
    if out is not None:
        (out := Path(out).expanduser()).mkdir(parents=True, exist_ok=True)

    cohort, sources, folder_names = None, [], run_names(opened)
    entrants = [Entrant(row.name, [folder_names[number] for number in row.runs], row.rule, []) for row in rows]
    for number, run in enumerate(opened):
        scored = scored_set(run, data, allow_leaks)
        cohort = cohort or Cohort(scored)
        patients = cohort.patients_of(scored)
        sources.append(scored.data)
        for row, entrant in zip(rows, entrants, strict=True):
            if number in row.runs:
                entrant.seeds.append(outcome_of(scored, row.rule, patients, calibrated))
    assert cohort is not None
    methods = compare_entrants(entrants, cohort.patients, names.index(baseline) if baseline else 0)

    is_synthetic = any(source.synthetic for source in (*sources, *(run.data for run in opened)))
    warnings = {"synthetic data": is_synthetic, "leaking split": any(source.leaks for source in sources)}
    stamp = ", ".join(warning for warning, holds in warnings.items() if holds)
    splits = list(dict.fromkeys(source.split for source in sources))
    caption = _caption(sources[0].name, cohort, splits, calibrated, stamp)
    files = []
    if isinstance(out, Path):
        files = [out / "comparison.csv", out / "comparison.tex"]
        facts = {"data": sources[0].name, "split": ";".join(splits), "calibrated": calibrated}
        write_table(files[0], methods, facts | {"baseline": baseline or names[0], "warning": stamp})
        write_text(files[1], to_latex(methods, caption))
        files += write_figures(out, methods, stamp)
    return Comparison({method.name: method for method in methods}, caption, files)


def _caption(data: str, cohort: Cohort, splits: Sequence[str], calibrated: bool, stamp: str) -> str:
    how = " or ".join(_SPLITS[split] for split in splits)
    scaling = "after cross-fitted temperature scaling" if calibrated else "before temperature scaling"
    sentences = [
        f"{cohort.images} images, {how} (data: {data}).",
        f"Values are means over seeds, with every member voting, {scaling}.",
        f"The 95% intervals resample {cohort.patients} patients, and an image with no known patient counts as one.",
    ]
    return " ".join([f"{stamp.upper()}.", *sentences] if stamp else sentences)
