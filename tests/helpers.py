"""Small data sets, configs and runs that many tests share."""

import csv
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from flax.traverse_util import path_aware_map

from mcua_jax import load_config
from mcua_jax.config import resolve
from mcua_jax.data import quality, synthetic
from mcua_jax.data.sources import open_source
from mcua_jax.models.graph import Variables
from mcua_jax.run import CROSS_VALIDATION, Images, Logits, Provenance, Run

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the reference material beside the checkout")
TINY = {
    "folds": 3,
    "finetune.steps": 40,
    "finetune.batch_size": 16,
    "context.steps": 10,
    "context.batch_size": 8,
    "context.augmented_views": 1,
    "gate.samples": 6,
    "precision": "float32",
}
TINY_FLAGS = ["--config=demo", *(f"--config.{name}={value}" for name, value in TINY.items())]


def tiny(**changes):
    return load_config("demo", TINY | {name.replace("__", "."): value for name, value in changes.items()})


def write_images(folder, per_class=12, first_seed=0, size=(96, 64)):
    """Class folders of generated pictures. Returns manifest rows, with two images to a patient."""
    rows = []
    for label, name in enumerate(synthetic.CLASSES):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for seed in range(first_seed, first_seed + per_class):
            synthetic.draw(label, seed, size).save(folder / name / f"{seed}.png")
            rows.append({"path": f"{name}/{seed}.png", "label": name, "patient": f"{name}{seed // 2}"})
    return rows


def write_manifest(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def mcua(*arguments, **options):
    """Starts the command in a process of its own."""
    command = [sys.executable, "-m", "mcua_jax", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


def held_out_logits(folder, sampler="mc_dropout"):
    return Run.open(folder).logits(CROSS_VALIDATION).members[sampler][:, 0]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name[0] != "."}


def seeded_variables(graph, seed=0, dtype=np.float32):
    """Values for a graph without compiling its initialisers. No norm is the identity, and no layer is zero."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        noise = rng.standard_normal(leaf.shape, np.float32).astype(dtype)
        if path[-1] == "kernel":
            return noise / np.sqrt(np.prod(leaf.shape[:-1])).astype(dtype)
        return np.exp(0.2 * noise) if path[-1] in ("scale", "scale1", "scale2", "var", "std") else 0.2 * noise

    return Variables(*(path_aware_map(draw, tree) for tree in graph.shapes))


def seeded_network(graph, seed=0, dtype=np.float32):
    """The same for a context network, whose other variables hold its members' tuples."""
    fresh = Variables.of(graph.init(jax.random.key(0)))
    seeded, _ = graph.split(seeded_variables(graph, seed, dtype), (nnx.Param, nnx.BatchStat))
    return fresh.merged(seeded)


def noisy_logits(labels, members=4, samples=5, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    shared = 2.5 * np.eye(classes)[labels] + rng.normal(size=(len(labels), classes))
    noise = rng.normal(size=(len(labels), members, 1, classes)) + rng.normal(
        size=(len(labels), members, samples, classes)
    )
    return (shared[:, None, None] + 0.5 * noise).astype(np.float32)


def run_from_logits(folder, logits, labels, folds, classes=("a", "b", "c"), preset="demo", **changes):
    """A finished run folder with no checkpoints, which is all that evaluation reads."""
    config = resolve(load_config(preset, changes), (96, 64))
    count, picture = len(labels), synthetic.draw(0, 0)
    images = Images(
        paths=np.array([f"{row}.png" for row in range(count)]),
        labels=labels,
        patients=np.array([f"p{row // 10}" for row in range(count)]),
        folds=folds,
        digests=np.arange(count).astype(str),
        sketches=np.zeros((count, 32, 32), np.uint8),
        measures=np.tile(quality.measure(picture), (count, 1)),
    )
    run = Run(folder, config, classes, Provenance("made", images.fingerprint(), "patient"), (96, 64))
    run.start(images, [b"jpeg"] * count)
    patches = {branch.name: logits[:, None, :, 0] for branch in config.branches}
    run.save_logits(CROSS_VALIDATION, Logits({config.gate.samplers[0]: logits[:, None]}, patches))
    return run


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listed(source):
    dataset = open_source(source)
    names = np.array(dataset.classes)[dataset.labels(dataset.classes)]
    return [(e.path, name, e.patient, e.side) for e, name in zip(dataset.examples, names, strict=True)]
