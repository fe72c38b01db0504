"""SWAG: a Gaussian fitted to where SGD at a constant rate wanders."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import PRNGKeyArray

from mcua_jax.bayes.trained import LossFn
from mcua_jax.models.graph import Tree


@jax.jit
def _descend(loss: LossFn, params: Tree, batch: Any, learning_rate: float, key: PRNGKeyArray, step: int) -> Tree:
    grads = jax.grad(lambda params: loss(params, batch, jax.random.fold_in(key, step)))(params)
    return optax.tree.add_scale(params, -learning_rate, grads)


def sgd_iterates(
    loss: LossFn,
    params: Tree,
    batches: Iterator[Any],
    key: PRNGKeyArray,
    learning_rate: float,
    snapshots: int,
    spacing: int,
) -> Tree:
    """Snapshots of SGD, `spacing` steps apart and stacked on a new first axis. `loss` must be a pytree.

    >>> loss = jax.tree_util.Partial(lambda params, batch, key: jnp.square(batch - params["mean"]))
    >>> sgd_iterates(loss, {"mean": 0.0}, itertools.repeat(3.0), jax.random.key(0), 0.5, 2, 5)["mean"].tolist()
    [3.0, 3.0]
    """
    iterates = []
    for step, batch in enumerate(itertools.islice(batches, snapshots * spacing), 1):
        params = _descend(loss, params, batch, learning_rate, key, step)
        if step % spacing == 0:
            iterates.append(jax.device_get(params))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *iterates)


@partial(jax.jit, static_argnames="count")
def draw_swag(iterates: Tree, count: int, key: PRNGKeyArray) -> Tree:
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
