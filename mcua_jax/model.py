"""One fold model as pure functions of its parameters: what `mcua_jax.load` and `mcua_jax.init` return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from mcua_jax import kernels as kernel_forms
from mcua_jax.config import Config, resolve
from mcua_jax.data.bag_rows import Patches
from mcua_jax.data.bags import read_bag
from mcua_jax.data.images import decode
from mcua_jax.data.memory import ImageBatch, as_sources, name_of
from mcua_jax.data.scan import framing, to_frames
from mcua_jax.errors import UnreadableImage, UserError
from mcua_jax.files import PathLike
from mcua_jax.models.backbone import Backbone, load_backbone
from mcua_jax.models.branch import BranchModel, Pictures, extract, member_logits
from mcua_jax.models.context import Draws, Features, dropout_keys
from mcua_jax.models.graph import Graph, Tree, Variables, merge
from mcua_jax.plugins import note_changed_plugins
from mcua_jax.presets import load_config
from mcua_jax.run import Run
from mcua_jax.tiling import Size
from mcua_jax.training import storage
from mcua_jax.training.bag_table import pad_bags

Inputs = dict[str, Any]  # by branch: frames [..., height, width, 3], or the `Features` of bags


@dataclass(frozen=True, eq=False)
class Model:
    """The backbones and members of one fold. `apply` and `embed` are pure, and run on the caller's devices.

    `params[BRANCH]` has a `"backbone"`, and `"networks"` with each context network by number. All its leaves are
    float arrays. One that the sampler drew has a leading sample axis, and so may any other array of a network.
    `batch_stats` has the same layout, and `dropout_keys` has each network's stored masks or None.
    """

    config: Config = field(repr=False)
    classes: tuple[str, ...]
    branches: dict[str, BranchModel] = field(repr=False)
    params: Tree = field(repr=False)
    batch_stats: Tree = field(repr=False)
    dropout_keys: Tree = field(repr=False)

    @property
    def members(self) -> list[str]:
        """The names along the member axis."""
        return self.config.member_names

    def prepare(self, images: ImageBatch) -> Inputs:
        """Scales paths, PIL images or uint8 arrays to each branch's frame: `{branch: [image, height, width, 3]}`.

        A portrait image is turned to landscape, and the values run from 0 to 1.
        Patches are cut inside `apply`, so a gradient of the inputs is a picture.
        For a run on feature files it takes their paths, and gives `Features` padded to one length.

        >>> model = init("demo", classes=3, image_size=(96, 64))
        >>> model.prepare([np.zeros((128, 192, 3), np.uint8)] * 2)["tiny"].shape
        (2, 64, 96, 3)
        """
        first, reads_bags = next(iter(self.branches.values())), self.config.reads_bags
        frames, bags = [], []
        for number, source in enumerate(as_sources(images)):
            try:
                if reads_bags:
                    bags.append(Patches.of(read_bag(source, first.feature_spec.features)))
                else:
                    frames.append(to_frames(decode(source), self.config.branches))
            except UnreadableImage as error:
                name = name_of(source if isinstance(source, Path) else number)
                raise UserError(f"Cannot use {name}: {error}.") from error
        if bags:
            return {first.branch.name: jax.tree.map(jnp.asarray, pad_bags(bags))}
        if not frames:
            raise UserError("There are no images. Give at least one.")
        stacked = {branch.name: np.stack([one[framing(branch)] for one in frames]) for branch in self.config.branches}
        return {name: jnp.asarray(pixels / np.float32(255)) for name, pixels in stacked.items()}

    def apply(
        self, params: Tree, inputs: Inputs, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*image member sample class"]:
        """The logits of the run's own samples or, with a key, of fresh dropout masks in the context networks.

        All images meet the same masks, so no result depends on its batch.

        >>> model = init("demo", classes=3, image_size=(96, 64))
        >>> inputs = model.prepare(np.zeros((2, 64, 96, 3), np.uint8))
        >>> model.apply(model.params, inputs).shape
        (2, 4, 50, 3)
        """
        by_branch = []
        for name, branch in self.branches.items():
            pictures, batch_shape = self._pictures(inputs, name)
            variables = Variables(params[name], self.batch_stats[name])
            settings = self.config.test_views, self.config.gate.samples
            by_branch.append(_branch_logits(branch, *settings, variables, self.dropout_keys[name], pictures, key))
        logits = _join_members([logits for by_network in by_branch for logits in by_network])
        return logits.reshape(*batch_shape, *logits.shape[1:])

    def embed(self, params: Tree, inputs: Inputs) -> dict[str, Float[Array, "*image patch feature"]]:
        """Each branch's pooled features, for the patches that its members read, in row-major order.

        >>> model = init("demo", classes=3, image_size=(96, 64))
        >>> inputs = model.prepare(np.zeros((2, 64, 96, 3), np.uint8))
        >>> model.embed(model.params, inputs)["tiny"].shape
        (2, 6, 32)
        """
        features = {}
        for name, branch in self.branches.items():
            pictures, batch_shape = self._pictures(inputs, name)
            pooled = _pooled(branch, self._backbone_variables(params, name), pictures)
            features[name] = pooled.reshape(*batch_shape, *pooled.shape[1:])
        return features

    def backbone(self, params: Tree, branch: str) -> Backbone:
        """A branch's patch network as a Flax module, from patches `[patch, side, side, 3]` to `[patch, class]`.

        >>> model = init("demo", classes=3, image_size=(96, 64))
        >>> model.backbone(model.params, "tiny")(jnp.zeros((5, 32, 32, 3))).shape
        (5, 3)
        """
        return self.branches[branch].backbone.bind(self._backbone_variables(params, branch))

    def _backbone_variables(self, params: Tree, branch: str) -> Variables:
        return Variables(params[branch]["backbone"], self.batch_stats[branch]["backbone"])

    def _pictures(self, inputs: Inputs, branch: str) -> tuple[Pictures | Features, tuple[int, ...]]:
        """One branch's inputs with exactly one batch axis, and the batch shape that they came in."""
        width, height = self.branches[branch].branch.frame
        pictures = inputs.get(branch) if isinstance(inputs, dict) else None
        if self.config.reads_bags and isinstance(pictures, Features):
            batch_shape = pictures.pooled.shape[:-2]
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch_shape) :]), pictures), batch_shape
        if pictures is None or pictures.shape[-3:] != (height, width, 3) or pictures.dtype.kind in "iub":
            raise UserError(
                f"inputs[{branch!r}] must be a float array [..., {height}, {width}, 3]. Make it with model.prepare."
            )
        return pictures.reshape(-1, height, width, 3), pictures.shape[:-3]


