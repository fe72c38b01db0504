"""Laplace's approximation for a linear layer, with the prior that has the most evidence.

It works in float64 on the host, since the Hessian is badly conditioned.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import linalg

Layer = Float[np.ndarray, "input class"]
# From the layer's outputs to each row's negative log-likelihood, and its gradient and Hessian by those outputs.
Derivatives = Callable[[Float[np.ndarray, "row class"]], tuple[np.ndarray, ...]]
_PRECISIONS = np.geomspace(1e-4, 1e5, 361)
_NEWTON_STEPS, _HALVINGS, _TOLERANCE = 30, 20, 1e-3


class Gaussian(NamedTuple):
    """Its covariance is `scale @ scale.T`, over the flattened layer."""

    mean: Layer
    scale: Float[np.ndarray, "weight weight"]
    prior_precision: float

    def draw(self, count: int, key: PRNGKeyArray) -> Float[np.ndarray, "sample input class"]:
        noise = np.asarray(jax.random.normal(key, (count, self.mean.size)))
        return np.float32(self.mean + (noise @ self.scale.T).reshape(count, *self.mean.shape))  # type: ignore[return-value]


def fit_laplace(
    inputs: Float[np.ndarray, "row input"], classes: int, derivatives: Derivatives, prior_precision: float | None = None
) -> Gaussian:
    """Finds the mode by Newton's method. With no `prior_precision`, each step takes the one with the most evidence.

    One observation of 3, with unit noise and a unit prior, gives a mean of 1.5 and a variance of 0.5:

    >>> derivatives = lambda outputs: ((outputs[:, 0] - 3) ** 2 / 2, outputs - 3, np.ones((1, 1, 1)))
    >>> gaussian = fit_laplace(np.ones((1, 1)), 1, derivatives, prior_precision=1)
    >>> round(gaussian.mean.item(), 3), round(gaussian.scale.item() ** 2, 3)
    (1.5, 0.5)
    """
    x = np.asarray(inputs, np.float64)
    layer = np.zeros((x.shape[1], classes))
    for _ in range(_NEWTON_STEPS):
        _, grads, hessians = derivatives(x @ layer)
        curvatures, axes = linalg.eigh(_layer_hessian(x, hessians), driver="evd")
        # A user's loss need not be convex.
        curvatures = np.maximum(curvatures, 0)
        pull = curvatures * (layer.ravel() @ axes) - (x.T @ grads).ravel() @ axes
        precision = prior_precision or _most_evident(curvatures, pull)
        step = (axes @ (pull / (curvatures + precision))).reshape(layer.shape) - layer
        step = _shortened(step, layer, lambda layer: derivatives(x @ layer)[0].sum(), precision)
        layer = layer + step
        if (curvatures + precision) @ np.square(step.ravel() @ axes) < _TOLERANCE:
            break
    return Gaussian(layer, axes / np.sqrt(curvatures + precision), float(precision))


def _layer_hessian(
    x: Float[np.ndarray, "row input"], hessians: Float[np.ndarray, "row class class"]
) -> Float[np.ndarray, "weight weight"]:
    """Block by block, so that memory grows with the rows no faster than the inputs do."""
    inputs, classes = x.shape[1], hessians.shape[1]
    blocks = np.empty((inputs, classes, inputs, classes))
    for one, other in zip(*np.triu_indices(classes), strict=True):
        blocks[:, one, :, other] = blocks[:, other, :, one] = (x.T * hessians[:, one, other]) @ x
    return blocks.reshape(inputs * classes, -1)


def _most_evident(curvatures: Float[np.ndarray, " weight"], pull: Float[np.ndarray, " weight"]) -> float:
    """The precision with the largest marginal likelihood, where the log-likelihood is quadratic along these axes."""
    precisions = _PRECISIONS[:, None]
    fit = np.square(pull) / (curvatures + precisions)
    complexity = np.log1p(curvatures / precisions)
    return float(_PRECISIONS[(fit - complexity).sum(axis=1).argmax()])


def _shortened(step: Layer, layer: Layer, loss: Callable[[Layer], float], precision: float) -> Layer:
    """Halves a step until it goes downhill."""

    def energy(layer: Layer) -> float:
        return loss(layer) + precision * np.square(layer).sum() / 2

    start = energy(layer)
    for _ in range(_HALVINGS):
        if energy(layer + step) <= start:
            break
        step = step / 2
    return step
