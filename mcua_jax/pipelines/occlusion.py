"""How a branch's logits change when a region is left out of its features. The backbone runs once for all regions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from mcua_jax import devices
from mcua_jax.data.images import content_box
from mcua_jax.models.backbone import Activations
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import Features
from mcua_jax.models.graph import Variables
from mcua_jax.models.layers import Block, at_least_float32, call_with_key
from mcua_jax.pipelines.ensemble import TrainedBranch
from mcua_jax.pipelines.feature_maps import Frame
from mcua_jax.run import MODEL_AXIS, Logits
from mcua_jax.tiling import Size
from mcua_jax.training.batches import padded

Cells = Int[np.ndarray, "height width"]  # the number of each pixel's cell, from 1, or 0 outside the picture
NO_CELL = -1


def cell_numbers(model: BranchModel, picture_size: Size, grid: tuple[int, int]) -> Cells:
    """Lays a grid of rows and columns over the picture, where it lies in the branch's frame."""
    branch = model.branch
    left, top, width, height = content_box(picture_size, branch.frame, branch.keep_aspect)
    numbers = np.arange(1, math.prod(grid) + 1, dtype=np.int32).reshape(grid)
    cells = np.zeros(branch.frame[::-1], np.int32)
    over_picture = Image.fromarray(numbers).resize((width, height), Image.Resampling.NEAREST)
    cells[top : top + height, left : left + width] = over_picture
    return cells


class Seen(NamedTuple):
    """Some patches in one backbone: its input, the blocks' outputs by their numbers, and each pixel's cell."""

    inputs: Float[Array, "patch side side 3"]
    outputs: dict[int, Array]
    cells: Float[Array, "patch side side"]


@dataclass(frozen=True)
class Occluder:
    """One branch's look at one frame. `size` is the number of cells that are left out, one by one, in each call."""

    trained: TrainedBranch
    frame: Frame
    cells: Cells
    size: int

    @cached_property
    def backbones(self) -> list[Variables]:
        """Each model's, or the only one if it is frozen."""
        count = 1 if self.trained.model.backbone.module.is_frozen else len(self.trained.folds)
        return [self.trained.backbones.of_fold(place) for place in range(count)]

    def for_each_model[T](self, by_backbone: list[T]) -> list[T]:
        return by_backbone * (len(self.trained.folds) // len(by_backbone))

    def cut(self, stride: int, view: int = 0) -> tuple[Array, Array]:
        """The frame's patches, and the cells of their pixels."""
        cut = jax.jit(_cut, static_argnames=("model", "stride"))
        return cut(self.trained.model, stride, self.frame, self.cells, view)

    def see(self, backbone: Variables, patches: Array | np.ndarray, cells: Array | np.ndarray) -> Seen:
        run = jax.jit(_see, static_argnames="model", out_shardings=devices.replicated())
        return run(self.trained.model, backbone, patches, cells)

    @cached_property
    def plain_view(self) -> Seen:
        """In the first backbone."""
        return self.see(self.backbones[0], *self.cut(self.trained.model.branch.context_stride))

    def features(self, backbone: Variables, seen: Seen, hidden: Int[np.ndarray, " row"]) -> Features:
        """A row for each of the `hidden` cells."""
        run = jax.jit(_features_without, static_argnames="model", out_shardings=devices.replicated())
        return run(self.trained.model, backbone, self._needed(seen), hidden)

    def _needed(self, seen: Seen) -> Seen:
        """With only the outputs that features are made of."""
        module = self.trained.model.backbone.module
        return seen._replace(
            outputs={number: seen.outputs[number] for number in (*module.taps, len(module.blocks) - 1)}
        )

    def _view(self, place: int, view: int) -> Seen:
        if place == view == 0:
            return self.plain_view
        patches, cells = self.cut(self.trained.model.branch.context_stride, view)
        return self._needed(self.see(self.backbones[place], patches, cells))

    def logits(self, hidden: Int[np.ndarray, " row"], views: int) -> Logits:
        """Of every model, with a row for each of the `hidden` cells."""
        seen = [[self._view(place, view) for view in range(views)] for place in range(len(self.backbones))]
        batches = []
        for start in range(0, len(hidden), self.size):
            batch = padded(hidden[start : start + self.size], self.size)
            features = []
            for backbone, by_view in zip(self.backbones, seen, strict=True):
                parts = [self.features(backbone, view, batch) for view in by_view]
                features.append(jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts))
            by_model = self.trained.score_features(self.for_each_model(features), views, None, means=True)
            batches.append(Logits.join(by_model, MODEL_AXIS))
        return Logits.join(batches)[: len(hidden)]


def _cut(model: BranchModel, stride: int, frame: Array, cells: Array, view: Int[Array, ""]) -> tuple[Array, Array]:
    # As a fourth channel the cells are turned and cropped with their pixels.
    (both,) = model.cut(jnp.dstack([frame / 255, cells])[None], stride, jnp.reshape(view, 1))
    return both[..., :3], both[..., 3]


def _see(model: BranchModel, variables: Variables, patches: Float[Array, "patch side side 3"], cells: Array) -> Seen:
    backbone = model.backbone.bind(variables)
    x = inputs = backbone.normalise(patches).maps
    outputs = {}
    for number, block in enumerate(backbone.blocks):
        x = outputs[number] = call_with_key(block, x, None)
    return Seen(inputs, outputs, cells)


def _features_without(model: BranchModel, variables: Variables, seen: Seen, hidden: Int[Array, " row"]) -> Features:
    backbone = model.backbone.bind(variables)
    blocks = backbone.blocks
    inputs, outputs, cells = seen

    def from_maps(cell: Int[Array, ""]) -> Activations:
        kept = {number: _left_out(blocks[number], output, cells == cell) for number, output in outputs.items()}
        pooled = tuple(blocks[number].pool(kept[number]) for number in backbone.taps)
        return Activations(kept[len(blocks) - 1], pooled)

    def from_pixels(cell: Int[Array, ""]) -> Activations:
        painted = jnp.where((cells == cell)[..., None], inputs.mean((0, 1, 2)), inputs)
        return backbone.run_trained(backbone.run_frozen(Activations(painted)))

    # An output without rows and columns has no region to leave out, so that backbone runs again for each cell.
    has_maps = all(min(blocks[number].as_maps(outputs[number]).shape[1:3]) > 1 for number in backbone.taps)
    without = from_maps if has_maps else from_pixels
    features = jax.lax.map(lambda cell: model.as_features(without(cell), images=1), hidden)
    return jax.tree.map(lambda rows: rows[:, 0], features)


def _left_out(block: Block, output: Array, is_hidden: Array) -> Array:
    """Moves each place of the maps towards the visible places' mean, by the share of its pixels that is hidden."""
    maps, as_output = jax.vjp(block.as_maps, at_least_float32(output))
    hidden = jax.image.resize(is_hidden.astype(np.float32), maps.shape[:3], "linear")[..., None]
    visible_mean = (maps * (1 - hidden)).sum((1, 2), keepdims=True) / (1 - hidden).sum((1, 2), keepdims=True).clip(1e-6)
    (change,) = as_output(hidden * (visible_mean - maps))
    return (output + change).astype(output.dtype)
