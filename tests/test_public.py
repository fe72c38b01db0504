"""The public sets: their layouts, their downloads, and TFDS."""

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
from helpers import SHARED, listed, needs_shared, read_csv, tiny, touch, write_images

from mcua_jax import UserError, train
from mcua_jax.data import public, synthetic
from mcua_jax.data.folds import assign_folds, group_images
from mcua_jax.data.images import decode
from mcua_jax.data.sources import open_source

NO_COPIES = np.empty((0, 2), int)


@pytest.mark.parametrize(
    ("folders", "labels"), [(("adenosis", "adenosis", "fibro"),) * 2, (("one", "two", "two"), ("benign",) * 3)]
)
def test_breakhis_keeps_the_labels_of_subtype_folders(tmp_path, folders, labels):
    names = "SOB_B_A-14-1AB-40-001.png", "SOB_B_A-14-2-40-001.png", "SOB_B_F-14-1CD-40-001.png"
    touch(tmp_path, *(f"{folder}/{name}" for folder, name in zip(folders, names, strict=True)))
    assert [row[1:3] for row in listed(tmp_path)] == list(zip(labels, ("14-1", "14-2", "14-1"), strict=True))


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
