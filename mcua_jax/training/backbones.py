"""Stage 1: each fold's backbone, from the run's checkpoints, from the store, or else by fine-tuning."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from mcua_jax import devices
from mcua_jax.models.backbone import RANDOM
from mcua_jax.models.graph import Variables
from mcua_jax.progress import log
from mcua_jax.store import Entry
from mcua_jax.training import checkpoints, storage
from mcua_jax.training.batches import DeviceRows
from mcua_jax.training.finetune import finetuning_settings, for_each_fold, plan_finetuning
from mcua_jax.training.job import FINETUNING, Job
from mcua_jax.training.keys import key_of, uses_store
from mcua_jax.training.loop import Plan, Task, optimise
from mcua_jax.training.storage import Backbones


def finetune(job: Job, initial: Variables) -> Backbones:
    """The backbones of the job's folds, trained from `initial`. The run keeps them once it has every fold's."""
    config, model, backbone = job.config, job.model, job.model.backbone.module
    if storage.backbone_path(job.run, job.name).exists():
        return storage.restore_backbones(job.run, model).only(job.folds)
    shared, per_fold = model.backbone.split(initial, backbone.shared_by_folds(config.finetune.frozen_norm))
    by_fold = for_each_fold(per_fold, len(job.folds)) if backbone.is_frozen else _finetuned(job, shared, per_fold)
    backbones = jax.device_get(Backbones(shared, by_fold))
    if job.has_every_fold:
        storage.save_backbones(job.run, job.name, backbones)
        for part in ("finetune", *(f"backbone{fold}" for fold in job.folds)):
            job.discard(part)
    return backbones


def _finetuned(job: Job, shared: Variables, initial: Variables) -> Variables:
    """Each fold's own variables, stacked. Only the folds that nothing has trained yet are trained, all at once."""
    assert isinstance(job.frames, DeviceRows)
    data = job.frames, job.images.labels, job.images.folds
    plan_for = partial(plan_finetuning, job.config, job.model, shared, initial, *data, job.key_for(FINETUNING))
    paths = {fold: job.scratch(f"backbone{fold}") for fold in job.folds}
    names = checkpoints.names_in(initial)
    found = {fold: jax.tree.map(checkpoints.load(path).get, names) for fold, path in paths.items() if path.exists()}
    entries = _entries(job, shared, plan_for) if len(found) < len(job.folds) else {}
    for fold in sorted(paths.keys() - found.keys()):
        if (stored := _read(entries.get(fold), initial)) is not None:
            log.info(f"{job.name}: the backbone of {job.config.model_name(fold)} comes from the cache")
            found[fold] = stored

    if missing := [fold for fold in job.folds if fold not in found]:
        part = "finetune" if len(missing) == job.config.model_count else "-".join(map(str, ["finetune", *missing]))
        trained = jax.device_get(optimise(_task(job, part, missing), plan_for(missing)).variables)
        for index, fold in enumerate(missing):
            found[fold] = jax.tree.map(itemgetter(index), trained)
            if fold in entries:
                entries[fold].add(checkpoints.by_name(found[fold]))
    for fold, path in paths.items():
        if not job.has_every_fold and not path.exists():
            checkpoints.save(path, checkpoints.by_name(found[fold]))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *(found[fold] for fold in job.folds))


def _task(job: Job, part: str, folds: Sequence[int]) -> Task:
    branch = job.model.branch
    task = Task(job.run, f"{job.name}/{part}", "finetune", branch.architecture, folds)
    if branch.weights == RANDOM and job.model.backbone.module.frozen_blocks and task.is_of_format_1():
        # Its frozen blocks were never stored, and the same seed now draws others.
        job.discard(part)
        devices.wait_for_hosts()
    return task


def _entries(job: Job, shared: Variables, plan_for: Callable[[Sequence[int]], Plan]) -> dict[int, Entry]:
    """A fold has the same key whether it trains alone or with the others."""
    config, branch, images = job.config, job.model.branch, job.images
    # A run of format 1 may resume from weights that no key describes.
    if job.run.first_format == 1 or not any(devices.any_host(uses_store())):
        return {}
    schedule = repr((finetuning_settings(config, job.model, images.folds), config.balance_classes))
    framing = repr((branch.keep_aspect, job.model.origins(branch.train_stride).tolist()))
    data = images.digests, images.labels, images.folds
    seed = jax.random.key_data(job.key_for(FINETUNING))
    plan = plan_for(range(config.folds))
    first_state = jax.tree.map(itemgetter(0), plan.state)
    key = key_of(plan.program(), shared, first_state, schedule, framing, data, seed)
    # Every host makes the key, since that gathers a batch on all their devices.
    if not devices.is_writer():
        return {}
    description = f"{branch.architecture} ({branch.weights}) fine-tuned on {job.run.data.name}"
    return {fold: Entry(f"{key}-{fold}", f"{description}, {config.model_name(fold)}") for fold in job.folds}


def _read(entry: Entry | None, like: Variables) -> Variables | None:
    """What the first host finds, on every host."""
    arrays = next(filter(None, map(entry.read, entry.files())), None) if entry else None
    (is_found,) = devices.any_host(arrays is not None)
    if not is_found:
        return None
    variables = jax.tree.map(arrays.get, checkpoints.names_in(like)) if arrays else like
    return jax.tree.map(devices.from_writer, variables)
