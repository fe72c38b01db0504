"""Stages that later runs reuse."""

import os
import stat
import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import optax
import pytest
from helpers import held_out_logits, tiny

from mcua_jax import UserError, clear_cache, list_cache, predict, sample, store, train
from mcua_jax.cli.main import main
from mcua_jax.data.rows import DiskRows
from mcua_jax.data.sources import open_source
from mcua_jax.models import LOSSES
from mcua_jax.training import backbones
from mcua_jax.training.extraction import Extractor
from mcua_jax.training.optimiser import OPTIMISERS

pytestmark = pytest.mark.usefixtures("store_on")
MEGABYTE = {"x": np.zeros(10**6, np.uint8)}


@pytest.fixture
def work(monkeypatch):
    """Trains, and counts the fine-tunings and the views that went through a backbone."""
    counts, optimise, batches = [0, 0], backbones.optimise, Extractor.batches

    def counted_optimise(*arguments):
        counts[0] += 1
        return optimise(*arguments)

    def counted_batches(self, rows):
        counts[1] += len(rows)
        return batches(self, rows)

    def run(*arguments, **options):
        counts[:] = 0, 0
        train(*arguments, **options)
        return tuple(counts)

    monkeypatch.setattr(backbones, "optimise", counted_optimise)
    monkeypatch.setattr(Extractor, "batches", counted_batches)
    return run


def test_another_context_setting_repeats_neither_stage_and_equals_a_run_from_nothing(trained, manifest, tmp_path, work):
    assert work(tiny(context__seed=5), manifest, tmp_path / "first") == (1, 3 * (24 * 3 + 12))
    assert work(tiny(), manifest, tmp_path / "second") == (0, 0)
    np.testing.assert_array_equal(held_out_logits(tmp_path / "second"), held_out_logits(trained))
    assert work(tiny(), manifest, tmp_path / "one fold", fold=1) == (0, 0)
    sample(tmp_path / "second", "deterministic")
    assert clear_cache() > 0 and not list_cache()
    assert len(predict(tmp_path / "second", manifest.with_suffix("") / "sparse/0.png")) == 1


@pytest.mark.slow
def test_all_that_finetuning_depends_on_is_in_its_key(manifest, tmp_path, work, registries):
    dataset, base = open_source(manifest), {"finetune.steps": 2, "context.steps": 1, "finetune.loss": "mine"}
    first, second, *rest = dataset.examples
    LOSSES["mine"] = LOSSES["cross_entropy"]
    work(tiny(**base), dataset, tmp_path / "base")
    changes = {"seed": 1, "fold_seed": 1, "finetune.steps": 3, "finetune.weight_decay": 0.1, "branches.train_stride": 4}
    for name, value in changes.items():
        assert work(tiny(**base | {name: value}), dataset, tmp_path / name)[0] == 1, name
    swapped = replace(first, source=second.source), replace(second, source=first.source), *rest
    assert work(tiny(**base), replace(dataset, examples=swapped), tmp_path / "pixels")[0] == 1
    LOSSES["mine"] = lambda logits, targets: 2 * LOSSES["cross_entropy"](logits, targets)
    assert work(tiny(**base), dataset, tmp_path / "loss")[0] == 1
    for start in (0.1, 0.2):
        OPTIMISERS["mine"] = lambda learning_rate, settings, start=start: optax.adagrad(learning_rate, start)
        assert work(tiny(**base, finetune__optimiser="mine"), dataset, tmp_path / f"state {start}")[0] == 1


def test_a_frozen_backbone_reads_only_the_added_images(manifest, tmp_path, work):
    dataset, config = open_source(manifest), tiny(branches__trained_blocks=0)
    assert work(config, replace(dataset, examples=dataset.examples[:3:-1]), tmp_path / "fewer") == (0, 32 * 3)
    assert work(config, dataset, tmp_path / "all") == (0, 4 * 3)
    for number, file in enumerate(sorted(store.store_folder().glob("*/*.npz"))):
        content = bytearray(file.read_bytes())
        content[-1000] ^= 1
        file.write_bytes(content[:500] if number % 2 else content)
    assert work(config, dataset, tmp_path / "damaged") == (0, 36 * 3)
    np.testing.assert_array_equal(held_out_logits(tmp_path / "all"), held_out_logits(tmp_path / "damaged"))


