"""Every setting of a run, frozen and validated. docs/configuration.md explains each one."""

import re
from collections.abc import Collection
from dataclasses import field, replace
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from mcua_jax.errors import UserError
from mcua_jax.patterns import PATTERNS
from mcua_jax.tiling import Size, fitted_patch, grid_shape, scaled_size

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
Fraction = Annotated[float, Field(ge=0, lt=1)]
FolderName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
MeanAndStd = tuple[tuple[float, float, float], tuple[PositiveFloat, PositiveFloat, PositiveFloat]]
RAW_PIXELS: MeanAndStd = ((0, 0, 0), (1, 1, 1))
FEATURE_FILES = "feature_files"  # the architecture of a branch that reads bags of features in place of images


def hub_name(weights: str) -> tuple[str, str | None]:
    """The repository and the revision that a branch's `weights` name. timm's spelling is accepted.

    >>> hub_name("hf-hub:owner/model@v2"), hub_name("owner/model")
    (('owner/model', 'v2'), ('owner/model', None))
    """
    repository, _, revision = re.sub(r"^hf[-_]hub:", "", weights).partition("@")
    return repository, revision or None


@dataclass(frozen=True, config=_STRICT)
class Member:
    """A context network over stated patch tuples, or over the pattern called `name` if none are stated."""

    name: str
    tuples: tuple[tuple[NonNegativeInt, ...], ...] = ()


@dataclass(frozen=True, config=_STRICT)
class Branch:
    """A backbone at one scale, and its members."""

    name: FolderName
    architecture: str
    weights: str
    members: Annotated[tuple[Member, ...], Field(min_length=1)]
    size: tuple[PositiveInt, PositiveInt] | None = None
    short_side: PositiveInt = 336
    keep_aspect: bool = True
    patch: PositiveInt = 224
    train_stride: PositiveInt = 28
    vote_stride: PositiveInt = 112
    context_stride: PositiveInt = 112
    trained_blocks: NonNegativeInt | Literal["all"] = 1
    pooled_depths: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1)] = (1.0,)
    input_statistics: MeanAndStd | None = None
    raw_pixels_for: tuple[str, ...] = ()
    heads: PositiveInt | None = None
    max_zoom: PositiveFloat | None = None
    pool_roughness: bool = False

    @property
    def stated_statistics(self) -> MeanAndStd | None:
        """What replaces the weights' own input statistics. Other weights than `raw_pixels_for` keep theirs."""
        repository, _ = hub_name(self.weights)
        return self.input_statistics or (RAW_PIXELS if repository in self.raw_pixels_for else None)

    @property
    def frame(self) -> Size:
        """The size that images are scaled to, once `resolve` has settled it."""
        if self.size is None:
            raise ValueError(f"branch {self.name} has no size yet: call resolve first")
        return self.size

    @property
    def reads_bags(self) -> bool:
        return self.architecture == FEATURE_FILES


@dataclass(frozen=True, config=_STRICT)
class Optimisation:
    """How one stage trains. `steps`, when set, replaces `epochs`."""

    epochs: PositiveFloat = 5
    steps: NonNegativeInt | None = None
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 1e-4
    schedule: Literal["constant", "cosine"] = "constant"
    weight_decay: NonNegativeFloat = 0
    label_smoothing: Fraction = 0
    clip_norm: PositiveFloat | None = None
    loss: str = "cross_entropy"
    optimiser: str = "adamw"


@dataclass(frozen=True, config=_STRICT)
class Finetune(Optimisation):
    """Fine-tuning. A branch with no trained blocks fits only a `probe`; `refit_head` gives others one too.

    If `probe_penalty` is a tuple, each fold weighs those penalties by cross-validation among its training images.
    """

    frozen_norm: Literal["batch", "fixed"] = "fixed"
    head_rate_factor: PositiveFloat = 1
    probe: Literal["ridge", "svm"] = "ridge"
    probe_penalty: PositiveFloat | Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = 0.3
    refit_head: bool = False


@dataclass(frozen=True, config=_STRICT)
class Context(Optimisation):
    """The members' context networks, and their training."""

    epochs: PositiveFloat = 10
    batch_size: PositiveInt = 8
    network: str = "compact"
    width: PositiveInt = 64
    dropout: Fraction = 0.7
    clean_views: Annotated[int, Field(ge=1, le=8)] = 4
    augmented_views: NonNegativeInt = 4
    bag_patches: Annotated[int, Field(ge=64)] = 1024
    seed: Seed | None = None


@dataclass(frozen=True, config=_STRICT)
class Gate:
    """How logits become a class or a referral. The first sampler decides; the others are compared with it."""

    samplers: Annotated[tuple[FolderName, ...], Field(min_length=1)] = ("mc_dropout",)
    samples: PositiveInt = 50
    score: str = "std"
    combiner: str = "hard_gate"
    target_referral: Fraction = 0.1


