"""One fold's training images, as the batches and statistics that its members and samplers read."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.data.bag_rows import BagRows
from mcua_jax.models.losses import FeatureBatch
from mcua_jax.training.bag_table import BagTable
from mcua_jax.training.batches import class_weights, shuffled
from mcua_jax.training.extraction import ImagesNeeded, Pairs, pairs, training_views
from mcua_jax.training.features import FeatureTable, extract_features
from mcua_jax.training.job import Job, training_images
from mcua_jax.training.probe import Pooled, mean_and_std
from mcua_jax.training.storage import Backbones

_SAMPLE_VALUES = 2**27  # what the probe and the normaliser may hold in memory at once
Statistic = Float[np.ndarray, " feature"]


@dataclass(frozen=True)
class TrainingSet:
    """Nothing else of the table is read, and no other label."""

    job: Job
    table: FeatureTable | BagTable
    fold: int

    @cached_property
    def images(self) -> Int[np.ndarray, " image"]:
        return training_images(self.job.images, self.fold)

    @cached_property
    def rows(self) -> Pairs:
        table = self.table
        views = table.views(self.images) if isinstance(table, BagTable) else training_views(self.job.config.context)
        return pairs(self.images, views)

    @property
    def epoch_length(self) -> int:
        """Every view of every image, or one part of every bag."""
        return len(self.images if isinstance(self.table, BagTable) else self.rows)

    @cached_property
    def class_weights(self) -> Float[np.ndarray, " class"]:
        job = self.job
        return class_weights(job.images.labels[self.images], len(job.run.classes), job.config.balance_classes)

    def batch(self, rows: Pairs) -> FeatureBatch:
        labels = self.job.images.labels[rows[:, 0]]
        return FeatureBatch(self.table.take(rows), labels, self.class_weights[labels])

    def batch_at(self, seed: tuple[int, ...], step: int) -> FeatureBatch:
        return self.batch(self.rows[shuffled(seed, len(self.rows), step, self.job.config.context.batch_size)])

    def batches(self, key: PRNGKeyArray | None = None) -> Iterator[FeatureBatch]:
        """Shuffled and endless or, without a key, one pass in order."""
        if key is not None:
            seed = tuple(jax.random.key_data(key).tolist())
            return (self.batch_at(seed, step) for step in itertools.count())
        size = self.job.config.context.batch_size
        return (self.batch(self.rows[start : start + size]) for start in range(0, len(self.rows), size))

    @cached_property
    def sample(self) -> tuple[Pooled, Int[np.ndarray, " row"]]:
        """For the probe: pooled features and labels of all rows or, in a large set, of as many as fit in memory.

        A bag's label need not hold for each of its patches, so its mean stands for it.
        """
        job, table = self.job, self.table
        if isinstance(table, BagTable):
            return np.stack(table.bags.means)[self.images, None], job.images.labels[self.images]
        spec = job.model.feature_spec
        room = max(_SAMPLE_VALUES // (spec.patches * spec.features), 1)
        order = np.random.default_rng(job.config.seed).permutation(len(self.rows))
        rows = self.rows[np.sort(order[:room])]
        pooled = np.concatenate([part.pooled for part in table.read_in_parts(rows)], dtype=np.float32)
        return pooled, job.images.labels[rows[:, 0]]

    @cached_property
    def mean_and_std(self) -> tuple[Statistic, Statistic]:
        """Over the patches."""
        table = self.table
        within_bags = np.stack(table.bags.variances)[self.images].mean(axis=0) if isinstance(table, BagTable) else 0
        return mean_and_std(self.sample[0], within_bags)


def training_sets(job: Job, backbones: Backbones, folds: Sequence[int], votes: bool) -> Iterator[TrainingSet]:
    """Those of some of the job's folds, each valid until the next. The run keeps each image's mean features."""
    is_frozen = job.model.backbone.module.is_frozen
    # A frozen backbone has the same features in every fold, so one table serves them all.
    for group in [folds] if is_frozen and folds else [[fold] for fold in folds]:
        with _table(job, backbones.only([job.folds.index(group[0])]), group, votes) as table:
            _keep_means(job, table, None if is_frozen else group[0])
            for fold in group:
                yield TrainingSet(job, table, fold)
        for fold in group:
            job.discard(f"fold{fold}")


@contextmanager
def _table(job: Job, backbone: Backbones, folds: Sequence[int], votes: bool) -> Iterator[FeatureTable | BagTable]:
    if isinstance(job.frames, BagRows):
        yield BagTable(job.frames, job.images.digests, job.config.context.bag_patches, job.config.context_seed)
    elif job.config.reads_bags:
        raise ImagesNeeded
    else:
        with extract_features(job, backbone, folds, votes) as table:
            yield table


def _keep_means(job: Job, table: FeatureTable | BagTable, fold: int | None) -> None:
    (is_missing,) = devices.any_host(not job.run.features_file(job.name, fold).exists())
    if not is_missing:
        return
    # Every host reads them, since rows that the table had no room for are computed by all together.
    parts = table.means()
    if devices.is_writer():
        job.run.save_features(job.name, fold, (len(job.images.labels), job.model.feature_spec.features), parts)
    for _ in parts:
        pass
