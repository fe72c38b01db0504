"""Makes runs.tar.xz: tiny run folders of format 1, and what that release answers with them.

    git worktree add ../released d8a00a2
    PYTHONPATH=../released python tests/format_1/make.py

It needs the released code, and fails with any other. Only the first weights are ours to choose. The large networks
get weights that repeat, and train at a rate too small to change them, so that their checkpoints compress.
"""

import itertools
import json
import runpy
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import numpy as np
from mcua_jax.models.net import Initial
from safetensors.numpy import save_file

import mcua_jax
from mcua_jax.data import synthetic
from mcua_jax.data.images import decode
from mcua_jax.pipelines.classifier import Classifier
from mcua_jax.run import FORMAT_VERSION, Run
from mcua_jax.training import finetune, members

HERE = Path(__file__).parent.absolute()
SIZE, PERIOD = (64, 32), 37
TINY = {
    "folds": 2,
    "precision": "float32",
    "branches.members": [{"name": "singles"}, {"name": "pairs"}],
    "finetune.steps": 12,
    "finetune.batch_size": 8,
    "context.steps": 6,
    "context.batch_size": 4,
    "context.width": 4,
    "gate.samples": 2,
}
UNMOVED = {"finetune.steps": 2, "finetune.learning_rate": 1e-30, "finetune.frozen_norm": "batch"}
DEEP = UNMOVED | {"branches.trained_blocks": 1, "context.width": 1, "branches.members": [{"name": "pairs"}]}
FROZEN = {"finetune.frozen_norm": "fixed", "context.learning_rate": 1e-30}
RUNS = {
    "cnn": {
        "branches.trained_blocks": 1,
        "finetune.frozen_norm": "batch",
        "gate.samplers": ["mc_dropout", "deterministic", "deep_ensemble", "laplace", "swag"],
        "test_views": 2,
    },
    "vit": {"branches.architecture": "vit", "branches.weights": "../vit", "branches.trained_blocks": 0},
    "plugin": {"branches.architecture": "shallow", "gate.samplers": ["noisy_bias"], "branches.trained_blocks": 1},
}
REPEATING = {
    "planes": UNMOVED | {"context.network": "planes", "context.learning_rate": 1e-30, "context.steps": 2},
    "two_stage_cnn": DEEP | {"branches.architecture": "two_stage_cnn"},
    "resnet18": DEEP | {"branches.architecture": "resnet18"},
    "resnet50": DEEP | FROZEN | {"branches.architecture": "resnet50"},
    "densenet121": DEEP | FROZEN | {"branches.architecture": "densenet121"},
}
# The module whose batches are counted, the call that is interrupted, and the settings.
STOPPED = {
    "stopped_in_finetuning": (finetune, 11, {}),
    "stopped_over_random_blocks": (finetune, 11, {"branches.trained_blocks": 1, "branches.architecture": "shallow"}),
    "stopped_in_members": (members, 10, {"branches.trained_blocks": 1}),
}


def write_images(folder, seeds):
    rows = []
    for (label, name), seed in itertools.product(enumerate(synthetic.CLASSES), seeds):
        (folder / name).mkdir(parents=True, exist_ok=True)
        synthetic.draw(label, seed, SIZE).save(folder / name / f"{seed}.png")
        rows.append(f"{name}/{seed}.png,{name},{name}{seed},{'test' if seed == 0 else 'train'}")
    return rows


def write_vit(folder):
    sys.path.append(str(HERE.parent))
    from parity import cases

    checkpoint = cases.stored()[1]["midnight"]
    folder.mkdir()
    save_file(cases.seeded_tensors(checkpoint["shapes"]), folder / "model.safetensors")
    statistics = {"mean": [0.7, 0.5, 0.6], "std": [0.2, 0.3, 0.1]}
    (folder / "config.json").write_text(json.dumps(checkpoint["config"] | {"pretrained_cfg": statistics}))


def repeating(initial, shape, rng):
    period = rng.standard_normal(PERIOD).astype(np.float32)
    # The planes network's dense layers start so small that its logits would hardly depend on the image.
    std = 0.1 if initial.normal == 0.01 else initial.normal or initial.uniform or 0.05
    return np.resize(initial.value + std * (period - period.mean()), shape)


def train(name, changes, data="images"):
    return mcua_jax.train(mcua_jax.load_config("demo", TINY | changes), data, name)


def record_answers(name):
    """Every fold model's logits for the new images, and the table of `predict`."""
    classifier = Classifier.load(Run.open(name))
    prepared = [classifier.prepare(decode(file)) for file in sorted(Path("new").glob("*/*"))]
    frames = {key: np.stack([item.frames[key] for item in prepared]) for key in prepared[0].frames}
    logits = classifier.ensemble.start(frames, classifier.run.config.gate.samplers, votes=True)()
    np.savez(f"answers/{name}.npz", **logits.flat())
    mcua_jax.predict(name, "new", f"answers/{name}.csv")


def stop(name, module, call, changes):
    original, calls = module.shuffled, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    changes = changes | {"checkpoint_seconds": 0}
    with mock.patch.object(module, "shuffled", interrupted), suppress(KeyboardInterrupt):
        train(name, changes)
    train(f"../{name}", changes)
    shutil.copy(f"../{name}/logits/cross_validation.npz", f"answers/{name}.npz")


def make():
    assert FORMAT_VERSION == 1
    runpy.run_path(str(Path(mcua_jax.__file__).parents[1] / "examples/own_network.py"))
    Path("answers").mkdir()
    rows = write_images(Path("images"), range(5))
    Path("images/split.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    write_images(Path("new"), [50])
    write_images(Path("../calibration"), range(100, 140))
    write_vit(Path("../vit"))
    train("cnn", RUNS["cnn"], "images/split.csv")
    assert mcua_jax.calibrate("cnn", "../calibration", 0.9, 0.8, independent=True).threshold
    train("vit", RUNS["vit"])
    train("plugin", RUNS["plugin"])
    with mock.patch.object(Initial, "draw", repeating):
        for name, changes in REPEATING.items():
            train(name, changes)
    for name in (*RUNS, *REPEATING):
        record_answers(name)
    for name, arguments in STOPPED.items():
        stop(name, *arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(tempfile.mkdtemp(dir=scratch)):
        make()
        with tarfile.open(HERE / "runs.tar.xz", "w:xz", preset=9) as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)
