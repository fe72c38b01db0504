"""Our own context network, which reads pooled features and holds all of a branch's members."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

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


class CompactNetwork(TrunkAndHead):
    """Each member projects the features, mixes the patches of a tuple by their place in it, and averages its tuples.

    The result corrects the patch vote, and starts at zero, so a member begins as the vote of its patches.
    Axes: b image, p patch, f feature, m member, t tuple, l place in the tuple, v and w width.
    """

    def __init__(self, members: Sequence[Member], spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> None:
        count, width = len(members), settings.width
        normal = nnx.initializers.normal
        self.member_count = count
        self.selection = nnx.Variable(jnp.asarray(_selection(members, spec.patches)))
        self.standardise = Standardise(spec.features)
        project_shape = spec.features, count, width
        self.project = nnx.Einsum("bpf,fmw->bmpw", project_shape, kernel_init=normal(spec.features**-0.5), rngs=rngs)
        mix_shape = count, self.selection.shape[2], width, width
        self.mix = nnx.Einsum("bmtlw,mlwv->bmtv", mix_shape, kernel_init=normal(width**-0.5), rngs=rngs)
        self.bias = nnx.Param(jnp.zeros((count, 1, width), jnp.float32))
        hidden_layer = member_dense(count, width, width, std=(2 / width) ** 0.5, rngs=rngs)
        last_layer = member_dense(count, width, spec.classes, std=0, rngs=rngs)
        self.head = Head([hidden_layer, last_layer], settings.dropout)

    def trunk(self, features: Features) -> Hidden:
        assert features.logits is not None
        selection = self.selection[...]
        lengths = selection.sum(axis=(2, 3))[..., None]
        x = self.project(self.standardise(features.pooled))
        x = jnp.einsum("mtlp,bmpw->bmtlw", selection, x)
        x = self.mix(x) / jnp.sqrt(jnp.maximum(lengths, 1))
        x = nnx.relu(x + self.bias[...])
        return Hidden(x.mean(axis=2, where=lengths > 0), offset=self._patch_vote(features.logits))

    def _patch_vote(self, logits: Float[Array, "image patch class"]) -> Float[Array, "image member class"]:
        """The log of the mean probabilities of the patches that each member reads."""
        is_read = self.selection[...].any(axis=(1, 2))[..., None]
        log_probabilities = nnx.log_softmax(logits)[:, None]
        return nnx.logsumexp(log_probabilities, axis=2, where=is_read) - jnp.log(is_read.sum(axis=1))


CONTEXT_NETWORKS["compact"] = ContextArchitecture(CompactNetwork, joint=True)
