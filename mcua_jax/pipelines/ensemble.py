"""A finished run's fold models, restored from their checkpoints."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from mcua_jax import devices
from mcua_jax.data.scan import Framing, framing
from mcua_jax.models.backbone import build_backbone
from mcua_jax.models.branch import BranchModel, extract
from mcua_jax.models.net import Weights
from mcua_jax.run import Logits, Run, reading
from mcua_jax.training import checkpoints
from mcua_jax.training.features import padded
from mcua_jax.training.scoring import FoldWeights, Values, score_fold

FrameBatch = UInt8[np.ndarray, "image height width 3"]
_MEMORY_REMEDY = "Free the device, or set JAX_PLATFORMS=cpu"


@dataclass(frozen=True)
class TrainedBranch:
    """`own` has the folds' backbone weights along a leading axis."""

    model: BranchModel
    shared: Weights
    own: Weights
    folds: list[FoldWeights]

    def values(self, frames: FrameBatch, views: int, stride: int) -> list[Values]:
        """What `extract` gives for each fold, with the views along the first axis."""
        run_view = devices.jit(extract, 2)
        on_device = devices.replicate(frames)
        by_view = [
            run_view(self.model, stride, self.shared, self.own, on_device, np.full(len(frames), v))
            for v in range(views)
        ]
        return devices.jit(_by_fold)(by_view)

    def score(self, frames: FrameBatch, views: int, samplers: Sequence[str], votes: bool = False) -> list[Logits]:
        """Each fold's logits, which the device may still be computing."""
        branch = self.model.branch
        values = voting = self.values(frames, views, branch.context_stride)
        if votes and branch.vote_stride != branch.context_stride:
            voting = self.values(frames, views, branch.vote_stride)
        return [
            score_fold(self.model, weights, samplers, values[fold], voting[fold] if votes else None)
            for fold, weights in enumerate(self.folds)
        ]


def _by_fold(by_view: list[Float[Array, "fold image patch value"]]) -> list[Values]:
    return list(jnp.stack(by_view, 1))


@dataclass(frozen=True)
class Ensemble:
    run: Run
    branches: list[TrainedBranch]

    @classmethod
    @devices.out_of_memory_remedy(_MEMORY_REMEDY)
    def load(cls, run: Run) -> "Ensemble":
        devices.configure()
        branches = []
        for branch in run.config.branches:
            with reading(file := run.checkpoint(branch.name, "backbone.json")):
                backbone = build_backbone(branch, json.loads(file.read_bytes()), len(run.classes))
            model = BranchModel.of(run.config, branch, backbone, len(run.classes))
            stored = checkpoints.load(run.checkpoint(branch.name, "backbone"))
            folds = [FoldWeights.load(run, model, fold) for fold in range(run.config.folds)]
            branches.append(
                TrainedBranch(model, model.for_device(stored["shared"]), devices.replicate(stored["folds"]), folds)
            )
        return cls(run, branches)

    @property
    def batch_size(self) -> int:
        """Every call is padded to this many images, so that an image's result never depends on the others."""
        folds = self.run.config.folds
        return min(branch.model.batch_size(branch.model.branch.context_stride, folds) for branch in self.branches)

    @devices.out_of_memory_remedy(_MEMORY_REMEDY)
    def start(
        self, frames: Mapping[Framing, FrameBatch], samplers: Sequence[str], votes: bool = False
    ) -> Callable[[], Logits]:
        """Sets the device to work on any number of images. The result waits for every fold model's logits."""
        count, size, views = len(next(iter(frames.values()))), self.batch_size, self.run.config.test_views

        def score(branch: TrainedBranch, first: int) -> list[Logits]:
            batch = frames[framing(branch.model.branch)][first : first + size]
            return branch.score(padded(batch, size), views, samplers, votes)

        started = [[score(branch, first) for branch in self.branches] for first in range(0, count, size)]

        @devices.out_of_memory_remedy(_MEMORY_REMEDY)
        def wait() -> Logits:
            return Logits.join([Logits.join([Logits.join(folds, 1) for folds in batch], 2) for batch in started])[
                :count
            ]

        return wait
