"""`mcua train`."""

import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mcua_jax import devices, kernels, ledger, store
from mcua_jax.config import Branch, Config, for_bags, resolve
from mcua_jax.data.dataset import Dataset
from mcua_jax.data.folds import given_folds
from mcua_jax.data.scan import Scan, bag_width, holds_bags, note_other_shapes, read_sizes, scanned
from mcua_jax.data.sources import Source, open_source
from mcua_jax.errors import SamplerFailed, UserError, first_few
from mcua_jax.evaluation.references import add_references
from mcua_jax.files import PathLike, remove_partial
from mcua_jax.kernels import onednn
from mcua_jax.models.architecture import Spec
from mcua_jax.models.backbone import build_backbone, load_backbone
from mcua_jax.models.bags import describe_bags
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.graph import Variables
from mcua_jax.pipelines.evaluate import Evaluation, evaluate
from mcua_jax.pipelines.sample import add_sampler, is_drawn
from mcua_jax.pipelines.splitting import split_images
from mcua_jax.plugins import digests_of
from mcua_jax.presets import load_config
from mcua_jax.progress import log
from mcua_jax.run import Images, Logits, Run
from mcua_jax.tiling import Size, typical_size
from mcua_jax.training import storage
from mcua_jax.training.checks import check_names, check_network
from mcua_jax.training.job import Job, branch_keys
from mcua_jax.training.stages import by_side, pixels_to_read, train_branch, whole_samplers, with_environment
from mcua_jax.workdir import continuing, earlier_run, locked, starting

_RAISE_STRIDE = "Raise --config.branches.context_stride"


class _Untrained(NamedTuple):
    model: BranchModel
    variables: Variables
    spec: Spec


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
    fold: int | None = None,
) -> Evaluation | None:
    """Trains every fold and evaluates them. Called again, it resumes.

    `data` is what `--data` takes, or `(images, labels)`, or the result of `in_memory`.
    With `fold` it trains only that one and returns None, and a later call without it finishes the run.
    Of several hosts, only the first evaluates, and the others return None.

    >>> config = load_config("demo", {"folds": 2, "finetune.steps": 2, "context.steps": 2})
    >>> result = train(config, data="images", workdir="runs/first")
    >>> result.metrics["data"]["images"], result.report.name
    (36, 'report.html')
    """
    config = load_config(config or default_preset(data is not None))
    check_names(config)
    store.limit_bytes()
    dataset = open_source("synthetic" if data is None else data, config.magnification)
    _check_dataset(dataset)
    if (stated := given_folds(dataset)) is not None:
        config = replace(config, folds=int(stated.max()) + 1)
        log.info(f"Using the {config.folds} folds that {dataset.name} states.")
    _folds_to_train(config, fold)
    sizes = read_sizes(dataset.examples)
    config, image_size = _fitted_to(config, dataset, sizes)
    default_name = config.name if data is None else re.sub(r"[^\w.-]", "_", f"{config.name}-{dataset.name}")
    folder = Path(workdir or Path("runs", default_name)).expanduser().absolute()

    earlier_run(folder, config)
    with ExitStack() as stack:
        if devices.is_writer():
            stack.enter_context(locked(folder, _folds_to_train(config, fold)))
        devices.wait_for_hosts()
        earlier = earlier_run(folder, config)
        if earlier and config.final_model and not earlier.config.final_model:
            log.info(f"{folder} began before there were final models, and goes on without one.")
        config = continuing(earlier, config) if earlier else config
        folds = _folds_to_train(config, fold)
        finished = earlier is not None and earlier.is_finished
        branches = () if finished else config.branches
        untrained = [_start_branch(config, branch, dataset) for branch in branches]
        scan = stack.enter_context(scanned(dataset.examples, branches, folder))
        images, provenance = split_images(config, dataset, sizes, scan, allow_leaks, earlier)
        run = Run(folder, config, dataset.classes, provenance, image_size, plugins=digests_of(config))
        run = _continued(run)
        devices.wait_for_hosts()
        failures: dict[str, str] = {}
        if not finished:
            with onednn.for_job(sum(pixels_to_read(config, branch.model, images) for branch in untrained)):
                _train_folds(run, images, scan, untrained, folds, failures)
        if fold is not None:
            return None
        _add_missing_samplers(folder, config, dataset, failures)
        if not devices.is_writer():
            return None
        add_references(run)
        run.save_columns(dataset.columns)
        shutil.rmtree(run.scratch, ignore_errors=True)
        remove_partial(folder)
        return replace(evaluate(folder), failed_samplers=failures)


def _folds_to_train(config: Config, fold: int | None) -> Sequence[int]:
    if fold is None:
        return range(config.model_count)
    if fold not in range(config.model_count):
        raise UserError(f"--fold={fold} must be from 0 to {config.model_count - 1}.")
    return [int(fold)]