@dataclass(frozen=True, config=_STRICT)
class Config:
    """A whole experiment. `samplers` has the settings of any sampler, by its name."""

    name: FolderName
    branches: Annotated[tuple[Branch, ...], Field(min_length=1)]
    finetune: Finetune = Field(default_factory=Finetune)
    context: Context = Field(default_factory=Context)
    gate: Gate = Field(default_factory=Gate)
    augmentation: Literal["colour", "stain"] = "stain"
    test_views: Annotated[int, Field(ge=1, le=8)] = 1
    balance_classes: bool = True
    folds: Annotated[int, Field(ge=2)] = 5
    split: Literal["patient", "image"] = "patient"
    seed: Seed = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: Literal["fast", "reference"] = "fast"
    magnification: Literal["40", "100", "200", "400", "all"] = "40"
    microns_per_pixel: PositiveFloat | None = None
    cache_gb: NonNegativeFloat = 20
    checkpoint_seconds: NonNegativeFloat = 120
    fold_seed: Seed = 0
    samplers: dict[FolderName, dict[str, JsonValue]] = field(default_factory=dict, hash=False)
    final_model: bool = False

    @property
    def model_count(self) -> int:
        """The final model trains as one more fold, which holds no image out. Its number is `folds`."""
        return self.folds + self.final_model

    @property
    def deciding_models(self) -> list[int]:
        """The numbers of the models that classify new images."""
        return [self.folds] if self.final_model else list(range(self.folds))

    def model_name(self, number: int) -> str:
        return "the final model" if number == self.folds else f"fold {number}"

    @property
    def context_seed(self) -> int:
        """The seed of all that comes after the features."""
        return self.seed if self.context.seed is None else self.context.seed

    @property
    def reads_bags(self) -> bool:
        return self.branches[0].reads_bags

    @property
    def sampler_settings(self) -> dict[str, dict[str, JsonValue]]:
        """Of each of the gate's samplers, in order."""
        return {name: self.samplers.get(name, {}) for name in self.gate.samplers}

    def without_samplers(self, names: Collection[str]) -> "Config":
        return self.with_samplers({name: x for name, x in self.sampler_settings.items() if name not in names})

    def with_samplers(self, settings: dict[str, dict[str, JsonValue]]) -> "Config":
        """With exactly these samplers, in this order."""
        stated = {name: fields for name, fields in settings.items() if fields}
        return replace(self, gate=replace(self.gate, samplers=tuple(settings)), samplers=stated)

    def method_of(self, sampler: str) -> str:
        """The name that a sampler is registered under. It differs where a run holds one method in several settings."""
        return str(self.samplers.get(sampler, {}).get("method", sampler))

    @property
    def member_names(self) -> list[str]:
        return [f"{branch.name}/{member.name}" for branch in self.branches for member in branch.members]


def resolve(config: Config, image_size: Size) -> Config:
    """Settles each branch's size and each member's tuples for training images of `image_size`."""
    if len({branch.name for branch in config.branches}) < len(config.branches):
        raise UserError("Two branches have the same name. Give each its own.")
    return replace(config, branches=tuple(_resolve_branch(branch, image_size) for branch in config.branches))


def for_bags(config: Config) -> Config:
    """The config's second stage over feature files. Its members' patterns lie in the 3x3 window around each patch."""
    if config.reads_bags:
        return config
    names = dict.fromkeys(member.name for branch in config.branches for member in branch.members if not member.tuples)
    if not names:
        raise UserError(f"The members of {config.name} are tied to its image size. For feature files, take laptop.")
    strides = {"train_stride": 1, "vote_stride": 1, "context_stride": 1}
    members = tuple(map(Member, names))
    branch = Branch("features", FEATURE_FILES, "none", members, (3, 3), patch=1, trained_blocks=0, **strides)  # type: ignore[arg-type]
    network = "attention" if config.context.network in ("compact", "vote") else config.context.network
    return replace(config, branches=(branch,), context=replace(config.context, network=network), test_views=1)


def _shrunk_to_fit(branch: Branch, image_size: Size) -> Branch:
    """Small images get a smaller patch, which spans their short side, and strides in proportion."""
    if branch.size or branch.max_zoom is None:
        return branch
    patch = fitted_patch(image_size, branch.patch, branch.max_zoom)
    if patch == branch.patch:
        return branch

    def shrunk(stride: int) -> int:
        return max(stride * patch // branch.patch, 1)

    return replace(
        branch,
        short_side=patch,
        patch=patch,
        train_stride=shrunk(branch.train_stride),
        vote_stride=shrunk(branch.vote_stride),
        context_stride=shrunk(branch.context_stride),
    )


def _resolve_branch(branch: Branch, image_size: Size) -> Branch:
    branch = _shrunk_to_fit(branch, image_size)
    size = branch.size or scaled_size(image_size, branch.short_side, branch.patch, branch.context_stride)
    if min(size) < branch.patch:
        raise UserError(f"Branch {branch.name}: size {size} is smaller than its patch. Raise size or lower patch.")
    rows, columns = grid = grid_shape(size, branch.patch, branch.context_stride, branch.keep_aspect)
    members = [Member(member.name, member.tuples or PATTERNS[member.name](grid)) for member in branch.members]
    # A small image has no room for the larger patterns, and then their members drop out.
    members = [member for member in members if member.tuples]
    if not members:
        raise UserError(f"Branch {branch.name}: no member fits a {rows}x{columns} grid. Add the pattern 'whole'.")
    for member in members:
        lengths = {len(group) for group in member.tuples}
        if len(lengths) > 1 or 0 in lengths or max(map(max, member.tuples)) >= rows * columns:
            raise UserError(
                f"Member {member.name} of {branch.name} needs tuples of one length on a {rows}x{columns} grid. "
                "Change its tuples, or the branch's size or context_stride."
            )
    return replace(branch, size=size, members=tuple(members))
