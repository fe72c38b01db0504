"""`mcua train`."""

import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import flax
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mcua_jax import devices, kernels
from mcua_jax.bayes.samplers import SAMPLERS
from mcua_jax.config import Branch, Config, resolve
from mcua_jax.data.audit import audit_dataset
from mcua_jax.data.dataset import Dataset
from mcua_jax.data.folds import TEST, assign_folds, group_images, split_name
from mcua_jax.data.leaks import refuse_leaks
from mcua_jax.data.scan import Scan, framing, note_other_shapes, read_sizes, scanned
from mcua_jax.data.sources import Source, open_source
from mcua_jax.errors import UserError, first_few
from mcua_jax.evaluation.rule import Rule
from mcua_jax.files import PathLike
from mcua_jax.kernels import onednn
from mcua_jax.models import CONTEXT_NETWORKS
from mcua_jax.models.architecture import Spec
from mcua_jax.models.backbone import load_backbone
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.graph import Variables
from mcua_jax.pipelines.evaluate import Evaluation, evaluate
from mcua_jax.presets import load_config
from mcua_jax.progress import log
from mcua_jax.run import (
    CROSS_VALIDATION,
    MEMBER_AXIS,
    MODEL_AXIS,
    TEST_SIDE,
    Images,
    Logits,
    Provenance,
    Run,
    earlier_run,
    locked,
)
from mcua_jax.tiling import Size, typical_size
from mcua_jax.training import storage
from mcua_jax.training.batches import DeviceRows
from mcua_jax.training.checks import check_network
from mcua_jax.training.job import Job, scored_images
from mcua_jax.training.stages import pixels_to_read, train_branch


class _Untrained(NamedTuple):
    """A branch before training, and the key that it trains with."""

    model: BranchModel
    variables: Variables
    spec: Spec
    key: PRNGKeyArray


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
    """Trains every fold and evaluates them. Called again, it resumes.

    `data` is what `--data` takes, or `(images, labels)`, or the result of `in_memory`.
    Of several hosts, only the first evaluates, and the others return None.

    >>> config = load_config("demo", {"folds": 2, "finetune.steps": 2, "context.steps": 2})
    >>> result = train(config, data="images", workdir="runs/first")
    >>> result.metrics["data"]["images"], result.report.name
    (36, 'report.html')
    """
    config = load_config(config or default_preset(data is not None))
    _check_names(config)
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
        finished = earlier is not None and earlier.is_finished
        branches = () if finished else config.branches
        untrained = [_start_branch(config, branch, len(dataset.classes)) for branch in branches]
        scan = stack.enter_context(scanned(dataset.examples, branches, folder))
        images, provenance = _split(config, dataset, sizes, scan, allow_leaks)
        if earlier and (earlier.data.fingerprint, earlier.classes) != (provenance.fingerprint, dataset.classes):
            raise UserError(f"{folder} holds a run on other images, labels or patients. Choose a new --workdir.")
        environments = earlier.environments if earlier else ()
        run = Run(folder, config, dataset.classes, provenance, image_size, environments=environments)
        devices.wait_for_hosts()
        if not finished:
            pixels = sum(pixels_to_read(config, branch.model, images) for branch in untrained)
            with onednn.for_job(pixels):
                _train_branches(_with_environment(run, untrained[0].model), images, scan, untrained)
        if not devices.is_writer():
            return None
        shutil.rmtree(run.scratch, ignore_errors=True)
        return evaluate(folder)


def _start_branch(config: Config, branch: Branch, classes: int) -> _Untrained:
    keys = jax.random.split(jax.random.key(config.seed), (len(config.branches), 2))
    init_key, training_key = keys[config.branches.index(branch)]
    graph, variables, spec = load_backbone(branch, classes, init_key)
    model = kernels.build_branch(config, branch, graph)
    check_network(config, model)
    return _Untrained(model, variables, spec, training_key)


def _with_environment(run: Run, model: BranchModel) -> Run:
    environment = {
        "precision": model.dtype.name,
        "kernel_path": kernels.kernel_path(run.config.kernels, model.dtype),
        "devices": devices.describe(),
        "jax": jax.__version__,
        "flax": flax.__version__,
    }
    return run if environment in run.environments else replace(run, environments=(*run.environments, environment))


def _train_branches(run: Run, images: Images, scan: Scan, branches: Sequence[_Untrained]) -> None:
    log.info(f"Classes: {first_few(run.classes, 20)}.")
    log.info(f"Training {run.config.name} on {len(images.labels)} images with {devices.describe()}, in {run.folder}")
    if devices.is_writer():
        run.start(images, scan.thumbnails)
    by_branch = []
    for model, variables, spec, key in branches:
        if devices.is_writer():
            storage.save_spec(run, model.branch.name, spec)
        frames = DeviceRows(scan.frames[framing(model.branch)])
        with devices.out_of_memory_remedy("Raise --config.branches.context_stride and use a new --workdir"):
            by_branch.append(train_branch(Job(run, model, images, frames, key), variables))
    devices.wait_for_hosts()
    if devices.is_writer():
        by_fold = [Logits.join(parts, MEMBER_AXIS) for parts in zip(*by_branch, strict=True)]
        _save_logits(run, images, by_fold)


def _check_names(config: Config) -> None:
    """Fails on an unknown name now, and not after training."""
    for name in config.gate.samplers:
        SAMPLERS[name]
    CONTEXT_NETWORKS[config.context.network]
    Rule.of(config.gate)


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
    labels = dataset.labels(dataset.classes)
    training = ~dataset.test_side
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
    rows_by_fold = [scored_images(images, fold) for fold in range(len(by_fold))]
    if (images.folds == TEST).any():
        folds = zip(by_fold, rows_by_fold, strict=True)
        test_logits = [logits[images.folds[rows] == TEST] for logits, rows in folds]
        run.save_logits(TEST_SIDE, Logits.join(test_logits, MODEL_AXIS))
    rows = np.concatenate(rows_by_fold)
    held_out = np.flatnonzero(images.folds[rows] != TEST)
    in_image_order = held_out[np.argsort(rows[held_out])]
    run.save_logits(CROSS_VALIDATION, Logits.join(by_fold)[in_image_order])
