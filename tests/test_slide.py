import json

import numpy as np
import pytest
import tifffile
from helpers import read_csv
from PIL import Image

from mcua_jax import UserError, classify_slide, predict
from mcua_jax.data import synthetic
from mcua_jax.data.slides import open_slide
from mcua_jax.data.tissue import tissue_mask
from mcua_jax.evaluation.heatmaps import Overview, paint
from mcua_jax.evaluation.slide_outputs import Field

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
    table, geojson, *pictures, summary = result.files
    assert [(row["x"], row["y"]) for row in read_csv(table)] == [("192", "0"), ("576", "128"), ("0", "384")]
    feature = json.loads(geojson.read_text())["features"][0]
    assert feature["geometry"] == {
        "type": "Polygon",
        "coordinates": [[[192, 0], [384, 0], [384, 128], [192, 128], [192, 0]]],
    }
    assert feature["properties"]["objectType"] == "tile" and len(feature["properties"]["classification"]["color"]) == 3
    assert len(pictures) == 3 and all(picture.stat().st_size > 10_000 for picture in pictures)
    assert json.loads(summary.read_text()) == result.summary and not result.diagnosis.diagnosis
    assert result.summary["tissue_mm2"] == pytest.approx(3 * 96 * 64 * 0.5e-3**2, rel=0.05)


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


def test_a_picture_smaller_than_a_field_is_sent_to_predict(trained, tmp_path):
    synthetic.draw(0, 0, (40, 40)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="mcua predict"):
        classify_slide(trained, tmp_path / "a.png", tmp_path, 0.5, 0.5)


STITCHED = np.asarray(synthetic.draw(1, 0, (384, 256)))
PLANES = np.moveaxis(STITCHED, -1, 0)
OME = {"axes": "CYX", "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}


def write_ome_pyramid(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(PLANES, photometric="minisblack", tile=(64, 64), compression="lzw", subifds=1, metadata=OME)
        coarse = np.moveaxis(np.asarray(Image.fromarray(STITCHED).reduce(2)), -1, 0)
        writer.write(coarse, photometric="minisblack", tile=(64, 64), subfiletype=1)


@pytest.mark.parametrize(
    ("name", "write", "microns"),
    [
        ("a.jpg", lambda path: Image.fromarray(STITCHED).save(path, quality=95, dpi=(72, 72)), None),
        ("a.png", lambda path: Image.fromarray(STITCHED).save(path), None),
        (
            "strips.tif",
            lambda path: Image.fromarray(STITCHED).save(path, compression="tiff_lzw", dpi=(50_800,) * 2),
            0.5,
        ),
        ("deep.tif", lambda path: tifffile.imwrite(path, STITCHED.astype(np.uint16) * 257), None),
        (
            "imagej.tif",
            lambda path: tifffile.imwrite(path, PLANES, imagej=True, resolution=(2, 2), metadata={"unit": "um"}),
            0.5,
        ),
        (
            "planes.tif",
            lambda path: tifffile.imwrite(
                path, PLANES, photometric="minisblack", planarconfig="separate", tile=(64, 64)
            ),
            None,
        ),
        ("a.jp2", lambda path: Image.fromarray(STITCHED).save(path), None),
        ("pyramid.ome.tif", write_ome_pyramid, 0.25),
    ],
)
def test_a_plain_picture_is_a_slide_too(name, write, microns, tmp_path, monkeypatch):
    write(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30_000)
    with open_slide(tmp_path / name, tmp_path) as slide:
        assert slide.pyramid.size == (384, 256) and slide.microns_per_pixel == pytest.approx(microns)
        for size in ((192, 128), (48, 32)):
            expected = Image.fromarray(STITCHED[128:, 192:]).resize(size)
            assert np.abs(np.asarray(slide.read(192, 128, (192, 128), size), int) - expected).mean() < 4


def test_a_damaged_slide_is_named(trained, tmp_path):
    Image.fromarray(STITCHED).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"a\.jpg: it is truncated"):
        classify_slide(trained, path, tmp_path, 0.5, 0.5)


@pytest.mark.parametrize("glass", [(244, 244, 244), (228, 200, 225)], ids=["plain", "tinted"])
def test_glass_stays_unpainted(glass):
    picture = Image.new("RGB", (96, 64), glass)
    picture.paste(synthetic.draw(2, 0, (48, 64)))
    overview = Overview(picture, Image.fromarray(tissue_mask(picture, (32, 32))), picture.size, 1.0)
    changed = np.any(
        np.asarray(paint(overview, overview.field_numbers([Field(0, 0, 96, 64)]), ["green"])) != picture, -1
    )
    assert changed[:, :48].mean() > 0.9 and not changed[:, 55:].any()
