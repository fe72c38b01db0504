"""Image files as labs save them, and quality referrals."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import SHARED, needs_shared
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images

from mcua_jax.data import quality, synthetic
from mcua_jax.data.images import decode, read_size, to_frame
from mcua_jax.data.sources import open_source
from mcua_jax.errors import UnreadableImage, WholeSlide

PICTURE = synthetic.draw(1, 0)
PIXELS = np.asarray(PICTURE)
DEEP = PIXELS.astype(np.uint16) * 257


@pytest.mark.parametrize("pixels", [PIXELS, DEEP], ids=["8-bit", "16-bit"])
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "lzw"}, {"compression": "deflate", "predictor": True}, {"tile": (32, 32)}, {"byteorder": ">"},
     {"bigtiff": True}, {"planarconfig": "separate"}, {"planarconfig": "separate", "compression": "lzw"}],
    ids=str,
)  # fmt: skip
def test_every_lossless_tiff_gives_the_same_pixels(tmp_path, pixels, options):
    stored = np.moveaxis(pixels, -1, 0) if "planarconfig" in options else pixels
    tifffile.imwrite(tmp_path / "a.TIF", stored, photometric="rgb", **options)
    np.testing.assert_array_equal(decode(tmp_path / "a.TIF"), PIXELS)


@pytest.mark.parametrize(
    ("name", "write", "loss"),
    [
        ("a.PNG", PICTURE.save, 0),
        ("a.bmp", PICTURE.save, 0),
        ("deep.png", lambda path: path.write_bytes(imagecodecs.png_encode(DEEP)), 0),
        ("opaque.png", PICTURE.convert("RGBA").save, 0),
        ("opaque.tif", PICTURE.convert("RGBA").save, 0),
        ("cmyk.tif", PICTURE.convert("CMYK").save, 0),
        ("palette.png", PICTURE.quantize().save, 3),
        ("a.JPG", lambda path: PICTURE.save(path, quality=95), 5),
        ("jpeg.tif", lambda path: tifffile.imwrite(path, PIXELS, compression="jpeg", tile=(32, 32)), 5),
        ("preview.tif", lambda path: PICTURE.save(path, append_images=[PICTURE.reduce(4)], save_all=True), 0),
    ],
)
def test_other_formats_give_the_same_picture(tmp_path, name, write, loss):
    write(tmp_path / name)
    assert np.abs(np.asarray(decode(tmp_path / name), int) - PIXELS).mean() <= loss


@pytest.mark.parametrize("name", ["grey.png", "grey.tif"])
def test_sixteen_bit_grey_does_not_turn_white(tmp_path, name):
    Image.fromarray(DEEP[..., 0]).save(tmp_path / name)
    np.testing.assert_array_equal(np.asarray(decode(tmp_path / name))[..., 1], PIXELS[..., 0])


@pytest.mark.parametrize("name", ["alpha.png", "alpha.tif"])
def test_transparent_is_glass(tmp_path, name):
    pixels = np.array(PICTURE.convert("RGBA"))
    pixels[:10] = 0
    Image.fromarray(pixels).save(tmp_path / name)
    decoded = np.asarray(decode(tmp_path / name))
    assert (decoded[:10] == 255).all() and (decoded[10:] == PIXELS[10:]).all()


def test_a_cameras_orientation_tag_is_obeyed(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    PICTURE.rotate(180).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(decode(tmp_path / "a.png"), PIXELS)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (DEEP >> 4, "12 of its 16 bits"),
        (np.stack([PIXELS] * 2), "several pages"),
        (PIXELS[..., 0] / np.float32(255), "32-bit"),
    ],
)
def test_an_ambiguous_tiff_is_refused_with_its_cause(tmp_path, pixels, message):
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(UnreadableImage, match=message):
        decode(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.bmp"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    PICTURE.save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match="damaged"):
        decode(path)


@pytest.mark.parametrize("side", [8_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    PICTURE.save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(WholeSlide, match="mcua slide"):
        read_size(path)


def test_frames_keep_all_the_tissue_undistorted():
    np.testing.assert_array_equal(to_frame(PICTURE.rotate(-90, expand=True), (96, 64), True), PIXELS)
    square = to_frame(PICTURE.crop((0, 0, 64, 64)), (96, 64), keep_aspect=True)
    np.testing.assert_array_equal(square[:, 16:80], PIXELS[:, :64])
    np.testing.assert_array_equal(square[:, :16], PIXELS[:, 15::-1])


def reasons(limits, pictures):
    return limits.reasons(np.stack([quality.measure(picture) for picture in pictures])).tolist()


def fit(pictures, labels):
    return quality.Limits.fit(np.stack([quality.measure(picture) for picture in pictures]), np.asarray(labels))


def faults(picture):
    rng, shape = np.random.default_rng(0), (picture.height, picture.width, 3)
    return {
        "blank": Image.fromarray(np.uint8(rng.normal(240, 1, shape))),
        "too dark": Image.new("RGB", picture.size),
        "noise": Image.fromarray(np.uint8(rng.normal(0, 25, shape).clip(-50, 50) + np.array([200, 140, 200]))),
        "blurred": picture.filter(ImageFilter.GaussianBlur(3)),
        "unfamiliar colours": Image.fromarray(load_sample_images().images[0]).resize(picture.size),
    }


@pytest.fixture(scope="module")
def tissue():
    return [synthetic.draw(seed % 3, seed, (300, 224)) for seed in range(30)]


def test_each_fault_gets_its_reason_and_tissue_none(tissue):
    bad = faults(tissue[0])
    limits = fit([*tissue[:24], bad["blank"]], [*np.arange(24) % 3, 0])
    assert reasons(limits, bad.values()) == list(bad)
    assert reasons(limits, tissue[24:]) == [""] * 6


def test_an_empty_class_admits_blank_glass_and_nothing_else(tissue):
    bad = faults(tissue[0])
    limits = fit([*tissue, *[bad["blank"]] * 5], [0] * 30 + [1] * 5)
    assert reasons(limits, bad.values()) == ["", *list(bad)[1:]]


def test_another_labs_pinker_h_and_e_is_not_referred(tissue):
    hue, *rest = tissue[0].convert("HSV").split()
    pinker = Image.merge("HSV", [hue.point(lambda value: 246), *rest]).convert("RGB")
    violet = [Image.merge("HSV", [hue.point(lambda value: 190), *rest]).convert("RGB")] * 3
    assert reasons(fit(violet, [0] * 3), [pinker]) == [""]


def test_another_stain_is_judged_by_its_own_colours(tissue):
    green = [Image.fromarray(np.asarray(picture)[..., [1, 0, 1]]) for picture in tissue]
    assert reasons(fit(green[1:], [0] * 29), [green[0], tissue[0]]) == ["", "unfamiliar colours"]


@needs_shared
def test_quality_checks_on_real_unseen_patients():
    dataset = open_source(SHARED / "data/bach/holdout.csv")
    pictures, test = [decode(example.source) for example in dataset.examples], dataset.test_side
    limits = fit([pictures[row] for row in np.flatnonzero(~test)], dataset.labels(dataset.classes)[~test])
    unseen = [pictures[row] for row in np.flatnonzero(test)]
    assert np.mean(np.array(reasons(limits, unseen)) != "") <= 0.02
    assert all(reasons(limits, [*faults(unseen[0]).values(), *(p.filter(ImageFilter.GaussianBlur(3)) for p in unseen)]))


def test_no_damaged_header_escapes_as_another_error(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS, compression="lzw", tile=(32, 32))
    content, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for position, value in zip(rng.integers(4, 260, 400), rng.choice([0, 1, 3, 17, 255], 400), strict=True):
        path.write_bytes(content[:position] + bytes([value]) + content[position + 1 :])
        try:
            decode(path)
        except UnreadableImage:
            refused += 1
    assert refused > 50


def profiled(path):
    """A lower gamma, under which every mid-tone is stored darker than in sRGB."""
    profile = imagecodecs.cms_profile(
        "rgb", whitepoint=(0.3127, 0.329), primaries=(0.64, 0.33, 0.3, 0.6, 0.15, 0.06), gamma=1.4
    )
    stored = imagecodecs.cms_transform(
        PIXELS, imagecodecs.cms_profile("srgb"), profile, colorspace="rgb", outcolorspace="rgb"
    )
    assert np.abs(stored.astype(int) - PIXELS).mean() > 10
    Image.fromarray(stored).save(path, icc_profile=profile)


def thumbnail_first(path):
    tifffile.imwrite(path, PIXELS[::4, ::4])
    tifffile.imwrite(path, PIXELS, append=True)


PLANES = np.moveaxis(PIXELS, -1, 0)
SAVED = {
    "channels.ome.tif": lambda path: tifffile.imwrite(path, PLANES, photometric="minisblack", metadata={"axes": "CYX"}),
    "imagej.tif": lambda path: tifffile.imwrite(path, PLANES, imagej=True, metadata={"axes": "CYX"}),
    "planes.tif": lambda path: tifffile.imwrite(path, PLANES, photometric="minisblack", planarconfig="separate"),
    "big_endian.tif": lambda path: tifffile.imwrite(path, PIXELS, bigtiff=True, byteorder=">"),
    "jpeg2000.tif": lambda path: tifffile.imwrite(path, PIXELS, compression="jpeg2000"),
    "packed.tif": lambda path: tifffile.imwrite(path, DEEP >> 4, bitspersample=12),
    "inverted.tif": lambda path: tifffile.imwrite(path, ~PLANES, photometric="miniswhite", planarconfig="separate"),
    "turned.tif": lambda path: PICTURE.rotate(180).save(path, tiffinfo={274: 3}),
    "thumbnail_first.tif": thumbnail_first,
    "deep.jp2": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(DEEP, reversible=True)),
    "profile.png": profiled,
    "profile.tif": profiled,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_labs_save_them_give_the_clean_picture(tmp_path, name):
    SAVED[name](tmp_path / name)
    assert np.abs(np.asarray(decode(tmp_path / name), int) - PIXELS).max() <= 3 * name.startswith("profile")


@pytest.mark.parametrize(("name", "bits"), [("a.png", 12), ("a.tif", 14), ("a.tif", 10)])
def test_a_short_range_is_named_even_beside_a_white_scale_bar(tmp_path, name, bits):
    pixels = DEEP >> (16 - bits)
    pixels[-4:, :30] = 65535
    imagecodecs.imwrite(tmp_path / name, pixels)
    with pytest.raises(UnreadableImage, match=f"{bits} of its 16 bits"):
        decode(tmp_path / name)


@needs_shared
def test_the_files_that_were_misread():
    folder = SHARED / "data/files"
    clean = np.asarray(decode(folder / "clean.png"), int)
    banded, grey = clean.copy(), np.asarray(decode(folder / "clean.png").convert("L").convert("RGB"), int)
    banded[:20] = 255
    names = ("channels*", "big_endian*", "jpeg2000*", "packed*", "thumbnail*", "adobe*")
    expected = {file: clean for pattern in names for file in folder.glob(pattern)}
    expected |= {folder / "white_band_16_bits.jp2": banded, folder / "grey_min_is_white.tif": grey}
    assert {file.name for file, pixels in expected.items() if np.abs(decode(file) - pixels).mean() > 1} == set()
    np.testing.assert_array_equal(
        decode(folder / "qupath_export.ome.tif"), tifffile.imread(folder / "qupath_export.ome.tif")
    )
    for file in folder.glob("range_*"):
        with pytest.raises(UnreadableImage, match=f"{file.name[6:8]} of its 16 bits"):
            decode(file)
