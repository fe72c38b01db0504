"""A posterior over parameters, free of any particular network."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from mcua_jax.bayes.trained import LossFn
from mcua_jax.models.graph import Tree

_POWER_STEPS, _NUDGE = 20, 0.05


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """`exp(-examples * loss(params))` times a Gaussian prior about 0. `loss` must be a pytree, as a `Partial` is.

    Samplers move a `position`, which is the parameters in units of `prior_std`, so one step size suits every array.

    >>> loss = jax.tree_util.Partial(lambda params, batch, key: jnp.square(batch - params["mean"]).mean() / 2)
    >>> posterior = Posterior(loss, examples=10, prior_std={"mean": 2.0})
    >>> float(posterior.log_density({"mean": 1.0}, jnp.full(4, 2.0), jax.random.key(0)))
    -0.5
    """

    loss: LossFn
    examples: float
    prior_std: Tree

    def position_of(self, params: Tree) -> Tree:
        return jax.tree.map(jnp.divide, params, self.prior_std)

    def params_at(self, position: Tree) -> Tree:
        return jax.tree.map(jnp.multiply, position, self.prior_std)

    def log_density(self, position: Tree, batch: Any, key: PRNGKeyArray) -> Float[Array, ""]:
        """An estimate from one batch, up to a constant."""
        log_likelihood = -self.examples * self.loss(self.params_at(position), batch, key)
        return log_likelihood - optax.tree.norm(position, squared=True) / 2


@jax.jit
def largest_curvature(posterior: Posterior, position: Tree, batch: Any, key: PRNGKeyArray) -> Float[Array, ""]:
    """The top eigenvalue of the negative log density's Hessian, which bounds a stable step.

    It is found by power iteration on differences of gradients, since a fast kernel may have no second derivative.

    >>> loss = jax.tree_util.Partial(lambda params, batch, key: jnp.square(params["mean"]).sum() / 2)
    >>> posterior = Posterior(loss, examples=10, prior_std={"mean": jnp.array([1.0, 2.0])})
    >>> round(float(largest_curvature(posterior, {"mean": jnp.ones(2)}, None, jax.random.key(0))))
    41
    """

    def gradient(position: Tree) -> Tree:
        return jax.grad(posterior.log_density)(position, batch, key)

    here = gradient(position)

    def times_hessian(_: int, direction: Tree) -> Tree:
        nudged = optax.tree.add_scale(position, _NUDGE / optax.tree.norm(direction), direction)
        return optax.tree.scale(1 / _NUDGE, optax.tree.sub(here, gradient(nudged)))

    direction = jax.lax.fori_loop(0, _POWER_STEPS, times_hessian, optax.tree.random_like(key, position))
    return optax.tree.norm(direction)