def _features(branch: BranchModel, variables: Variables, pictures: Pictures | Features, views: int) -> Features:
    """View by view. Bags have no backbone to pass."""
    if isinstance(pictures, Features):
        return pictures
    by_view = jax.vmap(lambda view: extract(branch, variables, pictures, view))(np.arange(views))
    return jax.tree.map(jnp.concatenate, by_view)


@partial(jax.jit, static_argnames="branch")
def _pooled(branch: BranchModel, variables: Variables, pictures: Pictures | Features) -> Float[Array, "image patch _"]:
    return _features(branch, variables, pictures, views=1).pooled


@partial(jax.jit, static_argnames=("branch", "views", "samples"))
def _branch_logits(
    branch: BranchModel,
    views: int,
    samples: int,
    variables: Variables,
    stored_keys: Tree,
    pictures: Pictures | Features,
    key: PRNGKeyArray | None,
) -> list[Float[Array, "image member sample class"]]:
    params, batch_stats = variables
    backbone = Variables(params["backbone"], batch_stats["backbone"])
    features = _features(branch, backbone, pictures, views)
    by_network = []
    for number, graph in enumerate(branch.networks):
        network = Variables(params["networks"][number], batch_stats["networks"][number])
        drawn, plain = _split_draws(graph, network)
        keys = stored_keys[number]
        if key is not None:
            count = next((len(array) for array in jax.tree.leaves(drawn)), samples)
            keys = dropout_keys(key, branch.member_numbers[number], count)
        draws = Draws(drawn.params, drawn.batch_stats, keys)
        by_network.append(member_logits(graph, backbone.params["head"], plain, draws, features, views))
    return by_network


def _split_draws(graph: Graph, variables: Variables) -> tuple[Variables, Variables]:
    """The arrays that have a sample axis, and the others."""
    arrays, shapes = flatten_dict(merge(*variables)), flatten_dict(merge(*graph.shapes))
    return graph.split(variables, lambda path, _: path in shapes and arrays[path].ndim > shapes[path].ndim)


def _join_members(by_network: list[Float[Array, "image member sample class"]]) -> Array:
    """A network with one plain pass repeats it, where another has had its parameters drawn."""
    samples = max(logits.shape[2] for logits in by_network)
    repeated = [jnp.broadcast_to(logits, (*logits.shape[:2], samples, logits.shape[3])) for logits in by_network]
    return jnp.concatenate(repeated, axis=1)


