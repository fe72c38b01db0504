"""Stochastic-gradient MCMC, variational inference and NUTS, through BlackJAX."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from blackjax.sgmcmc import diffusions
from blackjax.vi import meanfield_vi
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax.bayes.posterior import Posterior, largest_curvature
from mcua_jax.models.graph import Tree

_BURN_IN_CYCLES = 5
_FIRST_LOG_STD = -2.0


class Cycles(NamedTuple):
    """In each cycle the step falls from its peak to 0 along a cosine, and then one draw is kept.

    The peak is `step_size` in units of the largest curvature. The first `exploration` of a cycle has no noise.
    """

    steps: int = 50
    step_size: float = 1.0
    temperature: float = 1.0
    exploration: float = 0.0

    def schedule(self, count: int) -> Iterator[tuple[float, float, bool]]:
        """For each step: its share of the peak, its temperature, and whether a draw is kept after it."""
        for cycle, step in itertools.product(range(_BURN_IN_CYCLES + count), range(self.steps)):
            share = (1 + math.cos(math.pi * step / self.steps)) / 2
            temperature = 0.0 if step < self.exploration * self.steps else float(self.temperature)
            yield share, temperature, cycle >= _BURN_IN_CYCLES and step == self.steps - 1


def _start(posterior: Posterior, params: Tree, batch: Any, key: PRNGKeyArray) -> tuple[Posterior, Tree, float]:
    """The posterior on the device, the first position, and the curvature there."""
    posterior = jax.tree.map(jnp.asarray, posterior)
    position = posterior.position_of(params)
    return posterior, position, float(largest_curvature(posterior, position, batch, key))


def _stacked(posterior: Posterior, positions: list[Tree]) -> Tree:
    return jax.device_get(posterior.params_at(jax.tree.map(lambda *arrays: np.stack(arrays), *positions)))


@jax.jit
def _sgld_step(
    posterior: Posterior, position: Tree, batch: Any, key: PRNGKeyArray, step: int, size: float, temperature: float
) -> Tree:
    loss_key, noise_key = jax.random.split(jax.random.fold_in(key, step))
    sgld = blackjax.sgld(partial(jax.grad(posterior.log_density), key=loss_key))
    return sgld.step(noise_key, position, batch, size, temperature)


def run_sgld(
    posterior: Posterior, params: Tree, batches: Iterator[Any], count: int, key: PRNGKeyArray, cycles: Cycles
) -> Tree:
    """Cyclical stochastic-gradient Langevin dynamics. Each array gets a leading axis of `count` draws.

    The examples here draw from a prior alone:

    >>> flat = Posterior(jax.tree_util.Partial(lambda params, batch, key: 0.0), 1, prior_std={"x": 3.0})
    >>> drawn = run_sgld(flat, {"x": jnp.zeros(500)}, itertools.repeat(None), 4, jax.random.key(0), Cycles())
    >>> drawn["x"].shape, round(float(drawn["x"].std()))
    ((4, 500), 3)
    """
    posterior, position, curvature = _start(posterior, params, next(batches), key)
    peak = cycles.step_size / curvature
    kept = []
    for step, (share, temperature, keeps) in enumerate(cycles.schedule(count)):
        position = _sgld_step(posterior, position, next(batches), key, step, share * peak, temperature)
        if keeps:
            kept.append(jax.device_get(position))
    return _stacked(posterior, kept)


@jax.jit
def _sghmc_step(
    posterior: Posterior,
    state: tuple[Tree, Tree],
    batch: Any,
    key: PRNGKeyArray,
    step: int,
    size: float,
    temperature: float,
    friction: float,
) -> tuple[Tree, Tree]:
    # BlackJAX's kernel would keep one batch for a whole trajectory, so its integrator is called step by step.
    loss_key, noise_key = jax.random.split(jax.random.fold_in(key, step))
    position, momentum = state
    # The gradient at the position that the integrator moves to makes the step symplectic.
    grads = jax.grad(posterior.log_density)(optax.tree.add_scale(position, size, momentum), batch, loss_key)
    return diffusions.sghmc(friction)(noise_key, position, momentum, grads, size, temperature)


def run_sghmc(
    posterior: Posterior,
    params: Tree,
    batches: Iterator[Any],
    count: int,
    key: PRNGKeyArray,
    cycles: Cycles,
    friction: float,
) -> Tree:
    """The same with momentum. `friction` is in units of the fastest oscillation's frequency.

    >>> flat = Posterior(jax.tree_util.Partial(lambda params, batch, key: 0.0), 1, prior_std={"x": 3.0})
    >>> drawn = run_sghmc(flat, {"x": jnp.zeros(500)}, itertools.repeat(None), 4, jax.random.key(0), Cycles(), 0.5)
    >>> round(float(drawn["x"].std()))
    3
    """
    posterior, position, curvature = _start(posterior, params, next(batches), key)
    frequency = math.sqrt(curvature)
    state = position, optax.tree.zeros_like(position)
    kept = []
    for step, (share, temperature, keeps) in enumerate(cycles.schedule(count)):
        size = share * cycles.step_size / frequency
        state = _sghmc_step(posterior, state, next(batches), key, step, size, temperature, friction * frequency)
        if keeps:
            kept.append(jax.device_get(state[0]))
    return _stacked(posterior, kept)


def _vi_optimiser(learning_rate: float, steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(learning_rate, steps))


@partial(jax.jit, static_argnames=("learning_rate", "steps"))
def _vi_step(
    posterior: Posterior,
    state: meanfield_vi.MFVIState,
    batch: Any,
    key: PRNGKeyArray,
    step: int,
    learning_rate: float,
    steps: int,
) -> meanfield_vi.MFVIState:
    loss_key, noise_key = jax.random.split(jax.random.fold_in(key, step))
    log_density = partial(posterior.log_density, batch=batch, key=loss_key)
    state, _ = meanfield_vi.step(noise_key, state, log_density, _vi_optimiser(learning_rate, steps), num_samples=4)
    return state


def run_meanfield_vi(
    posterior: Posterior,
    params: Tree,
    batches: Iterator[Any],
    count: int,
    key: PRNGKeyArray,
    learning_rate: float,
    steps: int,
) -> Tree:
    """Draws from the Gaussian with independent parameters that has the best evidence lower bound.

    >>> flat = Posterior(jax.tree_util.Partial(lambda params, batch, key: 0.0), 1, prior_std={"x": 3.0})
    >>> drawn = run_meanfield_vi(flat, {"x": jnp.ones(500)}, itertools.repeat(None), 4, jax.random.key(0), 0.05, 300)
    >>> round(float(drawn["x"].std()))
    3
    """
    fit_key, draw_key = jax.random.split(key)
    posterior = jax.tree.map(jnp.asarray, posterior)
    position = posterior.position_of(params)
    # BlackJAX would start from zero, and throw the training away.
    log_stds = optax.tree.full_like(position, _FIRST_LOG_STD)
    state = meanfield_vi.MFVIState(position, log_stds, _vi_optimiser(learning_rate, steps).init((position, log_stds)))
    for step, batch in enumerate(itertools.islice(batches, steps)):
        state = _vi_step(posterior, state, batch, fit_key, step, learning_rate, steps)
    return jax.device_get(posterior.params_at(meanfield_vi.sample(draw_key, state, count)))


@partial(jax.jit, static_argnames=("count", "warm_up", "spacing"))
def run_nuts(
    log_density: Callable[[Float[Array, " weight"]], Float[Array, ""]],
    mean: Float[Array, " weight"],
    scale: Float[Array, "weight weight"],
    count: int,
    key: PRNGKeyArray,
    warm_up: int,
    spacing: int,
) -> tuple[Float[Array, "sample weight"], Int[Array, ""]]:
    """Draws, `spacing` transitions apart, and how many transitions diverged. `log_density` must be a pytree.

    A Gaussian with this `mean` and the covariance `scale @ scale.T` should roughly fit. It only sets the metric.

    >>> log_density = jax.tree_util.Partial(lambda x: -jnp.square(x / 3).sum() / 2)
    >>> drawn, divergences = run_nuts(log_density, jnp.zeros(9), jnp.eye(9), 100, jax.random.key(0), 100, 1)
    >>> round(float(drawn.std())), int(divergences)
    (3, 0)
    """

    def weights_at(position: Float[Array, " weight"]) -> Float[Array, " weight"]:
        return mean + jnp.dot(scale, position, precision="highest")

    def whitened(position: Float[Array, " weight"]) -> Float[Array, ""]:
        return log_density(weights_at(position))

    start_key, warm_up_key, chain_key = jax.random.split(key, 3)
    adaptation = blackjax.window_adaptation(blackjax.nuts, whitened)
    (state, tuned), _ = adaptation.run(warm_up_key, jax.random.normal(start_key, mean.shape), warm_up)
    nuts = blackjax.nuts(whitened, **tuned)

    def transition(state: Any, key: PRNGKeyArray) -> tuple[Any, tuple[Array, Array]]:
        state, info = nuts.step(key, state)
        return state, (state.position, info.is_divergent)

    _, chain = jax.lax.scan(transition, state, jax.random.split(chain_key, count * spacing))
    positions, diverged = chain
    return jax.vmap(weights_at)(positions[spacing - 1 :: spacing]), diverged.sum()
