"""A branch's patch network: frozen blocks that the folds share, trained blocks, and a linear head."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from mcua_jax.config import Branch
from mcua_jax.errors import UserError
from mcua_jax.models.architecture import BACKBONES, Spec
from mcua_jax.models.graph import Filter, Graph, Tree, Variables, abstract_rngs, merge
from mcua_jax.models.layers import Block, at_least_float32, call_with_key, set_compute_dtype
from mcua_jax.models.pretrained import IMAGENET, SETTING, Pretrained, Statistics, fit_to, load_pretrained, rename
from mcua_jax.progress import log

RANDOM = "random"
Patches = Float[Array, "patch side side 3"]


class Activations(NamedTuple):
    """The latest block's output, and the pooled outputs gathered on the way."""

    maps: Array
    pooled: tuple[Float[Array, "patch _"], ...] = ()


class Backbone(nnx.Module):
    """The first `frozen_blocks` never train. The head reads the pooled outputs of the blocks numbered in `taps`.

    `statistics` are the mean and standard deviation of the pixels that it expects. `map_size` is the number of
    values that the last block gives for one patch.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        head: nnx.Linear,
        frozen_blocks: int,
        taps: tuple[int, ...],
        statistics: Statistics,
        map_size: int,
    ) -> None:
        self.blocks = nnx.List(blocks)
        self.head = head
        self.frozen_blocks = frozen_blocks
        self.taps = taps
        self.statistics = tuple(map(tuple, statistics))
        self.map_size = map_size
        self.dtype: DTypeLike | None = None

    def __call__(self, patches: Patches, key: PRNGKeyArray | None = None) -> Float[Array, "patch class"]:
        """Takes pixels from 0 to 1. The key drives any dropout, in training mode."""
        x = self.run_frozen(self.normalise(patches), key)
        x = self.run_trained(x, key)
        return self.classify(x)

    def normalise(self, patches: Patches) -> Activations:
        mean, std = np.array(self.statistics, np.float32)
        return Activations(self.cast((patches - mean) / std))

    def run_frozen(self, x: Activations, key: PRNGKeyArray | None = None) -> Activations:
        return self._run(x, range(self.frozen_blocks), key)

    def run_trained(self, x: Activations, key: PRNGKeyArray | None = None) -> Activations:
        return self._run(x, range(self.frozen_blocks, len(self.blocks)), key)

    def classify(self, x: Activations) -> Float[Array, "patch class"]:
        return self.head(jnp.concatenate(x.pooled, axis=-1))

    def _run(self, x: Activations, numbers: range, key: PRNGKeyArray | None) -> Activations:
        maps, pooled = x
        for number in numbers:
            block = self.blocks[number]
            block_key = None if key is None else jax.random.fold_in(key, number)
            maps = call_with_key(block, maps, block_key)
            if number in self.taps:
                pooled += (block.pool(maps),)
        return Activations(maps, pooled)

    def compute_in(self, dtype: DTypeLike) -> None:
        """Sets the blocks' precision. The head stays in float32."""
        self.dtype = jnp.bfloat16 if dtype == jnp.bfloat16 else None
        set_compute_dtype(self.blocks, dtype)

    def cast(self, x: Array) -> Array:
        return x if self.dtype is None else x.astype(self.dtype)

    @property
    def pooled_size(self) -> int:
        return self.head.in_features

    @property
    def is_frozen(self) -> bool:
        return self.frozen_blocks == len(self.blocks)

    def in_frozen_part(self, path: tuple, variable: object = None) -> bool:
        """A Flax filter for the variables of the frozen blocks."""
        return path[0] == "blocks" and path[1] < self.frozen_blocks

    def shared_by_folds(self, frozen_norm: str) -> Filter:
        """A Flax filter. Where frozen batch norms track batch statistics, each fold keeps its own of those."""
        tracks_batches = frozen_norm == "batch" and not self.is_frozen
        return nnx.All(self.in_frozen_part, nnx.Param) if tracks_batches else self.in_frozen_part


def patch_logits(head: Tree, pooled: Float[Array, "*patch feature"]) -> Float[Array, "*patch class"]:
    """The patch head alone, from its parameters, for features that are already at hand.

    >>> patch_logits({"kernel": jnp.eye(2), "bias": jnp.ones(2)}, jnp.array([[3.0, 0.0]])).tolist()
    [[4.0, 1.0]]
    """
    return jnp.dot(at_least_float32(pooled), head["kernel"], precision="highest") + head["bias"]


