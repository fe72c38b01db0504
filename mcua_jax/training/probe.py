"""A linear patch head, fitted to cached features by scikit-learn. For a frozen backbone it is the whole first stage."""

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from mcua_jax.config import Finetune
from mcua_jax.models.net import Weights

Pooled = Float[np.ndarray, "row patch feature"]


def centre_and_spread(pooled: Pooled) -> tuple[Float[np.ndarray, " feature"], Float[np.ndarray, " feature"]]:
    spread = pooled.std((0, 1))
    # A feature that is all but constant in training must not dominate when a new image moves it.
    return pooled.mean((0, 1)), np.maximum(spread, 0.05 * np.median(spread) + 1e-6)


def fit_probe(
    pooled: Pooled, labels: Int[np.ndarray, " row"], class_weights: Float[np.ndarray, " class"], settings: Finetune
) -> Weights:
    """Scores each class against the rest on standardised features, then scales the scores into logits."""
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC

    centre, spread = centre_and_spread(pooled)
    x = ((pooled - centre) / spread).reshape(-1, pooled.shape[-1])
    labels = np.repeat(labels, pooled.shape[1])
    weights, targets = class_weights[labels], np.eye(len(class_weights), dtype=np.float32)[labels]
    penalty = settings.probe_penalty * len(x)
    if settings.probe == "ridge":
        ridge = Ridge(penalty).fit(x, targets, weights)
        slopes, offsets = ridge.coef_, ridge.intercept_
    else:
        machines = [LinearSVC(C=1 / penalty, random_state=0).fit(x, target, weights) for target in targets.T]
        slopes, offsets = np.concatenate([m.coef_ for m in machines]), np.concatenate([m.intercept_ for m in machines])
    scores = x @ slopes.T + offsets
    # Smoothed targets keep the scale finite when the training patches are all classified rightly.
    smoothed = weights[:, None] * (0.9 * targets + 0.1 / len(class_weights))
    scale = optimize.minimize_scalar(
        lambda s: -(smoothed * special.log_softmax(s * scores, 1)).sum(), bounds=(0.01, 100)
    ).x
    slopes = scale * slopes / spread
    return {"head.weight": np.float32(slopes.T), "head.bias": np.float32(scale * offsets - slopes @ centre)}
