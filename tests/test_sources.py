"""Folders, manifests and folds."""

import numpy as np
import pytest
from helpers import listed, touch
from hypothesis import given
from hypothesis import strategies as st

from mcua_jax import UserError
from mcua_jax.data.folds import assign_folds, group_images, split_name
from mcua_jax.data.sources import open_source

NO_COPIES = np.empty((0, 2), int)


def test_nested_class_folders_with_strays(tmp_path, caplog):
    strays = ["set/In situ/._a.png", "set/Thumbs.db", ".DS_Store", "__MACOSX/set/x.png", "set/良性/.checkpoints/c.png"]
    touch(tmp_path, "set/In situ/case 1/a.PNG", "set/良性/b.tiff", "set/notes.txt", *strays)
    (tmp_path / "set/良性/loop").symlink_to(tmp_path / "set")
    assert listed(tmp_path) == [("set/In situ/case 1/a.PNG", "In situ", "", ""), ("set/良性/b.tiff", "良性", "", "")]
    assert "notes.txt" in caplog.text and ".checkpoints" in caplog.text and "Thumbs" not in caplog.text


@pytest.mark.parametrize("scored", ["validation", "Test"])
def test_split_folders_above_the_classes(tmp_path, scored):
    dataset = open_source(touch(tmp_path, "train/Grade 10/a.png", "train/Grade 2/b.png", f"{scored}/grade2/c.png"))
    assert dataset.classes == ("Grade 2", "Grade 10")
    assert [example.path for example in np.array(dataset.examples)[dataset.test_side]] == [f"{scored}/grade2/c.png"]


def test_split_folders_under_other_names_and_repeated(tmp_path):
    touch(tmp_path, "Training_data/train/a/1.png", "Training_data/train/b/2.png", "test set/a/3.png")
    assert [row[1::2] for row in listed(tmp_path)] == [("a", "train"), ("b", "train"), ("a", "test")]


def test_a_doubt_about_the_level_of_the_classes_is_voiced(tmp_path, caplog):
    open_source(touch(tmp_path, "40X/a/1.png", "40X/b/2.png", "100X/a/3.png", "100X/b/4.png"))
    assert "taken to be 100X, 40X. If they are the subfolders (a, b)" in caplog.text


@pytest.mark.parametrize("names", [("a/1.png", "b/2.png", "lost.png"), ("train/a/1.png", "other/lost.png")])
def test_an_image_outside_the_classes_is_never_skipped(tmp_path, names):
    with pytest.raises(UserError, match=r"lost\.png"):
        open_source(touch(tmp_path, *names))


@pytest.mark.parametrize(
    "text",
    [
        "path,label,patient\nx/a b.png,1,007\nx/é.png,2,\n",
        "\ufeffPath;Label;Patient\r\nx\\a b.png;1;007\r\n;;\r\n\r\nx\\é.png;2;\r\n",
        "notes\t PATIENT\tlabel \tpath\nfine, really\t007\t 1\tx/a b.png\n\tN/A\t2 \tx/é.png",
        '"","path","label","patient"\n"1","x/a b.png",1,"007"\n"2","x/é.png",2,NA\n',
        ",path,label,patient\n0,x/a b.png,1.0,007\n1,x/é.png,2.0,nan\n",
        "sep=;\nMy cases\npath;label;patient;;\nx/a b.png;1;007;;\nx/é.png;2\n",
    ],
)
def test_manifests_as_people_save_them(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    assert listed(tmp_path / "m.csv") == [("x/a b.png", "1", "007", ""), ("x/é.png", "2", "", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,class\na,b\n", "no header row"),
        (b"path,label\na.png,\n", "line 2 has no label"),
        (b"path,label\na,b.png,x\n", "line 2 has more cells"),
        (b'path,label\n"a.png,x\nb.png,y\n', "quotation"),
        (b"path,label,split\na.png,x,holdout\n", "line 2 has the split 'holdout'"),
        (b"path,label,Patient ID\na.png,x,1\n", "Rename it to `patient`"),
        (b"path,label,Label\na.png,x,y\n", "two columns"),
        ("path,label\né.png,x\n".encode("cp1252"), "CSV UTF-8"),
        (b"path,label\n", "no images"),
    ],
)
def test_an_ambiguous_manifest_names_the_cause(tmp_path, content, message):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_source(tmp_path / "m.csv")


def test_labels_that_differ_by_case_or_spaces_are_one_class(tmp_path):
    (tmp_path / "m.csv").write_text("path,label\na,InSitu\nb,in situ \nc,InSitu\nd,Benign\n")
    assert [row[1] for row in listed(tmp_path / "m.csv")] == ["InSitu", "InSitu", "InSitu", "Benign"]


@given(st.integers(0, 1000), st.integers(2, 5))
def test_folds_keep_patients_and_copies_together(seed, count):
    rng = np.random.default_rng(seed)
    labels, copies = np.arange(120) % 3, rng.integers(120, size=(4, 2))
    patients = [f"p{number}" if number < 40 else "" for number in rng.integers(60, size=120)]
    folds = assign_folds(labels, group_images(patients, copies), count, seed, "abc")
    assert set(folds) == set(range(count)) and (folds[copies[:, 0]] == folds[copies[:, 1]]).all()
    assert len({(name, fold) for name, fold in zip(patients, folds, strict=True) if name}) == len(set(patients) - {""})


def test_image_wise_folds_are_stratified():
    labels = np.arange(400) // 100
    assert (np.bincount(assign_folds(labels, np.arange(400), 5, 0, "abcd") * 4 + labels) == 20).all()
    assert [split_name(names) for names in (["a", "b"], ["a", ""], ["", ""])] == ["patient", "partial", "image"]


def test_too_few_patients_are_explained():
    groups = group_images(["x", "X ", "y", "007", "7", "z"], NO_COPIES)
    with pytest.raises(UserError, match=r"'a' has 3 training images from 2 patients.*--config.folds=2"):
        assign_folds(np.arange(6) // 3, groups, 3, 0, "ab")
