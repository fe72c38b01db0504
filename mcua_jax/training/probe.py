"""A linear patch head, fitted to cached features by scikit-learn. A frozen backbone gets no other."""

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from mcua_jax.config import Finetune
from mcua_jax.models.graph import Tree

Pooled = Float[np.ndarray, "row patch feature"]


def mean_and_std(
    pooled: Pooled, more_variance: Float[np.ndarray, " feature"] | float = 0
) -> tuple[Float[np.ndarray, " feature"], Float[np.ndarray, " feature"]]:
    std = np.sqrt(pooled.var(axis=(0, 1)) + more_variance)
    # A feature that is all but constant in training must not dominate when a new image moves it.
    floor = 0.05 * np.median(std) + 1e-6
    return pooled.mean(axis=(0, 1)), np.maximum(std, floor)


def fit_probe(
    pooled: Pooled, labels: Int[np.ndarray, " row"], class_weights: Float[np.ndarray, " class"], settings: Finetune
) -> Tree:
    """Scores each class against the rest on standardised features, then scales the scores into logits."""
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC

    mean, std = mean_and_std(pooled)
    x = ((pooled - mean) / std).reshape(-1, pooled.shape[-1])
    labels = np.repeat(labels, pooled.shape[1])
    example_weights = class_weights[labels]
    targets = np.eye(len(class_weights), dtype=np.float32)[labels]
    penalty = settings.probe_penalty * len(x)
    if settings.probe == "ridge":
        ridge = Ridge(penalty).fit(x, targets, example_weights)
        slopes, offsets = ridge.coef_, ridge.intercept_
    else:
        machines = [LinearSVC(C=1 / penalty, random_state=0).fit(x, target, example_weights) for target in targets.T]
        slopes = np.concatenate([machine.coef_ for machine in machines])
        offsets = np.concatenate([machine.intercept_ for machine in machines])
    scores = x @ slopes.T + offsets
    # Smoothed targets keep the scale finite when the training patches are all classified rightly.
    smoothed = example_weights[:, None] * (0.9 * targets + 0.1 / len(class_weights))

    def loss(scale: float) -> float:
        return -(smoothed * special.log_softmax(scale * scores, axis=1)).sum()

    scale = optimize.minimize_scalar(loss, bounds=(0.01, 100)).x
    slopes = scale * slopes / std
    return {"kernel": np.float32(slopes.T), "bias": np.float32(scale * offsets - slopes @ mean)}
