"""What a backbone's layers make of a picture, in a form that the eye can read."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from scipy import ndimage

from mcua_jax import devices
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.graph import Variables
from mcua_jax.models.layers import call_with_key
from mcua_jax.models.vit import TokenBlock
from mcua_jax.pipelines.ensemble import TrainedBranch

Frame = UInt8[np.ndarray, "height width 3"]
_SHOWN_CHANNELS = 8
_TOKEN_DEPTHS = (0.33, 0.66, 1)


def reads_tokens(model: BranchModel) -> bool:
    return isinstance(model.backbone.module.blocks[-1], TokenBlock)


def feature_maps(trained: TrainedBranch, fold: int, frame: Frame) -> list[np.ndarray]:
    """For a CNN: the first patch, then the liveliest channels of the first and of the last layer.

    A transformer spreads its meaning over all channels, so that each alone looks like noise. For one, these are the
    whole frame, then at three depths the tokens' leading principal components as red, green and blue.
    """
    model = trained.model
    run_blocks = jax.jit(_layer_maps, static_argnames="model", out_shardings=devices.replicated())
    patch, *layers = jax.device_get(run_blocks(model, trained.backbones.of_fold(fold), frame))
    if reads_tokens(model):
        return [frame, *(_principal_colours(_stitched(maps, model)) for maps in layers)]
    return [patch, *(maps[..., np.argsort(-maps.std(axis=(0, 1)))[:_SHOWN_CHANNELS]] for (maps,) in layers)]


def _layer_maps(model: BranchModel, variables: Variables, frame: UInt8[Array, "height width 3"]) -> list[Array]:
    (patches,) = model.cut(frame[None] / 255, model.branch.context_stride, views=jnp.zeros(1, int))
    backbone = model.backbone.bind(variables)
    x = backbone.normalise(patches if reads_tokens(model) else patches[:1]).maps
    maps = []
    for block in backbone.blocks:
        x = call_with_key(block, x, None)
        maps.append(block.as_maps(x).astype(np.float32))
    if reads_tokens(model):
        return [patches[0], *(maps[round(depth * (len(maps) - 1))] for depth in _TOKEN_DEPTHS)]
    last_with_channels = next(layer for layer in reversed(maps) if layer.shape[-1] > 1)
    return [patches[0], maps[0], last_with_channels]


def _stitched(
    maps: Float[np.ndarray, "patch side side channel"], model: BranchModel
) -> Float[np.ndarray, "row column channel"]:
    """The patches' tokens, each of unit length, on one grid over the frame."""
    side = maps.shape[1]
    tokens = maps / np.maximum(np.linalg.norm(maps, axis=-1, keepdims=True), 1e-6)
    corners = np.round(model.origins(model.branch.context_stride) * side / model.branch.patch).astype(int)
    grid = np.zeros((*(corners.max(axis=0) + side), maps.shape[-1]))
    counts = np.zeros((*grid.shape[:2], 1))
    for (top, left), patch in zip(corners, tokens, strict=True):
        grid[top : top + side, left : left + side] += patch
        counts[top : top + side, left : left + side] += 1
    return grid / np.maximum(counts, 1)


def _principal_colours(grid: Float[np.ndarray, "row column channel"]) -> Float[np.ndarray, "row column 3"]:
    """The axes are those of the smoothed grid, so that they follow regions and not single odd tokens."""
    centred = grid - grid.mean(axis=(0, 1))
    smoothed = ndimage.gaussian_filter(centred, (0.7, 0.7, 0))
    _, _, axes = np.linalg.svd(smoothed.reshape(-1, grid.shape[-1]), full_matrices=False)
    components = smoothed @ axes[np.arange(3) % len(axes)].T
    low, high = np.quantile(components, [0.02, 0.98], axis=(0, 1))
    return ((components - low) / np.maximum(high - low, 1e-9)).clip(0, 1)
