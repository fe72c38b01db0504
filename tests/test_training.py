import json
import os
import shutil
from dataclasses import replace

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import TINY_FLAGS, held_out_logits, mcua, read_csv, seeded_variables, tiny, write_images, write_manifest
from hypothesis import given
from hypothesis import strategies as st

from mcua_jax import UserError, devices, evaluate, load_config, predict, train
from mcua_jax.config import Context, resolve
from mcua_jax.data import synthetic
from mcua_jax.data.images import decode
from mcua_jax.data.sources import open_source
from mcua_jax.kernels import build_branch
from mcua_jax.models.backbone import build_backbone, describe_backbone
from mcua_jax.models.branch import extract
from mcua_jax.models.context import Features
from mcua_jax.models.graph import Variables
from mcua_jax.models.losses import FeatureBatch
from mcua_jax.pipelines import splitting
from mcua_jax.pipelines.classifier import Classifier
from mcua_jax.run import Run
from mcua_jax.training import checkpoints
from mcua_jax.training.batches import class_weights, shuffled
from mcua_jax.training.finetune import PatchBatch, finetune_step
from mcua_jax.training.members import context_step
from mcua_jax.training.optimiser import make_optimiser, start_training
from mcua_jax.workdir import locked

KEY = jax.random.key(0)


@given(st.integers(1, 30), st.integers(1, 9))
def test_an_epoch_lists_every_example_once(length, count):
    drawn = np.concatenate([shuffled((0,), length, step, count) for step in range(length)])
    assert (np.sort(drawn.reshape(count, length)) == np.arange(length)).all()


def test_balanced_classes_weigh_the_same():
    labels = np.array([0] * 9 + [2])
    assert np.bincount(labels, class_weights(labels, 3, True)[labels]).tolist() == pytest.approx([5, 0, 5])


def test_the_papers_optimiser_is_plain_adam():
    import optax

    weights, gradients = {"kernel": np.ones(3, "f")}, {"kernel": np.float32([1, -2, 1e-9])}
    ours, adam = make_optimiser(load_config("mcua").finetune), optax.adam(1e-4, 0.9, 0.999, 1e-8)
    updates = [optimiser.update(gradients, optimiser.init(weights), weights)[0] for optimiser in (ours, adam)]
    jax.tree.map(np.testing.assert_allclose, *updates)


def test_weight_decay_spares_all_but_kernels_and_the_rate_factor_is_the_heads():
    settings = replace(load_config("best").finetune, schedule="constant", learning_rate=0.1, weight_decay=0.5)
    params = {"blocks": {0: {"kernel": 1.0, "scale": 1.0, "bias": 1.0, "positions": 1.0}}, "head": {"kernel": 1.0}}
    params = jax.tree.map(np.float32, params)
    optimiser = make_optimiser(settings)
    updates, _ = optimiser.update(jax.tree.map(np.zeros_like, params), optimiser.init(params), params)
    assert updates["blocks"][0] == pytest.approx({"kernel": -0.05, "scale": 0, "bias": 0, "positions": 0})
    assert updates["head"]["kernel"] == pytest.approx(-0.5)


def small_step(frozen_norm, preset="demo", **changes):
    config = resolve(
        load_config(preset, {"precision": "float32", "finetune.frozen_norm": frozen_norm} | changes), (96, 64)
    )
    branch = config.branches[0]
    graph = build_backbone(branch, describe_backbone(branch, None), 3)
    model, variables = build_branch(config, branch, graph), seeded_variables(graph)
    shared, per_fold = graph.split(variables, graph.module.shared_by_folds(frozen_norm))
    state = jax.tree.map(lambda x: np.stack([x] * 3), start_training(config.finetune, per_fold))
    frames = np.stack([synthetic.draw(n % 3, n, model.branch.frame) for n in range(6)])
    picks = np.array([[2, 3, 4, 5], [0, 1, 4, 5], [0, 1, 2, 3]])
    batch = PatchBatch(frames, np.zeros((6, 2), int), np.zeros(6, int), np.arange(6) % 3, picks, np.ones((3, 4)))
    return config, model, graph, variables, (state, shared, batch, KEY, 0)


