"""Stage 2: patch features of views of images, computed once while the cache has room, and on demand beyond it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from mcua_jax import devices
from mcua_jax.config import Context
from mcua_jax.data.augment import ORIENTATIONS
from mcua_jax.data.rows import DiskRows
from mcua_jax.kernels.batching import inference_batch_size, map_folds
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import Features
from mcua_jax.models.graph import Variables
from mcua_jax.progress import one_behind, progress
from mcua_jax.training.batches import DeviceRows, padded, to_devices
from mcua_jax.training.job import FEATURES, Job, scored_images, training_images
from mcua_jax.training.storage import Backbones

Pairs = Int[np.ndarray, "row 2"]  # an image, and a view of it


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
    keys: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
) -> Features:
    """Each fold's features, `[fold, image, patch, ...]`, for one view of each image.

    The frozen part runs once, unless each fold has its own statistics in it.
    """
    frames, views, keys = devices.shard_batch((frames, views, keys), mesh)
    patches = model.cut(frames / 255, stride, views, keys)
    shares_frozen_pass = not model.has_frozen_variables(backbones.by_fold)
    shared_result = model.run_frozen(backbones.shared, patches) if shares_frozen_pass else None

    def of_fold(fold_variables: Variables) -> Features:
        x = shared_result or model.run_frozen(backbones.shared.merged(fold_variables), patches)
        return model.run_trained(fold_variables, x, len(frames))

    return map_folds(of_fold, backbones.by_fold, model)


def _extract_pairs(
    model: BranchModel, stride: int, backbone: Backbones, frames: Array, rows: Array, key: PRNGKeyArray | None
) -> Features:
    def key_of(key: PRNGKeyArray, row: Array) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(key, row[0]), row[1])

    keys = None if key is None else jax.vmap(key_of, in_axes=(None, 0))(key, rows)
    features = extract_folds(model, stride, backbone, frames, rows[:, 1], keys, devices.mesh())
    return jax.tree.map(lambda x: x[0], features)


@dataclass(frozen=True)
class Extractor:
    """One fold's backbone over the run's frames. A view's colours depend on `key`, the image and the view alone."""

    model: BranchModel
    backbone: Backbones
    frames: DeviceRows
    key: PRNGKeyArray

    def batches(self, rows: Pairs, stride: int) -> Iterator[Features]:
        size = inference_batch_size(self.model, stride)
        extract = jax.jit(_extract_pairs, static_argnames=("model", "stride"), out_shardings=devices.replicated())

        def launch(start: int) -> tuple[int, Features]:
            batch = padded(rows[start : start + size], size)
            frames = self.frames.take(batch[:, 0])
            key = self.key if (batch[:, 1] >= ORIENTATIONS).any() else None
            return start, extract(self.model, stride, self.backbone, frames, batch, key)

        for start, features in one_behind(map(launch, range(0, len(rows), size))):
            yield jax.tree.map(itemgetter(slice(len(rows) - start)), jax.device_get(features))

    def __call__(self, rows: Pairs, stride: int) -> Features:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.batches(rows, stride))


@dataclass(frozen=True)
class FeatureTable:
    """`cached` has a `DeviceRows` for each array of `Features`. `slots[image, view]` is a row of those, or -1."""

    extractor: Extractor
    cached: Features
    slots: Int[np.ndarray, "image view"]

    def read(self, rows: Pairs) -> Features:
        """On the host. Rows that the cache had no room for are computed again."""
        slots = self.slots[*rows.T]
        is_cached = slots >= 0
        features = jax.tree.map(lambda table: table.rows.take(slots[is_cached]), self.cached)
        if is_cached.all():
            return features
        computed = self.extractor(rows[~is_cached], self.extractor.model.branch.context_stride)
        places = np.concatenate([np.flatnonzero(is_cached), np.flatnonzero(~is_cached)])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[np.argsort(places)], features, computed)

    def take(self, rows: Pairs) -> Features:
        """The same on the devices."""
        slots = self.slots[*rows.T]
        if (slots < 0).any():
            return devices.replicate(self.read(rows))
        return jax.tree.map(lambda table: table.take(slots), self.cached)


@contextmanager
def extract_features(job: Job, backbones: Backbones, folds: Sequence[int]) -> Iterator[FeatureTable]:
    """The features that these folds train on and are scored on. They must all have the same backbone."""
    config, model = job.config, job.model
    first = folds[0]
    backbone = Backbones(
        shared=to_devices(backbones.shared, model.dtype),
        by_fold=devices.replicate(jax.tree.map(lambda x: x[first : first + 1], backbones.by_fold)),
    )
    extractor = Extractor(model, backbone, job.frames, job.key_for(FEATURES))
    wanted = [pairs(training_images(job.images, fold), training_views(config.context)) for fold in folds]
    wanted += [pairs(scored_images(job.images, fold), np.arange(config.test_views)) for fold in folds]
    # View by view, so that the plain views need no recolouring.
    rows = np.unique(np.concatenate(wanted)[:, ::-1], axis=0)[:, ::-1]
    slots = np.full((len(job.images.labels), rows[:, 1].max() + 1), -1)

    folder = job.run.scratch / job.name / f"fold{first}"
    with _files(model, folder, "r+b") as files:
        row_bytes = sum(file.row_bytes for file in jax.tree.leaves(files))
        rows = rows[: int(config.cache_gb * 1e9 / row_bytes)]
        _fill(files, extractor, rows)
    slots[*rows.T] = np.arange(len(rows))
    # A network file system shows other hosts the rows only if they open the file after the writer has closed it.
    devices.wait_for_hosts()
    with _files(model, folder, "rb") as files:
        yield FeatureTable(extractor, jax.tree.map(DeviceRows, files), slots)


@contextmanager
def _files(model: BranchModel, folder: Path, mode: str) -> Iterator[Features]:
    """A `DiskRows` for each array of `Features` that is kept."""
    spec = model.feature_spec
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:

        def table(name: str, size: int) -> Any:
            path = folder / f"{name}.{model.dtype}"
            path.touch()
            return DiskRows(stack.enter_context(path.open(mode)), (spec.patches, size), model.dtype)

        planes = table("planes", spec.pixels) if model.keeps_planes else None
        yield Features(table("pooled", spec.features), planes)


def _fill(files: Features, extractor: Extractor, rows: Pairs) -> None:
    """Writes the features of `rows`, from the first batch that a stopped run left unfinished."""
    branch = extractor.model.branch
    size = inference_batch_size(extractor.model, branch.context_stride)
    done = min(len(file) for file in jax.tree.leaves(files)) // size
    devices.wait_for_hosts()
    batches = extractor.batches(rows[done * size :], branch.context_stride)
    batches = iter(progress(batches, f"{branch.name}/features", math.ceil(len(rows) / size), done))
    for number, features in enumerate(batches, done):
        if devices.is_writer():
            for file, array in zip(jax.tree.leaves(files), jax.tree.leaves(features), strict=True):
                file.write(number * size, array)
