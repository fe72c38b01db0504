"""What every stage of a branch's training reads."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.config import Branch, Config
from mcua_jax.data.bag_rows import BagRows
from mcua_jax.data.folds import TEST
from mcua_jax.data.scan import Scan, framing
from mcua_jax.models.branch import BranchModel
from mcua_jax.run import Images, Run
from mcua_jax.training.batches import DeviceRows

FINETUNING, FEATURES, MEMBERS = range(3)  # what a key is for


@dataclass(frozen=True)
class Job:
    """These folds of one branch of a run.

    `frames` are the images at the branch's scale, or its bags. Without them, only stored features can be had.
    """

    run: Run
    model: BranchModel
    images: Images
    frames: DeviceRows | BagRows | None
    folds: Sequence[int]

    @classmethod
    def of(cls, run: Run, model: BranchModel, images: Images, scan: Scan | None, folds: Sequence[int]) -> "Job":
        rows = None if scan is None else scan.frames[framing(model.branch)]
        return cls(run, model, images, rows if rows is None or isinstance(rows, BagRows) else DeviceRows(rows), folds)

    @property
    def name(self) -> str:
        return self.model.branch.name

    @property
    def config(self) -> Config:
        return self.run.config

    @property
    def has_every_fold(self) -> bool:
        return len(self.folds) == self.config.model_count

    def key_for(self, stage: int, *purpose: int) -> PRNGKeyArray:
        seed = self.config.context_seed if stage == MEMBERS else self.config.seed
        _, key = branch_keys(self.config, self.model.branch, seed)
        for number in (stage, *purpose):
            key = jax.random.fold_in(key, number)
        return key

    def scratch(self, part: str) -> Path:
        return self.run.scratch / self.name / part

    def discard(self, part: str) -> None:
        """Removes work in progress that no later stage reads."""
        if devices.is_writer():
            shutil.rmtree(self.scratch(part), ignore_errors=True)


def branch_keys(config: Config, branch: Branch, seed: int) -> PRNGKeyArray:
    """One for the backbone's first weights, and one for training."""
    keys = jax.random.split(jax.random.key(seed), (len(config.branches), 2))
    return keys[config.branches.index(branch)]


def training_images(images: Images, fold: int) -> Int[np.ndarray, " image"]:
    return np.flatnonzero(~np.isin(images.folds, (fold, TEST)))


def scored_images(images: Images, fold: int) -> Int[np.ndarray, " image"]:
    """A fold's held-out images, and those of a given split's test side.

    The final model may have neither. It then scores one training image, so that its samplers are still checked.
    """
    rows = np.flatnonzero(np.isin(images.folds, (fold, TEST)))
    return rows if len(rows) else np.zeros(1, int)
