"""A whole branch as pure functions: pixels to patch features to member logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from mcua_jax import devices
from mcua_jax.config import Branch, Config
from mcua_jax.data.augment import view_patches
from mcua_jax.models.backbone import Activations, Backbone, patch_logits
from mcua_jax.models.context import ContextNetwork, Draws, Features, build_networks, sample_logits
from mcua_jax.models.hopper.tilings import GROUP
from mcua_jax.models.net import Net, Weights
from mcua_jax.tiling import patch_origins

Frames = UInt8[Array, "image height width 3"]
_PATCHES_PER_ACCELERATOR = 192


@dataclass(frozen=True)
class BranchModel:
    """Structure only, so it can be a static argument."""

    branch: Branch
    backbone: Backbone
    networks: tuple[Net[ContextNetwork], ...]
    keeps_planes: bool
    augmentation: str
    dtype: np.dtype

    @classmethod
    def of(cls, config: Config, branch: Branch, backbone: Backbone, classes: int) -> "BranchModel":
        patches = len(patch_origins(branch.frame, branch.patch, branch.context_stride, branch.keep_aspect))
        sizes = backbone.pooled_size, backbone.map_size
        networks = tuple(build_networks(branch.members, config.context, patches, *sizes, classes))
        dtype = devices.compute_dtype(config.precision)
        return cls(branch, backbone, networks, config.context.network == "planes", config.augmentation, dtype)

    def origins(self, stride: int) -> Int[np.ndarray, "patch 2"]:
        return patch_origins(self.branch.frame, self.branch.patch, stride, self.branch.keep_aspect)

    def batch_size(self, stride: int, folds: int = 1) -> int:
        """Images per call outside training. It is fixed, and short batches are padded, so one program serves."""
        pixels = len(self.origins(stride)) * self.branch.patch**2
        budget = 224**2 * (6 if devices.platform() == "cpu" else _PATCHES_PER_ACCELERATOR // folds)
        images = min(max(budget // pixels, 1), 32)
        if self.keeps_planes and devices.platform() != "cpu":
            # Two of a planes network's widest maps must fit, and the fused kernels take images in groups.
            planes = max(len(member.tuples[0]) for member in self.branch.members)
            room = devices.resident_bytes() // (2 * 64 * planes * self.backbone.map_size * self.dtype.itemsize)
            images = max(min(images, room) // GROUP, 1) * GROUP
        return images * jax.device_count()

    def for_device(self, shared: Weights) -> Weights:
        """The shared weights, with matrices already in the compute type so that no call converts them."""
        return devices.replicate({name: w.astype(self.dtype) if w.ndim > 1 else w for name, w in shared.items()})


def extract(
    model: BranchModel,
    stride: int,
    shared: Weights,
    folds: Weights,
    frames: Frames,
    views: Int[Array, " image"],
    keys: PRNGKeyArray | None = None,
) -> Float[Array, "fold image patch value"]:
    """Each fold's values for every patch of one view of each image: pooled features, then any planes.

    `folds` has a leading fold axis. The frozen part runs once, unless each fold has its own statistics in it.
    """
    backbone, origins = model.backbone, model.origins(stride)

    def cut(frame: Array, view: Array, key: PRNGKeyArray | None) -> Array:
        return view_patches(frame / 255, origins, model.branch.patch, view, key, model.augmentation)

    patches = jax.vmap(cut)(*devices.spread((frames, views, keys)))
    inputs = backbone.prepare(patches.reshape(-1, *patches.shape[2:]), model.dtype)
    frozen = None if any(map(backbone.in_frozen_part, folds)) else backbone.run_frozen(shared, inputs)[0]

    def finish(own: Weights) -> Float[Array, "image patch value"]:
        x: Activations = frozen or backbone.run_frozen(shared | own, inputs)[0]
        maps, pooled = backbone.run_trained(own, x)[0]
        planes = [jnp.moveaxis(maps, -1, 1).reshape(len(maps), -1)] if model.keeps_planes else []
        values = jnp.concatenate([part.astype(model.dtype) for part in (*pooled, *planes)], -1)
        return values.reshape(*patches.shape[:2], -1)

    return devices.map_folds(finish, folds)


def to_features(head: Weights, values: Float[Array, "*image patch value"]) -> Features:
    """Unpacks what `extract` gives for one fold, whose patch head is in `head`."""
    pooled, planes = jnp.split(values, [len(head["head.weight"])], -1)
    return Features(pooled, patch_logits(head, pooled), planes)


def member_logits(
    net: Net[ContextNetwork],
    head: Weights,
    weights: Weights,
    draws: Draws,
    values: Float[Array, "view image patch value"],
) -> Float[Array, "image member sample class"]:
    """One fold's logits for the members in `net`, averaged over the views."""
    features = to_features(head, devices.spread(values.reshape(-1, *values.shape[2:])))
    logits = sample_logits(net, weights, draws, features)
    return logits.reshape(*values.shape[:2], *logits.shape[1:]).mean(0)


def vote_logits(head: Weights, values: Float[Array, "view image patch value"]) -> Float[Array, "image vote class"]:
    """One fold's logits for each patch of each view."""
    logits = to_features(head, values).logits.swapaxes(0, 1)
    return logits.reshape(len(logits), -1, logits.shape[-1])


def head_of(weights: Weights) -> Weights:
    return {name: value for name, value in weights.items() if name.startswith("head.")}
