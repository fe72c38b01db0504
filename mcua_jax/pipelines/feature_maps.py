"""What a backbone's layers make of a picture, in a form that the eye can read."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8
from scipy import linalg, ndimage

from mcua_jax.models.branch import BranchModel
from mcua_jax.models.vit import TokenBlock

Frame = UInt8[np.ndarray, "height width 3"]
_SHOWN_CHANNELS = 8
_TOKEN_DEPTHS = (0.33, 0.66, 1)


def reads_tokens(model: BranchModel) -> bool:
    return isinstance(model.backbone.module.blocks[-1], TokenBlock)


def feature_maps(model: BranchModel, frame: Frame, outputs: Sequence[Array]) -> list[np.ndarray]:
    """For a CNN: the first patch, then the liveliest channels of the first and of the last layer.

    A transformer spreads its meaning over all channels, so that each alone looks like noise. For one, these are the
    whole frame, then at three depths the tokens' leading principal components as red, green and blue.
    `outputs` are every block's, for the frame's patches.
    """
    blocks = zip(model.backbone.module.blocks, jax.device_get(outputs), strict=True)
    maps = [np.asarray(block.as_maps(output), np.float32) for block, output in blocks]
    if reads_tokens(model):
        layers = (maps[round(depth * (len(maps) - 1))] for depth in _TOKEN_DEPTHS)
        return [frame, *(_principal_colours(_stitched(layer, model)) for layer in layers)]
    top, left = model.origins(model.branch.context_stride)[0]
    patch = frame[top : top + model.branch.patch, left : left + model.branch.patch] / 255
    last_with_channels = next(layer for layer in reversed(maps) if layer.shape[-1] > 1)
    return [patch, *(_liveliest(layer[0]) for layer in (maps[0], last_with_channels))]


def _liveliest(maps: Float[np.ndarray, "height width channel"]) -> Float[np.ndarray, "height width shown"]:
    return maps[..., np.argsort(-maps.std(axis=(0, 1)))[:_SHOWN_CHANNELS]]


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
    tokens = smoothed.reshape(-1, grid.shape[-1])
    _, axes = linalg.eigh(tokens.T @ tokens, subset_by_index=(max(grid.shape[-1] - 3, 0), grid.shape[-1] - 1))
    components = smoothed @ axes[:, ::-1][:, np.arange(3) % axes.shape[1]]
    low, high = np.quantile(components, [0.02, 0.98], axis=(0, 1))
    return ((components - low) / np.maximum(high - low, 1e-9)).clip(0, 1)
