"""Temperature scaling of the static ensemble's probabilities."""

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

Probabilities = Float[np.ndarray, "image class"]


def _scaled_logs(probabilities: Probabilities, temperature: Float[np.ndarray, " image"] | float) -> Probabilities:
    return special.log_softmax(np.log(np.maximum(probabilities, 1e-300)) / np.reshape(temperature, (-1, 1)), -1)


def apply_temperature(probabilities: Probabilities, temperature: Float[np.ndarray, " image"] | float) -> Probabilities:
    """`softmax(ln p / T)`."""
    return np.exp(_scaled_logs(probabilities, temperature))


def fit_temperature(probabilities: Probabilities, labels: Int[np.ndarray, " image"]) -> float:
    """The temperature between 1/20 and 20 with the least negative log-likelihood."""

    def loss(log_temperature: float) -> float:
        return -_scaled_logs(probabilities, np.exp(log_temperature))[np.arange(len(labels)), labels].mean()

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-np.log(20), np.log(20))).x))


def cross_fit_temperature(
    probabilities: Probabilities, labels: Int[np.ndarray, " image"], folds: Int[np.ndarray, " image"]
) -> Float[np.ndarray, " image"]:
    """Each image's temperature, fitted on the other folds."""
    temperatures = np.empty(len(labels))
    for fold in np.unique(folds):
        temperatures[folds == fold] = fit_temperature(probabilities[folds != fold], labels[folds != fold])
    return temperatures
