"""Folders, manifests, public sets and folds."""

import hashlib
import http.server
import json
import shutil
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, needs_shared, read_csv, tiny, write_images
from hypothesis import given
from hypothesis import strategies as st

from mcua_jax import UserError, train
from mcua_jax.data import public, synthetic
from mcua_jax.data.folds import assign_folds, group_images, split_name
from mcua_jax.data.images import decode
from mcua_jax.data.sources import open_source

NO_COPIES = np.empty((0, 2), int)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listed(source):
    dataset = open_source(source)
    names = np.array(dataset.classes)[dataset.labels(dataset.classes)]
    return [(e.path, name, e.patient, e.side) for e, name in zip(dataset.examples, names, strict=True)]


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


@pytest.mark.parametrize(
    ("folders", "labels"), [(("adenosis", "adenosis", "fibro"),) * 2, (("one", "two", "two"), ("benign",) * 3)]
)
def test_breakhis_keeps_the_labels_of_subtype_folders(tmp_path, folders, labels):
    names = "SOB_B_A-14-1AB-40-001.png", "SOB_B_A-14-2-40-001.png", "SOB_B_F-14-1CD-40-001.png"
    touch(tmp_path, *(f"{folder}/{name}" for folder, name in zip(folders, names, strict=True)))
    assert [row[1:3] for row in listed(tmp_path)] == list(zip(labels, ("14-1", "14-2", "14-1"), strict=True))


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


@needs_shared
def test_no_breakhis_case_crosses_folds():
    names = [line.split("|")[0] for line in (SHARED / "data/breakhis/dsfold1.txt").read_text().splitlines()]
    root = Path("copy")
    dataset = public.recognise(root, [root / name for name in names], "all")
    groups = group_images([example.patient for example in dataset.examples], NO_COPIES)
    folds = assign_folds(dataset.labels(dataset.classes), groups, 5, 0, dataset.classes)
    cases = [name.split("-")[2].rstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ") for name in names]
    assert len(names) == 7909 and len(set(zip(cases, folds, strict=True))) == len(set(cases)) == 70
    at_40 = public.recognise(root, [root / name for name in names], "40")
    assert np.bincount(at_40.labels(("benign", "malignant"))).tolist() == [625, 1370]


@needs_shared
def test_bachs_known_patients():
    rows, root = read_csv(SHARED / "data/bach/patients.csv"), Path("copy")
    files = [root / "Photos" / row["label"] / Path(row["path"]).with_suffix(".tif").name for row in rows]
    examples = public.recognise(root, files, "40").examples
    assert [(e.label, e.patient) for e in examples] == [(row["label"], row["patient"]) for row in rows]


BREAKHIS = "BreaKHis_v1/histology_slides/breast/{}/SOB/subtype/case/{}X/SOB_{}-{}-001.png"
LAYOUTS = {
    "bach": (
        [f"ICIAR2018_BACH_Challenge/{name}" for name in
         ("Photos/Benign/b032.tif", "Photos/Normal/n001.tif", "Photos/Thumbs.db", "Photos/truth.csv", "WSI/A01.svs")],
        [("Benign", "11"), ("Normal", "")],
    ),
    "breakhis": (
        [BREAKHIS.format(*row, row[1]) for row in
         (("benign", 40, "B_A-14-22549AB"), ("benign", 100, "B_A-14-22549AB"), ("malignant", 40, "M_DC-14-2523"))],
        [("benign", "14-22549"), ("malignant", "14-2523")],
    ),
    "grading": (["Dataset/Grade 1/a.jpg", "Dataset/Grade 2/b.jpg"], [("Grade 1", ""), ("Grade 2", "")]),
}  # fmt: skip


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves an archive of a public set's layout from this machine, in place of the real one."""
    monkeypatch.setenv("MCUA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"

    def serve(name):
        kind = "gztar" if name == "breakhis" else "zip"
        file = Path(shutil.make_archive(tmp_path / name, kind, touch(tmp_path / "unpacked", *LAYOUTS[name][0])))
        checksum = f"md5:{hashlib.md5(file.read_bytes()).hexdigest()}"
        if name == "grading":
            (tmp_path / "record").write_text(json.dumps({"files": [{"key": file.name, "checksum": checksum}]}))
            checksum = f"{address}/record"
        archive = replace(public.ARCHIVES[name], url=f"{address}/{file.name}", checksum=checksum)
        monkeypatch.setitem(public.ARCHIVES, name, archive)
        return file

    yield serve
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_set_downloads_once_and_equals_an_unpacked_copy(name, publish, tmp_path, caplog):
    caplog.set_level("INFO", "mcua_jax")
    file = publish(name)
    downloaded = listed(name)
    file.unlink()
    assert [row[1:3] for row in downloaded] == LAYOUTS[name][1] and "licen" in caplog.text
    assert listed(name) == listed(tmp_path / "unpacked") == downloaded


def test_a_corrupt_download_is_refused_and_not_kept(publish, tmp_path):
    file = publish("bach")
    file.write_bytes(file.read_bytes() + b"x")
    with pytest.raises(UserError, match="does not match"):
        open_source("bach")
    assert not (tmp_path / "cache/data/bach").exists()


def test_tfds_trains_without_tensorflow_on_images_smaller_than_a_patch(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    tfds = pytest.importorskip("tensorflow_datasets")
    # Otherwise TFDS looks for its public bucket.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    rows = write_images(tmp_path, 8, size=(24, 24))
    hidden = rows[5] | {"label": -1}

    class TinyTissue(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"picture": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=synthetic.CLASSES)}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("picture", "kind")
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(rows[3:]), "test": self._generate_examples([*rows[:3], hidden])}

        def _generate_examples(self, rows):
            return ((row["path"], {"picture": tmp_path / row["path"], "kind": row["label"]}) for row in rows)

    TinyTissue(file_format="array_record").download_and_prepare()
    dataset = open_source("tfds:tiny_tissue")
    expected = {(decode(tmp_path / row["path"]).tobytes(), row["label"]) for row in rows}
    assert {(decode(example.source).tobytes(), example.label) for example in dataset.examples} == expected
    metrics = train(tiny(finetune__steps=2), "tfds:tiny_tissue", tmp_path / "run").metrics
    assert (metrics["split"], metrics["data"]["images"]) == ("given", 3) and "tensorflow" not in sys.modules
