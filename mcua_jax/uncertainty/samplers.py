"""Samplers: ways to draw several plausible versions of a trained context network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray, Shaped

from mcua_jax.models.context import DROPOUT_KEYS, ContextNetwork, Draws, Hidden
from mcua_jax.models.net import Net, Weights
from mcua_jax.registry import Registry
from mcua_jax.uncertainty.posteriors import draw_laplace, draw_swag, sgd_iterates

ENSEMBLE_SEEDS = 5
_SWAG_BATCH, _SWAG_RATE = 16, 0.01


@dataclass(frozen=True)
class Trained:
    """A context network after training on one fold.

    members: the numbers of its members in the whole ensemble.
    hidden: gives the trunk's result for the fold's training images, and their labels.
    retrain: gives the weights that training reaches from another seed. Seed 0 gives `weights`.
    """

    net: Net[ContextNetwork]
    weights: Weights
    members: Sequence[int]
    hidden: Callable[[], tuple[Hidden, Int[Array, " image"]]]
    retrain: Callable[[int], Weights]

    def keys(self, key: PRNGKeyArray) -> Shaped[PRNGKeyArray, " member"]:
        return jax.vmap(jax.random.fold_in, (None, 0))(key, np.array(self.members))


class Sampler(Protocol):
    def __call__(self, trained: Trained, count: int, key: PRNGKeyArray, /) -> Draws:
        """Up to `count` replacements for some of the weights, stacked on a new first axis. No draws mean one pass.

        The entry `DROPOUT_KEYS` switches dropout on. Draws are saved, so prediction needs no sampler.
        """


SAMPLERS: Registry[Sampler] = Registry("sampler")


@SAMPLERS.register("mc_dropout")
def mc_dropout(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """Dropout masks keyed on the seed, the member and the sample."""
    of_sample = jax.vmap(jax.random.fold_in, (0, None))
    keys = jax.vmap(of_sample, (None, 0))(trained.keys(key), np.arange(count))
    return {DROPOUT_KEYS: jax.random.key_data(keys)}


@SAMPLERS.register("deterministic")
def deterministic(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    return {}


@SAMPLERS.register("deep_ensemble")
def deep_ensemble(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """The context network trained from several seeds, over the same backbone."""
    replicas = [trained.retrain(seed) for seed in range(min(count, ENSEMBLE_SEEDS))]
    return jax.tree.map(lambda *values: np.stack(values), *replicas)


@SAMPLERS.register("laplace")
def laplace(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """A Gaussian over each member's last layer, with a unit prior precision."""
    hidden, _ = trained.hidden()
    head = trained.net.bind(trained.weights).head
    inputs = jax.vmap(lambda values: head.embed(values, None))(hidden.values)
    inputs = jnp.pad(inputs, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    logits = jax.vmap(lambda hidden: head(hidden))(hidden)
    layers = jnp.concatenate([head.last.weight[...], head.last.bias[...][:, None]], 1)
    drawn = np.stack(
        [draw_laplace(layers[m], inputs[:, m], logits[:, m], 1.0, count, k) for m, k in enumerate(trained.keys(key))], 1
    )
    return {"head.last.weight": drawn[:, :, :-1], "head.last.bias": drawn[:, :, -1]}


@SAMPLERS.register("swag")
def swag(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """A Gaussian over each member's head, fitted to where further SGD at a constant rate wanders."""
    net, weights = trained.net, trained.weights
    descent_key, draw_key = jax.random.split(key)

    def loss(head_weights: Weights, batch: tuple[Hidden, Array], key: PRNGKeyArray) -> Array:
        (hidden, labels), head = batch, net.bind(head_weights).head
        keys = jax.random.split(key, hidden.values.shape[:2])
        logits = jax.vmap(lambda hidden, keys: head(hidden, keys))(hidden, keys)
        labels = jnp.broadcast_to(labels[:, None], logits.shape[:2])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum(1).mean()

    start = {name: value for name, value in weights.items() if name.startswith("head.")}
    iterates = sgd_iterates(loss, start, trained.hidden(), _SWAG_RATE, _SWAG_BATCH, descent_key)
    return jax.vmap(lambda own, key: draw_swag(own, count, key), (1, 0), 1)(iterates, trained.keys(draw_key))
