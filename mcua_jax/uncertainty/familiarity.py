"""How far an image's features lie from those of the training images, and how far is too far."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mcua_jax.uncertainty.scores import ImageFeatures

ByBranch = Float[np.ndarray, "image branch"]
_AXES = 32  # more make the stored reference larger, and tell other organs apart no better
_RIDGE = 0.03  # runs store distances that were computed with it, so a change needs a migration


class Reference(NamedTuple):
    """A Gaussian over standardised features, whose covariance is the leading principal axes plus a ridge.

    >>> rng = np.random.default_rng(0)
    >>> reference = Reference.fit(rng.normal(size=(500, 1)) + 0.1 * rng.normal(size=(500, 8)))
    >>> along, across = reference.distance(np.array([[1.0] * 8, [1.0, -1.0] * 4]))
    >>> bool(across > 4 * along)
    True
    """

    mean: Float[np.ndarray, " feature"]
    std: Float[np.ndarray, " feature"]
    axes: Float[np.ndarray, "axis feature"]
    variances: Float[np.ndarray, " axis"]

    @classmethod
    def fit(cls, features: ImageFeatures) -> "Reference":
        from sklearn.utils.extmath import randomized_svd

        mean, std = features.mean(axis=0), features.std(axis=0)
        # A feature that is all but constant in training must not dominate when a new image moves it.
        std = np.maximum(std, 0.05 * np.median(std) + 1e-6)
        _, singular_values, axes = randomized_svd((features - mean) / std, min(_AXES, *features.shape), random_state=0)
        return cls(mean, std, axes, singular_values**2 / len(features))

    def distance(self, features: ImageFeatures) -> Float[np.ndarray, " image"]:
        """The Mahalanobis distance, up to a constant factor."""
        standardised = (features.astype(np.float64) - self.mean) / self.std
        along_axes = np.square(standardised @ self.axes.T)
        explained = along_axes @ (self.variances / (self.variances + _RIDGE))
        return np.sqrt(np.maximum(np.square(standardised).sum(axis=1) - explained, 0))


class DistanceLimit(NamedTuple):
    """`medians` put the branches on one scale, on which the typical held-out image lies at 1.

    >>> limit = DistanceLimit.fit(np.linspace([1, 10], [3, 30], 101), admitted=0.99)
    >>> limit.relative(np.array([[2.0, 20.0], [2.0, 60.0]])).tolist(), round(limit.limit, 2)
    ([1.0, 2.0], 1.49)
    """

    medians: Float[np.ndarray, " branch"]
    limit: float

    @classmethod
    def fit(cls, held_out: ByBranch, admitted: float) -> "DistanceLimit":
        """The limit that admits this share of images that were held out from their references."""
        medians = np.maximum(np.median(held_out, axis=0), 1e-12)
        relative = cls(medians, np.inf).relative(held_out)
        return cls(medians, float(np.quantile(relative, admitted, method="higher")))

    def relative(self, distances: ByBranch) -> Float[np.ndarray, " image"]:
        return (distances / self.medians).mean(axis=1)
