"""Context networks: from the features of an image's patches to each member's logits.

A network holds one or more members. It is a trunk, which is deterministic, and a head, which has all the dropout,
so that any number of Monte Carlo passes cost one pass of the trunk.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from mcua_jax.config import Context, Member
from mcua_jax.models.layers import Block, Conv, Dense, Mode
from mcua_jax.models.net import Net, Weights, parameter, statistic
from mcua_jax.models.small_cnn import stage

MemberKeys = Shaped[PRNGKeyArray, " member"]
Draws = Weights  # each array has a leading sample axis
DROPOUT_KEYS = "dropout_keys"


class Features(NamedTuple):
    """`planes` are the last feature maps, flattened by channel, row and column; empty if no network reads them."""

    pooled: Float[Array, "image patch feature"]
    logits: Float[Array, "image patch class"]
    planes: Float[Array, "image patch pixel"]


class Hidden(NamedTuple):
    """A trunk's result. `offset` is added to the logits."""

    values: Float[Array, "*image member width"]
    offset: Float[Array, "*image member class"]


class MemberDense(nnx.Module):
    """A dense layer for each member, in float32."""

    def __init__(self, members: int, inputs: int, outputs: int, deviation: float) -> None:
        self.weight, self.bias = parameter(members, inputs, outputs, normal=deviation), parameter(members, outputs)

    def __call__(self, x: Float[Array, "member inputs"]) -> Float[Array, "member outputs"]:
        return jnp.einsum("mi,mio->mo", x, self.weight[...], precision="highest") + self.bias[...]


class Head(nnx.Module):
    """Dense layers for one image, with dropout before each."""

    def __init__(self, layers: Sequence[MemberDense], dropout: float) -> None:
        self.layers, self.last, self.dropout = nnx.List(layers[:-1]), layers[-1], dropout

    def embed(self, x: Float[Array, "member width"], keys: MemberKeys | None) -> Float[Array, "member feature"]:
        """The last layer's input. Without keys there is no dropout."""
        for index, layer in enumerate(self.layers):
            x = jax.nn.relu(layer(self._drop(x, keys, index)))
        return self._drop(x, keys, len(self.layers))

    def __call__(self, hidden: Hidden, keys: MemberKeys | None = None) -> Float[Array, "member class"]:
        return self.last(self.embed(hidden.values, keys)) + hidden.offset

    def _drop(self, x: Float[Array, "member width"], keys: MemberKeys | None, layer: int) -> Array:
        if keys is None:
            return x
        keep = 1 - self.dropout
        mask = jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, layer), keep, x.shape[1:]))(keys)
        return x * mask / keep


class ContextNetwork(nnx.Module):
    head: Head

    def trunk(self, features: Features, training: bool = False) -> Hidden:
        raise NotImplementedError


def plane_shape(pixels: int) -> tuple[int, int]:
    """The squarest height and width with this area, which is how the papers fold a feature map.

    >>> plane_shape(2208 * 7 * 7), plane_shape(2048 * 7 * 7)
    ((336, 322), (392, 256))
    """
    width = next(width for width in range(math.isqrt(pixels), 0, -1) if pixels % width == 0)
    return pixels // width, width


