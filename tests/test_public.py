"""The public sets: their layouts, their downloads, and TFDS."""

import gzip
import hashlib
import http.server
import io
import json
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pytest
from helpers import SHARED, listed, needs_shared, read_csv, tiny, touch, write_images
from PIL import Image

from mcua_jax import UserError, train
from mcua_jax.data import download, public, synthetic
from mcua_jax.data.folds import assign_folds, group_images
from mcua_jax.data.images import decode
from mcua_jax.data.sources import open_source

NO_COPIES = np.empty((0, 2), int)
CUT = 2**16  # the bytes that the server sends before it fails
CONTENT = np.random.default_rng(0).bytes(10 * CUT)


@pytest.mark.parametrize(
    ("folders", "labels"), [(("adenosis", "adenosis", "fibro"),) * 2, (("one", "two", "two"), ("benign",) * 3)]
)
def test_breakhis_keeps_the_labels_of_subtype_folders(tmp_path, folders, labels):
    names = "SOB_B_A-14-1AB-40-001.png", "SOB_B_A-14-2-40-001.png", "SOB_B_F-14-1CD-40-001.png"
    touch(tmp_path, *(f"{folder}/{name}" for folder, name in zip(folders, names, strict=True)))
    assert [row[1:3] for row in listed(tmp_path)] == list(zip(labels, ("14-1", "14-2", "14-1"), strict=True))


def test_a_breakhis_folder_with_one_magnification_needs_no_flag(tmp_path, caplog):
    touch(tmp_path, "SOB_B_A-14-1-200-001.png", "SOB_M_DC-14-2-200-001.png")
    assert [row[1:3] for row in listed(tmp_path)] == [("benign", "14-1"), ("malignant", "14-2")]
    assert "200X, the only magnification" in caplog.text
    with pytest.raises(UserError, match=r"at 100X.*magnification to 200 or all"):
        open_source(tmp_path, magnification="100")
    touch(tmp_path, "SOB_B_A-14-1-100-001.png")
    with pytest.raises(UserError, match=r"at 40X.*magnification to 100, 200 or all"):
        open_source(tmp_path)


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


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves a folder with ranges. Each request takes the next of the server's `faults`, while there are any."""

    def do_GET(self):
        self.server.requests.append(self.headers)
        fault = self.server.faults.pop(0) if self.server.faults else ""
        if isinstance(fault, int):
            return self.answer(fault, {"Retry-After": "7"} if fault == 429 else {})
        if fault == "redirect":
            return self.answer(302, {"Location": self.path})
        if fault == "page":
            return self.answer(200, {"Content-Type": "text/html"}, b"<p>Back soon")
        content = (self.server.folder / self.path.lstrip("/")).read_bytes()
        start = 0 if "whole" in fault else int(self.headers.get("Range", "bytes=0-")[6:-1])
        if start >= len(content):
            return self.answer(416, {})
        headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        headers |= {"Content-Encoding": "gzip"} if self.path.endswith(".gz") else {}
        sent = CUT if "cut" in fault or fault == "stall" else None
        self.answer(206 if start else 200, headers, content[start:], sent)
        if fault == "stall":
            self.rfile.read()

    def answer(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("MCUA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.requests, server.waits = tmp_path, [], [], []
        server.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=server.waits.append))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def starts(server):
    """The byte that each request asked to start at."""
    return [int(headers.get("Range", "bytes=0-")[6:-1]) for headers in server.requests]


@pytest.fixture
def large(server, tmp_path):
    """The arguments of `fetch` for a file on the server."""
    (tmp_path / "large.bin").write_bytes(CONTENT)
    return f"{server.address}/large.bin", f"sha256:{hashlib.sha256(CONTENT).hexdigest()}", tmp_path / "got/large.bin"


@pytest.mark.parametrize(
    ("faults", "cuts", "waits"),
    [
        (["cut"] * 9, range(10), [1] * 9),  # more failures than are allowed in a row
        (["cut", "redirect"], [0, 1, 1], [1]),
        (["cut", "whole"], [0, 1], [1]),
        (["cut", "page"], [0, 1, 1], [1, 2]),
        ([503, 500, 429], [0] * 4, [1, 2, 7]),
    ],
)
def test_a_download_retries_from_where_it_stopped(server, large, faults, cuts, waits):
    server.faults += faults
    download.fetch(*large)
    assert large[2].read_bytes() == CONTENT and list(large[2].parent.iterdir()) == [large[2]]
    assert (starts(server), server.waits) == ([CUT * count for count in cuts], waits)
    assert all(headers["User-Agent"].startswith("mcua-jax") for headers in server.requests)


def test_a_stalled_download_is_retried(server, large, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT", 1)
    server.faults.append("stall")
    download.fetch(*large)
    assert starts(server)[-1] == CUT and large[2].read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (["cut", 403], "403 Forbidden.\nDownload it another way"),
        (["cut", 404], "404 Not Found"),
        (["cut", *[503] * 6], "503 Service Unavailable.\nRun it again to resume"),
        (["whole, cut"] * 7, "the connection closed early"),
    ],
)
def test_a_download_that_gave_up_resumes_on_the_next_call(server, large, faults, message):
    server.faults += faults
    with pytest.raises(UserError, match=message):
        download.fetch(*large)
    assert len(server.requests) == len(faults) and not large[2].exists()
    download.fetch(*large)
    assert starts(server)[len(faults) :] == [CUT] and large[2].read_bytes() == CONTENT


