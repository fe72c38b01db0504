"""How a branch's logits change when a region is left out of its features. The backbone runs once for all regions."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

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
from mcua_jax.training.scoring import score_batch

Cells = Int[np.ndarray, "height width"]  # the number of each pixel's cell, from 1, or 0 outside the picture
NO_CELL = -1


def cell_numbers(model: BranchModel, picture_size: Size, grid: tuple[int, int]) -> Cells:
    """Lays a grid of rows and columns over the picture, where it lies in the branch's frame."""
    branch = model.branch
    left, top, width, height = content_box(picture_size, branch.frame, branch.keep_aspect)
    numbers = np.arange(1, math.prod(grid) + 1, dtype=np.int32).reshape(grid)
    cells = np.zeros(branch.frame[::-1], np.int32)
    cells[top : top + height, left : left + width] = Image.fromarray(numbers).resize(
        (width, height), Image.Resampling.NEAREST
    )
    return cells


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

    def outputs(self, patches: Float[Array, "patch side side 3"], place: int) -> list[Array]:
        """The first block's input and then every block's output, in the backbone at this place."""
        run = jax.jit(_block_outputs, static_argnames="model", out_shardings=devices.replicated())
        return run(self.trained.model, self.backbones[place], patches)

    @cached_property
    def plain_outputs(self) -> list[list[Array]]:
        """For each backbone, those of the frame's plain view."""
        return self._of_view(0)[0]

    def cut(self, stride: int, view: int = 0) -> tuple[Array, Array]:
        """The frame's patches, and the cells of their pixels."""
        return jax.jit(_cut, static_argnames=("model", "stride"))(
            self.trained.model, stride, self.frame, self.cells, view
        )

    def _of_view(self, view: int) -> tuple[list[list[Array]], Array]:
        patches, cells = self.cut(self.trained.model.branch.context_stride, view)
        return [self.outputs(patches, place) for place in range(len(self.backbones))], cells

    def features(self, outputs: list[Array], cells: Array, hidden: Int[np.ndarray, " row"], place: int) -> Features:
        """A row for each of the `hidden` cells."""
        run = jax.jit(_features_without, static_argnames="model", out_shardings=devices.replicated())
        return run(self.trained.model, self.backbones[place], outputs, cells, hidden)

    def logits(self, hidden: Int[np.ndarray, " row"], views: int) -> Logits:
        """Of every model, with a row for each of the `hidden` cells."""
        model = self.trained.model
        by_view = [(self.plain_outputs, self.cut(model.branch.context_stride)[1]), *map(self._of_view, range(1, views))]
        batches = []
        for start in range(0, len(hidden), self.size):
            batch = padded(hidden[start : start + self.size], self.size)
            by_backbone = [
                jax.tree.map(
                    _joined, *(self.features(outputs[place], cells, batch, place) for outputs, cells in by_view)
                )
                for place in range(len(self.backbones))
            ]
            by_model = []
            for members, features in zip(self.trained.folds, itertools.cycle(by_backbone), strict=False):
                by_model.append(score_batch(model, members, views, features, None))
                by_model[-1].features[model.branch.name] = features.mean()[: self.size, None]
            batches.append(Logits.join(by_model, MODEL_AXIS))
        return Logits.join(batches)[: len(hidden)]


def _joined(*views: Array) -> Array:
    return jnp.concatenate(views)


def _cut(model: BranchModel, stride: int, frame: Array, cells: Array, view: Int[Array, ""]) -> tuple[Array, Array]:
    # As a fourth channel the cells are turned and cropped with their pixels.
    (both,) = model.cut(jnp.dstack([frame / 255, cells])[None], stride, jnp.reshape(view, 1))
    return both[..., :3], both[..., 3]


def _block_outputs(model: BranchModel, variables: Variables, patches: Float[Array, "patch side side 3"]) -> list[Array]:
    backbone = model.backbone.bind(variables)
    outputs = [backbone.normalise(patches).maps]
    for block in backbone.blocks:
        outputs.append(call_with_key(block, outputs[-1], None))
    return outputs


def _features_without(
    model: BranchModel,
    variables: Variables,
    outputs: list[Array],
    cells: Float[Array, "patch side side"],
    hidden: Int[Array, " row"],
) -> Features:
    backbone = model.backbone.bind(variables)

    blocks, last = backbone.blocks, len(backbone.blocks) - 1
    inputs, *by_block = outputs

    def from_maps(cell: Int[Array, ""]) -> Activations:
        kept = {number: _left_out(blocks[number], by_block[number], cells == cell) for number in {*backbone.taps, last}}
        return Activations(kept[last], tuple(blocks[number].pool(kept[number]) for number in backbone.taps))

    def from_pixels(cell: Int[Array, ""]) -> Activations:
        painted = jnp.where((cells == cell)[..., None], inputs.mean((0, 1, 2)), inputs)
        return backbone.run_trained(backbone.run_frozen(Activations(painted)))

    # An output without rows and columns has no region to leave out, so that backbone runs again for each cell.
    has_maps = all(min(blocks[number].as_maps(by_block[number]).shape[1:3]) > 1 for number in backbone.taps)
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
