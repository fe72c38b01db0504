"""Stage 2: a table of the patch features that some folds train on and are scored on.

Its rows come from the store where that has them, and are computed and stored where not. Those past `cache_gb` are
computed on demand.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mcua_jax import devices
from mcua_jax.data.augment import ORIENTATIONS
from mcua_jax.data.bag_rows import BagRows
from mcua_jax.data.rows import DiskRows
from mcua_jax.models.context import Features
from mcua_jax.progress import log, progress
from mcua_jax.store import Entry
from mcua_jax.training.batches import DeviceRows, padded
from mcua_jax.training.extraction import Extractor, Pairs, pairs, training_views
from mcua_jax.training.job import FEATURES, Job, scored_images, training_images
from mcua_jax.training.keys import uses_store
from mcua_jax.training.storage import Backbones
from mcua_jax.training.stored_features import Chunks, copy_stored

_READ_ROWS = 64


def in_parts(rows: Pairs) -> list[Pairs]:
    return np.array_split(rows, len(rows) // _READ_ROWS + 1)


class ScoringBatch(NamedTuple):
    """Features for the members and, if they are wanted, for the patch vote."""

    features: Features
    voting_features: Features | None


@dataclass(frozen=True)
class FeatureTable:
    """`cached` has a `DeviceRows` for each array of `Features`. `slots[image, view]` is a row of those, or -1.

    `voting` is the table for the patch vote, where that has a grid of its own.
    """

    extractor: Extractor
    cached: Features
    slots: Int[np.ndarray, "image view"]
    voting: "FeatureTable | None" = None

    def read(self, rows: Pairs) -> Features:
        """On the host. Rows that the table had no room for are computed again."""
        slots = self.slots[*rows.T]
        is_cached = slots >= 0
        features = jax.tree.map(lambda table: table.rows.take(slots[is_cached]), self.cached)
        if is_cached.all():
            return features
        computed = self.extractor(rows[~is_cached])
        places = np.concatenate([np.flatnonzero(is_cached), np.flatnonzero(~is_cached)])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[np.argsort(places)], features, computed)

    def take(self, rows: Pairs) -> Features:
        """The same on the devices."""
        slots = self.slots[*rows.T]
        if (slots < 0).any():
            return devices.replicate(self.read(rows))
        return jax.tree.map(lambda table: table.take(slots), self.cached)

    def means(self) -> Iterator[Float[np.ndarray, "image feature"]]:
        """The mean features of every image's plain view, in parts."""
        rows = pairs(np.arange(len(self.slots)), views=np.arange(1))
        return (self.read(part).mean() for part in in_parts(rows))

    def scoring_batches(self, images: Int[np.ndarray, " image"], views: int, votes: bool) -> Iterator[ScoringBatch]:
        """The last one is padded."""
        size = self.extractor.batch_size
        starts = range(0, len(images), size)
        for start in progress(starts, f"{self.extractor.model.branch.name}/scoring", len(starts)):
            rows = pairs(padded(images[start : start + size], size), np.arange(views))
            features = self.take(rows)
            voting_features = None if not votes else features if self.voting is None else self.voting.take(rows)
            yield ScoringBatch(features, voting_features)


@contextmanager
def extract_features(job: Job, backbone: Backbones, folds: Sequence[int], votes: bool) -> Iterator[FeatureTable]:
    """The table of these folds, which all have this one backbone. `votes` adds what the patch vote reads."""
    config, model, branch = job.config, job.model, job.model.branch
    assert not isinstance(job.frames, BagRows)
    extractor = Extractor(model, branch.context_stride, backbone, job.frames, job.images.digests, job.key_for(FEATURES))
    trained_on = [pairs(training_images(job.images, fold), training_views(config.context)) for fold in folds]
    scored = [pairs(scored_images(job.images, fold), np.arange(config.test_views)) for fold in folds]
    folder = job.scratch(f"fold{folds[0]}")
    with ExitStack() as stack:
        table = stack.enter_context(_table(job, extractor, trained_on + scored, folder / "features"))
        if votes and branch.vote_stride != branch.context_stride:
            voter = replace(extractor, model=replace(model, keeps_planes=False), stride=branch.vote_stride)
            table = replace(table, voting=stack.enter_context(_table(job, voter, scored, folder / "votes")))
        yield table