def test_a_killed_download_resumes(server, large):
    server.faults.append("stall")
    part = large[2].with_suffix(".bin.part")
    code = "import sys, pathlib, mcua_jax.data.download as d; d.fetch(*sys.argv[1:3], pathlib.Path(sys.argv[3]))"
    with subprocess.Popen([sys.executable, "-c", code, *large]) as process:
        while process.poll() is None and not (part.exists() and part.stat().st_size):
            time.sleep(0.01)
        process.kill()
    download.fetch(*large)
    assert starts(server) == [0, CUT] and large[2].read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("held", "expected"),
    [(b"wrong", [5, 0]), (CONTENT, [len(CONTENT)]), (CONTENT + b"x", [len(CONTENT) + 1, 0])],
    ids=["damaged", "complete", "too long"],
)
def test_a_part_from_before_is_verified(server, large, held, expected):
    large[2].parent.mkdir()
    large[2].with_suffix(".bin.part").write_bytes(held)
    download.fetch(*large)
    assert starts(server) == expected and large[2].read_bytes() == CONTENT


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_not_taken_for_a_bad_connection(server, large):
    large[2].parent.mkdir()
    large[2].with_suffix(".bin.part").symlink_to("/dev/full")
    with (
        mock.patch.object(Path, "touch"),
        pytest.raises(UserError, match=r"No space left on device.\nMake room"),
    ):
        download.fetch(*large)
    assert len(server.requests) == 1


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Serves an archive of a public set's layout from this machine, in place of the real one."""
    address = server.address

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

    return serve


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
    assert {path.name for path in (tmp_path / "cache/data").iterdir()} <= {"bach.lock"}


def test_an_archive_saved_by_hand_is_not_downloaded(publish, server, tmp_path):
    (tmp_path / "cache/data").mkdir(parents=True)
    shutil.copy(publish("bach"), tmp_path / "cache/data")
    assert len(listed("bach")) == 2 and not server.requests


def test_the_zenodo_record_is_retried_under_our_name(publish, server):
    publish("grading")
    server.faults += [502, "page"]
    assert len(listed("grading")) == 2
    assert [headers["User-Agent"].partition("/")[0] for headers in server.requests] == ["mcua-jax"] * 4


@pytest.mark.parametrize("record", [{"files": []}, {}, []])
def test_a_record_without_the_checksum_names_the_remedy(publish, tmp_path, record):
    publish("grading")
    (tmp_path / "record").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"gives no checksum.*\n.*--data"):
        open_source("grading")


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    tfds = pytest.importorskip("tensorflow_datasets")
    # Otherwise TFDS looks for its public bucket.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tfds


def colorectal_histology_files(folder, rng):
    """Writes the publisher's layout, and gives each image's pixels, label and side."""
    classes = "01_TUMOR", "02_STROMA", "03_COMPLEX", "04_LYMPHO", "05_DEBRIS", "06_MUCOSA", "07_ADIPOSE", "08_EMPTY"
    root = "Kather_texture_2016_image_tiles_5000"
    with zipfile.ZipFile(folder / f"{root}.zip", "w") as archive:
        for name, pixels in zip(classes, rng.integers(0, 256, (8, 150, 150, 3), np.uint8), strict=True):
            Image.fromarray(pixels).save(folder / "tile.tif")
            archive.write(folder / "tile.tif", f"{root}/{name}/1A_CRC-Prim-HE-01.tif_Row_1_Col_1.tif")
            yield pixels.tobytes(), name[3:].lower(), ""


def patch_camelyon_files(folder, rng):
    for split, side in {"train": "train", "valid": "validation", "test": "test"}.items():
        images, labels = rng.integers(0, 256, (3, 96, 96, 3), np.uint8), np.array([0, 1, 1], np.uint8)
        for key, array in {"x": images, "y": labels.reshape(-1, 1, 1, 1)}.items():
            with h5py.File(content := io.BytesIO(), "w") as file:
                file[key] = array
            (folder / f"camelyonpatch_level_2_split_{split}_{key}.h5.gz").write_bytes(gzip.compress(content.getvalue()))
        yield from ((pixels.tobytes(), str(label), side) for pixels, label in zip(images, labels, strict=True))


@pytest.mark.parametrize(
    ("name", "write"), [("colorectal_histology", colorectal_histology_files), ("patch_camelyon", patch_camelyon_files)]
)
def test_tfds_prepares_its_histology_sets_without_tensorflow(name, write, tfds, server, tmp_path, monkeypatch):
    expected = sorted(write(tmp_path, np.random.default_rng(0)))
    for url, info in tfds.builder_cls(name).url_infos.items():
        content = (tmp_path / url.rpartition("/")[2]).read_bytes()
        monkeypatch.setattr(info, "checksum", hashlib.sha256(content).hexdigest())
    get = download._get
    monkeypatch.setattr(download, "_get", lambda url, start: get(f"{server.address}/{url.rpartition('/')[2]}", start))
    # A set of the real size is shuffled on disk.
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 0)
    server.faults += ["cut", 403]
    with pytest.raises(UserError, match=r"^Could not fetch .*403"):
        open_source(f"tfds:{name}")
    for _ in range(2):
        examples = open_source(f"tfds:{name}").examples
        assert sorted((decode(e.source).tobytes(), e.label, e.side) for e in examples) == expected
    assert len(server.requests) == 2 + len(tfds.builder_cls(name).url_infos) and starts(server)[2] == CUT
    assert not (tmp_path / f"cache/data/tfds-{name}").exists() and "tensorflow" not in sys.modules


@pytest.mark.slow
def test_tfds_trains_without_tensorflow_on_images_smaller_than_a_patch(tfds, tmp_path):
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
