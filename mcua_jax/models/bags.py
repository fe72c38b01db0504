"""The context network for feature files, whose bags have any number of patches in any arrangement."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.config import FEATURE_FILES, Context, Member
from mcua_jax.errors import UserError
from mcua_jax.models.architecture import BACKBONES, Architecture, Spec
from mcua_jax.models.context import CONTEXT_NETWORKS, ContextArchitecture, Features, FeatureSpec
from mcua_jax.models.head import Head, Hidden, TrunkAndHead, member_dense
from mcua_jax.models.layers import Block, Standardise
from mcua_jax.models.pretrained import IMAGENET
from mcua_jax.patterns import WINDOW_CENTRE, Tuples

# The probe on a bag's mean all but fits the training bags. With its whole logits, a member would have nothing to learn.
_PROBE_SHARE = 0.5


def distinct_shapes(tuples: Tuples) -> Tuples:
    """One placement of each shape in the 3x3 window. Every patch is the centre of a window, which covers the others.

    >>> distinct_shapes(((0, 1), (1, 2), (3, 4), (4, 5), (0, 3), (1, 4)))
    ((3, 4), (1, 4))
    """
    shapes: dict[bytes, tuple[int, ...]] = {}
    for places in sorted(tuples, key=lambda places: WINDOW_CENTRE not in places):
        cells = np.stack(np.divmod(places, 3), axis=1)
        shapes.setdefault((cells - cells[0]).tobytes(), places)
    return tuple(shapes.values())


class TupleAttention(nnx.Module):
    """One member's trunk. It mixes the patches of each tuple, and pools the tuples of a bag by attention.

    Axes: b bag, p patch, t tuple, l place in the tuple, v and w width.
    """

    def __init__(self, member: Member, features: int, width: int, rngs: nnx.Rngs) -> None:
        self.tuples = distinct_shapes(member.tuples)
        length = len(self.tuples[0])
        self.project = nnx.Linear(features, width, use_bias=False, rngs=rngs)
        kernel_init = nnx.initializers.normal((length * width) ** -0.5)
        self.mix = nnx.Einsum("bptlw,lwv->bptv", (length, width, width), (width,), kernel_init=kernel_init, rngs=rngs)
        # Zero, so that a member begins as the mean over its tuples.
        self.attend = nnx.Linear(width, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: Float[Array, "bag patch feature"], features: Features) -> Float[Array, "bag width"]:
        assert features.windows is not None and features.mask is not None
        places = features.windows[..., np.array(self.tuples)]
        x = jax.vmap(lambda patches, numbers: patches[numbers])(self.project(x), places)
        # A missing neighbour counts as the mean training patch.
        x = jnp.where(places[..., None] >= 0, x, 0)
        x = nnx.relu(self.mix(x))
        attention = nnx.softmax(self.attend(x), axis=(1, 2), where=features.mask[..., None, None])
        return (attention * x).sum(axis=(1, 2))


class AttentionNetwork(TrunkAndHead):
    def __init__(self, members: Sequence[Member], spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> None:
        count, width = len(members), settings.width
        self.member_count = count
        self.standardise = Standardise(spec.features)
        self.trunks = nnx.List([TupleAttention(member, spec.features, width, rngs) for member in members])
        hidden_layer = member_dense(count, width, width, std=(2 / width) ** 0.5, rngs=rngs)
        last_layer = member_dense(count, width, spec.classes, std=width**-0.5, rngs=rngs)
        self.head = Head([hidden_layer, last_layer], settings.dropout)

    def trunk(self, features: Features) -> Hidden:
        if features.windows is None:
            raise UserError("The context network attention reads feature files. For images, take compact.")
        x = self.standardise(features.pooled)
        activations = jnp.stack([trunk(x, features) for trunk in self.trunks], axis=1)
        assert features.logits is not None and features.mask is not None
        probe = nnx.log_softmax(features.logits.mean(axis=1, where=features.mask[..., None]))
        return Hidden(activations, offset=jnp.repeat(_PROBE_SHARE * probe[:, None], self.member_count, axis=1))


def describe_bags(features: int) -> Spec:
    """The spec of a backbone that is only a patch head, over this many features.

    >>> describe_bags(1024)["sizes"]
    [(1024, 0)]
    """
    return {"sizes": [(features, 0)], "statistics": IMAGENET}


BACKBONES[FEATURE_FILES] = Architecture(lambda spec, patch, rngs: [Block()])
CONTEXT_NETWORKS["attention"] = ContextArchitecture(AttentionNetwork, joint=True, reads_bags=True)