class PlanesNetwork(ContextNetwork):
    """The papers' network, for one member. A tuple's planes stack along the height; each tuple is a channel."""

    def __init__(self, member: Member, pixels: int, classes: int, dropout: float) -> None:
        # A variable and not a constant, so that members of one shape share a compiled program.
        self.tuples = nnx.Variable(np.array(member.tuples, np.int32))
        height, self.width = plane_shape(pixels)
        self.convolutions = Block(*stage(len(member.tuples), 64), *stage(64, 128))
        self.merge = Conv(128, 1, 1, bias=True)
        self.dense = Dense((len(member.tuples[0]) * height // 4) * (self.width // 4), 128, 0.01)
        self.head = Head([MemberDense(1, *pair, 0.01) for pair in itertools.pairwise((128, 128, 64, classes))], dropout)

    def trunk(self, features: Features, training: bool = False) -> Hidden:
        groups = features.planes[:, self.tuples[...]]
        maps = groups.reshape(*groups.shape[:2], -1, self.width).transpose(0, 2, 3, 1)
        merged = self.merge(self.convolutions(maps, Mode(training)))
        values = jax.nn.relu(self.dense(merged.reshape(len(maps), 1, -1)))
        return Hidden(values.astype(jnp.float32), jnp.zeros_like(features.logits[:, :1]))


class CompactNetwork(ContextNetwork):
    """Ours, for all of a branch's members at once.

    Each member projects the pooled features, mixes the patches of a tuple by their place in it, and averages over
    its tuples. The result corrects the patch vote, and starts at zero: a member begins as the vote of its patches.
    """

    def __init__(self, members: Sequence[Member], patches: int, features: int, classes: int, context: Context) -> None:
        count, width = len(members), context.width
        groups, length = max(len(m.tuples) for m in members), max(len(m.tuples[0]) for m in members)
        selection = np.zeros((count, groups, length, patches), np.float32)
        for index, member in enumerate(members):
            selection[index, : len(member.tuples), : len(member.tuples[0])] = np.eye(patches)[np.array(member.tuples)]
        self.selection = nnx.Variable(selection)
        self.centre, self.spread = statistic(features), statistic(features, value=1)
        self.project = parameter(features, count, width, normal=features**-0.5)
        self.mix = parameter(count, length, width, width, normal=width**-0.5)
        self.bias = parameter(count, 1, width)
        layers = [MemberDense(count, width, width, (2 / width) ** 0.5), MemberDense(count, width, classes, 0)]
        self.head = Head(layers, context.dropout)

    def trunk(self, features: Features, training: bool = False) -> Hidden:
        selection = self.selection[...]
        pooled = (features.pooled.astype(jnp.float32) - self.centre[...]) / self.spread[...]
        projected = jnp.einsum("bpf,fmw->bmpw", pooled, self.project[...])
        grouped = jnp.einsum("mglp,bmpw->bmglw", selection, projected)
        lengths = selection.sum((2, 3))[..., None]
        mixed = jnp.einsum("bmglw,mlwv->bmgv", grouped, self.mix[...]) / jnp.sqrt(jnp.maximum(lengths, 1))
        values = jax.nn.relu(mixed + self.bias[...]).mean(2, where=lengths > 0)
        read = selection.any((1, 2))[..., None]
        votes = jax.nn.logsumexp(jax.nn.log_softmax(features.logits)[:, None], 2, where=read) - jnp.log(read.sum(1))
        return Hidden(values, votes)


def build_networks(
    members: Sequence[Member], context: Context, patches: int, pooled_size: int, map_size: int, classes: int
) -> list[Net[ContextNetwork]]:
    """The networks that hold these members, in order."""
    if context.network == "compact":
        return [Net.of(CompactNetwork(members, patches, pooled_size, classes, context))]
    return [Net.of(PlanesNetwork(member, map_size, classes, context.dropout)) for member in members]


def member_count(net: Net[ContextNetwork]) -> int:
    return dict(net.shapes)["head.last.bias"][0]


def sample_logits(
    net: Net[ContextNetwork], weights: Weights, draws: Draws, features: Features
) -> Float[Array, "image member sample class"]:
    """One pass for each draw of the weights or dropout keys; with no draws, one plain pass.

    `vmap` repeats only what a draw reaches, so the trunk runs once unless its own weights are drawn.
    All images meet the same masks, so that no result depends on its batch.
    """

    def one_pass(draw: Draws) -> Float[Array, "image member class"]:
        network = net.bind(weights | draw)
        keys = jax.random.wrap_key_data(draw[DROPOUT_KEYS]) if DROPOUT_KEYS in draw else None
        return jax.vmap(lambda hidden: network.head(hidden, keys))(network.trunk(features))

    return jax.vmap(one_pass, out_axes=2, axis_size=None if draws else 1)(draws)
