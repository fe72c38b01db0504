"""Temperature scaling of an ensemble's probabilities."""

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

Probabilities = Float[np.ndarray, "image class"]
Temperatures = Float[np.ndarray, " image"] | float


def _scaled_logs(probabilities: Probabilities, temperature: Temperatures) -> Probabilities:
    logits = np.log(np.maximum(probabilities, 1e-300))
    scaled_logits = logits / np.reshape(temperature, (-1, 1))
    return special.log_softmax(scaled_logits, axis=-1)


def apply_temperature(probabilities: Probabilities, temperature: Temperatures) -> Probabilities:
    """`softmax(ln p / T)` for each row of `[image, class]`. A temperature above 1 softens the prediction.

    >>> apply_temperature(np.array([[0.9, 0.1]]), 2.0).round(3).tolist()
    [[0.75, 0.25]]
    """
    return np.exp(_scaled_logs(probabilities, temperature))


def fit_temperature(probabilities: Probabilities, labels: Int[np.ndarray, " image"]) -> float:
    """The temperature between 1/20 and 20 with the least negative log-likelihood on `[image, class]` probabilities.

    A model that says 90% and is right three times in four needs softening:

    >>> round(fit_temperature(np.tile([0.9, 0.1], (400, 1)), np.tile([0, 0, 0, 1], 100)), 1)
    2.0

    The labels are smoothed as Platt's are, so that eight images without an error give 90% and not certainty:

    >>> round(fit_temperature(np.tile([0.9, 0.1], (8, 1)), np.zeros(8, int)), 2)
    1.0
    """
    images, classes = probabilities.shape
    doubt = 1 / (images + 2)
    targets = np.where(np.eye(classes, dtype=bool)[labels], 1 - doubt, doubt / (classes - 1))

    def loss(log_temperature: float) -> float:
        log_probabilities = _scaled_logs(probabilities, np.exp(log_temperature))
        return -(targets * log_probabilities).sum(axis=1).mean()

    best = optimize.minimize_scalar(loss, bounds=(-np.log(20), np.log(20)))
    return float(np.exp(best.x))


def cross_fit_temperature(
    probabilities: Float[np.ndarray, "*fold image class"],
    labels: Int[np.ndarray, " image"],
    folds: Int[np.ndarray, " image"],
) -> Float[np.ndarray, " image"]:
    """Each image's temperature is fitted on the other folds.

    Where the probabilities come from learnt weights, give them for each fold, under the weights that it is judged by.

    Fold 0 is always right, yet it is softened, because fold 1 is right only three times in four:

    >>> labels, folds = np.repeat([0, 1], [302, 100]), np.repeat([0, 1], [2, 400])
    >>> cross_fit_temperature(np.tile([0.9, 0.1], (402, 1)), labels, folds)[folds == 0].round(1).tolist()
    [2.0, 2.0]
    """
    temperatures = np.empty(len(labels))
    numbers = np.unique(folds)
    by_fold = np.broadcast_to(probabilities, (len(numbers), *probabilities.shape[-2:]))
    for fold, fold_probabilities in zip(numbers, by_fold, strict=True):
        held_out = folds == fold
        temperatures[held_out] = fit_temperature(fold_probabilities[~held_out], labels[~held_out])
    return temperatures
