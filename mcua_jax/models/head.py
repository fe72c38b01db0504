"""The form that our own context networks share: a deterministic trunk, and a head that has all the dropout.

Any number of Monte Carlo passes then cost one pass of the trunk, and a sampler can work on the head alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mcua_jax.models.context import ContextNetwork, Features, MemberKeys, MemberLogits


class Hidden(NamedTuple):
    """A trunk's result. The head reads `activations`, and adds `offset` to its logits."""

    activations: Float[Array, "*image member width"]
    offset: Float[Array, "*image member class"]


def member_dense(members: int, inputs: int, outputs: int, std: float, *, rngs: nnx.Rngs) -> nnx.Einsum:
    """A dense layer for each member, from `[member, inputs]` to `[member, outputs]`.

    >>> member_dense(2, 5, 3, std=0.01, rngs=nnx.Rngs(0))(np.ones((2, 5))).shape
    (2, 3)
    """
    return nnx.Einsum(
        "mi,mio->mo",
        kernel_shape=(members, inputs, outputs),
        bias_shape=(members, outputs),
        kernel_init=nnx.initializers.normal(std),
        precision="highest",
        rngs=rngs,
    )


class Head(nnx.Module):
    """Dense layers for one image, with dropout before each. They never compute in less than float32."""

    def __init__(self, layers: Sequence[nnx.Einsum], dropout: float) -> None:
        self.layers = nnx.List(layers[:-1])
        self.last = layers[-1]
        # The rate's type decides the masks' random bits, which must not change when JAX is set to 64 bits.
        self.dropout = nnx.Dropout(np.float32(dropout))  # type: ignore[arg-type]

    def __call__(self, hidden: Hidden, keys: MemberKeys | None = None) -> Float[Array, "member class"]:
        return self.last(self.embed(hidden.activations, keys)) + hidden.offset

    def embed(self, x: Float[Array, "member width"], keys: MemberKeys | None) -> Float[Array, "member feature"]:
        """The last layer's input. Without keys there is no dropout."""
        for number, layer in enumerate(self.layers):
            x = self._drop(x, keys, number)
            x = nnx.relu(layer(x))
        return self._drop(x, keys, len(self.layers))

    def _drop(self, x: Float[Array, "member width"], keys: MemberKeys | None, layer: int) -> Array:
        def of_member(row: Array, key: PRNGKeyArray) -> Array:
            return self.dropout(row, deterministic=False, rngs=jax.random.fold_in(key, layer))

        return x if keys is None else jax.vmap(of_member)(x, keys)

    def on_batch(self, hidden: Hidden, key: PRNGKeyArray) -> MemberLogits:
        """With other masks for each image, as in training."""
        keys = jax.random.split(key, hidden.activations.shape[:2])
        return jax.vmap(self.__call__)(hidden, keys)


class TrunkAndHead(ContextNetwork):
    head: Head

    def trunk(self, features: Features) -> Hidden:
        raise NotImplementedError

    def __call__(self, features: Features, key: PRNGKeyArray) -> MemberLogits:
        return self.head.on_batch(self.trunk(features), key)

    def sample(self, features: Features, keys: MemberKeys | None) -> MemberLogits:
        return jax.vmap(self.head.__call__, in_axes=(0, None))(self.trunk(features), keys)