def load(
    workdir: PathLike,
    fold: int = 0,
    sampler: str | None = None,
    kernels: str = "reference",
    precision: str = "float32",
) -> Model:
    """The model of a finished run that held out this fold. A final model has the number after the last fold's.

    `sampler` is one of the run's, by default its first, or `deterministic` for one pass without dropout.
    The `reference` kernels are plain Flax, with derivatives of any order. `fast` are the commands' own.

    >>> model = load("runs/demo", fold=0)
    >>> logits = model.apply(model.params, model.prepare(["images/sparse/0.png"]))
    >>> logits.shape  # [image, member, sample, class]
    (1, 4, 50, 3)
    """
    run = Run.open(workdir)
    note_changed_plugins(run)
    config = load_config(run.config, {"kernels": kernels, "precision": precision})
    if fold not in range(config.model_count):
        raise UserError(f"{workdir} has no fold {fold!r}. Choose from 0 to {config.model_count - 1}.")
    sampler = sampler or config.gate.samplers[0]
    if sampler not in (*config.gate.samplers, "deterministic"):
        choices = ", ".join(dict.fromkeys([*config.gate.samplers, "deterministic"]))
        raise UserError(f"This run drew no {sampler} samples. Choose from {choices}.")
    parts = []
    for branch in config.branches:
        model = kernel_forms.build_branch(config, branch, storage.restore_graph(run, branch))
        backbone = storage.restore_backbones(run, model).of_fold(int(fold))
        members = storage.restore_members(run, model, int(fold), [] if sampler == "deterministic" else [sampler])
        backbone = backbone.merged(Variables({"head": members.head}, {}))
        draws = [by_sampler.get(sampler, Draws()) for by_sampler in members.draws]
        parts.append((model, backbone, members.variables, draws))
    return _assemble(config, run.classes, parts)


def init(
    config: Config | PathLike,
    classes: int | Sequence[str],
    image_size: Size = (448, 336),
    key: PRNGKeyArray | None = None,
    kernels: str = "reference",
    precision: str = "float32",
) -> Model:
    """A model before training, for images of `image_size` as (width, height). It is called as one from `load` is.

    Its backbones have the weights that the config names, and all else is drawn from `key`, by default the config's
    seed. Its own samples are dropout masks, or one plain pass if the config's first sampler is `deterministic`.

    >>> model = init("demo", classes=["benign", "invasive"], image_size=(96, 64))
    >>> model.members
    ['tiny/singles', 'tiny/pairs', 'tiny/corners', 'tiny/whole']
    """
    config = load_config(config, {"kernels": kernels, "precision": precision})
    config = resolve(config, (max(image_size), min(image_size)))
    names = tuple(map(str, range(classes) if isinstance(classes, int) else classes))
    if len(names) < 2 or isinstance(classes, str):
        raise UserError(f"classes={classes!r} must be a number of at least 2, or a list of that many names.")
    key = jax.random.key(config.seed) if key is None else key
    masks_key, *branch_keys = jax.random.split(key, 1 + len(config.branches))
    has_dropout = config.gate.samplers[0] != "deterministic"
    parts = []
    for branch, branch_key in zip(config.branches, branch_keys, strict=True):
        backbone_key, networks_key = jax.random.split(branch_key)
        graph, backbone, _ = load_backbone(branch, len(names), backbone_key)
        model = kernel_forms.build_branch(config, branch, graph)
        network_keys = jax.random.split(networks_key, len(model.networks))
        networks = [Variables.of(network.init(key)) for network, key in zip(model.networks, network_keys, strict=True)]
        draws = [
            Draws(dropout_keys=dropout_keys(masks_key, members, config.gate.samples) if has_dropout else None)
            for members in model.member_numbers
        ]
        parts.append((model, backbone, networks, draws))
    return _assemble(config, names, parts)


def _assemble(
    config: Config,
    classes: tuple[str, ...],
    parts: Sequence[tuple[BranchModel, Variables, list[Variables], list[Draws]]],
) -> Model:
    """From each branch's structure, its backbone's variables, and its networks' variables and draws."""
    branches, params, batch_stats, keys = {}, {}, {}, {}
    for model, backbone, networks, draws in parts:
        name = model.branch.name
        drawn = [network.merged(draw.variables) for network, draw in zip(networks, draws, strict=True)]
        branches[name] = model
        params[name] = {"backbone": backbone.params, "networks": dict(enumerate(one.params for one in drawn))}
        stats = dict(enumerate(one.batch_stats for one in drawn))
        batch_stats[name] = {"backbone": backbone.batch_stats, "networks": stats}
        keys[name] = dict(enumerate(draw.dropout_keys for draw in draws))
    return Model(config, classes, branches, *jax.tree.map(jnp.asarray, (params, batch_stats, keys)))
