"""Running a backbone over views of images, for the features of their patches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray, UInt8, UInt32

from mcua_jax import devices
from mcua_jax.config import Context
from mcua_jax.data.augment import ORIENTATIONS
from mcua_jax.errors import UserError
from mcua_jax.kernels.batching import inference_batch_size, map_folds
from mcua_jax.models.branch import BranchModel, PatchGrid
from mcua_jax.models.context import Features
from mcua_jax.models.graph import Variables, partition
from mcua_jax.progress import one_behind
from mcua_jax.training.batches import DeviceRows, padded, to_devices
from mcua_jax.training.keys import key_of
from mcua_jax.training.storage import Backbones

Pairs = Int[np.ndarray, "row 2"]  # an image, and a view of it


class ImagesNeeded(UserError):
    def __init__(self) -> None:
        super().__init__("The cache does not hold this run's features. Pass the data that it was trained on as --data.")


def pairs(images: Int[np.ndarray, " image"], views: Int[np.ndarray, " view"]) -> Pairs:
    """Every view of every image, view by view."""
    return np.stack([np.tile(images, len(views)), np.repeat(views, len(images))], axis=1)


def training_views(context: Context) -> Int[np.ndarray, " view"]:
    return np.concatenate([np.arange(context.clean_views), ORIENTATIONS + np.arange(context.augmented_views)])


def extract_folds(
    model: BranchModel,
    stride: int,
    backbones: Backbones,
    frames: UInt8[Array, "image height width 3"],
    views: Int[Array, " image"],
    mesh: Mesh | None = None,
) -> Features:
    """Each fold's features, `[fold, image, patch, ...]`, for one view of each image."""
    frames, views = devices.shard_batch((frames, views), mesh)
    return _run_folds(model, backbones, model.cut(frames / 255, stride, views))


def _run_folds(model: BranchModel, backbones: Backbones, patches: PatchGrid) -> Features:
    """The frozen part runs once, unless each fold has its own statistics in it."""
    shares_frozen_pass = not model.has_frozen_variables(backbones.by_fold)
    shared_result = model.run_frozen(backbones.shared, patches) if shares_frozen_pass else None

    def of_fold(fold_variables: Variables) -> Features:
        x = shared_result or model.run_frozen(backbones.shared.merged(fold_variables), patches)
        return model.run_trained(fold_variables, x, len(patches))

    return map_folds(of_fold, backbones.by_fold, model)


def _run_one_fold(model: BranchModel, backbone: Backbones, patches: PatchGrid) -> Features:
    return jax.tree.map(lambda x: x[0], _run_folds(model, backbone, patches))


def _cut_views(
    model: BranchModel,
    stride: int,
    frames: UInt8[Array, "image height width 3"],
    views: Int[Array, " image"],
    seeds: UInt32[Array, " image"],
    key: PRNGKeyArray | None,
) -> PatchGrid:
    def key_for(key: PRNGKeyArray, seed: Array, view: Array) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(key, seed), view)

    keys = None if key is None else jax.vmap(key_for, in_axes=(None, 0, 0))(key, seeds, views)
    frames, views, keys = devices.shard_batch((frames, views, keys), devices.mesh())
    return model.cut(frames / 255, stride, views, keys)


def image_seeds(digests: np.ndarray) -> UInt32[np.ndarray, " image"]:
    """From its content and not its place, so that an image is augmented alike in any data set."""
    return np.array([int(digest[:8], 16) for digest in digests], np.uint32)


@dataclass(frozen=True)
class Extractor:
    """One fold's backbone, on one grid of patches. A view's colours depend on `key`, the pixels and the view alone."""

    model: BranchModel
    stride: int
    backbone: Backbones
    frames: DeviceRows | None
    digests: np.ndarray
    key: PRNGKeyArray

    @cached_property
    def batch_size(self) -> int:
        return inference_batch_size(self.model, self.stride)

    @cached_property
    def _on_devices(self) -> Backbones:
        return Backbones(to_devices(self.backbone.shared, self.model.dtype), devices.replicate(self.backbone.by_fold))

    @cached_property
    def _cut(self) -> Any:
        """A program of its own, so that plain and recoloured views share the backbone's, which is slow to compile."""
        return jax.jit(_cut_views, static_argnames=("model", "stride"), out_shardings=devices.divided())

    @cached_property
    def _run(self) -> Any:
        return jax.jit(_run_one_fold, static_argnames="model", out_shardings=devices.replicated())

    def _to_cut(self, frames: Any, batch: Pairs) -> tuple:
        images, views = batch.T
        key = self.key if (views >= ORIENTATIONS).any() else None
        return self.model, self.stride, frames, views, image_seeds(self.digests[images]), key

    def batches(self, rows: Pairs) -> Iterator[Features]:
        size = self.batch_size

        def launch(start: int) -> tuple[int, Features]:
            if self.frames is None:
                raise ImagesNeeded
            batch = padded(rows[start : start + size], size)
            patches = self._cut(*self._to_cut(self.frames.take(batch[:, 0]), batch))
            return start, self._run(self.model, self._on_devices, patches)

        for start, features in one_behind(map(launch, range(0, len(rows), size))):
            yield jax.tree.map(itemgetter(slice(len(rows) - start)), jax.device_get(features))

    def __call__(self, rows: Pairs) -> Features:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.batches(rows))

    def store_key(self, recoloured: bool) -> str:
        """Of all that a row's features depend on, apart from its image and its view."""
        branch = self.model.branch
        shape = self.batch_size, *branch.frame[::-1], 3
        frames = jax.ShapeDtypeStruct(shape, np.uint8, sharding=devices.replicated())
        batch = np.tile([0, ORIENTATIONS * recoloured], (self.batch_size, 1))
        cut = self._cut.lower(*self._to_cut(frames, batch))
        patches = jax.ShapeDtypeStruct(cut.out_info.shape, cut.out_info.dtype, sharding=devices.divided())
        program = cut.as_text() + self._run.lower(self.model, self._on_devices, patches).as_text()
        seed = jax.random.key_data(self.key) if recoloured else 0
        return key_of(program, self._weights_key, branch.keep_aspect, seed)

    @cached_property
    def _weights_key(self) -> str:
        """Without the patch head, which follows the seed and the classes and has no part in the features."""
        shared, (params, batch_stats) = self.backbone
        _, blocks = partition(params, lambda path: path[0] == "head")
        return key_of("", shared, blocks, batch_stats)
