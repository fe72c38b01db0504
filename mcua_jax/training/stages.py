"""Training a branch: fine-tune, extract features, fit members, draw from the posterior, score.

Each stage stores what it has finished, and a resumed run finds it again. Any other run finds the first two.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import flax
import jax
import numpy as np

from mcua_jax import devices, kernels
from mcua_jax.config import Config
from mcua_jax.data.folds import TEST
from mcua_jax.errors import SamplerFailed
from mcua_jax.files import write_text
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.graph import Variables
from mcua_jax.plugins import sampler_version
from mcua_jax.progress import log
from mcua_jax.run import (
    CROSS_VALIDATION,
    MEMBER_AXIS,
    MODEL_AXIS,
    TEST_SIDE,
    Images,
    Logits,
    Run,
    read_arrays,
    write_arrays,
)
from mcua_jax.training import storage
from mcua_jax.training.backbones import finetune
from mcua_jax.training.checks import check_logits
from mcua_jax.training.extraction import training_views
from mcua_jax.training.finetune import finetuning_settings
from mcua_jax.training.job import Job, scored_images
from mcua_jax.training.members import fit_members
from mcua_jax.training.posterior import draw_from_posterior
from mcua_jax.training.scoring import score
from mcua_jax.training.storage import FoldMembers
from mcua_jax.training.training_set import TrainingSet, training_sets


def train_branch(job: Job, initial: Variables, failures: dict[str, str]) -> list[Logits]:
    """Each of the job's folds' logits for its `scored_images`.

    Any sampler but the deciding one may fail. It is then entered in `failures`, with the cause, and left out.
    """
    deciding, *others = job.config.gate.samplers
    backbones = finetune(job, initial)
    _forget_changed_samplers(job)
    unfinished = [fold for fold in job.folds if not fold_logits_file(job.run, job.name, fold).exists()]
    for data in training_sets(job, backbones, unfinished, votes=True):
        log.info(f"{job.name}: members of {job.config.model_name(data.fold)}")
        members = fit_members(data, backbones.head(job.folds.index(data.fold)))
        logits = _draw_and_score(data, members, deciding, job.run, votes=True)
        for sampler in (name for name in others if name not in failures):
            try:
                logits.members.update(_draw_and_score(data, members, sampler, job.run).members)
            except SamplerFailed as error:
                log.warning(f"{error}\nThe run goes on without it.")
                failures[sampler] = str(error)
        if devices.is_writer():
            write_arrays(fold_logits_file(job.run, job.name, data.fold), logits.flat())
        devices.wait_for_hosts()
    return [Logits.unflatten(read_arrays(fold_logits_file(job.run, job.name, fold))) for fold in job.folds]


def sample_branch(job: Job, sampler: str, into: Run) -> list[Logits]:
    """The last two stages again, for one more sampler of a trained branch."""
    backbones = storage.restore_backbones(job.run, job.model)
    by_fold = []
    for data in training_sets(job, backbones, job.folds, votes=False):
        log.info(f"{job.name}: {sampler} for {job.config.model_name(data.fold)}")
        members = storage.restore_members(job.run, job.model, data.fold, samplers=())
        by_fold.append(_draw_and_score(data, members, sampler, into))
    return by_fold


def _forget_changed_samplers(job: Job) -> None:
    """A fold notes which version of each sampler it draws, since another job or a later call may bring another."""
    for fold, sampler in itertools.product(job.folds, job.config.gate.samplers) if devices.is_writer() else ():
        note, version = job.run.scratch / f"{job.name}-fold{fold}-{sampler}.txt", sampler_version(job.config, sampler)
        if note.exists() and note.read_text() != version:
            fold_logits_file(job.run, job.name, fold).unlink(missing_ok=True)
            storage.remove_draws(job.run, sampler, job.name, fold)
        write_text(note, version)
    devices.wait_for_hosts()


def _draw_and_score(data: TrainingSet, members: FoldMembers, sampler: str, into: Run, votes: bool = False) -> Logits:
    job = data.job
    try:
        sampled = draw_from_posterior(data, members, sampler, into)
        counts = {len(array) for draws in sampled.draws for array in jax.tree.leaves(draws)}
        if len(counts) > 1:
            raise SamplerFailed(f"The sampler {sampler} drew {sorted(counts)} samples. Draw as many for every network.")
        logits = score(data, sampled, votes)
        check_logits(sampler, logits.members[sampler], job.config.gate)
    except SamplerFailed:
        # So that it is drawn afresh once it has been mended.
        storage.remove_draws(into, sampler, job.name, data.fold)
        raise
    return logits


def whole_samplers(by_branch: Sequence[Sequence[Logits]]) -> list[str]:
    """Those that gave equally many samples in every branch and fold."""
    parts = [logits.members for by_fold in by_branch for logits in by_fold]
    counts = {name: {part[name].shape[-2] if name in part else 0 for part in parts} for name in parts[0]}
    return [name for name, found in counts.items() if len(found) == 1]


def by_side(config: Config, images: Images, by_branch: Sequence[Sequence[Logits]]) -> dict[str, Logits]:
    """Each branch's logits for each fold, joined as a run keeps them. The held-out side, which ends a run, is last."""
    by_model = [Logits.join(parts, MEMBER_AXIS) for parts in zip(*by_branch, strict=True)]
    rows_by_model = [scored_images(images, number) for number in range(config.model_count)]
    sides = {}
    if (images.folds == TEST).any():
        parts = [by_model[number][images.folds[rows_by_model[number]] == TEST] for number in config.deciding_models]
        sides[TEST_SIDE] = Logits.join(parts, MODEL_AXIS)
    rows = np.concatenate(rows_by_model[: config.folds])
    held_out = np.flatnonzero(images.folds[rows] != TEST)
    in_image_order = held_out[np.argsort(rows[held_out])]
    return sides | {CROSS_VALIDATION: Logits.join(by_model[: config.folds])[in_image_order]}


def pixels_to_read(config: Config, model: BranchModel, images: Images) -> int:
    """Roughly how many pixels the branch's backbones read in the whole of training."""
    views = len(training_views(config.context))
    patches = len(images.labels) * views * model.feature_spec.patches
    if not model.backbone.module.is_frozen:
        settings = finetuning_settings(config, model, images.folds)
        patches = config.model_count * (patches + (settings.steps or 0) * settings.batch_size)
    return patches * model.branch.patch**2


def with_environment(run: Run, model: BranchModel) -> Run:
    """Records what is computing it here and now."""
    environment = {
        "precision": model.dtype.name,
        "kernel_path": kernels.kernel_path(run.config.kernels, model.dtype),
        "devices": devices.describe(),
        "jax": jax.__version__,
        "flax": flax.__version__,
    }
    return run if environment in run.environments else replace(run, environments=(*run.environments, environment))


def fold_logits_file(run: Run, branch: str, fold: int) -> Path:
    """Where a finished fold's logits wait for the other folds."""
    return run.scratch / f"{branch}-fold{fold}.npz"
