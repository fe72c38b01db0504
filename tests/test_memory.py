"""Images that are handed over in Python, with no file behind them."""

import numpy as np
import pytest
import tifffile
from helpers import held_out_logits, read_csv, tiny
from PIL import Image

import mcua_jax
from mcua_jax import UserError
from mcua_jax.data import synthetic
from mcua_jax.data.images import decode
from mcua_jax.data.memory import as_sources
from mcua_jax.data.sources import open_source

PIXELS = np.asarray(synthetic.draw(1, 500))


def test_training_on_arrays_gives_the_run_of_the_same_files(trained, manifest, tmp_path):
    rows = read_csv(manifest)
    images = np.stack([Image.open(manifest.parent / row["path"]) for row in rows])
    mcua_jax.train(tiny(), (images, [row["label"] for row in rows], [row["patient"] for row in rows]), tmp_path)
    np.testing.assert_array_equal(held_out_logits(tmp_path), held_out_logits(trained))
    assert read_csv(tmp_path / "predictions.csv")[2]["path"] == "image 2"


def test_predict_gives_arrays_and_pictures_the_files_result(trained, tmp_path):
    Image.fromarray(PIXELS).save(file := tmp_path / "a.png")
    lazy = Image.open(file)
    results = mcua_jax.predict(trained, [PIXELS, file, lazy, lazy], tmp_path / "out.csv")
    assert list(results) == [0, file, 2, 3] and all(result == results[file] for result in results.values())
    assert [row["path"] for row in read_csv(tmp_path / "out.csv")] == ["image 0", str(file), "image 2", "image 3"]
    assert mcua_jax.predict(trained, PIXELS) == {0: results[file]}


def test_columns_mean_what_a_manifests_do():
    labels, patients = np.array([10, 2, 2, 10]), [11.0, 11, None, np.nan]
    dataset = mcua_jax.in_memory([PIXELS] * 4, labels, patients, split=["train", "Training", "test", "test"])
    assert dataset.classes == ("2", "10") and dataset.test_side.tolist() == [False, False, True, True]
    assert [example.patient for example in dataset.examples] == ["11", "11", "", ""]


def test_a_callers_picture_is_turned_upright_and_left_as_it_was(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(PIXELS).rotate(180).save(tmp_path / "a.png", exif=exif)
    (picture,) = as_sources(Image.open(tmp_path / "a.png"))
    np.testing.assert_array_equal(decode(picture), PIXELS)
    np.testing.assert_array_equal(picture, PIXELS[::-1, ::-1])


def test_a_tiff_that_pillow_scrambles_is_read_rightly_by_path_and_refused_as_a_picture(tmp_path):
    planes = np.moveaxis(PIXELS[::-1, ::-1].astype(np.uint16) * 257, -1, 0)
    turned = [(0x0112, "H", 1, 3, True)]
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate", extratags=turned)
    np.testing.assert_array_equal(decode(tmp_path / "a.tif"), PIXELS)
    with pytest.raises(UserError, match="file's path"):
        as_sources(Image.open(tmp_path / "a.tif"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (([PIXELS, PIXELS / 255], "ab"), r"image 1: it is a float64 array.*uint8"),
        (([PIXELS.transpose(2, 0, 1)], ["a"]), r"shape \(3, 64, 96\)"),
        ((np.zeros((5, 64, 96), np.uint8), range(5)), r"shape \(5, 64, 96\)"),
        (([None], ["a"]), "NoneType"),
        (([PIXELS] * 2, ["a"]), "2 images, but the label"),
        (([PIXELS] * 2, np.eye(2)), r"shape \(2, 2\)"),
        (([PIXELS] * 2, ["a", None]), "image 1 has no label"),
        (([PIXELS] * 2, ["a", "b"], None, ["train", "holdout"]), "image 1 has the split 'holdout'"),
        (([], []), "no images"),
        (np.stack([PIXELS] * 2), r"\(images, labels\)"),
    ],
)
def test_a_mistake_is_named(data, message):
    with pytest.raises(UserError, match=message):
        open_source(data)
