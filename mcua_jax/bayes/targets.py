"""The posteriors that the built-in samplers aim at: over a network's last layer, its head, or all of it.

The first two run the trunk once, so their steps cost next to nothing.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mcua_jax.bayes.laplace import Gaussian, fit_laplace
from mcua_jax.bayes.posterior import Posterior
from mcua_jax.bayes.trained import HiddenBatch, Trained
from mcua_jax.config import Context
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.models.head import Hidden
from mcua_jax.models.losses import batch_loss, example_losses

Layers = Literal["last", "head", "all"]
_SMALLEST_PRIOR_STD = 1e-3


class Target(NamedTuple):
    """`params` are where a chain starts, and `batches(key)` has no end."""

    posterior: Posterior
    params: Tree
    batches: Callable[[PRNGKeyArray], Iterator[Any]]


@partial(jax.tree_util.register_dataclass, data_fields=[], meta_fields=["graph", "settings"])
@dataclass(frozen=True)
class _HeadLoss:
    graph: Graph
    settings: Context

    def __call__(self, params: Tree, batch: HiddenBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        logits = self.graph.bind(Variables(params, {})).head.on_batch(batch.hidden, key)
        return batch_loss(self.settings, logits, batch.labels, batch.example_weights)


@partial(jax.tree_util.register_dataclass, data_fields=[], meta_fields=["settings"])
@dataclass(frozen=True)
class LastLayerLoss:
    """Without dropout, so that it has one exact posterior. The batch's activations are the last layer's inputs."""

    settings: Context

    def __call__(self, params: Tree, batch: HiddenBatch, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
        last = params["head"]["last"]
        logits = jnp.einsum("rmi,mio->rmo", batch.hidden.activations, last["kernel"], precision="highest")
        logits = logits + last["bias"] + batch.hidden.offset
        return batch_loss(self.settings, logits, batch.labels, batch.example_weights)


def last_layer_rows(trained: Trained) -> HiddenBatch:
    """Every training view, with the last layer's inputs as its activations."""
    rows = trained.hidden_rows
    head = trained.head(trained.params["head"])
    inputs = jax.vmap(head.embed, in_axes=(0, None))(rows.hidden.activations, None)
    return rows._replace(hidden=Hidden(np.asarray(inputs), rows.hidden.offset))  # type: ignore[arg-type]


def as_last_layer(layers: Float[np.ndarray, "*sample member input+1 class"]) -> Tree:
    """The bias is the weight of one more input, which is always 1."""
    return {"head": {"last": {"kernel": layers[..., :-1, :], "bias": layers[..., -1, :]}}}


@partial(jax.jit, static_argnames="settings")
def _loss_and_derivatives(settings: Context, logits: Array, labels: Array) -> tuple[Array, Array, Array]:
    def loss(logits: Array, label: Array) -> Array:
        return example_losses(settings, logits[None], label[None])[0]

    values, grads = jax.vmap(jax.value_and_grad(loss))(logits, labels)
    return values, grads, jax.vmap(jax.hessian(loss))(logits, labels)


def last_layer_gaussians(trained: Trained, rows: HiddenBatch, prior_precision: float | None) -> list[Gaussian]:
    """Each member's Laplace approximation. An image counts once, however many views it has."""
    row_weights = rows.example_weights * trained.images / len(rows.labels)
    inputs = np.pad(rows.hidden.activations, ((0, 0), (0, 0), (0, 1)), constant_values=1)

    def derivatives(member: int, outputs: np.ndarray) -> tuple[np.ndarray, ...]:
        logits = np.float32(outputs + rows.hidden.offset[:, member])
        found = _loss_and_derivatives(trained.settings, logits, rows.labels)
        return tuple(np.einsum("r,r...->r...", row_weights, np.asarray(x, np.float64)) for x in found)

    classes = rows.hidden.offset.shape[-1]
    members = range(len(trained.members))
    return [
        fit_laplace(inputs[:, member], classes, partial(derivatives, member), prior_precision) for member in members
    ]


def target_of(trained: Trained, layers: Layers | None, prior_precision: float | None, batch_size: int) -> Target:
    """`layers` is by default the head, or all of a network that has none.

    With no `prior_precision`, the last layer takes Laplace's, and any other array a prior as wide as its values are.
    `batch_size` is for the head and the last layer. The whole network takes its training batches.
    """
    layers = layers or ("head" if trained.has_head else "all")
    if layers == "last":
        rows = last_layer_rows(trained)
        gaussians = last_layer_gaussians(trained, rows, prior_precision)
        modes = np.array([gaussian.mean for gaussian in gaussians], np.float32)
        precisions = np.array([gaussian.prior_precision for gaussian in gaussians], np.float32)
        stds = np.broadcast_to(precisions[:, None, None] ** -0.5, modes.shape)
        posterior = Posterior(LastLayerLoss(trained.settings), trained.images, as_last_layer(stds))
        return Target(posterior, as_last_layer(modes), partial(_minibatches, rows, batch_size))

    def prior_std(array: np.ndarray) -> np.float32:
        root_mean_square = max(np.sqrt(np.square(array).mean()), _SMALLEST_PRIOR_STD)
        return np.float32(prior_precision**-0.5 if prior_precision else root_mean_square)

    if layers == "all":
        posterior = Posterior(trained.loss, trained.images, jax.tree.map(prior_std, trained.params))
        return Target(posterior, trained.params, trained.batches)
    batches = partial(_minibatches, trained.hidden_rows, batch_size)
    params = {"head": trained.params["head"]}
    posterior = Posterior(_HeadLoss(trained.graph, trained.settings), trained.images, jax.tree.map(prior_std, params))
    return Target(posterior, params, batches)


def _minibatches(rows: HiddenBatch, size: int, key: PRNGKeyArray) -> Iterator[HiddenBatch]:
    rng = np.random.default_rng(jax.random.key_data(key).tolist())
    picks = (rng.integers(len(rows.labels), size=size) for _ in itertools.count())
    return (jax.tree.map(itemgetter(picked), rows) for picked in picks)