@pytest.mark.parametrize(("platform", "kernels"), [("cpu", "fast"), ("tpu", "fast"), ("cpu", "reference")])
@pytest.mark.parametrize("frozen_norm", ["batch", "fixed"])
def test_folds_trained_together_get_the_gradients_of_one_trained_plainly(frozen_norm, platform, kernels, monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: platform)
    changes = {"branches.trained_blocks": 1, "kernels": kernels}
    config, model, graph, variables, arguments = small_step(frozen_norm, **changes)
    state, losses = jax.jit(lambda *rest: finetune_step(model, config.finetune, *rest))(*arguments)
    batch = arguments[2]

    def plain_loss(params, rows):
        backbone = graph.bind(Variables(params, variables.batch_stats))
        for block in backbone.blocks[0 if frozen_norm == "batch" else 2 :]:
            block.train()
        logits = backbone(jnp.asarray(batch.frames)[rows, :32, :32] / 255)
        return -jax.nn.log_softmax(logits)[np.arange(4), jnp.asarray(batch.labels)[rows]].mean(), Variables.of(
            backbone
        ).batch_stats

    (loss, new_stats), gradients = jax.jit(jax.value_and_grad(plain_loss, has_aux=True))(
        variables.params, batch.picks[1]
    )
    assert losses[1] == pytest.approx(float(loss), rel=1e-5)
    first_moments, gradients = flatten_dict(state.opt_state[0][0].mu), flatten_dict(gradients)
    assert set(first_moments) == {path for path in gradients if path[0] == "head" or path[1] == 2}
    for path, value in first_moments.items():
        np.testing.assert_allclose(10 * value[1], gradients[path], rtol=1e-3, atol=1e-5)
    assert len(flatten_dict(state.batch_stats)) == (6 if frozen_norm == "batch" else 2)
    for path, value in flatten_dict(state.batch_stats).items():
        np.testing.assert_allclose(value[1], flatten_dict(new_stats)[path], rtol=1e-4, atol=1e-6)


def test_planes_are_flattened_by_channel_then_row_then_column():
    _, model, graph, variables, (_, _, batch, *_) = small_step("fixed", **{"context.network": "planes"})
    pictures = batch.frames[:1] / np.float32(255)
    planes = jax.jit(extract, static_argnums=0)(model, variables, pictures).planes[0, 1]
    backbone = graph.bind(variables)
    maps = backbone.run_trained(backbone.normalise(pictures[:, :32, 32:64])).maps[0]
    np.testing.assert_allclose(planes.reshape(32, 4, 4), maps.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    ("preset", "changes"),
    [("mcua", {"branches.architecture": "resnet18"}), ("best", {"branches.trained_blocks": 2})],
)
def test_both_training_steps_lower_for_accelerators(preset, changes, platform, monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: {"cuda": "gpu"}.get(platform, platform))
    changes = changes | {"branches.weights": "random", "precision": "bfloat16"}
    config, model, graph, variables, arguments = small_step("batch", preset, **changes)
    network, patches = model.networks[0], len(model.origins(112))
    sizes = graph.module.pooled_size, graph.module.map_size
    features = Features(*(np.zeros((2, patches, size), model.dtype) for size in sizes))
    state = start_training(config.context, network.shapes)
    batch = FeatureBatch(features, np.arange(2), np.ones(2))
    steps = [
        (lambda *rest: finetune_step(model, config.finetune, *rest), arguments),
        (lambda *rest: context_step(network, config.context, *rest), (state, variables.params["head"], batch, KEY, 0)),
    ]
    for step, inputs in steps:
        exported = jax.export.export(jax.jit(step), platforms=[platform])(*inputs)
        assert exported.platforms == (platform,) and "dot_general" in exported.mlir_module()


def test_the_demo_learns_refers_some_and_says_that_it_is_synthetic(demo):
    metrics = demo.metrics
    assert 0.85 < metrics["static"]["accuracy"] < metrics["selective"]["wa_acc"]
    assert 0.05 < metrics["selective"]["abstain"] < 0.15 and metrics["split"] == "patient"
    assert metrics["synthetic"] and "SYNTHETIC" in demo.report.read_text()


def test_the_run_folder_is_whole_and_holds_no_pickle(trained):
    names = {path.name for path in trained.iterdir()}
    assert {"config.json", "folds.csv", "predictions.csv", "metrics.json", "report.html", "tensorboard"} <= names
    assert "in_progress" not in names and list(trained.glob("tensorboard/tiny/finetune/events*"))
    assert held_out_logits(trained).shape == (36, 4, 6, 3)
    folds = {(row["patient"], row["fold"]) for row in read_csv(trained / "folds.csv")}
    assert len(folds) == 18


def test_checkpoints_give_the_saved_held_out_logits(run_copy, manifest):
    run = Run.open(run_copy)
    classifier = Classifier(run)
    logits = classifier.logits([classifier.prepare(decode(e.source)) for e in open_source(manifest).examples])
    own_fold = logits.members["mc_dropout"][np.arange(36), run.images().folds]
    np.testing.assert_allclose(own_fold, held_out_logits(run_copy), atol=1e-4)


