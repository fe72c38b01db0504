"""`mcua train`."""

import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mcua_jax import devices
from mcua_jax.config import Config, Gate, resolve
from mcua_jax.data.audit import audit_dataset
from mcua_jax.data.dataset import Dataset
from mcua_jax.data.folds import TEST, assign_folds, group_images, split_name
from mcua_jax.data.leaks import refuse_leaks
from mcua_jax.data.scan import Scan, framing, note_other_shapes, read_sizes, scanned
from mcua_jax.data.sources import Source, open_source
from mcua_jax.errors import UserError, first_few
from mcua_jax.evaluation.judge import Rule
from mcua_jax.files import PathLike, write_json
from mcua_jax.models.architecture import Spec
from mcua_jax.models.backbone import Backbone, load_backbone
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.net import Weights
from mcua_jax.pipelines.evaluate import Evaluation, evaluate
from mcua_jax.presets import load_config
from mcua_jax.progress import log
from mcua_jax.run import CROSS_VALIDATION, TEST_SIDE, Images, Logits, Provenance, Run, earlier_run, locked
from mcua_jax.tiling import Size, typical_size
from mcua_jax.training.batches import DeviceRows
from mcua_jax.training.stages import BranchTrainer, scored_images
from mcua_jax.uncertainty.samplers import SAMPLERS


def default_preset(has_data: bool) -> str:
    name = "demo" if not has_data else "laptop" if devices.platform() == "cpu" else "best"
    log.info(
        f"No --config given: using {name}" + (f", the default on {devices.platform().upper()}." if has_data else ".")
    )
    return name


def train(
    config: Config | PathLike | None = None,
    data: Source | None = None,
    workdir: PathLike | None = None,
    allow_leaks: bool = False,
) -> Evaluation | None:
    """Runs both stages on every fold and evaluates them. Called again, it resumes.

    Of several hosts, only the first evaluates, and the others return None.
    """
    devices.configure()
    config = load_config(config or default_preset(data is not None))
    _check_gate(config.gate)
    dataset = open_source("synthetic" if data is None else data, config.magnification)
    _check_dataset(dataset)
    sizes = read_sizes(dataset.examples)
    image_size = typical_size([size for size, test in zip(sizes, dataset.test_side, strict=True) if not test])
    config = resolve(config, image_size)
    note_other_shapes(sizes, config.branches, image_size)
    default_name = config.name if data is None else re.sub(r"[^\w.-]", "_", f"{config.name}-{dataset.name}")
    folder = Path(workdir or Path("runs", default_name)).expanduser().absolute()

    earlier_run(folder, config)
    with ExitStack() as stack:
        if devices.is_writer():
            stack.enter_context(locked(folder))
        devices.wait_for_hosts()
        earlier = earlier_run(folder, config)
        keys = jax.random.split(jax.random.key(config.seed), (len(config.branches), 2))
        finished = earlier is not None and earlier.is_finished
        branches = () if finished else config.branches
        backbones = [load_backbone(branch, len(dataset.classes), keys[n, 0]) for n, branch in enumerate(branches)]
        scan = stack.enter_context(scanned(dataset.examples, branches, folder))
        images, provenance = _split(config, dataset, sizes, scan, allow_leaks)
        if earlier and (earlier.data.fingerprint, earlier.classes) != (provenance.fingerprint, dataset.classes):
            raise UserError(f"{folder} holds a run on other images, labels or patients. Choose a new --workdir.")
        run = Run(folder, config, dataset.classes, provenance, image_size)
        devices.wait_for_hosts()
        if not finished:
            _train_branches(run, images, scan, backbones, keys[:, 1])
        if not devices.is_writer():
            return None
        shutil.rmtree(run.scratch, ignore_errors=True)
        return evaluate(folder)


def _train_branches(
    run: Run, images: Images, scan: Scan, backbones: Sequence[tuple[Backbone, Weights, Spec]], keys: PRNGKeyArray
) -> None:
    log.info(f"Classes: {first_few(run.classes, 20)}.")
    log.info(f"Training {run.config.name} on {len(images.labels)} images with {devices.describe()}, in {run.folder}")
    if devices.is_writer():
        run.start(images, scan.thumbnails)
    by_branch, first_member = [], 0
    for branch, (backbone, weights, spec), key in zip(run.config.branches, backbones, keys, strict=True):
        if devices.is_writer():
            write_json(run.checkpoint(branch.name, "backbone.json"), spec)
        model = BranchModel.of(run.config, branch, backbone, len(run.classes))
        trainer = BranchTrainer(run, model, images, DeviceRows(scan.frames[framing(branch)]), first_member, key)
        with devices.out_of_memory_remedy("Raise --config.branches.context_stride and use a new --workdir"):
            by_branch.append(list(trainer.train(weights)))
        first_member += len(branch.members)
    devices.wait_for_hosts()
    if devices.is_writer():
        _save_logits(run, images, [Logits.join(parts, 2) for parts in zip(*by_branch, strict=True)])


def _check_gate(gate: Gate) -> None:
    """Fails on an unknown name now, and not after training."""
    for name in gate.samplers:
        SAMPLERS[name]
    Rule.of(gate)


def _check_dataset(dataset: Dataset) -> None:
    if len(dataset.classes) < 2:
        raise UserError(f"{dataset.name} has only the class {dataset.classes[0]!r}. --data must hold two or more.")
    if dataset.test_side.all():
        raise UserError(f"{dataset.name} has no training side. Mark some images as train, or drop the split.")
    if {"validation", "test"} <= {example.side for example in dataset.examples}:
        log.warning("The validation images join the training side, in which folds are cut. The test side is scored.")


def _split(
    config: Config, dataset: Dataset, sizes: Sequence[Size], scan: Scan, allow: bool
) -> tuple[Images, Provenance]:
    audit = audit_dataset(dataset, sizes, scan)
    refuse_leaks(audit.leaks, allow)
    for warning in audit.warnings():
        log.warning(f"{warning} `mcua audit` lists them.")
    patients = [example.patient if config.split == "patient" else "" for example in dataset.examples]
    labels, training = dataset.labels(dataset.classes), ~dataset.test_side
    folds = np.full(len(labels), TEST)
    groups = group_images(patients, audit.copies)
    folds[training] = assign_folds(labels[training], groups[training], config.folds, config.seed, dataset.classes)
    images = Images.of(dataset, dataset.classes, folds, scan)
    split = split_name(patients) if training.all() else "given"
    return images, Provenance(
        dataset.name, images.fingerprint(), split, dataset.synthetic, audit.leaks, dataset.microns_per_pixel
    )


def _save_logits(run: Run, images: Images, by_fold: list[Logits]) -> None:
    """The held-out logits go last, since they mark the run as finished."""
    rows = [scored_images(images, fold) for fold in range(len(by_fold))]
    tests = [images.folds[scored] == TEST for scored in rows]
    if tests[0].any():
        run.save_logits(TEST_SIDE, Logits.join([logits[test] for logits, test in zip(by_fold, tests, strict=True)], 1))
    order = np.argsort(np.concatenate(rows), kind="stable")
    run.save_logits(CROSS_VALIDATION, Logits.join(by_fold)[order[~np.concatenate(tests)[order]]])
