"""Stage 2 for feature files: their bags, padded into the batches that a context network reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from mcua_jax import devices
from mcua_jax.data.bag_rows import BagRows, Patches
from mcua_jax.data.bags import Bag
from mcua_jax.models.context import Features
from mcua_jax.progress import progress
from mcua_jax.training.extraction import Pairs, image_seeds
from mcua_jax.training.features import ScoringBatch

_LARGE_BAG_VIEWS = 32


def pad_bags(bags: Sequence[Patches]) -> Features:
    """To the next power of two, so that a few compiled programs serve bags of any length."""
    length = 1 << (max(len(bag.mask) for bag in bags) - 1).bit_length()
    pooled = np.zeros((len(bags), length, bags[0].features.shape[1]), np.float32)
    mask = np.zeros((len(bags), length), bool)
    windows = np.full((len(bags), length, 9), -1, np.int32)
    for row, bag in enumerate(bags):
        for batch, array in zip((pooled, mask, windows), bag, strict=True):
            batch[row, : len(array)] = array
    return Features(pooled, mask=mask, windows=windows)  # type: ignore[arg-type]


def bag_features(bag: Bag) -> tuple[Features, Features]:
    """For the members and for the patch vote, which reads its mean. It is alone, so its padding depends on no other."""
    features = pad_bags([Patches.of(bag)])
    voting_features = Features(features.mean()[:, None])
    return devices.replicate((features, voting_features))


@dataclass(frozen=True)
class BagTable:
    """Training reads up to `limit` patches of a bag, and each view is another random part. Scoring reads all of it."""

    bags: BagRows
    digests: np.ndarray
    limit: int
    seed: int

    def views(self, images: Int[np.ndarray, " image"]) -> Int[np.ndarray, " view"]:
        return np.arange(_LARGE_BAG_VIEWS if self.bags.lengths[images].max() > self.limit else 1)

    def take(self, rows: Pairs) -> Features:
        parts = []
        for (image, view), image_seed in zip(rows, image_seeds(self.digests[rows[:, 0]]), strict=True):
            rng = np.random.default_rng([self.seed, image_seed, view])
            parts.append(self.bags.part(image, self.limit, rng))
        return devices.replicate(pad_bags(parts))

    def means(self) -> Iterator[Float[np.ndarray, "image feature"]]:
        yield np.stack(self.bags.means)

    def scoring_batches(self, images: Int[np.ndarray, " image"], views: int, votes: bool) -> Iterator[ScoringBatch]:
        for image in progress(images, "features/scoring", len(images)):
            features, voting_features = bag_features(*self.bags.take(image[None]))
            yield ScoringBatch(features, voting_features if votes else None)
