"""Feature scores on a run: each is fitted to the features of one fold's training images, and never sees the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from mcua_jax.data.folds import TEST
from mcua_jax.errors import Unscorable, UserError
from mcua_jax.run import Images, Run
from mcua_jax.uncertainty.scores import Distance, FeatureScore, ImageFeatures

ByMember = Float[np.ndarray, "image member"]


@dataclass(frozen=True)
class FeatureDistances:
    """It reads nothing until a score asks."""

    run: Run
    _fitted: dict[tuple[FeatureScore, str, int], Distance] = field(default_factory=dict)

    @cached_property
    def images(self) -> Images:
        return self.run.images()

    def of_new(self, features: Mapping[str, ImageFeatures], fold: int, score: FeatureScore) -> ByMember:
        """`features` are by branch, from this fold's backbones. A branch's members share its distance."""
        columns = []
        for branch in self.run.config.branches:
            distance = self._fit(score, branch.name, fold)
            found = np.asarray(distance(features[branch.name].astype(np.float64)))
            if found.shape != (len(features[branch.name]),):
                raise UserError(f"A feature score must give one number for each image, not shape {found.shape}.")
            columns += [found] * len(branch.members)
        return np.stack(columns, axis=1)

    def of_rows(self, rows: Int[np.ndarray, " image"], fold: int, score: FeatureScore) -> ByMember:
        """Some of the run's own images, as this fold's model sees them."""
        features = {branch.name: self._features(branch.name, fold)[rows] for branch in self.run.config.branches}
        return self.of_new(features, fold, score)

    def of_held_out(self, score: FeatureScore) -> ByMember:
        """Each image as the fold that held it out sees it."""
        folds = self.images.folds
        distances = np.empty((len(folds), len(self.run.config.member_names)))
        for fold in range(self.run.config.folds):
            distances[folds == fold] = self.of_rows(np.flatnonzero(folds == fold), fold, score)
        return distances[folds != TEST]

    def _fit(self, score: FeatureScore, branch: str, fold: int) -> Distance:
        if (score, branch, fold) not in self._fitted:
            trained_on = ~np.isin(self.images.folds, (fold, TEST))
            features = self._features(branch, fold)[trained_on].astype(np.float64)
            self._fitted[score, branch, fold] = score.fit(features, self.images.labels[trained_on])
        return self._fitted[score, branch, fold]

    def _features(self, branch: str, fold: int) -> ImageFeatures:
        features = self.run.features(branch, fold)
        if features is None:
            raise Unscorable(
                f"The score reads features, which {self.run.folder.name} did not keep. "
                "Adding any sampler with `mcua sample` adds them too."
            )
        return features
