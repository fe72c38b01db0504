"""The rows of a comparison: which runs are seeds of one method, and what each row is called."""

import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcua_jax.errors import UserError
from mcua_jax.evaluation.rule import Rule
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.plugins import sampler_label
from mcua_jax.presets import to_dict
from mcua_jax.run import Run
from mcua_jax.uncertainty.combiners import COMBINERS
from mcua_jax.uncertainty.scores import SCORES
from mcua_jax.workdir import FREE_SETTINGS


class Row(NamedTuple):
    """`runs` are positions in the list of all runs."""

    name: str
    rule: Rule
    runs: list[int]


class _Method(NamedTuple):
    """All that the seeds of one row share. `repeat` parts runs with the same seeds and other results."""

    recipe: str
    rule: Rule
    settings: str
    sampler_origin: str
    repeat: int = 0


def plan_rows(
    runs: Sequence[Run], samplers: Sequence[str], scores: Sequence[str], combiners: Sequence[str]
) -> list[Row]:
    """An empty list of choices stands for each run's own."""
    drawn = dict.fromkeys(name for run in runs for name in run.config.gate.samplers)
    if unknown := [name for name in samplers if name not in drawn]:
        raise UserError(f"No run drew {unknown[0]} samples. They have {', '.join(drawn)}; `mcua sample` adds more.")
    methods: dict[_Method, list[int]] = {}
    results: dict[tuple, list[str]] = {}
    for number, run in enumerate(runs):
        gate, recipe, held_out = run.config.gate, _recipe(run), ScoredSet.held_out_of(run)
        seeds = run.config.seed, run.config.context_seed, run.config.fold_seed
        own = [name for name in samplers or gate.samplers if name in gate.samplers]
        if not own:
            raise UserError(f"{run.folder} has none of these samplers. Add one with `mcua sample`, or leave it out.")
        digests = {name: _digest(held_out.logits.members[name]) for name in own}
        rules = itertools.starmap(Rule, itertools.product(own, scores or [gate.score], combiners or [gate.combiner]))
        for rule in dict.fromkeys(map(held_out.usable, rules)):
            SCORES[rule.score], COMBINERS[rule.combiner]
            method = _Method(recipe, rule, _settings(run, rule.sampler), _sampler_origin(run, rule.sampler))
            # The same seeds again are no further trial.
            earlier = results.setdefault((method, seeds), [])
            if digests[rule.sampler] not in earlier:
                methods.setdefault(method._replace(repeat=len(earlier)), []).append(number)
                earlier.append(digests[rule.sampler])
    return _named(methods, run_names(runs))


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def _recipe(run: Run) -> str:
    """Equal for runs that differ only in their seeds and their gates."""
    ignored = "seed", "fold_seed", "samplers", *FREE_SETTINGS
    fields = {name: value for name, value in to_dict(run.config).items() if name not in ignored}
    del fields["context"]["seed"], fields["gate"]["samplers"]
    plugins = {label: digest for label, digest in run.plugins.items() if not label.startswith(sampler_label(""))}
    images = run.images()
    images = images[np.lexsort((images.labels, images.digests))]
    data = _digest(images.digests, images.labels, images.folds < 0)
    return json.dumps([fields, plugins, run.classes, data], sort_keys=True)


def _settings(run: Run, sampler: str) -> str:
    return ", ".join(f"{field}={value}" for field, value in sorted(run.config.sampler_settings[sampler].items()))


def _sampler_origin(run: Run, sampler: str) -> str:
    """Format 1's `laplace` and `swag` were other methods than today's."""
    if run.first_format == 1 and sampler in ("laplace", "swag") and not run.draws_paths(sampler):
        return "format 1"
    return run.plugins.get(sampler_label(sampler), "")


def run_names(runs: Sequence[Run]) -> list[str]:
    """Each folder's name or, if two have the same, as much of its path as differs."""
    names = [run.folder.name for run in runs]
    if len(set(names)) == len(names):
        return names
    root = os.path.commonpath([run.folder for run in runs])
    return [run.folder.relative_to(root).as_posix() for run in runs]


def _named(methods: dict[_Method, list[int]], names: Sequence[str]) -> list[Row]:
    """Each row is named by what sets it apart from the others."""
    families: dict[tuple[str, int], dict[str, None]] = {}
    variants: dict[str, set[str]] = {}
    for method, numbers in methods.items():
        families.setdefault((method.recipe, method.repeat), {}).update(dict.fromkeys(names[n] for n in numbers))
        variants.setdefault(method.rule.sampler, set()).add(method.settings)

    def parts(method: _Method) -> tuple[str, ...]:
        sampler, score, combiner = method.rule
        if len(variants[sampler]) > 1 and method.settings:
            sampler = f"{sampler} ({method.settings})"
        return _family_name(list(families[method.recipe, method.repeat])), sampler, score, combiner

    varies = [len(set(column)) > 1 for column in zip(*map(parts, methods), strict=True)]
    seen = Counter[str]()
    rows = []
    for method, numbers in methods.items():
        name = " / ".join(itertools.compress(parts(method), varies)) or parts(method)[0]
        seen[name] += 1
        rows.append(Row(name if seen[name] == 1 else f"{name} ({seen[name]})", method.rule, numbers))
    return rows


def _family_name(names: Sequence[str]) -> str:
    """`wide` for `wide-seed0` and `wide-seed1`."""
    if len(names) == 1:
        return names[0]
    prefix = os.path.commonprefix(names)  # noqa: RUF071  (these are names, not paths)
    return re.sub(r"[\W_]*(seed)?[\W_]*$", "", prefix) or "+".join(names)