def _fitted_to(config: Config, dataset: Dataset, sizes: Sequence[Size]) -> tuple[Config, Size]:
    """The resolved config, and the typical size of a training image."""
    if holds_bags(dataset.examples):
        log.info("The data are feature files, so they take the place of the config's backbones.")
        config = for_bags(config)
        return resolve(config, config.branches[0].frame), config.branches[0].frame
    if config.reads_bags:
        raise UserError(
            f"The config is that of a run on feature files, and {dataset.name} holds images. Take a preset."
        )
    image_size = typical_size([size for size, test in zip(sizes, dataset.test_side, strict=True) if not test])
    config = resolve(config, image_size)
    note_other_shapes(sizes, config.branches, image_size)
    return config, image_size


def _start_branch(config: Config, branch: Branch, dataset: Dataset) -> _Untrained:
    init_key, _ = branch_keys(config, branch, config.seed)
    if branch.reads_bags:
        spec = describe_bags(bag_width(dataset.examples))
        graph = build_backbone(branch, spec, len(dataset.classes))
        variables = Variables.of(graph.init(init_key))
    else:
        graph, variables, spec = load_backbone(branch, len(dataset.classes), init_key)
    model = kernels.build_branch(config, branch, graph)
    check_network(config, model)
    return _Untrained(model, variables, spec)


def _continued(run: Run) -> Run:
    """With the history of the run that its folder holds, which must be of the same config and data."""
    earlier = earlier_run(run.folder, run.config)
    if earlier is None:
        return run
    if (earlier.data.fingerprint, earlier.classes) != (run.data.fingerprint, run.classes):
        raise UserError(f"{run.folder} holds a run on other images, labels or patients. Choose a new --workdir.")
    return replace(run, environments=earlier.environments, first_format=earlier.first_format)


def _train_folds(
    run: Run, images: Images, scan: Scan, branches: Sequence[_Untrained], folds: Sequence[int], failures: dict[str, str]
) -> None:
    log.info(f"Classes: {first_few(run.classes, 20)}.")
    log.info(f"Training {run.config.name} on {len(images.labels)} images with {devices.describe()}, in {run.folder}")
    if devices.is_writer():
        with starting(run.folder):
            # Checked again, because a job for another fold may have started the run meanwhile.
            run = with_environment(_continued(run), branches[0].model)
            run.start(images, scan.thumbnails)
            for model, _, spec in branches:
                storage.save_spec(run, model.branch.name, spec)
    by_branch = []
    for model, variables, _ in branches:
        setting = "Lower --config.context.bag_patches" if model.branch.reads_bags else _RAISE_STRIDE
        with devices.out_of_memory_remedy(f"{setting} and use a new --workdir"):
            by_branch.append(train_branch(Job.of(run, model, images, scan, folds), variables, failures))
    devices.wait_for_hosts()
    if devices.is_writer() and len(folds) == run.config.model_count:
        add_references(run)
        ledger.record(run.folder, run.checkpoint_paths())
        _save_logits(run, images, by_branch)
    devices.wait_for_hosts()


def _save_logits(run: Run, images: Images, by_branch: list[list[Logits]]) -> None:
    """Finishes the run, with the samplers that every fold has."""
    deciding, whole = run.config.gate.samplers[0], whole_samplers(by_branch)
    if deciding not in whole:
        raise UserError(
            f"The sampler {deciding} must draw as many samples in every fold. Mend it, and use a new --workdir."
        )
    config = run.config.without_samplers([name for name in run.config.gate.samplers if name not in whole])
    for name in set(run.config.gate.samplers) - set(whole):
        storage.remove_draws(run, name)
    replace(run, config=config, plugins=digests_of(config)).save_config()
    only_kept = [[logits.of_samplers(config.gate.samplers) for logits in by_fold] for by_fold in by_branch]
    for side, logits in by_side(config, images, only_kept).items():
        run.save_logits(side, logits)


def _add_missing_samplers(folder: Path, config: Config, dataset: Dataset, failures: dict[str, str]) -> None:
    """Those that were added to the config, or mended, since the folds were trained."""
    for name, settings in list(config.sampler_settings.items())[1:]:
        run = Run.open(folder)
        if name not in failures and not is_drawn(run, name, settings):
            try:
                add_sampler(run, name, settings, dataset)
            except SamplerFailed as error:
                failures[name] = str(error)


def _check_dataset(dataset: Dataset) -> None:
    if len(dataset.classes) < 2:
        raise UserError(f"{dataset.name} has only the class {dataset.classes[0]!r}. --data must hold two or more.")
    if dataset.test_side.all():
        raise UserError(f"{dataset.name} has no training side. Mark some images as train, or drop the split.")
    if {"validation", "test"} <= {example.side for example in dataset.examples}:
        log.warning("The validation images join the training side, in which folds are cut. The test side is scored.")