@pytest.mark.slow
def test_shuffled_labels_give_chance_accuracy(tmp_path):
    dataset = synthetic.synthetic_dataset()
    labels = np.random.default_rng(0).permutation([example.label for example in dataset.examples])
    examples = tuple(
        replace(e, label=str(label), patient="") for e, label in zip(dataset.examples, labels, strict=True)
    )
    accuracy = train("demo", replace(dataset, examples=examples), tmp_path).metrics["static"]["accuracy"]
    assert accuracy == pytest.approx(1 / 3, abs=0.09)


def fold_weights(folder, fold):
    root = folder / "checkpoints/tiny"
    backbone = checkpoints.load(root / "backbone")
    own = {name: value[fold] for name, value in backbone["folds"].items()}
    return jax.tree.leaves([backbone["shared"], own, *map(checkpoints.load, sorted(root.glob(f"fold{fold}/*")))])


@pytest.mark.parametrize(
    "changes",
    [
        {"branches__trained_blocks": 1, "finetune__frozen_norm": "batch", "gate__samplers": "mc_dropout,laplace"},
        {"branches__trained_blocks": 1, "augmentation": "stain", "finetune__refit_head": True},
        {"branches__trained_blocks": 0, "finetune__probe_penalty": (0.1, 3), "context__network": "vote"},
    ],
    ids=["own statistics", "shared frozen pass", "shared features and a cross-validated probe"],
)
def test_a_folds_weights_ignore_its_held_out_pixels_and_labels(changes, manifest, tmp_path, monkeypatch):
    dataset, config = open_source(manifest), tiny(**changes)
    folds = Run.open(train(config, dataset, tmp_path / "before").folder).images().folds
    others = iter(synthetic.synthetic_dataset().examples[20:])
    examples = [
        replace(example, source=next(others).source, label="sparse") if fold == 1 else example
        for example, fold in zip(dataset.examples, folds, strict=True)
    ]
    monkeypatch.setattr(splitting, "assign_folds", lambda *arguments: folds)
    train(config, replace(dataset, examples=tuple(examples)), tmp_path / "after")

    def unchanged(fold):
        pairs = zip(fold_weights(tmp_path / "before", fold), fold_weights(tmp_path / "after", fold), strict=True)
        return all(np.array_equal(*pair) for pair in pairs)

    assert unchanged(1) and not unchanged(0)


def test_streaming_and_recomputing_give_the_resident_result(trained, manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "resident_bytes", lambda: 0)
    train(tiny(cache_gb=2e-5), manifest, tmp_path)
    np.testing.assert_allclose(held_out_logits(tmp_path), held_out_logits(trained), atol=1e-4)


def test_the_reference_kernels_train_to_the_fast_ones_result_and_the_run_says_which(trained, manifest, tmp_path):
    train(tiny(kernels="reference"), manifest, tmp_path)
    np.testing.assert_allclose(held_out_logits(tmp_path), held_out_logits(trained), atol=0.02)
    versions = {"jax": jax.__version__, "flax": flax.__version__}
    for folder, path in ((tmp_path, "reference"), (trained, jax.default_backend())):
        (environment,) = json.loads((folder / "config.json").read_text())["environments"]
        assert environment == {"precision": "float32", "kernel_path": path, "devices": devices.describe(), **versions}


@pytest.mark.parametrize(
    ("seed", "same_folds", "same_backbones"),
    [("seed", True, False), ("context.seed", True, True), ("fold_seed", False, False)],
)
def test_each_seed_changes_its_own_stages(seed, same_folds, same_backbones, trained, manifest, tmp_path):
    train(tiny(**{seed: 1}), manifest, tmp_path)
    assert np.abs(held_out_logits(tmp_path) - held_out_logits(trained)).max() > 0.01
    assert (read_csv(tmp_path / "folds.csv") == read_csv(trained / "folds.csv")) == same_folds
    patches = [Run.open(folder).logits("cross_validation").patches["tiny"] for folder in (tmp_path, trained)]
    assert np.array_equal(*patches) == same_backbones


