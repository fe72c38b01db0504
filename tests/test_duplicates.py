"""Copies are found however they were made, and distinct images are not taken for copies."""

import io
import logging
import subprocess
import sys

import numpy as np
import pytest
from helpers import SHARED, needs_shared, write_images, write_manifest
from PIL import Image

import mcua_jax
from benchmarks import copies as made
from mcua_jax.data import copies, duplicates, synthetic
from mcua_jax.data.images import decode
from mcua_jax.data.scan import thumbnail_of
from mcua_jax.errors import UserError

COUNT = 16


@pytest.fixture(scope="module")
def tissue():
    return [synthetic.draw(seed % 3, seed, (160, 120)) for seed in range(COUNT)]


def found(pictures):
    pairs, _ = made.search(pictures)
    return duplicates.sets_of_copies(len(pictures), pairs)


def sketches_of(pictures):
    return np.stack([duplicates.sketch(picture) for picture in pictures])


def as_jpeg(picture):
    picture.save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file)


def slanted(picture):
    return picture.rotate(25, Image.Resampling.BILINEAR).crop((8, 6, 90, 60))


def test_sketches_find_copies_however_they_were_saved(tissue):
    saved = [as_jpeg(tissue[n].transpose(turn)) for n, turn in enumerate(Image.Transpose)]
    blanks = [Image.new("L", (50, 50), level) for level in (240, 250)]
    sketches = sketches_of([*tissue, *saved, tissue[7].resize((128, 128)), *blanks])
    assert duplicates.duplicate_pairs(sketches, np.arange(len(sketches))).tolist() == [[n, COUNT + n] for n in range(8)]
    assert duplicates.duplicate_pairs(sketches[[0, 0, -1, -1]], np.array([0, 0, 1, 1])).tolist() == [[0, 1]]


