"""Weighted ridge regression at several penalties, over any number of rows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from mcua_jax.errors import UserError

_LEAST_FLOAT32_PENALTY = 0.01


class Examples(NamedTuple):
    x: Float[np.ndarray, "row feature"]
    targets: Float[np.ndarray, "row class"]
    weights: Float[np.ndarray, " row"]


class Linear(NamedTuple):
    slopes: Float[np.ndarray, "*model feature class"]
    offsets: Float[np.ndarray, "*model class"]

    def __call__(self, x: Float[np.ndarray, "row feature"]) -> Float[np.ndarray, "*model row class"]:
        return x @ self.slopes + self.offsets[..., None, :]


def joined(parts: Iterable[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def fit_ridge(parts: Iterable[Examples], penalties: Sequence[float]) -> Linear:
    """A model for each penalty, which minimises `mean(weight * error**2) + penalty * sum(slopes**2)`.

    It reads the parts once, and holds about as many rows at a time as there are features.

    >>> line = Examples(np.array([[-1.0], [1.0]]), np.array([[1.0], [5.0]]), np.ones(2))
    >>> fit_ridge([line], penalties=[1])(np.array([[1.0]])).round(3).tolist()
    [[[4.0]]]
    """
    blocks = _tall_blocks(parts)
    first = next(blocks)
    rows, features = first.x.shape
    if rows <= features:
        return _fit_wide(first, penalties)
    return _fit_tall(itertools.chain([first], blocks), features, first.targets.shape[1], penalties)


def _tall_blocks(parts: Iterable[Examples]) -> Iterator[Examples]:
    """All but the last have more rows than features."""
    held, rows = [], 0
    for part in parts:
        held.append(part)
        rows += len(part.x)
        if rows > part.x.shape[1]:
            block, held, rows = joined(held), [], 0
            yield block
    if held:
        yield joined(held)


def _fit_wide(examples: Examples, penalties: Sequence[float]) -> Linear:
    """With few rows the dual system, which has an unknown for each row, is the smaller one."""
    x, targets, weights = examples
    x_mean = weights @ x / weights.sum()
    target_mean = weights @ targets / weights.sum()
    roots = np.sqrt(weights)[:, None]
    x = roots * (x - x_mean)
    slopes = x.T @ _solve(x @ x.T, roots * (targets - target_mean), penalties, len(x))
    return Linear(slopes, target_mean - x_mean @ slopes)


def _fit_tall(blocks: Iterable[Examples], features: int, classes: int, penalties: Sequence[float]) -> Linear:
    """The normal equations need only sums over the rows."""
    gram = np.zeros((features, features), np.float32)
    cross = np.zeros((features, classes), np.float32)
    x_sum = np.zeros(features, np.float32)
    target_sum = np.zeros(classes, np.float32)
    total_weight, rows = 0.0, 0
    for x, targets, weights in blocks:
        x_sum += weights @ x
        target_sum += weights @ targets
        total_weight += float(weights.sum())
        rows += len(x)
        roots = np.sqrt(weights)[:, None]
        x = roots * x
        gram += x.T @ x
        cross += x.T @ (roots * targets)
    x_mean = x_sum / total_weight
    gram -= np.outer(x_sum, x_mean)
    cross -= np.outer(x_mean, target_sum)
    slopes = _solve(gram, cross, penalties, rows)
    return Linear(slopes, target_sum / total_weight - x_mean @ slopes)


def _solve(
    gram: Float[np.ndarray, "n n"], right: Float[np.ndarray, "n class"], penalties: Sequence[float], rows: int
) -> Float[np.ndarray, "penalty n class"]:
    solutions = []
    for penalty in penalties:
        system: np.ndarray = gram.astype(np.float32 if penalty >= _LEAST_FLOAT32_PENALTY else np.float64)
        system[np.diag_indices_from(system)] += penalty * rows
        try:
            # The transpose is the same matrix, in the memory order that LAPACK can overwrite.
            factor = linalg.cho_factor(system.T, overwrite_a=True)
        except linalg.LinAlgError as error:
            raise UserError(f"The probe has no stable fit at {penalty}. Raise finetune.probe_penalty.") from error
        solutions.append(linalg.cho_solve(factor, right, check_finite=False))
    return np.array(solutions, np.float32)
