"""A branch's patch network: a frozen part that folds share, a trained part, and a linear head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mcua_jax.config import Branch
from mcua_jax.errors import UserError
from mcua_jax.models.architecture import BACKBONES, Spec
from mcua_jax.models.layers import Block, Dense, Mode
from mcua_jax.models.net import Net, Weights, weights_of
from mcua_jax.models.pretrained import IMAGENET, Pretrained, fit_to, load_pretrained, rename

RANDOM = "random"
Patches = Float[Array, "patch side side 3"]


class PatchNetwork(nnx.Module):
    def __init__(self, blocks: Sequence[Block], head: Dense | None = None) -> None:
        self.blocks, self.head = nnx.List(blocks), head


class Activations(NamedTuple):
    """The latest block's output, and the pooled outputs gathered on the way."""

    maps: Array
    pooled: tuple[Float[Array, "patch _"], ...] = ()


@dataclass(frozen=True)
class Backbone:
    """Structure only. Blocks before `cut` are frozen; `taps` are the blocks whose pooled outputs the head reads."""

    net: Net[PatchNetwork]
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    depth: int
    cut: int
    taps: tuple[int, ...]
    pooled_size: int
    map_size: int

    @property
    def is_frozen(self) -> bool:
        return self.cut == self.depth

    def prepare(self, patches: Patches, dtype: np.dtype) -> Activations:
        """Takes pixels from 0 to 1."""
        mean, deviation = np.array(self.statistics, np.float32)
        return Activations(((patches - mean) / deviation).astype(dtype))

    def run(self, weights: Weights, x: Activations, blocks: range, mode: Mode) -> tuple[Activations, Weights]:
        """Applies some blocks. Also returns `weights` with any running statistics moved."""
        network = self.net.bind(weights)
        maps, pooled = x
        for index in blocks:
            maps = network.blocks[index](maps, mode)
            pooled += (network.blocks[index].pool(maps),) if index in self.taps else ()
        moved = weights_of(network) if mode.batch_statistics else weights
        return Activations(maps, pooled), {name: moved[name] for name in weights}

    def run_frozen(
        self, weights: Weights, x: Activations, batch_statistics: bool = False
    ) -> tuple[Activations, Weights]:
        return self.run(weights, x, range(self.cut), Mode(batch_statistics, frozen=True))

    def run_trained(self, weights: Weights, x: Activations, training: bool = False) -> tuple[Activations, Weights]:
        return self.run(weights, x, range(self.cut, self.depth), Mode(training))

    def in_frozen_part(self, name: str) -> bool:
        return name.startswith("blocks.") and int(name.split(".")[1]) < self.cut

    def divide(self, weights: Weights, frozen_norm: str) -> tuple[Weights, Weights]:
        """The weights that all folds share, and those that each fold has a copy of."""
        own_statistics = frozen_norm == "batch" and not self.is_frozen
        shared = {
            name: value
            for name, value in weights.items()
            if self.in_frozen_part(name) and (name in self.net.trainable or not own_statistics)
        }
        return shared, {name: value for name, value in weights.items() if name not in shared}


def patch_logits(weights: Weights, pooled: Float[Array, "*patch feature"]) -> Float[Array, "*patch class"]:
    return jnp.dot(pooled.astype(jnp.float32), weights["head.weight"], precision="highest") + weights["head.bias"]


def build_backbone(branch: Branch, spec: Spec, classes: int) -> Backbone:
    architecture = BACKBONES[branch.architecture]
    blocks = architecture.build(spec, branch.patch)
    depth = len(blocks)
    trained = depth if branch.trained_blocks == "all" else branch.trained_blocks
    if trained > depth:
        raise UserError(f"Branch {branch.name} has {depth} blocks. Lower trained_blocks, or set it to all.")
    taps = tuple(sorted({math.ceil(share * (depth - 1) - 1e-6) for share in branch.pooled_depths}))
    pooled_size = sum(spec["sizes"][tap][0] for tap in taps)
    network = PatchNetwork(blocks, Dense(pooled_size, classes, architecture.head_deviation))
    mean, deviation = spec["statistics"]
    statistics = tuple(mean), tuple(deviation)
    return Backbone(Net.of(network), statistics, depth, depth - trained, taps, pooled_size, spec["sizes"][-1][1])


def describe_backbone(branch: Branch, pretrained: Pretrained | None) -> Spec:
    """All that is needed to build the backbone again without its source, as JSON."""
    architecture = BACKBONES[branch.architecture]
    spec = architecture.describe(pretrained)
    statistics = branch.input_statistics or (pretrained and pretrained.statistics)
    # torchvision's CNNs all expect ImageNet's statistics, but pathology transformers each have their own.
    if pretrained and not statistics and branch.architecture == "vit":
        raise UserError(
            f"{pretrained.name} does not state its input statistics. Give its mean and deviation, as in "
            "--config.branches.input_statistics='[[0.5,0.5,0.5],[0.5,0.5,0.5]]'."
        )
    net = Net.of(PatchNetwork(architecture.build(spec, branch.patch)))
    sizes = []

    def trace(weights: Weights, x: Array) -> None:
        for block in net.bind(weights).blocks:
            x = block(x, Mode())
            sizes.append((block.pool(x).size, x.size))

    shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in net.shapes}
    jax.eval_shape(trace, shapes, jax.ShapeDtypeStruct((1, branch.patch, branch.patch, 3), np.float32))
    return spec | {"statistics": statistics or IMAGENET, "sizes": sizes}


def load_backbone(branch: Branch, classes: int, key: PRNGKeyArray) -> tuple[Backbone, Weights, Spec]:
    """The backbone with the weights that the branch names, and a new head."""
    architecture = BACKBONES[branch.architecture]
    pretrained = None if branch.weights == RANDOM else load_pretrained(branch.weights)
    spec = describe_backbone(branch, pretrained)
    backbone = build_backbone(branch, spec, classes)
    if pretrained is None:
        return backbone, backbone.net.initialise(key), spec
    tensors = architecture.adapt(
        rename(pretrained.tensors, architecture.key_map, architecture.ignored), spec, branch.patch
    )
    shapes = {name: shape for name, shape in backbone.net.shapes if name.startswith("blocks.")}
    blocks = fit_to({f"blocks.{name}": tensor for name, tensor in tensors.items()}, shapes, branch.weights)
    return backbone, blocks | backbone.net.initialise(key, lambda name: name not in shapes), spec