def test_a_stopped_extraction_keeps_what_it_has_done(manifest, tmp_path, work, monkeypatch):
    config = tiny(branches__trained_blocks=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DiskRows, "put", mock.Mock(side_effect=[None, KeyboardInterrupt]))
        train(config, manifest, tmp_path)
    assert work(config, manifest, tmp_path) == (0, 36 * 3 - 2 * 32)


@pytest.mark.slow
def test_all_that_features_depend_on_is_in_their_key(manifest, tmp_path, work):
    base = {"branches.trained_blocks": 0, "branches.vote_stride": 16, "context.steps": 1}
    assert work(tiny(**base), manifest, tmp_path / "base") == (0, 36 * 4)
    expected = {
        ("fold_seed", 1): 0,
        ("augmentation", "stain"): 36,
        ("seed", 1): 36 * 4,  # which draws the random weights
        ("precision", "bfloat16"): 36 * 4,
        ("branches.keep_aspect", False): 36 * 4,
        ("branches.input_statistics", ((0.5,) * 3,) * 2): 36 * 4,
    }
    assert {(name, x): work(tiny(**base | {name: x}), manifest, tmp_path / name)[1] for name, x in expected} == expected


def test_the_least_recently_used_go_first_and_a_kill_leaves_nothing_for_long(monkeypatch):
    monkeypatch.setenv("MCUA_CACHE_GB", "0.0025")
    first, second, third = (store.Entry(name, name) for name in "abc")
    for age, entry in enumerate((first, second)):
        entry.add(MEGABYTE)
        os.utime(*entry.files(), (age, age))
    (abandoned := second.folder / ".partial-1-x.npz").touch()
    os.utime(abandoned, (0, 0))
    assert first.read(*first.files())["x"].size == 10**6
    third.add(MEGABYTE)
    assert sorted(stage.description for stage in list_cache()) == ["a", "c"] and not second.folder.exists()


def test_the_store_is_private_and_can_be_listed_and_cleared(capsys):
    store.store_folder().mkdir(0o777)
    store.Entry("key", "features of a test").add(MEGABYTE)
    assert stat.S_IMODE(store.store_folder().stat().st_mode) == 0o700
    assert main(["cache"]) == 0 and "1.0 MB  features of a test" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0 and not any(store.store_folder().iterdir())


def test_writers_readers_and_a_cleaner_at_once_never_see_half_a_file(monkeypatch):
    monkeypatch.setenv("MCUA_CACHE_GB", "0.0003")
    entry, seen, errors = store.Entry("key", "shared"), [], []
    monkeypatch.setattr(threading, "excepthook", errors.append)

    def use(number):
        for turn in range(30):
            entry.add({"x": np.full(10**5, number, np.uint8)})
            seen.extend(filter(None, map(entry.read, entry.files())))
            if not number and turn % 5 == 0:
                clear_cache()

    threads = [threading.Thread(target=use, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen and not errors and all(found["x"].size == 10**5 and not np.ptp(found["x"]) for found in seen)


def test_a_store_that_cannot_be_used_costs_a_run_nothing(trained, manifest, tmp_path, monkeypatch):
    store.store_folder().write_text("in the way")
    train(tiny(), manifest, tmp_path)
    np.testing.assert_array_equal(held_out_logits(tmp_path), held_out_logits(trained))
    monkeypatch.setenv("MCUA_CACHE_GB", "lots")
    with pytest.raises(UserError, match="MCUA_CACHE_GB=lots"):
        train(tiny(), manifest, tmp_path)
