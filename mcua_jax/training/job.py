"""What every stage of a branch's training reads."""

import shutil
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.config import Config
from mcua_jax.data.folds import TEST
from mcua_jax.models.branch import BranchModel
from mcua_jax.run import Images, Run
from mcua_jax.training.batches import DeviceRows

FINETUNING, FEATURES, MEMBERS = range(3)  # what a key is for


@dataclass(frozen=True)
class Job:
    """One branch of one run. `frames` are the images at the branch's scale."""

    run: Run
    model: BranchModel
    images: Images
    frames: DeviceRows
    key: PRNGKeyArray

    @property
    def name(self) -> str:
        return self.model.branch.name

    @property
    def config(self) -> Config:
        return self.run.config

    def key_for(self, *purpose: int) -> PRNGKeyArray:
        key = self.key
        for number in purpose:
            key = jax.random.fold_in(key, number)
        return key

    def discard(self, part: str = "") -> None:
        """Removes work in progress that no later stage reads."""
        if devices.is_writer():
            shutil.rmtree(self.run.scratch / self.name / part, ignore_errors=True)


def training_images(images: Images, fold: int) -> Int[np.ndarray, " image"]:
    return np.flatnonzero(~np.isin(images.folds, (fold, TEST)))


def scored_images(images: Images, fold: int) -> Int[np.ndarray, " image"]:
    """A fold's held-out images, and those of a given split's test side."""
    return np.flatnonzero(np.isin(images.folds, (fold, TEST)))
