"""What training minimises, and what samplers treat as the negative log-likelihood."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax.config import Optimisation
from mcua_jax.models.context import ContextNetwork, Features, MemberLogits
from mcua_jax.models.graph import Graph, Tree, Variables, updated_batch_stats
from mcua_jax.registry import Registry


class Loss(Protocol):
    def __call__(
        self, logits: Float[Array, "*batch class"], targets: Float[Array, "*batch class"], /
    ) -> Float[Array, "*batch"]:
        """One value for each row. The targets are one-hot labels after any smoothing."""


# Compiled steps know a loss by its name alone.
LOSSES: Registry[Loss] = Registry("loss", on_change=jax.clear_caches)
LOSSES["cross_entropy"] = optax.softmax_cross_entropy


class FeatureBatch(NamedTuple):
    """`example_weights` balance the classes."""

    features: Features
    labels: Int[Array | np.ndarray, " image"]
    example_weights: Float[Array | np.ndarray, " image"]


def example_losses(
    settings: Optimisation, logits: Float[Array, "example *member class"], labels: Int[Array | np.ndarray, " example"]
) -> Float[Array, "example *member"]:
    """The stage's loss, against targets that spread its `label_smoothing` evenly over the classes.

    >>> round(float(example_losses(Optimisation(), jnp.zeros((1, 2)), jnp.array([0]))[0]), 3)  # ln 2
    0.693
    """
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), settings.label_smoothing)
    targets = jnp.expand_dims(targets, range(1, logits.ndim - 1))
    return LOSSES[settings.loss](logits, jnp.broadcast_to(targets, logits.shape))


def batch_loss(
    settings: Optimisation,
    logits: MemberLogits,
    labels: Int[Array | np.ndarray, " image"],
    example_weights: Float[Array | np.ndarray, " image"],
) -> Float[Array, ""]:
    """The weighted mean over the images of the sum over the members, which share no parameter.

    >>> round(float(batch_loss(Optimisation(), jnp.zeros((4, 3, 2)), jnp.zeros(4, int), jnp.ones(4))), 2)  # 3 ln 2
    2.08
    """
    return (example_weights * example_losses(settings, logits, labels).sum(axis=1)).mean()


def network_loss(
    graph: Graph[ContextNetwork], settings: Optimisation, variables: Variables, batch: FeatureBatch, key: PRNGKeyArray
) -> tuple[Float[Array, ""], Tree]:
    """`batch_loss` of a training pass, with dropout, and the batch statistics after it.

    >>> from mcua_jax.config import Context, Member
    >>> from mcua_jax.models import CONTEXT_NETWORKS, FeatureSpec
    >>> (graph,) = CONTEXT_NETWORKS["compact"].graphs([Member("one", ((0,),))], FeatureSpec(1, 5, 0, 2), Context())
    >>> batch = FeatureBatch(Features(jnp.ones((4, 1, 5)), logits=jnp.zeros((4, 1, 2))), np.zeros(4, int), np.ones(4))
    >>> key = jax.random.key(0)
    >>> round(float(network_loss(graph, Context(), Variables.of(graph.init(key)), batch, key)[0]), 3)
    0.693
    """
    network = graph.bind(variables)
    network.train(expects_gradient=True)
    logits = network(batch.features, key)
    loss = batch_loss(settings, logits, batch.labels, batch.example_weights)
    return loss, updated_batch_stats(network, variables.batch_stats)
