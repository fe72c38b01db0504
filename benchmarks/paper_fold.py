"""One full-length image-wise fold of `mcua`, in the form of the MCUa paper's Tables I to III.

    python benchmarks/paper_fold.py BACH --out=FOLDER [--stand_ins]

The three branches train side by side, each as a run of its own, since compiling takes as long as computing.
"""

import argparse
import logging
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from markdown_tables import percent, table

import mcua_jax
from mcua_jax.cli.tuning import tune_process
from mcua_jax.config import Config
from mcua_jax.evaluation import metrics
from mcua_jax.run import MEMBER_AXIS, Logits, Run, read_arrays
from mcua_jax.training.stages import fold_logits_file
from mcua_jax.uncertainty.combiners import Members, Record, hard_gate
from mcua_jax.uncertainty.gate import cast_votes
from mcua_jax.uncertainty.scores import SCORES

FOLD = 0
THRESHOLDS = 0.001, 0.002, 0.003, 0.006, 0.01
STAND_INS = {
    "densenet161": ("densenet121", "timm/densenet121.tv_in1k"),
    "resnet152": ("resnet50", "timm/resnet50.a1_in1k"),
}


def with_stand_ins(config: Config) -> Config:
    branches = []
    for branch in config.branches:
        architecture, weights = STAND_INS[branch.architecture]
        name = branch.name.replace(branch.architecture, architecture)
        branches.append(
            replace(branch, name=name, architecture=architecture, weights=weights, raw_pixels_for=(weights,))
        )
    return replace(config, branches=tuple(branches))


def train_branch(config: Config, source: str, folder: Path) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("mcua_jax").setLevel(logging.INFO)
    tune_process()
    mcua_jax.train(config, source, folder, fold=FOLD)


def tables(runs: Sequence[Run]) -> str:
    names = [run.config.branches[0].name for run in runs]
    parts = [read_arrays(fold_logits_file(run, name, FOLD)) for run, name in zip(runs, names, strict=True)]
    logits = Logits.join([Logits.unflatten(part) for part in parts], MEMBER_AXIS)
    images, classes = runs[0].images(), runs[0].classes
    labels = images.labels[images.folds == FOLD]
    members = Members.from_logits(logits.members[runs[0].config.gate.samplers[0]][:, 0])
    votes = cast_votes(SCORES["std"], hard_gate, Record(members.means, labels), [members])

    member_names = [name for run in runs for name in run.config.member_names]
    guesses = {f"{name}, patch vote": metrics.hard_vote([logits.patches[name]]) for name in names}
    guesses |= dict(zip(member_names, members.means.argmax(axis=-1).T, strict=True))
    singles = [
        [name, percent(np.mean(guess == labels)), *map(str, np.bincount(guess, minlength=len(classes)))]
        for name, guess in guesses.items()
    ]
    static = votes.static.argmax(axis=1)
    measures = metrics.class_measures(metrics.confusion(labels, static, len(classes)))
    by_class = [[name, *map(percent, row.values())] for name, row in zip(classes, measures, strict=True)]
    gated = [["none", percent(np.mean(static == labels)), str(len(labels))]]
    for threshold in THRESHOLDS:
        answered, answers = votes.answers(threshold)
        gated.append([str(threshold), percent(metrics.wa_acc(answers == labels, answered)), str(answered.sum())])
    return "\n\n".join(
        [
            table("Each member, and how often it gave each class", ("Member", "Accuracy", *classes), singles),
            table("The static ensemble", ("Class", *measures[0]), by_class),
            table("The dynamic ensemble", ("Threshold", "WA-ACC", "Answered"), gated),
        ]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--out", type=Path, default=Path("runs/paper_fold"))
    parser.add_argument("--config", default="mcua")
    parser.add_argument("--stand_ins", action="store_true", help="DenseNet-121 and ResNet-50, for the papers' two")
    options = parser.parse_args(arguments)
    config = mcua_jax.load_config(options.config, {"split": "image"})
    config = with_stand_ins(config) if options.stand_ins else config
    folders = [options.out / branch.name for branch in config.branches]
    configs = [replace(config, branches=(branch,)) for branch in config.branches]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with ProcessPoolExecutor(len(configs), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(train_branch, configs, [options.source] * len(configs), folders))
    text = tables([Run.open(folder, finished=False) for folder in folders])
    (options.out / "tables.md").write_text(f"{text}\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
