"""Gaussian approximations to a posterior over parameters, free of any particular network."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from scipy import linalg, special

Params = TypeVar("Params")


def draw_laplace(
    kernel: Float[ArrayLike, "input class"],
    inputs: Float[ArrayLike, "example input"],
    logits: Float[ArrayLike, "example class"],
    prior_precision: float,
    count: int,
    key: PRNGKeyArray,
) -> Float[np.ndarray, "sample input class"]:
    """Draws a softmax layer from `N(kernel, H^-1)`, where `H = prior + sum_n x x^T (x) (diag p - p p^T)`.

    It works in float64 on the host, since `H` is badly conditioned. With no evidence, it draws from the prior's width:

    >>> drawn = draw_laplace(np.zeros((1, 2)), np.zeros((5, 1)), np.zeros((5, 2)), 4.0, 2000, jax.random.key(0))
    >>> round(float(drawn.std()), 1)
    0.5
    """
    mean = np.asarray(kernel)
    x = np.asarray(inputs, np.float64)
    p = special.softmax(np.asarray(logits, np.float64), axis=-1)
    outer = (x[:, :, None] * p[:, None]).reshape(len(x), -1)
    by_class = (outer.T @ x).reshape(*mean.shape, -1)
    diagonal_term = by_class[..., None] * np.eye(p.shape[1])[:, None]
    precision = diagonal_term.reshape(mean.size, -1) - outer.T @ outer + prior_precision * np.eye(mean.size)
    noise = np.asarray(jax.random.normal(key, (mean.size, count)))
    offsets = linalg.solve_triangular(linalg.cholesky(precision), noise)
    return (mean + offsets.T.reshape(count, *mean.shape)).astype(np.float32)


def sgd_iterates(
    loss_fn: Callable[[Params, Any, PRNGKeyArray], Float[Array, ""]],
    params: Params,
    examples: Any,
    learning_rate: float,
    batch_size: int,
    key: PRNGKeyArray,
    snapshots: int = 20,
    spacing: int = 20,
) -> Params:
    """Snapshots of SGD at a constant rate, `spacing` steps apart and stacked on a new first axis.

    `examples` is a pytree of arrays with one row for each example.

    >>> loss_fn = lambda mean, batch, key: jnp.square(batch - mean).mean()
    >>> sgd_iterates(loss_fn, jnp.zeros(()), jnp.full(10, 3.0), 0.5, 4, jax.random.key(0), snapshots=2).tolist()
    [3.0, 3.0]
    """
    count = len(jax.tree.leaves(examples)[0])

    def step(params: Params, key: PRNGKeyArray) -> tuple[Params, None]:
        batch_key, loss_key = jax.random.split(key)
        rows = jax.random.randint(batch_key, (batch_size,), 0, count)
        batch = jax.tree.map(lambda x: x[rows], examples)
        grads = jax.grad(loss_fn)(params, batch, loss_key)
        return jax.tree.map(lambda param, grad: param - learning_rate * grad, params, grads), None

    def until_snapshot(params: Params, keys: PRNGKeyArray) -> tuple[Params, Params]:
        params, _ = jax.lax.scan(step, params, keys)
        return params, params

    _, iterates = jax.lax.scan(until_snapshot, params, jax.random.split(key, (snapshots, spacing)))
    return iterates


def draw_swag(iterates: Params, count: int, key: PRNGKeyArray) -> Params:
    """Draws about the iterates' mean, with half their diagonal plus half their low-rank covariance.

    Each array goes from `[snapshot, ...]` to `[count, ...]`.

    >>> draw_swag({"bias": jnp.ones((20, 3))}, 50, jax.random.key(0))["bias"].shape
    (50, 3)
    """
    flat = jax.vmap(lambda tree: ravel_pytree(tree)[0])(iterates)
    _, unravel = ravel_pytree(jax.tree.map(lambda x: x[0], iterates))
    snapshots, size = flat.shape
    mean = flat.mean(axis=0)
    diagonal_key, rank_key = jax.random.split(key)
    diagonal = flat.std(axis=0, ddof=1) * jax.random.normal(diagonal_key, (count, size))
    low_rank = jax.random.normal(rank_key, (count, snapshots)) @ (flat - mean) / jnp.sqrt(snapshots - 1)
    return jax.vmap(unravel)(mean + (diagonal + low_rank) / jnp.sqrt(2))
