"""Patch features of views of images: computed once while the cache has room, and on demand beyond it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.data.augment import ORIENTATIONS
from mcua_jax.data.rows import DiskRows
from mcua_jax.models.branch import BranchModel, Frames, extract
from mcua_jax.models.net import Weights
from mcua_jax.progress import one_behind, progress
from mcua_jax.training.batches import DeviceRows

Pairs = Int[np.ndarray, "row 2"]  # image, view


def pairs(images: Int[np.ndarray, " image"], views: Int[np.ndarray, " view"]) -> Pairs:
    """Every view of every image, view by view."""
    return np.stack([np.tile(images, len(views)), np.repeat(views, len(images))], 1)


def padded(rows: np.ndarray, count: int) -> np.ndarray:
    """Repeats the last row until there are `count`."""
    return rows[np.minimum(np.arange(count), len(rows) - 1)]


def _extract_pairs(
    model: BranchModel,
    stride: int,
    shared: Weights,
    own: Weights,
    frames: Frames,
    rows: Array,
    key: PRNGKeyArray | None,
) -> Float[Array, "row patch value"]:
    keys = (
        None if key is None else jax.vmap(lambda row: jax.random.fold_in(jax.random.fold_in(key, row[0]), row[1]))(rows)
    )
    return extract(model, stride, shared, jax.tree.map(lambda x: x[None], own), frames, rows[:, 1], keys)[0]


@dataclass(frozen=True)
class Extractor:
    """One fold's backbone over the run's frames. A view's colours depend on `key`, the image and the view alone."""

    model: BranchModel
    shared: Weights
    own: Weights
    frames: DeviceRows
    key: PRNGKeyArray

    def batches(self, rows: Pairs, stride: int) -> Iterator[Float[np.ndarray, "row patch value"]]:
        size = self.model.batch_size(stride)

        def launch(start: int) -> tuple[int, Array]:
            batch = padded(rows[start : start + size], size)
            key = self.key if (batch[:, 1] >= ORIENTATIONS).any() else None
            arguments = self.shared, self.own, self.frames.take(batch[:, 0]), batch, key
            return start, devices.jit(_extract_pairs, 2)(self.model, stride, *arguments)

        for start, values in one_behind(map(launch, range(0, len(rows), size))):
            yield np.asarray(values)[: len(rows) - start]

    def __call__(self, rows: Pairs, stride: int) -> Float[np.ndarray, "row patch value"]:
        return np.concatenate(list(self.batches(rows, stride)))


@dataclass(frozen=True)
class FeatureTable:
    """`slots[image, view]` is the row of `cached` that holds those features, or -1 if they must be computed."""

    extractor: Extractor
    cached: DeviceRows
    slots: Int[np.ndarray, "image view"]

    def read(self, rows: Pairs) -> Float[np.ndarray, "row patch value"]:
        slots, disk = self.slots[*rows.T], self.cached.rows
        values = np.empty((len(rows), *disk.shape), disk.dtype)
        values[slots >= 0] = disk.take(slots[slots >= 0])
        if (slots < 0).any():
            values[slots < 0] = self.extractor(rows[slots < 0], self.extractor.model.branch.context_stride)
        return values

    def take(self, rows: Pairs) -> Float[Array, "row patch value"]:
        slots = self.slots[*rows.T]
        return self.cached.take(slots) if (slots >= 0).all() else devices.replicate(self.read(rows))


@contextmanager
def feature_table(extractor: Extractor, rows: Pairs, folder: Path, budget_gb: float) -> Iterator[FeatureTable]:
    """Fills a file in `folder` with the first `rows` that fit the budget, or finishes filling it."""
    model, stride = extractor.model, extractor.model.branch.context_stride
    shape = len(model.origins(stride)), model.backbone.pooled_size + model.keeps_planes * model.backbone.map_size
    path = folder / f"features.{model.dtype}"
    folder.mkdir(parents=True, exist_ok=True)
    path.touch()
    slots = np.full((len(extractor.frames.rows), rows[:, 1].max() + 1), -1)
    with path.open("r+b") as file:
        disk, size = DiskRows(file, shape, model.dtype), model.batch_size(stride)
        rows = rows[: int(budget_gb * 1e9 / disk.row_bytes)]
        done = len(disk) // size
        devices.wait_for_hosts()
        batches = extractor.batches(rows[done * size :], stride)
        title = f"{model.branch.name}/features"
        for number, values in enumerate(progress(batches, title, -(-len(rows) // size), done), done):
            if devices.is_writer():
                disk.write(number * size, values)
    slots[*rows.T] = np.arange(len(rows))
    # A network file system shows other hosts the rows only if they open the file after the writer has closed it.
    devices.wait_for_hosts()
    with path.open("rb") as file:
        yield FeatureTable(extractor, DeviceRows(DiskRows(file, shape, model.dtype)), slots)
