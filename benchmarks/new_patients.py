"""Trains on half of a cohort's patients, and shows how the run's threshold does on the other half.

    python benchmarks/new_patients.py MANIFEST --out=FOLDER [--config=best] [--set=FIELD=VALUE ...] [--group=CLASS]

A run with a final model is shown beside its own fold models. With `--group`, thresholds are also certified.
"""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from markdown_tables import percent, table

import mcua_jax
from mcua_jax.cli.tuning import tune_process
from mcua_jax.data.dataset import Dataset
from mcua_jax.data.sources import open_source
from mcua_jax.evaluation import metrics
from mcua_jax.evaluation.rule import Rule
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.pipelines.new_data import score_unseen
from mcua_jax.run import Run

BOUNDS = {"max_error": 0.2}, {"max_miss": 0.2}, {"max_error": 0.1}, {"max_miss": 0.1}


def halves(dataset: Dataset) -> list[Dataset]:
    patients = np.random.default_rng(0).permutation(sorted({example.patient for example in dataset.examples}))
    sides = map(set, np.split(patients, [len(patients) // 2]))
    return [replace(dataset, examples=tuple(one for one in dataset.examples if one.patient in side)) for side in sides]


def carried_over(run: Run, new: Dataset) -> str:
    sets = {"Held-out images, each by its fold": ScoredSet.held_out_of(run)}
    by_folds = replace(run, config=replace(run.config, final_model=False))
    sets["New patients, by the fold models"] = score_unseen(by_folds, new)
    if run.config.final_model:
        sets["New patients, by the final model"] = score_unseen(run, new)
    rows = []
    for name, scored in sets.items():
        decisions, labels = scored.decide(Rule.of(run.config.gate)), scored.images.labels
        right, is_screened = decisions.classes == labels, decisions.quality != ""
        referred = np.mean(~decisions.answered & ~is_screened), np.mean(is_screened)
        shares = np.mean(right), metrics.wa_acc(right, decisions.answered), *referred
        error = metrics.expected_calibration_error(decisions.probabilities, labels)
        rows.append([name, str(len(labels)), *map(percent, shares), f"{error:.3f}"])
    header = "Scored", "Images", "Accuracy", "WA-ACC", "Referred by the gate", "By the other limits", "ECE"
    return table("The threshold on new patients", header, rows)


def certified(run: Run, new: Dataset, group: str) -> str:
    rows = []
    for bound in BOUNDS:
        found = mcua_jax.calibrate(run.folder, new, groups={group: [group]}, **bound)
        needed = f"About {found.more_patients} more patients needed" if found.more_patients else "Out of reach"
        outcome = needed if found.threshold is None else "Certified"
        shares = found.error, found.miss_rates.get(group), found.referred
        rows.append([", ".join(f"`--{name}={x}`" for name, x in bound.items()), outcome, *map(percent, shares)])
    return table("Certified thresholds", ("Bound", "Result", "Error", "Missed", "Referred"), rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("--out", type=Path, default=Path("runs/new_patients"))
    parser.add_argument("--config", default="best")
    parser.add_argument("--group", help="the class that must not be missed")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="changes the config")
    options = parser.parse_args(arguments)
    config = mcua_jax.load_config(options.config, dict(change.split("=", 1) for change in options.set))
    old, new = halves(open_source(options.manifest))
    mcua_jax.train(config, old, options.out)
    run = Run.open(options.out)
    print(carried_over(run, new), flush=True)
    if options.group:
        print(f"\n{certified(run, new, options.group)}")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    tune_process()
    main()
