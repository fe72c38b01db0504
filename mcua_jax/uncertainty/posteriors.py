"""Gaussian approximations to a posterior over weights, free of any particular network."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from scipy import linalg, special

Tree = TypeVar("Tree")


def draw_laplace(
    weights: Float[ArrayLike, "input class"],
    inputs: Float[ArrayLike, "example input"],
    logits: Float[ArrayLike, "example class"],
    prior_precision: float,
    count: int,
    key: PRNGKeyArray,
) -> Float[np.ndarray, "sample input class"]:
    """Draws a softmax layer from `N(weights, H^-1)`, where `H = prior + sum_n x x^T (x) (diag p - p p^T)`.

    In float64 on the host, since `H` is badly conditioned.
    """
    mean, x = np.asarray(weights), np.asarray(inputs, np.float64)
    p = special.softmax(np.asarray(logits, np.float64), -1)
    outer = (x[:, :, None] * p[:, None]).reshape(len(x), -1)
    diagonal = (outer.T @ x).reshape(*mean.shape, -1)[..., None] * np.eye(p.shape[1])[:, None]
    precision = diagonal.reshape(mean.size, -1) - outer.T @ outer + prior_precision * np.eye(mean.size)
    noise = np.asarray(jax.random.normal(key, (mean.size, count)))
    return (mean + linalg.solve_triangular(linalg.cholesky(precision), noise).T.reshape(count, *mean.shape)).astype("f")


def sgd_iterates(
    loss: Callable[[Tree, Any, PRNGKeyArray], Float[Array, ""]],
    start: Tree,
    examples: Any,
    rate: float,
    batch_size: int,
    key: PRNGKeyArray,
    snapshots: int = 20,
    spacing: int = 20,
) -> Tree:
    """Snapshots, `spacing` steps apart, of SGD at a constant rate. `examples` are arrays with one row for each."""
    count = len(jax.tree.leaves(examples)[0])

    def step(weights: Tree, key: PRNGKeyArray) -> tuple[Tree, None]:
        batch_key, loss_key = jax.random.split(key)
        rows = jax.random.randint(batch_key, (batch_size,), 0, count)
        gradients = jax.grad(loss)(weights, jax.tree.map(lambda x: x[rows], examples), loss_key)
        return jax.tree.map(lambda w, g: w - rate * g, weights, gradients), None

    def stretch(weights: Tree, keys: PRNGKeyArray) -> tuple[Tree, Tree]:
        weights, _ = jax.lax.scan(step, weights, keys)
        return weights, weights

    return jax.lax.scan(stretch, start, jax.random.split(key, (snapshots, spacing)))[1]


def draw_swag(iterates: Tree, count: int, key: PRNGKeyArray) -> Tree:
    """Draws about the iterates' mean, with half their diagonal plus half their low-rank covariance."""
    flat = jax.vmap(lambda tree: ravel_pytree(tree)[0])(iterates)
    _, unravel = ravel_pytree(jax.tree.map(lambda x: x[0], iterates))
    diagonal_key, rank_key = jax.random.split(key)
    diagonal = flat.std(0, ddof=1) * jax.random.normal(diagonal_key, (count, flat.shape[1]))
    low_rank = jax.random.normal(rank_key, (count, len(flat))) @ (flat - flat.mean(0)) / jnp.sqrt(len(flat) - 1)
    return jax.vmap(unravel)(flat.mean(0) + (diagonal + low_rank) / jnp.sqrt(2))