def _patch_head(branch: Branch, features: int, classes: int, rngs: nnx.Rngs) -> nnx.Linear:
    std = BACKBONES[branch.architecture].head_std
    bound = features**-0.5

    def uniform(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    kernel_init = uniform if std is None else nnx.initializers.normal(std)
    bias_init = uniform if std is None else nnx.initializers.zeros
    return nnx.Linear(features, classes, kernel_init=kernel_init, bias_init=bias_init, precision="highest", rngs=rngs)


def describe_backbone(branch: Branch, pretrained: Pretrained | None) -> Spec:
    """All that is needed to build the backbone again without its source, as JSON.

    `sizes` has, for each block, how many values it pools and how many it gives for one patch.

    >>> from mcua_jax import load_config
    >>> describe_backbone(load_config("demo").branches[0], None)["sizes"]
    [(16, 4096), (32, 2048), (32, 512)]
    """
    architecture = BACKBONES[branch.architecture]
    statistics: Statistics = branch.stated_statistics or IMAGENET
    if pretrained is not None:
        pretrained = pretrained.stating(SETTING, statistics=branch.stated_statistics, heads=branch.heads)
    spec = architecture.describe(pretrained) | {"pool_roughness": branch.pool_roughness}
    if pretrained is not None:
        # A ViT has refused to go on without its own, but torchvision's CNNs all expect ImageNet's.
        statistics = pretrained.statistics or IMAGENET
        source = pretrained.sources.get("statistics", "ImageNet, since nothing states them")
        log.info(f"{pretrained.name}: input mean {list(statistics[0])} and std {list(statistics[1])} from {source}.")
    sizes = []

    def measure_blocks() -> None:
        x = jnp.zeros((1, branch.patch, branch.patch, 3), jnp.float32)
        for block in architecture.blocks(spec, branch.patch, abstract_rngs()):
            block.eval()
            x = call_with_key(block, x, None)
            sizes.append((block.pool(x).size, x.size))

    jax.eval_shape(measure_blocks)
    return spec | {"statistics": statistics, "sizes": sizes}


def build_backbone(branch: Branch, spec: Spec, classes: int) -> Graph[Backbone]:
    """The structure alone, which allocates nothing.

    >>> from mcua_jax import load_config
    >>> branch = load_config("demo").branches[0]
    >>> build_backbone(branch, describe_backbone(branch, None), classes=3).parameter_count()
    14515
    """
    pooled_sizes, map_sizes = zip(*spec["sizes"], strict=True)
    depth = len(pooled_sizes)
    trained_blocks = depth if branch.trained_blocks == "all" else branch.trained_blocks
    if trained_blocks > depth:
        raise UserError(f"Branch {branch.name} has {depth} blocks. Lower trained_blocks, or set it to all.")
    taps = tuple(sorted({math.ceil(share * (depth - 1) - 1e-6) for share in branch.pooled_depths}))
    features = sum(pooled_sizes[tap] for tap in taps)

    def build(rngs: nnx.Rngs) -> Backbone:
        blocks = BACKBONES[branch.architecture].blocks(spec, branch.patch, rngs)
        head = _patch_head(branch, features, classes, rngs)
        return Backbone(blocks, head, depth - trained_blocks, taps, spec["statistics"], map_sizes[-1])

    return Graph.of(build)


def load_backbone(branch: Branch, classes: int, key: PRNGKeyArray) -> tuple[Graph[Backbone], Variables, Spec]:
    """The backbone's structure, the weights that the branch names with a new head, and the spec.

    The bound module maps patches `[patch, side, side, 3]` to logits `[patch, class]`.

    >>> from mcua_jax import load_config
    >>> graph, variables, spec = load_backbone(load_config("demo").branches[0], 3, jax.random.key(0))
    >>> graph.bind(variables)(jnp.zeros((5, 32, 32, 3))).shape
    (5, 3)
    """
    pretrained = None if branch.weights == RANDOM else load_pretrained(branch.weights)
    spec = describe_backbone(branch, pretrained)
    graph = build_backbone(branch, spec, classes)
    if pretrained is None:
        return graph, Variables.of(graph.init(key)), spec

    architecture = BACKBONES[branch.architecture]
    tensors = rename(pretrained.tensors, architecture.key_map, architecture.ignored)
    tensors = architecture.adapt(tensors, spec, branch.patch)
    shapes = merge(*graph.shapes)
    blocks = fit_to(tensors, shapes["blocks"], branch.weights)
    head = _patch_head(branch, graph.module.pooled_size, classes, nnx.Rngs(key))
    return graph, graph.variables_from({"blocks": blocks, "head": Variables.of(head).params}), spec
