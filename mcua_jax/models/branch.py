"""A whole branch as pure functions, from pixels to patch features to member logits.

Training, prediction and `mcua_jax.load` all go through these.
"""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax.config import Branch, Config
from mcua_jax.data.augment import view_patches
from mcua_jax.models.backbone import Activations, Backbone, patch_logits
from mcua_jax.models.context import CONTEXT_NETWORKS, ContextNetwork, Draws, Features, FeatureSpec, sample_logits
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.tiling import patch_origins

Pictures = Float[Array, "image height width 3"]  # frames with values from 0 to 1
PatchGrid = Float[Array, "image patch side side 3"]


@dataclass(frozen=True)
class BranchModel:
    """Structure only, so it can be a static argument. `first_member` numbers its first member in the ensemble."""

    branch: Branch
    backbone: Graph[Backbone]
    networks: tuple[Graph[ContextNetwork], ...]
    feature_spec: FeatureSpec
    first_member: int
    keeps_planes: bool
    augmentation: str

    @classmethod
    def of(
        cls, config: Config, branch: Branch, backbone: Graph[Backbone], dtype: DTypeLike = jnp.float32
    ) -> "BranchModel":
        """`branch` is one of a resolved config's."""
        architecture = CONTEXT_NETWORKS[config.context.network]
        patches = len(patch_origins(branch.frame, branch.patch, branch.context_stride, branch.keep_aspect))
        module = backbone.module
        spec = FeatureSpec(patches, module.pooled_size, module.map_size, module.head.out_features, dtype)
        earlier_branches = config.branches[: config.branches.index(branch)]
        return cls(
            branch=branch,
            backbone=backbone.edited(lambda module: module.compute_in(dtype)),
            networks=architecture.graphs(branch.members, spec, config.context),
            feature_spec=spec,
            first_member=sum(len(earlier.members) for earlier in earlier_branches),
            keeps_planes=architecture.reads_planes,
            augmentation=config.augmentation,
        )

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.feature_spec.dtype)

    def origins(self, stride: int) -> Int[np.ndarray, "patch 2"]:
        return patch_origins(self.branch.frame, self.branch.patch, stride, self.branch.keep_aspect)

    @property
    def member_numbers(self) -> list[range]:
        """For each network, the numbers of its members in the whole ensemble."""
        counts = (network.module.member_count for network in self.networks)
        bounds = itertools.accumulate(counts, initial=self.first_member)
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def has_frozen_variables(self, variables: Variables) -> bool:
        """If a fold's own variables do, it cannot share a pass of the frozen part with the other folds."""
        frozen, _ = self.backbone.split(variables, self.backbone.module.in_frozen_part)
        return any(frozen)

    def cut(
        self, pictures: Pictures, stride: int, views: Int[Array, " image"], keys: PRNGKeyArray | None = None
    ) -> PatchGrid:
        """The patches of one view of each picture. With a key for each, the augmented views are recoloured."""
        origins = self.origins(stride)

        def of_picture(picture: Array, view: Array, key: PRNGKeyArray | None) -> Array:
            return view_patches(picture, origins, self.branch.patch, view, key, self.augmentation)

        return jax.vmap(of_picture)(pictures, views, keys)

    def run_frozen(self, variables: Variables, patches: PatchGrid) -> Activations:
        backbone = self.backbone.bind(variables)
        x = backbone.normalise(patches.reshape(-1, *patches.shape[2:]))
        return backbone.run_frozen(x)

    def run_trained(self, variables: Variables, x: Activations, images: int) -> Features:
        return self.as_features(self.backbone.bind(variables).run_trained(x), images)

    def as_features(self, x: Activations, images: int) -> Features:
        """From what the last block gives for the patches of so many images."""
        maps, pooled = x
        cast = self.backbone.module.cast
        planes = jnp.moveaxis(maps, -1, 1).reshape(len(maps), -1) if self.keeps_planes else None
        features = Features(jnp.concatenate(pooled, axis=-1), planes)
        return jax.tree.map(lambda rows: cast(rows).reshape(images, -1, rows.shape[-1]), features)


def extract(model: BranchModel, variables: Variables, pictures: Pictures, view: Int[Array, ""] | int = 0) -> Features:
    """One backbone's features, `[image, patch, ...]`, for one of the eight turns and mirrors of the pictures.

    >>> import mcua_jax
    >>> model = mcua_jax.init("demo", classes=3, image_size=(96, 64))
    >>> variables = Variables(model.params["tiny"]["backbone"], model.batch_stats["tiny"]["backbone"])
    >>> extract(model.branches["tiny"], variables, jnp.zeros((2, 64, 96, 3))).pooled.shape
    (2, 6, 32)
    """
    patches = model.cut(pictures, model.branch.context_stride, jnp.full(len(pictures), view))
    x = model.run_frozen(variables, patches)
    return model.run_trained(variables, x, len(pictures))


def with_patch_logits(head: Tree, features: Features) -> Features:
    """Adds the logits of one fold's patch head. They are not cached, since folds can share the other features.

    Logits that the features already have are kept.

    >>> head = {"kernel": jnp.ones((8, 3)), "bias": jnp.zeros(3)}
    >>> with_patch_logits(head, Features(jnp.ones((2, 6, 8)))).logits.shape
    (2, 6, 3)
    """
    if features.logits is not None:
        return features
    return features._replace(logits=patch_logits(head, features.pooled))


def with_held_out_logits(heads: Tree, choices: Int[Array, " image"], features: Features) -> Features:
    """Adds logits from a stack of patch heads, of which each image takes its own.

    >>> heads = {"kernel": jnp.zeros((2, 8, 1)), "bias": jnp.array([[5.0], [7.0]])}
    >>> with_held_out_logits(heads, jnp.array([1, 0]), Features(jnp.ones((2, 1, 8)))).logits.ravel().tolist()
    [7.0, 5.0]
    """
    own_heads = jax.tree.map(lambda stacked: stacked[choices], heads)
    return features._replace(logits=jax.vmap(patch_logits)(own_heads, features.pooled))


def member_logits(
    network: Graph[ContextNetwork], head: Tree, variables: Variables, draws: Draws, features: Features, views: int
) -> Float[Array, "image member sample class"]:
    """The logits of one network's members, averaged over views. `features` lists the images view by view.

    >>> import mcua_jax
    >>> model = mcua_jax.init("demo", classes=3, image_size=(96, 64))
    >>> (network,) = model.branches["tiny"].networks
    >>> head, variables = model.params["tiny"]["backbone"]["head"], Variables.of(network.init(jax.random.key(0)))
    >>> member_logits(network, head, variables, Draws(), Features(jnp.ones((10, 6, 32))), views=2).shape
    (5, 4, 1, 3)
    """
    logits = sample_logits(network, variables, draws, with_patch_logits(head, features))
    return logits.reshape(views, -1, *logits.shape[1:]).mean(axis=0)
