"""`mcua sample`."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from mcua_jax import devices, kernels, ledger
from mcua_jax.bayes.settings import configured
from mcua_jax.config import Config
from mcua_jax.data.scan import Scan, scanned
from mcua_jax.data.sources import Source, open_source
from mcua_jax.errors import SamplerFailed, UserError, first_few
from mcua_jax.evaluation.references import add_references
from mcua_jax.evaluation.rule import Rule
from mcua_jax.files import PathLike, remove_partial
from mcua_jax.kernels import onednn
from mcua_jax.pipelines.evaluate import Evaluation, evaluate
from mcua_jax.plugins import digests_of, note_changed_plugins, sampler_label
from mcua_jax.presets import load_config
from mcua_jax.progress import log
from mcua_jax.run import Images, Logits, Run
from mcua_jax.training import storage
from mcua_jax.training.checks import check_network
from mcua_jax.training.job import Job
from mcua_jax.training.stages import by_side, pixels_to_read, sample_branch, whole_samplers, with_environment
from mcua_jax.workdir import locked


def sample(
    workdir: PathLike, sampler: str, settings: Mapping[str, Any] | None = None, data: Source | None = None
) -> Evaluation:
    """Adds a sampler's draws and logits to a finished run, and evaluates the run again. Nothing is trained.

    `settings` are the sampler's own. With a `method` among them, `sampler` is a name of your choice for this variant.
    `data` is what the run was trained on, and is needed only if the cache no longer has its features.

    >>> import shutil
    >>> run = shutil.copytree("runs/demo", "runs/sampled")
    >>> rules = sample(run, "few", {"method": "mc_dropout", "samples": 5}).metrics["rules"]
    >>> rules[-1]["sampler"]
    'few'
    """
    run = Run.open(workdir)
    Rule.of(run.config.gate)
    changes = {f"samplers.{sampler}.{field}": value for field, value in (settings or {}).items()}
    alone = load_config(run.config, {"samplers": {}, "gate.samplers": [sampler]} | changes)
    configured(alone, sampler)
    checked = alone.sampler_settings[sampler]
    with locked(run.folder, range(run.config.model_count)):
        run = Run.open(workdir)
        is_unchanged = is_drawn(run, sampler, checked)
        if sampler == run.config.gate.samplers[0] and not is_unchanged:
            raise UserError(
                f"{sampler} decides this run's predictions, so its draws stay. "
                f"Add a variant as --sampler=NAME --config.samplers.NAME.method={alone.method_of(sampler)}."
            )
        # Format 1 has no separate draws, and some of its samplers have been corrected since.
        if is_unchanged and (sampler == run.config.gate.samplers[0] or run.draws_paths(sampler)):
            log.info(f"The run already has {sampler} with these settings.")
        else:
            add_sampler(run, sampler, checked, data)
        add_references(run)
        remove_partial(run.folder)
        return evaluate(workdir)


def _with_sampler(config: Config, name: str, settings: dict[str, Any]) -> Config:
    return config.with_samplers(config.sampler_settings | {name: settings})


def is_drawn(run: Run, name: str, settings: dict[str, Any]) -> bool:
    """Whether the run has this sampler, with these settings and from the same file."""
    config, label = _with_sampler(run.config, name, settings), sampler_label(name)
    is_same_file = digests_of(config).get(label) == run.plugins.get(label)
    return config == run.config and (is_same_file or (run.first_format == 1 and label not in run.plugins))


def add_sampler(run: Run, name: str, settings: dict[str, Any], data: Source | None) -> None:
    """The run changes only once every fold has been drawn and scored. The caller holds its locks."""
    label, images = sampler_label(name), run.images()
    config = _with_sampler(run.config, name, settings)
    other_plugins = {other: digest for other, digest in run.plugins.items() if other != label}
    own_plugin = {label: digest} if (digest := digests_of(config).get(label)) else {}
    updated = replace(run, config=config, plugins=other_plugins | own_plugin)
    note_changed_plugins(updated)
    models = [kernels.build_branch(config, branch, storage.restore_graph(run, branch)) for branch in config.branches]
    check_network(config, models[0])
    staged = replace(updated, folder=run.scratch / "sampled")
    with _scratch(run), _training_images(run, images, data) as scan:
        # As in training, so that the same kernels find the same stored features.
        with onednn.for_job(sum(pixels_to_read(config, model, images) for model in models)):
            updated = with_environment(updated, models[0])
            jobs = (Job.of(updated, model, images, scan, range(config.model_count)) for model in models)
            by_branch = [sample_branch(job, name, staged) for job in jobs]
        if name not in whole_samplers(by_branch):
            raise SamplerFailed(f"The sampler {name} must draw as many samples in every fold and branch.")
        devices.wait_for_hosts()
        if devices.is_writer():
            _commit(run, updated, staged, name, by_side(config, images, by_branch))


@contextmanager
def _scratch(run: Run) -> Iterator[None]:
    """It starts empty, since what a stopped call left may be of other settings."""

    def clear() -> None:
        if devices.is_writer():
            shutil.rmtree(run.scratch, ignore_errors=True)
        devices.wait_for_hosts()

    clear()
    try:
        yield
    finally:
        clear()


@contextmanager
def _training_images(run: Run, images: Images, data: Source | None) -> Iterator[Scan | None]:
    """The run's images in its own order, found in `data` by their pixels."""
    if data is None and not run.data.synthetic:
        yield None
        return
    dataset = open_source("synthetic" if data is None else data, run.config.magnification)
    with scanned(dataset.examples, run.config.branches, run.folder) as scan:
        if np.array_equal(scan.digests, images.digests):
            yield scan
            return
    if data is None:
        yield None
        return
    by_digest = dict(zip(scan.digests, dataset.examples, strict=True))
    if absent := [path for path, digest in zip(images.paths, images.digests, strict=True) if digest not in by_digest]:
        raise UserError(
            f"--data lacks {len(absent)} of the run's images, or they have changed: {first_few(absent, 3)}."
        )
    with scanned([by_digest[digest] for digest in images.digests], run.config.branches, run.folder) as scan:
        yield scan


def _commit(run: Run, updated: Run, staged: Run, name: str, sides: Mapping[str, Logits]) -> None:
    """The config names the sampler only while its draws and logits are whole, so a kill leaves a run that opens."""
    without = run.config.without_samplers([name])
    replace(run, config=without).save_config()
    ledger.forget(run.folder, run.draws_paths(name))
    storage.remove_draws(run, name)
    for path in staged.draws_paths(name):
        path.rename(run.folder / path.relative_to(staged.folder))
    ledger.record(run.folder, run.draws_paths(name))
    for side, logits in sides.items():
        stored = run.logits(side).of_samplers(without.gate.samplers)
        run.save_logits(side, replace(stored, members=stored.members | logits.members))
    updated.save_config()
