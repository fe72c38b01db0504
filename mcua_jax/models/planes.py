"""The papers' context network: a CNN over the patches' feature maps, each folded into a plane."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from mcua_jax.config import Context, Member
from mcua_jax.models.context import CONTEXT_NETWORKS, ContextArchitecture, Features, FeatureSpec
from mcua_jax.models.head import Head, Hidden, TrunkAndHead, member_dense
from mcua_jax.models.layers import Block, at_least_float32, conv, set_compute_dtype
from mcua_jax.models.small_cnn import stage

_DENSE_STD = 0.01


def plane_shape(pixels: int) -> tuple[int, int]:
    """The squarest height and width with this area, which is how the papers fold a feature map.

    >>> plane_shape(2208 * 7 * 7), plane_shape(2048 * 7 * 7)
    ((336, 322), (392, 256))
    """
    width = next(width for width in range(math.isqrt(pixels), 0, -1) if pixels % width == 0)
    return pixels // width, width


class PlanesNetwork(TrunkAndHead):
    """One member. The planes of a tuple stack along the height, and each tuple is a channel."""

    member_count = 1

    def __init__(self, members: Sequence[Member], spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> None:
        (member,) = members
        # A variable and not a constant, so that members of one shape share a compiled program.
        self.tuples = nnx.Variable(jnp.array(member.tuples, jnp.int32))
        channels, length = self.tuples.shape
        height, self.width = plane_shape(spec.pixels)
        self.classes = spec.classes
        self.convolutions = Block(*stage(channels, 64, rngs=rngs), *stage(64, 128, rngs=rngs))
        self.merge = conv(128, 1, 1, bias=True, rngs=rngs)
        merged_pixels = (length * height // 4) * (self.width // 4)
        self.dense = nnx.Linear(merged_pixels, 128, kernel_init=nnx.initializers.normal(_DENSE_STD), rngs=rngs)
        sizes = itertools.pairwise((128, 128, 64, spec.classes))
        layers = [member_dense(1, inputs, outputs, _DENSE_STD, rngs=rngs) for inputs, outputs in sizes]
        self.head = Head(layers, settings.dropout)
        set_compute_dtype(self, spec.dtype)

    def trunk(self, features: Features) -> Hidden:
        groups = jnp.asarray(features.planes)[:, self.tuples[...]]
        images, channels = groups.shape[:2]
        x = groups.reshape(images, channels, -1, self.width).transpose(0, 2, 3, 1)
        x = self.merge(self.convolutions(x))
        x = nnx.relu(self.dense(x.reshape(images, -1)))
        activations = at_least_float32(x)[:, None]
        return Hidden(activations, offset=jnp.zeros((images, 1, self.classes), activations.dtype))


CONTEXT_NETWORKS["planes"] = ContextArchitecture(PlanesNetwork, reads_planes=True)
