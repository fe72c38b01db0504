import json

import numpy as np
import pytest
import tifffile
from helpers import read_csv

from mcua_jax import UserError, classify_slide, predict
from mcua_jax.data import synthetic

pytest.importorskip("openslide")
# Column, row and class of the fields that hold tissue.
TISSUE = {(1, 0): 0, (3, 1): 2, (0, 3): 1}


def write_slide(path, microns=None, zoom=2):
    """Five by four fields, at `zoom` times the training images' detail."""
    pixels = np.full((4 * 64, 5 * 96, 3), 243, np.uint8)
    for (column, row), label in TISSUE.items():
        pixels[row * 64 : (row + 1) * 64, column * 96 : (column + 1) * 96] = synthetic.draw(label, 503)
    resolution = {"resolution": (1e4 / microns,) * 2, "resolutionunit": "centimeter"} if microns else {}
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels.repeat(zoom, 0).repeat(zoom, 1), tile=(64, 64), compression="deflate", **resolution)
        writer.write(pixels[::2, ::2], tile=(64, 64), subfiletype=1)
    return path


def test_fields_with_tissue_are_classified_at_the_training_scale(demo, tmp_path):
    result = classify_slide(demo.folder, write_slide(tmp_path / "s.tif", 0.25), tmp_path / "out", model_mpp=0.5)
    assert list(result.fields) == [(192 * column, 128 * row, 192, 128) for column, row in TISSUE]
    for label, prediction in zip(TISSUE.values(), result.fields.values(), strict=True):
        synthetic.draw(label, 503).save(tmp_path / "field.png")
        (expected,) = predict(demo.folder, tmp_path / "field.png").values()
        assert prediction.best_guess == expected.best_guess
    table, geojson, *pictures = result.files
    assert [(row["x"], row["y"]) for row in read_csv(table)] == [("192", "0"), ("576", "128"), ("0", "384")]
    feature = json.loads(geojson.read_text())["features"][0]
    assert feature["geometry"] == {
        "type": "Polygon",
        "coordinates": [[[192, 0], [384, 0], [384, 128], [192, 128], [192, 0]]],
    }
    assert feature["properties"]["objectType"] == "tile" and len(feature["properties"]["classification"]["color"]) == 3
    assert all(picture.stat().st_size > 10_000 for picture in pictures)


def test_edge_fields_end_at_the_edge_and_are_drawn_once(trained, tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", np.asarray(synthetic.draw(0, 0, (130, 64))), tile=(64, 64))
    fields = classify_slide(trained, tmp_path / "s.tif", tmp_path, 0.5, 0.5).fields
    assert [(field.x, field.unshared().x, field.unshared().width) for field in fields] == [(0, 0, 96), (34, 96, 34)]


def test_an_unknown_scale_is_asked_for(trained, tmp_path):
    slide = write_slide(tmp_path / "s.tif")
    with pytest.raises(UserError, match="--model_mpp"):
        classify_slide(trained, slide, tmp_path, slide_mpp=0.25)
    with pytest.raises(UserError, match="State them with --slide_mpp"):
        classify_slide(trained, slide, tmp_path, model_mpp=0.5)


def test_a_slide_of_glass_has_no_fields(trained, tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", np.full((200, 300, 3), 245, np.uint8), tile=(64, 64))
    result = classify_slide(trained, tmp_path / "s.tif", tmp_path, 0.5, 0.5)
    assert not result.fields and read_csv(result.files[0]) == []


def test_a_plain_image_is_sent_to_predict(trained, tmp_path):
    synthetic.draw(0, 0).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="mcua predict"):
        classify_slide(trained, tmp_path / "a.png", tmp_path)