def test_folds_trained_alone_give_the_run_that_trains_them_together(trained, manifest, tmp_path):
    """Fold 1 is in use by another job meanwhile, and the last call trains it."""
    with locked(tmp_path, [1]):
        assert [train(tiny(), manifest, tmp_path, fold=fold) for fold in (2, 0)] == [None, None]
    with pytest.raises(UserError, match="has not finished"):
        evaluate(tmp_path)
    with pytest.raises(UserError, match="from 0 to 2"):
        train(tiny(), manifest, tmp_path, fold=3)
    train(tiny(), manifest, tmp_path)
    np.testing.assert_allclose(held_out_logits(tmp_path), held_out_logits(trained), atol=0.01)
    assert sorted(path.name for path in tmp_path.glob("tensorboard/tiny/finetune*")) == [
        f"finetune-{n}" for n in range(3)
    ]
    assert len(predict(tmp_path, manifest.with_suffix("") / "sparse/0.png")) == 1


@pytest.mark.slow
def test_a_job_array_runs_at_once(manifest, tmp_path):
    flags = ["train", *TINY_FLAGS, "--config.branches.trained_blocks=0", f"--data={manifest}"]
    environment = os.environ | {"MCUA_CACHE_GB": "1"}
    jobs = [mcua(*flags, f"--workdir={tmp_path}/array", f"--fold={fold}", env=environment) for fold in range(3)]
    outputs = [job.communicate()[0] for job in jobs]
    assert all(f"--fold={fold} is trained" in output for fold, output in enumerate(outputs)), outputs
    for name in ("array", "whole"):
        train(tiny(branches__trained_blocks=0), manifest, tmp_path / name)
    np.testing.assert_array_equal(held_out_logits(tmp_path / "array"), held_out_logits(tmp_path / "whole"))


@pytest.mark.slow
def test_every_sampler_trains_with_the_planes_network(manifest, tmp_path):
    samplers = ["mc_dropout", "deterministic", "deep_ensemble", "laplace", "swag"]
    config = tiny(
        folds=2,
        gate__samplers=samplers,
        gate__samples=2,
        gate__score="entropy",
        branches__members=[{"name": "squares"}],
    )
    config = replace(config, context=Context(network="planes", steps=2, batch_size=2, clean_views=1, augmented_views=0))
    rules = train(config, manifest, tmp_path).metrics["rules"]
    assert [row["sampler"] for row in rules[-4:]] == samplers[1:]
    assert {row["sampler"] for row in rules} == set(samplers)
    assert evaluate(tmp_path, sampler="swag").metrics["gate"]["sampler"] == "swag"


def test_a_given_split_is_obeyed_and_scored_as_new_images(tmp_path):
    rows = [
        row | {"split": "test" if n % 12 < 4 else "train"} for n, row in enumerate(write_images(tmp_path / "images"))
    ]
    data = write_manifest(tmp_path / "images/split.csv", rows)
    own = train(tiny(), data, tmp_path / "run")
    predictions = read_csv(own.folder / "predictions.csv")
    assert [row["path"] for row in predictions] == [row["path"] for row in rows if row["split"] == "test"]
    assert own.metrics["split"] == "given" and {row["fold"] for row in predictions} == {"test"}
    again = read_csv(evaluate(own.folder, data).folder / "predictions.csv")
    for first, second in zip(predictions, again, strict=True):
        assert float(first["p_sparse"]) == pytest.approx(float(second["p_sparse"]), abs=1e-4)


def test_a_leaking_split_is_refused_or_stamped(tmp_path):
    rows = [
        row | {"split": "test" if n % 12 < 3 else "train"} for n, row in enumerate(write_images(tmp_path / "images"))
    ]
    data = write_manifest(tmp_path / "images/split.csv", rows)
    with pytest.raises(UserError, match=r"3 patients .* crowded1.*\n.*--allow_leaks"):
        train(tiny(), data, tmp_path / "run")
    result = train(tiny(), data, tmp_path / "run", allow_leaks=True)
    assert result.metrics["leaks"] and "LEAKING" in evaluate(result.folder).report.read_text()
    assert read_csv(result.folder / "predictions.csv")[0]["warning"] == "leaking split"


def test_copies_stay_in_one_fold_even_image_wise(tmp_path):
    write_images(tmp_path / "images")
    for seed in range(6):
        decode(tmp_path / f"images/crowded/{seed}.png").rotate(90, expand=True).save(
            tmp_path / f"images/crowded/{seed}.jpg"
        )
    shutil.copy(tmp_path / "images/sparse/0.png", tmp_path / "images/crowded/x.png")
    result = train(tiny(split="image"), tmp_path / "images", tmp_path / "run")
    folds = {row["path"]: row["fold"] for row in read_csv(result.folder / "folds.csv")}
    assert all(folds[f"crowded/{seed}.png"] == folds[f"crowded/{seed}.jpg"] for seed in range(6))
    assert folds["sparse/0.png"] == folds["crowded/x.png"] and result.metrics["split"] == "image"
