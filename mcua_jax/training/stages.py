"""Training a branch: fine-tune, extract features, fit members, draw from the posterior, score.

Each stage stores what it has finished, and a resumed run finds it again.
"""

from pathlib import Path

from mcua_jax import devices
from mcua_jax.config import Config
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.graph import Variables
from mcua_jax.progress import log
from mcua_jax.run import Images, Logits, read_arrays, write_arrays
from mcua_jax.training.features import extract_features, training_views
from mcua_jax.training.finetune import finetune, finetuning_settings
from mcua_jax.training.job import Job
from mcua_jax.training.members import TrainingSet, fit_members
from mcua_jax.training.posterior import draw_from_posterior
from mcua_jax.training.scoring import score


def train_branch(job: Job, initial: Variables) -> list[Logits]:
    """Each fold's logits for its `scored_images`."""
    all_folds = range(job.config.folds)
    backbones = finetune(job, initial)
    # A frozen backbone has the same features in every fold, so one table serves them all.
    groups = [list(all_folds)] if job.model.backbone.module.is_frozen else [[fold] for fold in all_folds]
    for folds in groups:
        unfinished = [fold for fold in folds if not _logits_file(job, fold).exists()]
        if not unfinished:
            continue
        with extract_features(job, backbones, folds) as table:
            for fold in unfinished:
                log.info(f"{job.name}: members of fold {fold + 1} of {job.config.folds}")
                data = TrainingSet(job, table, fold)
                fitted = fit_members(data, backbones.head(fold))
                sampled = draw_from_posterior(data, fitted)
                logits = score(job, table, fold, sampled)
                if devices.is_writer():
                    write_arrays(_logits_file(job, fold), logits.flat())
                devices.wait_for_hosts()
        for fold in folds:
            job.discard(f"fold{fold}")
    job.discard()
    return [Logits.unflatten(read_arrays(_logits_file(job, fold))) for fold in all_folds]


def pixels_to_read(config: Config, model: BranchModel, images: Images) -> int:
    """Roughly how many pixels the branch's backbones read in the whole of training."""
    views = len(training_views(config.context))
    patches = len(images.labels) * views * model.feature_spec.patches
    if not model.backbone.module.is_frozen:
        settings = finetuning_settings(config, model, images.folds)
        patches = config.folds * (patches + (settings.steps or 0) * settings.batch_size)
    return patches * model.branch.patch**2


def _logits_file(job: Job, fold: int) -> Path:
    return job.run.scratch / f"{job.name}-fold{fold}.npz"
