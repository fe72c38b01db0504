"""Samplers: ways to draw several plausible versions of a trained context network.

The examples use this stand-in for a trained network of two members:

>>> from mcua_jax.config import Context, Member
>>> from mcua_jax.models import CONTEXT_NETWORKS, FeatureSpec
>>> members = Member("left", ((0,),)), Member("pair", ((0, 1),))
>>> (graph,) = CONTEXT_NETWORKS["compact"].graphs(members, FeatureSpec(2, 10, 0, 3), Context(width=8))
>>> train = lambda seed: Variables.of(graph.init(jax.random.key(seed)))
>>> hidden = lambda: (Hidden(jnp.ones((5, 2, 8)), jnp.zeros((5, 2, 3))), jnp.arange(5) % 3)
>>> trained, key = Trained(graph, train(0), range(2), hidden, train), jax.random.key(0)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray

from mcua_jax.bayes.posteriors import draw_laplace, draw_swag, sgd_iterates
from mcua_jax.models.context import Draws as Draws
from mcua_jax.models.context import MemberKeys, dropout_keys, member_keys
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.models.head import Head, Hidden
from mcua_jax.registry import Registry

ENSEMBLE_SEEDS = 5
NEED_HEAD = ("laplace", "swag")  # these work on the head of a `TrunkAndHead`
_SWAG_BATCH, _SWAG_RATE = 16, 0.01


@dataclass(frozen=True)
class Trained:
    """A context network after training on one fold.

    members: the numbers of its members in the whole ensemble.
    hidden: gives the trunk's result for the fold's training images, and their labels.
    retrain: gives the variables that training reaches from another seed. Seed 0 gives `variables`.
    """

    graph: Graph
    variables: Variables
    members: Sequence[int]
    hidden: Callable[[], tuple[Hidden, Int[Array, " image"]]]
    retrain: Callable[[int], Variables]

    @property
    def params(self) -> Tree:
        return self.variables.params

    def keys(self, key: PRNGKeyArray) -> MemberKeys:
        return member_keys(key, self.members)

    def head(self, head_params: Tree) -> Head:
        """The network's head, with these parameters."""
        return self.graph.bind(Variables({"head": head_params}, {})).head


class Sampler(Protocol):
    def __call__(self, trained: Trained, count: int, key: PRNGKeyArray, /) -> Draws:
        """Up to `count` replacements for some of the variables, stacked on a new first axis.

        Draws are saved, so prediction needs no sampler.
        """


SAMPLERS: Registry[Sampler] = Registry("sampler")


@SAMPLERS.register("mc_dropout")
def mc_dropout(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """Dropout masks keyed on the seed, the member and the sample, as key data `[sample, member, 2]`.

    >>> mc_dropout(trained, 50, key).dropout_keys.shape
    (50, 2, 2)
    """
    return Draws(dropout_keys=dropout_keys(key, trained.members, count))


@SAMPLERS.register("deterministic")
def deterministic(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """No draws, which means one pass without dropout.

    >>> deterministic(trained, 50, key)
    Draws(params={}, batch_stats={}, dropout_keys=None)
    """
    return Draws()


@SAMPLERS.register("deep_ensemble")
def deep_ensemble(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """The context network trained from up to five seeds, over the same backbone. Every variable gets a sample axis.

    >>> deep_ensemble(trained, 50, key).params["head"]["last"]["bias"].shape
    (5, 2, 3)
    """
    replicas = [trained.retrain(seed) for seed in range(min(count, ENSEMBLE_SEEDS))]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *replicas)
    return Draws(stacked.params, stacked.batch_stats)


@SAMPLERS.register("laplace")
def laplace(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """A Gaussian over each member's last layer, with a unit prior precision: `[sample, member, width, class]`.

    >>> laplace(trained, 50, key).params["head"]["last"]["kernel"].shape
    (50, 2, 8, 3)
    """
    hidden, _ = trained.hidden()
    head = trained.head(trained.params["head"])
    logits = jax.vmap(head.__call__)(hidden)
    inputs = jax.vmap(head.embed, in_axes=(0, None))(hidden.activations, None)
    # The bias is drawn as the weight of one more input, which is always 1.
    inputs = jnp.pad(inputs, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    last = trained.params["head"]["last"]
    means = jnp.concatenate([last["kernel"], last["bias"][:, None]], axis=1)
    by_member = [
        draw_laplace(means[member], inputs[:, member], logits[:, member], 1.0, count, member_key)
        for member, member_key in enumerate(trained.keys(key))
    ]
    drawn = np.stack(by_member, axis=1)
    return Draws({"head": {"last": {"kernel": drawn[:, :, :-1], "bias": drawn[:, :, -1]}}})


@SAMPLERS.register("swag")
def swag(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """A Gaussian over each member's head, fitted to where further SGD at a constant rate wanders.

    >>> swag(trained, 50, key).params["head"]["layers"][0]["kernel"].shape
    (50, 2, 8, 8)
    """
    descent_key, draw_key = jax.random.split(key)

    def loss_fn(head_params: Tree, batch: tuple[Hidden, Array], key: PRNGKeyArray) -> Array:
        hidden, labels = batch
        logits = trained.head(head_params).on_batch(hidden, key)
        labels = jnp.broadcast_to(labels[:, None], logits.shape[:2])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.sum(axis=1).mean()

    def draw_member(member_iterates: Tree, key: PRNGKeyArray) -> Tree:
        return draw_swag(member_iterates, count, key)

    iterates = sgd_iterates(loss_fn, trained.params["head"], trained.hidden(), _SWAG_RATE, _SWAG_BATCH, descent_key)
    drawn = jax.vmap(draw_member, in_axes=(1, 0), out_axes=1)(iterates, trained.keys(draw_key))
    return Draws({"head": drawn})
