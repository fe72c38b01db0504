"""Context networks: from the features of an image's patches to the logits of one or more members."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt32

from mcua_jax.config import Context, Member
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.models.layers import call_with_key
from mcua_jax.registry import Registry

MemberKeys = Shaped[PRNGKeyArray, " member"]
MemberLogits = Float[Array, "image member class"]


class Features(NamedTuple):
    """What a backbone gives for the patches of each image, in row-major order.

    `planes` are the last feature maps, flattened by channel, row and column. They are None unless a network reads
    them. `logits` are the patch head's, and every context network gets them.

    The last two are None unless the rows are bags from feature files, padded to one length. `mask` marks the patches
    to pool over. `windows` numbers the 3x3 patches around each one in row-major order, with -1 where there is none.
    """

    pooled: Float[Array, "*image patch feature"]
    planes: Float[Array, "*image patch pixel"] | None = None
    logits: Float[Array, "*image patch class"] | None = None
    mask: Bool[Array, "*image patch"] | None = None
    windows: Int[Array, "*image patch 9"] | None = None

    def mean(self) -> Float[Any, "*image feature"]:
        """Each image's mean over its patches, in float32. It stays on the host or the device, where it is."""
        pooled = self.pooled.astype(np.float32)
        return pooled.mean(axis=-2) if self.mask is None else pooled.mean(axis=-2, where=self.mask[..., None])


class FeatureSpec(NamedTuple):
    """The sizes of the axes of `Features`, and the type that the run computes in."""

    patches: int
    features: int
    pixels: int
    classes: int
    dtype: DTypeLike = jnp.float32


class Draws(NamedTuple):
    """Versions of a trained network. Every array has a leading sample axis, and replaces the one at its path.

    `dropout_keys` is key data, and switches dropout on. With no arrays at all there is one plain pass.
    """

    params: Tree = {}  # noqa: RUF012  (never changed in place)
    batch_stats: Tree = {}  # noqa: RUF012
    dropout_keys: UInt32[Array | np.ndarray, "sample member 2"] | None = None

    @property
    def variables(self) -> Variables:
        return Variables(self.params, self.batch_stats)


class ContextNetwork(nnx.Module):
    """Holds `member_count` members. They share no parameter, so they train as if each were alone."""

    member_count: int

    def __call__(self, features: Features, key: PRNGKeyArray) -> MemberLogits:
        """A training pass, in which each image has its own dropout masks."""
        raise NotImplementedError

    def sample(self, features: Features, keys: MemberKeys | None) -> MemberLogits:
        """An inference pass, with dropout if there are keys. All images meet the same masks."""
        raise NotImplementedError


@dataclass(frozen=True)
class ContextArchitecture:
    """A family of context networks. `build` gets one member at a time or, if `joint`, all of a branch's at once.

    `reads_bags` promises that it takes any number of patches, and obeys `Features.mask`.
    """

    build: Callable[[Sequence[Member], FeatureSpec, Context, nnx.Rngs], ContextNetwork]
    joint: bool = False
    reads_planes: bool = False
    reads_bags: bool = False

    def graphs(
        self, members: Sequence[Member], spec: FeatureSpec, settings: Context
    ) -> tuple[Graph[ContextNetwork], ...]:
        """The networks that hold these members, in order."""

        def graph(group: Sequence[Member]) -> Graph[ContextNetwork]:
            return Graph.of(lambda rngs: self.build(group, spec, settings, rngs))

        return (graph(members),) if self.joint else tuple(graph([member]) for member in members)


CONTEXT_NETWORKS: Registry[ContextArchitecture] = Registry("context network")


class OneMember(ContextNetwork):
    """Any Flax module from `Features` to logits `[image, class]`."""

    member_count = 1

    def __init__(self, network: nnx.Module) -> None:
        self.network = network

    def __call__(self, features: Features, key: PRNGKeyArray) -> MemberLogits:
        return call_with_key(self.network, features, key)[:, None]

    def sample(self, features: Features, keys: MemberKeys | None) -> MemberLogits:
        def of_image(image_features: Features) -> Float[Array, "1 class"]:
            network = nnx.clone(self.network)
            # Not `train()`, which would switch batch norm too.
            network.set_attributes(deterministic=keys is None, raise_if_not_found=False)
            batch = jax.tree.map(lambda x: x[None], image_features)
            return call_with_key(network, batch, None if keys is None else keys[0])

        return jax.vmap(of_image)(features)


def per_member(
    build: Callable[[Member, FeatureSpec, Context, nnx.Rngs], nnx.Module],
    reads_planes: bool = False,
    reads_bags: bool = False,
) -> ContextArchitecture:
    """An architecture in which each member is one module from `Features` to logits `[image, class]`.

    >>> class MeanPatch(nnx.Module):
    ...     def __init__(self, member, spec, settings, rngs):
    ...         self.linear = nnx.Linear(spec.features, spec.classes, rngs=rngs)
    ...     def __call__(self, features):
    ...         return self.linear(features.pooled.mean(axis=1))
    >>> (graph,) = per_member(MeanPatch).graphs([Member("whole")], FeatureSpec(6, 10, 0, 3), Context())
    >>> graph.parameter_count()
    33
    """

    def build_one(members: Sequence[Member], spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> OneMember:
        return OneMember(build(members[0], spec, settings, rngs))

    return ContextArchitecture(build_one, reads_planes=reads_planes, reads_bags=reads_bags)


def member_keys(key: PRNGKeyArray, members: Sequence[int]) -> MemberKeys:
    """A key for each member, by its number in the whole ensemble.

    >>> member_keys(jax.random.key(0), [3, 4]).shape
    (2,)
    """
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, np.array(members))


def dropout_keys(key: PRNGKeyArray, members: Sequence[int], count: int) -> UInt32[Array, "sample member 2"]:
    """Key data that depends on `key`, the member and the sample alone.

    >>> dropout_keys(jax.random.key(0), members=[3, 4], count=5).shape
    (5, 2, 2)
    """
    keys = member_keys(key, members)

    def of_sample(sample: Array) -> MemberKeys:
        return jax.vmap(jax.random.fold_in, in_axes=(0, None))(keys, sample)

    return jax.random.key_data(jax.vmap(of_sample)(jnp.arange(count)))


def sample_logits(
    graph: Graph[ContextNetwork], variables: Variables, draws: Draws, features: Features
) -> Float[Array, "image member sample class"]:
    """One pass for each draw. `vmap` repeats only what a draw reaches, so layers before any dropout run once.

    >>> spec = FeatureSpec(patches=2, features=10, pixels=0, classes=3)
    >>> (graph,) = CONTEXT_NETWORKS["compact"].graphs([Member("pair", ((0, 1),))], spec, Context())
    >>> variables = Variables.of(graph.init(jax.random.key(0)))
    >>> draws = Draws(dropout_keys=dropout_keys(jax.random.key(1), members=[0], count=50))
    >>> features = Features(pooled=jnp.ones((4, 2, 10)), logits=jnp.zeros((4, 2, 3)))
    >>> sample_logits(graph, variables, draws, features).shape
    (4, 1, 50, 3)
    """

    def one_pass(draw: Draws) -> MemberLogits:
        network = graph.bind(variables.merged(draw.variables))
        keys = None if draw.dropout_keys is None else jax.random.wrap_key_data(jnp.asarray(draw.dropout_keys))
        return network.sample(features, keys)

    axis_size = None if jax.tree.leaves(draws) else 1
    return jax.vmap(one_pass, out_axes=2, axis_size=axis_size)(draws)
