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
from mcua_jax.data.folds import knows_patients
from mcua_jax.models.branch import with_held_out_logits
from mcua_jax.models.graph import Tree
from mcua_jax.models.losses import FeatureBatch
from mcua_jax.training import storage
from mcua_jax.training.bag_table import BagTable
from mcua_jax.training.batches import class_weights, shuffled
from mcua_jax.training.extraction import ImagesNeeded, Pairs, pairs, training_views
from mcua_jax.training.features import FeatureTable, extract_features, in_parts
from mcua_jax.training.inner_folds import inner_folds
from mcua_jax.training.job import Job, training_images
from mcua_jax.training.storage import Backbones

Pooled = Float[np.ndarray, "row patch feature"]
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
        return self.class_weights_of(self.images)

    def class_weights_of(self, images: Int[np.ndarray, " image"]) -> Float[np.ndarray, " class"]:
        job = self.job
        return class_weights(job.images.labels[images], len(job.run.classes), job.config.balance_classes)

    def batch(self, rows: Pairs) -> FeatureBatch:
        """After a cross-validated probe, its patch logits are those of heads that never saw these images."""
        labels = self.job.images.labels[rows[:, 0]]
        features = self.table.take(rows)
        if self._inner_heads is not None:
            add_logits = jax.jit(with_held_out_logits, out_shardings=devices.replicated())
            features = add_logits(self._inner_heads, self.inner_folds[rows[:, 0]], features)
        return FeatureBatch(features, labels, self.class_weights[labels])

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
    def probe_rows(self) -> Pairs:
        """A bag's label need not hold for each of its patches, so its mean stands for it, as one row."""
        return pairs(self.images, np.arange(1)) if isinstance(self.table, BagTable) else self.rows

    def pooled_parts(self, rows: Pairs) -> Iterator[tuple[Pooled, Int[np.ndarray, " row"]]]:
        """The features and labels of some of the `probe_rows`, a few at a time."""
        table = self.table
        for part in in_parts(rows):
            images = part[:, 0]
            if isinstance(table, BagTable):
                pooled = np.stack([table.bags.means[image] for image in images])[:, None]
            else:
                pooled = np.asarray(table.read(part).pooled)
            yield pooled.astype(np.float32, copy=False), self.job.images.labels[images]

    @cached_property
    def mean_and_std(self) -> tuple[Statistic, Statistic]:
        """Over the patches."""
        from sklearn.preprocessing import StandardScaler

        scaler, table = StandardScaler(), self.table
        for pooled, _ in self.pooled_parts(self.probe_rows):
            scaler.partial_fit(pooled.reshape(-1, pooled.shape[-1]))
        within_bags = np.stack(table.bags.variances)[self.images].mean(axis=0) if isinstance(table, BagTable) else 0
        std = np.sqrt(scaler.var_ + within_bags)
        # A feature that is all but constant in training must not dominate when a new image moves it.
        floor = 0.05 * np.median(std) + 1e-6
        return scaler.mean_.astype(np.float32), np.maximum(std, floor).astype(np.float32)

    @cached_property
    def inner_folds(self) -> Int[np.ndarray, " image"]:
        """For every image of the run, with -1 for those outside this set."""
        folds = np.full(len(self.job.images.labels), -1)
        folds[self.images] = inner_folds(self.job.images[self.images], self.job.config.split == "patient")
        return folds

    @property
    def knows_patients(self) -> bool:
        return knows_patients(self.job.config.split, self.job.images.patients[self.images])

    @cached_property
    def _inner_heads(self) -> Tree | None:
        return devices.replicate(storage.restore_inner_heads(self.job.run, self.job.name, self.fold))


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
