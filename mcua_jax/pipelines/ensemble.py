"""Some of a finished run's models, restored from their checkpoints: frames in, logits out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8

from mcua_jax import devices, kernels
from mcua_jax.config import Branch
from mcua_jax.data.scan import Framing, framing
from mcua_jax.kernels import onednn
from mcua_jax.kernels.batching import inference_batch_size
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import Features
from mcua_jax.plugins import note_changed_plugins
from mcua_jax.run import MEMBER_AXIS, MODEL_AXIS, Logits, Run
from mcua_jax.training import storage
from mcua_jax.training.bag_table import bag_features
from mcua_jax.training.batches import padded, to_devices
from mcua_jax.training.extraction import extract_folds
from mcua_jax.training.scoring import score_batch
from mcua_jax.training.storage import Backbones, FoldMembers

FrameBatch = UInt8[np.ndarray, "image height width 3"]  # for a run on feature files, an array of `Bag`s
_MEMORY_REMEDY = "Free the device, or set JAX_PLATFORMS=cpu"
# The kernels are chosen as if for this many images. The real count would make a result depend on its companions.
_USUAL_JOB_IMAGES = 20


@dataclass(frozen=True)
class TrainedBranch:
    """One branch of some fold models, on the devices."""

    model: BranchModel
    backbones: Backbones
    folds: list[FoldMembers]

    @classmethod
    def load(cls, run: Run, branch: Branch, samplers: Sequence[str], folds: Sequence[int]) -> "TrainedBranch":
        model = kernels.build_branch(run.config, branch, storage.restore_graph(run, branch))
        shared, by_fold = storage.restore_backbones(run, model).only(folds)
        backbones = Backbones(to_devices(shared, model.dtype), devices.replicate(by_fold))
        members = [storage.restore_members(run, model, fold, samplers) for fold in folds]
        return cls(model, backbones, devices.replicate(members))

    def features(self, frames: FrameBatch, views: int, stride: int) -> list[Features]:
        """Each fold's, with the images listed view by view."""
        replicated = devices.replicated()
        extract = jax.jit(extract_folds, static_argnames=("model", "stride", "mesh"), out_shardings=replicated)
        on_devices = devices.replicate(frames)
        by_view = [
            extract(self.model, stride, self.backbones, on_devices, np.full(len(frames), view), mesh=devices.mesh())
            for view in range(views)
        ]
        return jax.jit(_by_fold, out_shardings=replicated)(by_view)

    def score(self, frames: FrameBatch, views: int, votes: bool = False, means: bool = False) -> list[Logits]:
        """Each fold's logits, which the device may still be computing.

        `votes` adds the patch logits, and `means` the mean features of each image's plain view.
        """
        branch = self.model.branch
        if branch.reads_bags:
            features, voting_features = ([part] * len(self.folds) for part in bag_features(*frames))
        else:
            features = voting_features = self.features(frames, views, branch.context_stride)
        if votes and branch.vote_stride != branch.context_stride:
            voting_features = self.features(frames, views, branch.vote_stride)
        return self.score_features(features, views, voting_features if votes else None, means)

    def score_features(
        self, features: Sequence[Features], views: int, voting_features: Sequence[Features] | None, means: bool
    ) -> list[Logits]:
        """The same from each fold's features."""
        by_fold = []
        for fold, members in enumerate(self.folds):
            voting = None if voting_features is None else voting_features[fold]
            logits = score_batch(self.model, members, views, features[fold], voting)
            if means:
                by_view = features[fold].mean()
                logits.features[self.model.branch.name] = by_view[: len(by_view) // views, None]
            by_fold.append(logits)
        return by_fold

    @property
    def pixels_per_view(self) -> int:
        """How many pixels the folds' backbones read for one view of one image."""
        model = self.model
        passes = 1 if model.backbone.module.is_frozen else len(self.folds)
        return passes * model.feature_spec.patches * model.branch.patch**2


def usual_kernels(pixels_per_image: int) -> AbstractContextManager[None]:
    return onednn.for_job(_USUAL_JOB_IMAGES * pixels_per_image)


def _by_fold(by_view: list[Features]) -> list[Features]:
    joined = jax.tree.map(lambda *views: jnp.concatenate(views, axis=1), *by_view)
    return [jax.tree.map(itemgetter(fold), joined) for fold in range(len(joined.pooled))]


@dataclass(frozen=True)
class Ensemble:
    """`folds` are the numbers of its models, in the order of their logits."""

    run: Run
    folds: list[int]
    branches: list[TrainedBranch]

    @classmethod
    @devices.out_of_memory_remedy(_MEMORY_REMEDY)
    def load(cls, run: Run, samplers: Sequence[str], folds: Sequence[int]) -> "Ensemble":
        note_changed_plugins(run)
        return cls(
            run, list(folds), [TrainedBranch.load(run, branch, samplers, folds) for branch in run.config.branches]
        )

    @property
    def batch_size(self) -> int:
        """Every call is padded to this many images, so that an image's result never depends on the others."""
        if self.run.config.reads_bags:
            return 1
        models = (branch.model for branch in self.branches)
        return min(inference_batch_size(model, model.branch.context_stride, len(self.folds)) for model in models)

    @property
    def bag_width(self) -> int:
        """How many features each patch of a feature file must have."""
        return self.branches[0].model.feature_spec.features

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside it, the models take the kernels that they always predict with."""
        pixels = self.run.config.test_views * sum(branch.pixels_per_view for branch in self.branches)
        with usual_kernels(pixels), devices.out_of_memory_remedy(_MEMORY_REMEDY):
            yield

    def start(
        self, frames: Mapping[Framing, FrameBatch], votes: bool = False, means: bool = False
    ) -> Callable[[], Logits]:
        """Sets the device to work on any number of images. The result waits for every fold model's logits."""
        count = len(next(iter(frames.values())))
        size = self.batch_size

        def score(branch: TrainedBranch, first: int) -> list[Logits]:
            batch = frames[framing(branch.model.branch)][first : first + size]
            return branch.score(padded(batch, size), self.run.config.test_views, votes, means)

        with self.running():
            started = [[score(branch, first) for branch in self.branches] for first in range(0, count, size)]

        @devices.out_of_memory_remedy(_MEMORY_REMEDY)
        def wait() -> Logits:
            batches = []
            for by_branch in started:
                branches = [Logits.join(by_fold, MODEL_AXIS) for by_fold in by_branch]
                batches.append(Logits.join(branches, MEMBER_AXIS))
            return Logits.join(batches)[:count]

        return wait
