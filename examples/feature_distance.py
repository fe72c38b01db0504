"""A score that reads features: how far an image lies from the nearest class of the training images.

mcua eval --workdir=runs/demo --plugin=examples/feature_distance.py --score=mahalanobis
"""

import numpy as np

from mcua_jax.uncertainty.scores import SCORES, Distance, FeatureScore

RIDGE = 0.3  # added to the covariance, which is singular where there are fewer images than features


@SCORES.register("mahalanobis")
@FeatureScore
def mahalanobis(training: np.ndarray, labels: np.ndarray) -> Distance:
    """Fitted once for each fold and branch, to the `[image, feature]` of that fold's training images."""
    std = training.std(axis=0) + 1e-6
    classes, class_of_image = np.unique(labels, return_inverse=True)
    means = np.stack([training[labels == label].mean(axis=0) for label in classes])
    residuals = (training - means[class_of_image]) / std
    _, singular_values, axes = np.linalg.svd(residuals, full_matrices=False)
    variances = singular_values**2 / len(training)

    def distance(features: np.ndarray) -> np.ndarray:
        offsets = (features - means[:, None]) / std  # [class, image, feature]
        explained = np.square(offsets @ axes.T) @ (variances / (variances + RIDGE))
        squared = (np.square(offsets).sum(axis=-1) - explained) / RIDGE
        return squared.min(axis=0) / len(std)

    return distance
