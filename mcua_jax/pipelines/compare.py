"""`mcua compare`."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mcua_jax.data.sources import Source
from mcua_jax.errors import UserError, first_few
from mcua_jax.evaluation.comparison import Cohort, Entrant, Method, compare_entrants, outcome_of
from mcua_jax.evaluation.comparison_figures import write_figures
from mcua_jax.evaluation.comparison_tables import to_latex, to_text, write_table
from mcua_jax.evaluation.rule import Rule
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.files import PathLike, write_text
from mcua_jax.plugins import note_changed_plugins, sampler_label
from mcua_jax.presets import to_dict
from mcua_jax.run import Run
from mcua_jax.uncertainty.combiners import COMBINERS
from mcua_jax.uncertainty.scores import SCORES
from mcua_jax.workdir import FREE_SETTINGS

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
    choices = [[names] if isinstance(names, str) else names for names in (samplers, scores, combiners)]
    _check_choices(opened, *choices)
    if out is not None:
        (out := Path(out).expanduser()).mkdir(parents=True, exist_ok=True)

    cohort, sources = None, []
    rows: dict[tuple, Entrant] = {}
    for run, name, recipe in zip(opened, _run_names(opened), _recipes(opened), strict=True):
        scored = scored_set(run, data, allow_leaks)
        cohort = cohort or Cohort(scored)
        patients = cohort.patients_of(scored)
        sources.append(scored.data)
        for rule in dict.fromkeys(map(scored.usable, _rules(run, *choices))):
            variant = json.dumps(run.config.samplers.get(rule.sampler), sort_keys=True)
            key = recipe, rule, variant, run.plugins.get(sampler_label(rule.sampler))
            row = rows.setdefault(key, Entrant("", [], rule, []))
            row.runs.append(name)
            row.seeds.append(outcome_of(scored, rule, patients, calibrated))
    assert cohort is not None
    entrants = _named(rows, names_scores=len(choices[1]) > 1)
    names = [entrant.name for entrant in entrants]
    if baseline is not None and baseline not in names:
        raise UserError(f"--baseline={baseline} is not a row of the table. Choose from {first_few(names, 12)}.")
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


def _check_choices(
    runs: Sequence[Run], samplers: Sequence[str], scores: Sequence[str], combiners: Sequence[str]
) -> None:
    if not runs:
        raise UserError("Name at least one run to compare.")
    drawn = dict.fromkeys(name for run in runs for name in run.config.gate.samplers)
    if unknown := [name for name in samplers if name not in drawn]:
        raise UserError(f"No run drew {unknown[0]} samples. They have {', '.join(drawn)}; `mcua sample` adds more.")
    for run in runs:
        if not (rules := list(_rules(run, samplers, scores, combiners))):
            raise UserError(
                f"{run.folder} has none of these samplers. Add one with `mcua sample`, or leave the run out."
            )
        for rule in rules:
            SCORES[rule.score], COMBINERS[rule.combiner]


def _rules(run: Run, samplers: Sequence[str], scores: Sequence[str], combiners: Sequence[str]) -> Iterator[Rule]:
    gate = run.config.gate
    drawn = [name for name in samplers or gate.samplers if name in gate.samplers]
    return itertools.starmap(Rule, itertools.product(drawn, scores or [gate.score], combiners or [gate.combiner]))


def _recipes(runs: Sequence[Run]) -> Iterator[tuple[str, int]]:
    """Equal for runs that differ only in their seeds. Two with the same seeds are no independent trials, and differ."""
    seen = Counter[tuple]()
    for run in runs:
        fields = {name: value for name, value in to_dict(run.config).items() if name not in FREE_SETTINGS}
        seeds = fields.pop("seed"), fields.pop("fold_seed"), run.config.context_seed
        del fields["context"]["seed"], fields["samplers"], fields["gate"]["samplers"]
        plugins = {label: digest for label, digest in run.plugins.items() if not label.startswith(sampler_label(""))}
        images = run.images()
        trained_on = sorted(
            zip(images.digests.tolist(), images.labels.tolist(), (images.folds < 0).tolist(), strict=True)
        )
        recipe = json.dumps([fields, plugins, run.classes, hash(tuple(trained_on))], sort_keys=True)
        seen[recipe, seeds] += 1
        yield recipe, seen[recipe, seeds]


def _run_names(runs: Sequence[Run]) -> list[str]:
    """Each folder's name or, if two have the same, as much of its path as differs."""
    names = [run.folder.name for run in runs]
    if len(set(names)) == len(names):
        return names
    root = os.path.commonpath([run.folder for run in runs])
    return [run.folder.relative_to(root).as_posix() for run in runs]


def _named(rows: dict[tuple, Entrant], names_scores: bool) -> list[Entrant]:
    """Each row is named by what sets it apart from the others."""
    runs_by_recipe: dict[tuple, list[str]] = {}
    for (recipe, *_), row in rows.items():
        runs_by_recipe.setdefault(recipe, []).extend(row.runs)
    parts = [(_family_name(runs_by_recipe[recipe]), *row.rule) for (recipe, *_), row in rows.items()]
    varies = [len(set(column)) > 1 for column in zip(*parts, strict=True)]
    varies[2] = varies[2] or names_scores
    seen = Counter[str]()
    named = []
    for own, row in zip(parts, rows.values(), strict=True):
        name = " / ".join(itertools.compress(own, varies)) or own[0]
        seen[name] += 1
        named.append(row._replace(name=name if seen[name] == 1 else f"{name} ({seen[name]})"))
    return named


def _family_name(names: Sequence[str]) -> str:
    """`wide` for `wide-seed0` and `wide-seed1`."""
    names = list(dict.fromkeys(names))
    if len(names) == 1:
        return names[0]
    prefix = os.path.commonprefix(names)  # noqa: RUF071  (these are names, not paths)
    return re.sub(r"[\W_]*(seed)?[\W_]*$", "", prefix) or "+".join(names)


def _caption(data: str, cohort: Cohort, splits: Sequence[str], calibrated: bool, stamp: str) -> str:
    how = " or ".join(_SPLITS[split] for split in splits)
    scaling = "after cross-fitted temperature scaling" if calibrated else "before temperature scaling"
    return (
        (f"{stamp.upper()}. " if stamp else "")
        + f"{cohort.images} images of {data}, {how}. Values are means over seeds, with every member voting, {scaling}. "
        f"The 95% intervals resample {cohort.patients} patients, and an image with no known patient counts as one."
    )
