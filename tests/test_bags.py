"""Features out, by `embed`, and features in, as bags of any length."""

import shutil
import tempfile
from dataclasses import replace

import h5py
import numpy as np
import pytest
from helpers import held_out_logits, read_csv, tiny, write_manifest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mcua_jax
from mcua_jax import UserError
from mcua_jax.cli.main import main
from mcua_jax.data import synthetic
from mcua_jax.data.bag_rows import BagRows
from mcua_jax.data.bags import Bag, read_bag
from mcua_jax.pipelines.embed import patch_boxes
from mcua_jax.run import Run, write_arrays

CONFIG = tiny(
    folds=2,
    context__steps=150,
    context__learning_rate=0.01,
    context__bag_patches=64,
    context__dropout=0.1,
    context__width=16,
    branches__members=[{"name": "singles"}, {"name": "pairs"}],
)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def write_bags(folder, seeds):
    """Both classes have the same two kinds of patch, equally often. Only how they are arranged tells them apart."""
    rows = []
    for seed in seeds:
        rng, label = np.random.default_rng(seed), ("mixed", "apart")[seed % 2]
        y, x = np.indices((2 * rng.integers(3, 6), 2 * rng.integers(3, 6))).reshape(2, -1)
        kinds = (x + y) % 2 if label == "mixed" else x > x.max() / 2
        features = 2 * np.eye(8)[kinds.astype(int)] + rng.normal(0, 0.3, (len(x), 8))
        order = rng.permutation(len(x))
        coords = (512 * np.stack([x, y], 1) + rng.integers(9999, size=2)).astype(np.int32)
        write_hdf5(folder / f"{seed}.h5", features=features[order].astype(np.float16), coords=coords[order])
        rows.append({"path": f"{seed}.h5", "label": label, "patient": f"{label}{seed // 4}"})
    return write_manifest(folder / f"from{seeds[0]}.csv", rows)


@pytest.fixture(scope="module")
def on_bags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bags")
    return mcua_jax.train(CONFIG, write_bags(folder, range(40)), folder / "run")


def test_members_learn_from_the_neighbours_that_coords_give_and_every_command_works(on_bags, capsys):
    singles, pairs = (row["accuracy"] for row in on_bags.metrics["members"])
    assert singles < 0.75 and pairs > 0.95 and on_bags.metrics["split"] == "patient"
    assert set(on_bags.metrics["selective"]["quality_reasons"]) <= {"unfamiliar"} and on_bags.report.exists()

    run, folder = on_bags.folder, on_bags.folder.parent
    images, model = Run.open(run).images(), mcua_jax.load(run, fold=1)
    inputs = model.prepare(folder / path for path in images.paths[images.folds == 1])
    np.testing.assert_allclose(model.apply(model.params, inputs), held_out_logits(run)[images.folds == 1], atol=1e-4)

    rows = read_csv(mcua_jax.evaluate(run, write_bags(folder, range(100, 104))).folder / "predictions.csv")
    np.save(folder / "narrow.npy", np.ones((5, 7)))
    *good, narrow = mcua_jax.predict(run, [*(folder / row["path"] for row in rows), folder / "narrow.npy"]).values()
    assert [one.best_guess for one in good] == [row["label"] for row in rows] and "has 7 features" in narrow.referral
    assert [one.uncertainty for one in good] == [float(row["uncertainty"]) for row in rows]
    with pytest.raises(UserError, match="training never saw"):
        mcua_jax.calibrate(run, folder / "from0.csv")
    with pytest.raises(UserError, match="needs a backbone"):
        mcua_jax.explain(run, folder / "0.h5", folder / "pictures")
    assert mcua_jax.sample(run, "laplace", data=folder / "from0.csv").metrics["rules"][-1]["accuracy"] > 0.9
    assert main(["audit", f"--data={folder}/from0.csv"]) == 0 and "No blank" in capsys.readouterr().out


def test_runs_on_the_features_of_two_models_are_paired_by_file_name(on_bags, tmp_path):
    other = replace(Run.open(on_bags.folder), folder=shutil.copytree(on_bags.folder, tmp_path / "other"))
    images = other.images()
    write_arrays(
        other.folder / "images.npz", vars(replace(images, digests=images.digests + "x", paths="b/" + images.paths))
    )
    assert (
        mcua_jax.compare([on_bags.folder, other.folder], samplers="mc_dropout").methods["other"].differences["nll"][0]
        == 0
    )


