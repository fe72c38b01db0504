"""What a sampler is given: a trained context network, with the loss and the batches that trained it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax.config import Context
from mcua_jax.errors import SamplerFailed
from mcua_jax.models.context import Features, MemberKeys, member_keys
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.models.head import Head, Hidden, TrunkAndHead
from mcua_jax.models.losses import FeatureBatch, network_loss


class LossFn(Protocol):
    def __call__(self, params: Tree, batch: Any, key: PRNGKeyArray, /) -> Float[Array, ""]: ...


class Batches(Protocol):
    def __call__(self, key: PRNGKeyArray | None = None, /) -> Iterator[FeatureBatch]: ...


class HiddenBatch(NamedTuple):
    """A `FeatureBatch` after the trunk."""

    hidden: Hidden
    labels: Int[Array | np.ndarray, " row"]
    example_weights: Float[Array | np.ndarray, " row"]


@partial(jax.tree_util.register_dataclass, data_fields=["variables"], meta_fields=["graph", "settings"])
@dataclass(frozen=True)
class _NetworkLoss:
    graph: Graph
    settings: Context
    variables: Variables

    def __call__(self, params: Tree, batch: FeatureBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        loss, _ = network_loss(self.graph, self.settings, self.variables.merged(Variables(params, {})), batch, key)
        return loss


@dataclass(frozen=True)
class Trained:
    """A context network after training on one fold.

    members: the numbers of its members in the whole ensemble.
    settings: the config's `context`.
    images: how many images it trained on. That many times `loss` estimates the negative log-likelihood.
    batches: with a key, training batches without end. With none, one pass in order, the plain views first.
    retrain: gives the variables that training reaches from another seed. Seed 0 gives `variables`.
    opt_state: gives the optimiser's state after its last step.
    """

    graph: Graph
    variables: Variables
    members: Sequence[int]
    settings: Context
    images: int
    batches: Batches
    retrain: Callable[[int], Variables]
    opt_state: Callable[[], optax.OptState]

    @property
    def params(self) -> Tree:
        return self.variables.params

    @property
    def loss(self) -> LossFn:
        """`loss(params, batch, key)` is what training minimised: the mean over images of the sum over members.

        `params` may be any part of `self.params`. It is a pytree, so a jitted step can take it as an argument, and
        then compiles once for all folds.
        """
        return _NetworkLoss(self.graph, self.settings, jax.tree.map(jnp.asarray, self.variables))

    @property
    def has_head(self) -> bool:
        return isinstance(self.graph.module, TrunkAndHead)

    def keys(self, key: PRNGKeyArray) -> MemberKeys:
        return member_keys(key, self.members)

    def head(self, head_params: Tree) -> Head:
        """The network's head, with these parameters."""
        return self.graph.bind(Variables({"head": head_params}, {})).head

    def hidden(self) -> tuple[Hidden, Int[Array, " image"]]:
        """The trunk's result for the plain view of each training image, and their labels."""
        hidden, labels, _ = jax.tree.map(lambda x: jnp.asarray(x[: self.images]), self.hidden_rows)
        return hidden, labels

    @cached_property
    def hidden_rows(self) -> HiddenBatch:
        """The trunk's result for every training view, on the host."""
        if not self.has_head:
            raise SamplerFailed("It works on a head, and this context network has none.")
        variables = jax.tree.map(jnp.asarray, self.variables)
        parts = [
            jax.device_get(HiddenBatch(_run_trunk(self.graph, variables, features), labels, example_weights))
            for features, labels, example_weights in self.batches()
        ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


@partial(jax.jit, static_argnames="graph")
def _run_trunk(graph: Graph, variables: Variables, features: Features) -> Hidden:
    return graph.bind(variables).trunk(features)
