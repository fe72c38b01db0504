"""Kills, signals, full disks, damaged files and folders in use."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import ROOT, TINY_FLAGS, held_out_logits, tiny, write_images

from mcua_jax import UserError, evaluate, predict, train
from mcua_jax.cli.main import main
from mcua_jax.data import synthetic
from mcua_jax.data.rows import DiskRows
from mcua_jax.run import FORMAT_VERSION
from mcua_jax.training import checkpoints, finetune
from mcua_jax.workdir import locked

# Runs the command, and sends itself a signal at the given call of the given function.
STOPPER = """
import importlib, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
module, owner, name, when, number, *arguments = sys.argv[1:]
target = importlib.import_module(module)
target = getattr(target, owner) if owner else target
original, calls = getattr(target, name), []
def stopping(*args, **kwargs):
    calls.append(1)
    if len(calls) == int(when):
        os.kill(os.getpid(), int(number))
    return original(*args, **kwargs)
setattr(target, name, stopping)
from mcua_jax.cli.main import main
sys.exit(main(arguments))
"""
FINETUNING = "mcua_jax.training.finetune", "", "shuffled", 3 * 7
CONTEXT = "mcua_jax.training.training_set", "", "shuffled", 14
FEATURES = "mcua_jax.data.rows", "DiskRows", "write", 36 + 2
# Orbax finalises a checkpoint when its files are written and just before it renames their folder.
SAVING = "orbax.checkpoint", "PyTreeCheckpointHandler", "finalize", 3
ENDING = "mcua_jax.pipelines.train", "", "_save_logits", 1


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("point", "number", "resumed"),
    [
        (FINETUNING, signal.SIGTERM, "finetune from step 7"),
        (SAVING, signal.SIGKILL, "finetune from step 2"),
        slow(FINETUNING, signal.SIGKILL, "finetune from step 6"),
        slow(CONTEXT, signal.SIGINT, "fold1/context0 from step 4"),
        slow(CONTEXT, signal.SIGKILL, "fold1/context0 from step 3"),
        slow(FEATURES, signal.SIGKILL, ""),
        slow(FEATURES, signal.SIGTERM, ""),
        slow(ENDING, signal.SIGKILL, ""),
    ],
)
def test_a_stopped_run_resumes_to_the_same_result(point, number, resumed, trained, manifest, tmp_path, caplog):
    flags = [*TINY_FLAGS, f"--data={manifest}", f"--workdir={tmp_path}"]
    flags += ["--config.checkpoint_seconds=0"] if number == signal.SIGKILL and resumed else []
    command = [sys.executable, "-c", STOPPER, *map(str, point), str(int(number)), "train", *flags]
    stopped = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert stopped.returncode == (-number if number == signal.SIGKILL else 130), stopped.stderr
    assert "Traceback" not in stopped.stderr
    with pytest.raises(UserError, match="has not finished"):
        evaluate(tmp_path)
    caplog.set_level("INFO", "mcua_jax")
    train(tiny(), manifest, tmp_path)
    assert resumed in caplog.text
    np.testing.assert_array_equal(held_out_logits(tmp_path), held_out_logits(trained))


def test_a_finished_run_is_not_trained_again(run_copy, manifest):
    shutil.rmtree(run_copy / "checkpoints")
    before = (run_copy / "metrics.json").read_bytes()
    train(tiny(), manifest, run_copy)
    assert (run_copy / "metrics.json").read_bytes() == before and not (run_copy / "checkpoints").exists()


def test_a_folder_with_another_config_is_refused(run_copy, manifest):
    with pytest.raises(UserError, match=r"context\.dropout differs"):
        train(tiny(context__dropout=0.1), manifest, run_copy)


def test_a_changed_image_is_noticed_though_its_name_size_and_date_are_not(tmp_path):
    write_images(tmp_path / "images")
    synthetic.draw(0, 100).save(file := tmp_path / "images/sparse/extra.bmp")
    train(tiny(), tmp_path / "images", tmp_path / "run")
    before = file.stat()
    synthetic.draw(0, 101).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="other images"):
        train(tiny(), tmp_path / "images", tmp_path / "run")


@pytest.mark.parametrize("name", ["thesis.txt", "config.json"])
def test_a_folder_of_other_files_is_left_alone(tmp_path, manifest, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="workdir"):
        train(tiny(), manifest, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_folder_in_use_is_refused(tmp_path, manifest):
    with locked(tmp_path, [1]), pytest.raises(UserError, match="in use"):
        train(tiny(), manifest, tmp_path)


def test_every_unreadable_file_is_named_before_training(tmp_path):
    write_images(images := tmp_path / "images")
    (images / "sparse/0.png").write_bytes((images / "sparse/0.png").read_bytes()[:2000])
    (images / "crowded/3.png").write_text("not a picture")
    with pytest.raises(UserError, match=r"(?s)crowded/3\.png.*sparse/0\.png"):
        train(tiny(), images, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_a_damaged_checkpoint_is_named(run_copy, manifest, damage):
    folder = run_copy / "checkpoints/tiny/backbone"
    file = max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content if damage == "flip" else content[:100])
    if damage == "remove":
        shutil.rmtree(folder)
    with pytest.raises(UserError, match="tiny/backbone is missing or damaged"):
        predict(run_copy, manifest.with_suffix("") / "sparse/0.png")


def test_damaged_logits_and_a_later_format_are_named(run_copy):
    file = run_copy / "logits/cross_validation.npz"
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(UserError, match=r"cross_validation\.npz is missing or damaged"):
        evaluate(run_copy)
    stored = json.loads((run_copy / "config.json").read_text())
    (run_copy / "config.json").write_text(json.dumps(stored | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="Upgrade"):
        evaluate(run_copy)


def test_a_full_disk_is_named_and_the_run_resumes(trained, manifest, tmp_path, monkeypatch, capsys):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ["train", *TINY_FLAGS, f"--data={manifest}", f"--workdir={tmp_path}"]
    for owner, name, message in (
        (DiskRows, "write", "No space left"),
        (checkpoints.ocp.Checkpointer, "save", "disk is full"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, full)
            assert main(command) == 1 and message in capsys.readouterr().err
    assert main(command) == 0
    np.testing.assert_array_equal(held_out_logits(tmp_path), held_out_logits(trained))


def test_divergence_stops_with_the_setting_to_lower(manifest, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*finetune\.learning_rate"):
        train(tiny(finetune__learning_rate=1e30), manifest, tmp_path)
    assert not (tmp_path / "checkpoints/tiny/backbone").exists()


def test_running_out_of_memory_names_the_setting(manifest, tmp_path, monkeypatch):
    def exhausted(model, settings, state, shared, batch, key, step, mesh):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(finetune, "finetune_step", exhausted)
    with pytest.raises(UserError, match=r"Lower --config\.finetune\.batch_size"):
        train(tiny(), manifest, tmp_path)