@contextmanager
def _table(job: Job, extractor: Extractor, wanted: Sequence[Pairs], folder: Path) -> Iterator[FeatureTable]:
    # View by view, so that the plain views come first.
    rows = np.unique(np.concatenate(wanted)[:, ::-1], axis=0)[:, ::-1]
    slots = np.full((len(job.images.labels), rows[:, 1].max() + 1), -1)
    with _files(extractor, folder, "w+b" if devices.is_writer() else "a+b") as files:
        row_bytes = sum(file.row_bytes for file in jax.tree.leaves(files))
        rows = rows[: int(job.config.cache_gb * 1e9 / row_bytes)]
        slots[*rows.T] = np.arange(len(rows))
        # The plain views have a program of their own, and their features do not depend on the seed.
        for recoloured in (False, True):
            of_kind = np.flatnonzero((rows[:, 1] >= ORIENTATIONS) == recoloured)
            if len(of_kind):
                entry = _entry(job, extractor, recoloured) if uses_store() else None
                _fill(files, extractor, entry, rows[of_kind], of_kind)
    # A network file system shows other hosts the rows only if they open the file after the writer has closed it.
    devices.wait_for_hosts()
    with _files(extractor, folder, "rb") as files:
        yield FeatureTable(extractor, jax.tree.map(DeviceRows, files), slots)


@contextmanager
def _files(extractor: Extractor, folder: Path, mode: str) -> Iterator[Features]:
    """A `DiskRows` for each array of `Features` that is kept."""
    model, spec = extractor.model, extractor.model.feature_spec
    patches = len(model.origins(extractor.stride))
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:

        def table(name: str, size: int) -> Any:
            return DiskRows(stack.enter_context((folder / name).open(mode)), (patches, size), model.dtype)

        planes = table("planes", spec.pixels) if model.keeps_planes else None
        yield Features(table("pooled", spec.features), planes)


def _entry(job: Job, extractor: Extractor, recoloured: bool) -> Entry:
    branch = job.model.branch
    state = "frozen" if job.model.backbone.module.is_frozen else "fine-tuned"
    views = "recoloured" if recoloured else "plain"
    description = f"features of {state} {branch.architecture} ({branch.weights}), {views} views"
    return Entry(extractor.store_key(recoloured), description)


def _fill(
    files: Features, extractor: Extractor, entry: Entry | None, rows: Pairs, slots: Int[np.ndarray, " row"]
) -> None:
    """Writes the features of `rows` to these slots."""
    tables: list[DiskRows] = jax.tree.leaves(files)
    name, size = extractor.model.branch.name, extractor.batch_size
    ids = np.array([f"{digest}/{view}" for digest, view in zip(extractor.digests[rows[:, 0]], rows[:, 1], strict=True)])
    is_stored = copy_stored(entry, ids, tables, slots) if entry else np.zeros(len(rows), bool)
    missing = np.flatnonzero(~devices.from_writer(is_stored))
    if is_stored.any():
        log.info(f"{name}: the features of {is_stored.sum()} of {len(rows)} views come from the cache")

    starts = range(0, len(missing), size)
    batches = progress(extractor.batches(rows[missing]), f"{name}/features", math.ceil(len(missing) / size))
    with Chunks(entry) as chunks:
        for start, features in zip(starts, batches, strict=True):
            batch, arrays = missing[start : start + size], jax.tree.leaves(features)
            chunks.append(ids[batch], arrays)
            for table, array in zip(tables, arrays, strict=True):
                if devices.is_writer():
                    table.put(slots[batch], array)