@pytest.mark.slow
def test_a_few_patches_of_a_bag_without_coords_can_decide_its_class(tmp_path):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(rng.integers(33, 64), 8)) + rng.normal(0, 0.3, 8)
        features[0, :2] += 6 * (seed % 2)
        (tmp_path / f"bags/{seed % 2}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"bags/{seed % 2}/{seed}.npy", features)
    metrics = mcua_jax.train(CONFIG, tmp_path / "bags", tmp_path / "run").metrics
    assert metrics["backbone_vote"] < 0.8 and metrics["static"]["accuracy"] > 0.9


@given(st.integers(0, 1000), st.sampled_from([(256, 256), (112, 40), (0.5, 0.5)]))
def test_neighbours_are_found_on_any_grid_and_a_part_of_a_bag_keeps_them(seed, steps):
    rng = np.random.default_rng(seed)
    cells = rng.permutation(np.argwhere(rng.random((14, 14)) < 0.8))
    bag = Bag(cells.astype(np.float32), cells * steps + 1000.0)
    numbers = {tuple(cell): number for number, cell in enumerate(cells)}
    expected = [[numbers.get((x + dx, y + dy), -1) for dy in (-1, 0, 1) for dx in (-1, 0, 1)] for x, y in cells]
    assert bag.windows.tolist() == expected
    with tempfile.TemporaryFile() as file:
        rows = BagRows(file, 2)
        rows.append(Bag(np.ones((3, 2), np.float32)))
        rows.append(bag)
        features, mask, windows = rows.part(1, 64, rng)
    original = np.array([numbers[tuple(cell)] for cell in features.astype(int)] + [-1])
    assert 55 < len(mask) <= 64 and (original[windows[mask]] == bag.windows[original[:-1][mask]]).all()


def test_the_shapes_that_other_tools_write_give_the_same_bag(tmp_path):
    features, coords = np.arange(12.0).reshape(3, 4), np.array([[0, 0], [0, 256], [256, 0]])
    plain = read_bag(write_hdf5(tmp_path / "a.h5", features=features, coords=coords))
    batched = read_bag(write_hdf5(tmp_path / "b.H5", features=features[None].astype(">f2"), coords=coords[None]))
    assert batched.digest() == plain.digest()
    whole_slide = read_bag(write_hdf5(tmp_path / "c.h5", features=features[0], coords=coords))
    assert whole_slide.features.shape == (1, 4) and whole_slide.windows.tolist() == [[-1] * 4 + [0] + [-1] * 4]


def test_every_bad_feature_file_is_named_with_its_cause(tmp_path):
    rows = read_csv(write_bags(tmp_path, range(8)))
    write_hdf5(tmp_path / "1.h5", coords=np.zeros((3, 2)))
    write_hdf5(tmp_path / "2.h5", features=np.full((3, 8), np.nan))
    write_hdf5(tmp_path / "3.h5", features=np.ones((3, 8)), coords=np.zeros((2, 2)))
    write_hdf5(tmp_path / "4.h5", features=np.ones((0, 8)))
    write_hdf5(tmp_path / "5.h5", features=np.ones((3, 9)))
    (tmp_path / "6.h5").write_bytes((tmp_path / "6.h5").read_bytes()[:300])
    np.save(tmp_path / "7.npy", np.array([{}]))
    manifest = write_manifest(tmp_path / "m.csv", [*rows[:7], rows[7] | {"path": "7.npy"}])
    causes = (
        "1.h5.*only: coords.*2.h5.*not finite.*3.h5.*coords have.*4.h5.*shape.*5.h5.*9 features.*6.h5, 7.npy.*damaged"
    )
    with pytest.raises(UserError, match=f"(?s){causes}"):
        mcua_jax.train(CONFIG, manifest, tmp_path / "run")
    with pytest.raises(UserError, match="mixes images with feature files"):
        mcua_jax.audit(write_manifest(manifest, [rows[0], rows[1] | {"path": "a.png"}]))


def test_embed_writes_the_models_features_and_a_folder_of_them_is_a_data_set(trained, manifest, tmp_path, capsys):
    images = manifest.with_suffix("")
    assert main(["embed", f"--workdir={trained}", f"--out={tmp_path}/all.h5", "--fold=1", str(images)]) == 0
    assert "fine-tuned on 24 of these" in capsys.readouterr().err
    model = mcua_jax.load(trained, fold=1)
    with h5py.File(tmp_path / "all.h5") as file:
        paths, features = file["paths"].asstr()[:], file["features"][:].reshape(36, 6, -1)
        assert file["image"][:].tolist() == np.repeat(range(36), 6).tolist() and file["coords"][5].tolist() == [64, 32]
    np.testing.assert_allclose(features, model.embed(model.params, model.prepare(paths))["tiny"], atol=1e-4)
    files = mcua_jax.embed(trained, images, tmp_path / "each", fold=1)
    np.testing.assert_array_equal(read_bag(files[7]).features, features[7])
    audit = mcua_jax.audit(tmp_path / "each")
    assert audit.images == mcua_jax.audit(images).images and audit.leaks[0].startswith("24 scored files")
    with pytest.raises(UserError, match="several images"):
        read_bag(tmp_path / "all.h5")
    with pytest.raises(UserError, match="not an earlier output"):
        mcua_jax.embed(trained, images, write_hdf5(tmp_path / "theirs.h5", features=np.ones((1, 1))))


@pytest.mark.parametrize("portrait", [False, True])
def test_coords_are_in_the_pictures_own_pixels(portrait):
    model = mcua_jax.init("demo", classes=3, image_size=(96, 64))
    picture = synthetic.draw(0, 0).resize((192, 128), Image.Resampling.NEAREST).rotate(90 * portrait, expand=True)
    corners, (width, height) = patch_boxes(model.branches["tiny"], picture.size)
    frame, pixels = np.asarray(model.prepare(picture)["tiny"][0]), np.asarray(picture) / 255
    in_frame = [frame[y : y + 32, x : x + 32].mean() for y, x in model.branches["tiny"].origins(32)]
    assert [pixels[y : y + height, x : x + width].mean() for x, y in corners] == pytest.approx(in_frame, abs=1e-3)
