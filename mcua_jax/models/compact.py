"""Our own context networks, each of which holds all of a branch's members."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from mcua_jax.config import Context, Member
from mcua_jax.models.context import CONTEXT_NETWORKS, ContextArchitecture, Features, FeatureSpec
from mcua_jax.models.head import Head, Hidden, TrunkAndHead, member_dense
from mcua_jax.models.layers import Standardise


def _selection(members: Sequence[Member], patches: int) -> Float[np.ndarray, "member tuple place patch"]:
    """One-hot patch numbers. Members with fewer or shorter tuples are padded with zeros."""
    most_tuples = max(len(member.tuples) for member in members)
    longest = max(len(member.tuples[0]) for member in members)
    selection = np.zeros((len(members), most_tuples, longest, patches), np.float32)
    for number, member in enumerate(members):
        tuples = np.array(member.tuples)
        selection[number, : tuples.shape[0], : tuples.shape[1]] = np.eye(patches)[tuples]
    return selection


class TupleNetwork(TrunkAndHead):
    """Each member projects its inputs, mixes the patches of a tuple by their place in it, and averages its tuples.

    The result corrects the patch head, and starts at zero, so a member begins as the vote of its patches.
    Axes: b image, p patch, f input, m member, t tuple, l place in the tuple, v and w width.
    """

    def __init__(
        self, members: Sequence[Member], spec: FeatureSpec, settings: Context, inputs: int, rngs: nnx.Rngs
    ) -> None:
        count, width = len(members), settings.width
        normal = nnx.initializers.normal
        self.member_count = count
        self.selection = nnx.Variable(jnp.asarray(_selection(members, spec.patches)))
        self.project = nnx.Einsum("bpf,fmw->bmpw", (inputs, count, width), kernel_init=normal(inputs**-0.5), rngs=rngs)
        mix_shape = count, self.selection.shape[2], width, width
        self.mix = nnx.Einsum("bmtlw,mlwv->bmtv", mix_shape, kernel_init=normal(width**-0.5), rngs=rngs)
        self.bias = nnx.Param(jnp.zeros((count, 1, width), jnp.float32))
        hidden_layer = member_dense(count, width, width, std=(2 / width) ** 0.5, rngs=rngs)
        last_layer = member_dense(count, width, spec.classes, std=0, rngs=rngs)
        self.head = Head([hidden_layer, last_layer], settings.dropout)

    def mix_tuples(self, x: Float[Array, "image patch input"]) -> Float[Array, "image member width"]:
        selection = self.selection[...]
        lengths = selection.sum(axis=(2, 3))[..., None]
        x = self.project(x)
        x = jnp.einsum("mtlp,bmpw->bmtlw", selection, x)
        x = self.mix(x) / jnp.sqrt(jnp.maximum(lengths, 1))
        x = nnx.relu(x + self.bias[...])
        return x.mean(axis=2, where=lengths > 0)

    @property
    def is_read(self) -> Bool[Array, "member patch 1"]:
        return self.selection[...].any(axis=(1, 2))[..., None]


class CompactNetwork(TupleNetwork):
    """It reads the patches' features, and corrects the log of their mean probabilities."""

    def __init__(self, members: Sequence[Member], spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> None:
        super().__init__(members, spec, settings, spec.features, rngs)
        self.standardise = Standardise(spec.features)

    def trunk(self, features: Features) -> Hidden:
        assert features.logits is not None
        log_probabilities = nnx.log_softmax(features.logits)[:, None]
        vote = nnx.logsumexp(log_probabilities, axis=2, where=self.is_read) - jnp.log(self.is_read.sum(axis=1))
        return Hidden(self.mix_tuples(self.standardise(features.pooled)), offset=vote)


class VoteNetwork(TupleNetwork):
    """It reads only the patches' class probabilities, and corrects their mean logits.

    It cannot memorise training images, as a network over thousands of features does where patients are few. After a
    cross-validated probe it trains on held-out logits, and so learns the errors that the probe makes on new patients.
    """

    def __init__(self, members: Sequence[Member], spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> None:
        super().__init__(members, spec, settings, spec.classes, rngs)

    def trunk(self, features: Features) -> Hidden:
        assert features.logits is not None
        logits = features.logits - features.logits.mean(axis=-1, keepdims=True)
        vote = (self.is_read * logits[:, None]).sum(axis=2) / self.is_read.sum(axis=1)
        return Hidden(self.mix_tuples(nnx.softmax(logits)), offset=vote)


CONTEXT_NETWORKS["compact"] = ContextArchitecture(CompactNetwork, joint=True)
CONTEXT_NETWORKS["vote"] = ContextArchitecture(VoteNetwork, joint=True)