@pytest.mark.parametrize("frame", ["eyepiece", "letterbox"])
def test_sketches_alone_tell_a_copy_within_a_shared_frame(tissue, frame):
    # Pale tissue leaves nearly all of a picture's contrast to its frame.
    pale = [picture.point(lambda level: 170 + level // 3) for picture in tissue]
    framed = [made.SHARED[frame](picture) for picture in pale]
    sketches = sketches_of([*framed, as_jpeg(framed[2])])
    assert duplicates.duplicate_pairs(sketches, np.arange(COUNT + 1)).tolist() == [[2, COUNT]]


@pytest.mark.parametrize("shared", made.SHARED)
def test_what_distinct_images_share_makes_no_copies(tissue, shared):
    glass = [Image.new("RGB", tissue[0].size, (level,) * 3) for level in (225, 232, 240)]
    assert found([made.SHARED[shared](picture) for picture in [*tissue, *glass]]) == []


@pytest.mark.parametrize("change", made.CHANGES)
def test_augmented_copies_are_found(tissue, change):
    rng = np.random.default_rng(0)
    changed = [made.CHANGES[change](picture, rng) for picture in tissue[:6]]
    assert found([*tissue, *changed]) == [[n, COUNT + n] for n in range(6)]


def test_many_copies_are_one_set_without_their_original(tissue):
    rng = np.random.default_rng(0)
    changed = [made.augmented(picture, rng) for picture in tissue[:2] for _ in range(12)]
    assert found([*changed, *tissue[2:]]) == [list(range(12)), list(range(12, 24))]


def test_a_copy_is_found_among_captioned_eyepiece_photographs(tissue):
    photographs = [made.captioned(made.eyepiece(picture)) for picture in tissue]
    assert found([*photographs, photographs[3].rotate(70, Image.Resampling.BILINEAR)]) == [[3, COUNT]]


def test_tiles_that_overlap_by_half_are_not_copies():
    section = synthetic.draw(1, 0, (288, 96))
    assert found([section.crop((left, 0, left + 96, 96)) for left in range(0, 193, 48)]) == []


def test_the_generated_pictures_are_distinct():
    assert found([decode(example.source) for example in synthetic.synthetic_dataset().examples]) == []


@pytest.mark.parametrize("sizes", [[(96, 64)], [(1, 1), (2, 3), (900, 2), (9, 9)], [(20, 14), (14, 20), (16, 16)]])
def test_few_or_tiny_pictures_are_no_error(tissue, sizes):
    assert found([picture.resize(size) for picture, size in zip(tissue, sizes, strict=False)]) == []


def test_without_thumbnails_or_past_the_limit_the_sketches_decide(tissue, monkeypatch, caplog):
    pictures = [tissue[0], tissue[1], tissue[0].rotate(180), tissue[1].rotate(30)]
    known = sketches_of(pictures), np.arange(4)
    thumbnail = [thumbnail_of(picture) for picture in pictures].__getitem__
    assert copies.find_copies(*known, thumbnail).tolist() == [[0, 2], [1, 3]]
    assert copies.find_copies(*known, None).tolist() == [[0, 2]]
    assert copies.find_copies(*known, lambda row: b"jpeg").tolist() == [[0, 2]]
    monkeypatch.setattr(copies, "MOST_IMAGES", 3)
    with caplog.at_level(logging.INFO, "mcua_jax"):
        assert copies.find_copies(*known, thumbnail).tolist() == [[0, 2]]
    assert "are not sought" in caplog.text


def test_the_same_pairs_are_found_every_time(tissue):
    rng = np.random.default_rng(0)
    pictures = [made.augmented(picture, rng) for picture in tissue[:3] for _ in range(6)]
    np.testing.assert_array_equal(made.search(pictures)[0], made.search(pictures)[0])


def test_audit_passes_a_framed_split_and_finds_a_slanted_leak_without_jax(tmp_path):
    rows = write_images(tmp_path, 4)
    for number, row in enumerate(rows):
        row["split"] = "test" if number % 4 < 2 else "train"
        made.eyepiece(decode(tmp_path / row["path"])).save(tmp_path / row["path"])
    assert mcua_jax.audit(write_manifest(tmp_path / "m.csv", rows)).leaks == []
    slanted(decode(tmp_path / rows[7]["path"])).save(tmp_path / rows[4]["path"])
    script = "import sys, mcua_jax; print(mcua_jax.audit(sys.argv[1]).leaks, 'jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.csv"], text=True)
    assert printed.strip() == "['1 scored images are copies of training images: glandular/0.png.'] False"


def test_eval_refuses_a_slanted_crop_of_a_training_image(run_copy, tmp_path, caplog):
    write_images(tmp_path / "new", 2, first_seed=50)
    slanted(synthetic.draw(2, 5)).save(tmp_path / "new/crowded/leak.jpg")
    with pytest.raises(UserError, match=r"1 scored images are copies of training images: crowded/leak\.jpg"):
        mcua_jax.evaluate(run_copy, tmp_path / "new")
    (run_copy / "thumbnails.zip").unlink()
    mcua_jax.evaluate(run_copy, tmp_path / "new")
    assert "thumbnails.zip is missing" in caplog.text


def test_repeats_in_a_scored_set_are_named_and_count_once(run_copy, tmp_path, caplog):
    write_images(tmp_path / "new", 2, first_seed=50)
    slanted(synthetic.draw(1, 50)).save(tmp_path / "new/glandular/again.jpg")
    result = mcua_jax.calibrate(run_copy, tmp_path / "new", independent=True)
    assert (result.images, result.patients) == (7, 6)
    assert "1 scored images repeat" in caplog.text and "glandular/50.png = glandular/again.jpg" in caplog.text


@needs_shared
def test_real_tissue_in_a_shared_frame_and_its_augmented_copies():
    pictures = [decode(path) for path in sorted((SHARED / "data/bach/images").glob("*/*.jpg"))[::10]]
    for frame in ("eyepiece", "letterbox"):
        assert found([made.SHARED[frame](picture) for picture in pictures]) == []
    rng = np.random.default_rng(0)
    changed = [made.augmented(picture, rng) for picture in pictures[:10]]
    assert found([*pictures, *changed]) == [[n, len(pictures) + n] for n in range(10)]
