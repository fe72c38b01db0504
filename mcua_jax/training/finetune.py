"""The step and the batches of fine-tuning, in which every fold's copy of a backbone trains at once.

A batch takes equally many patches from each fold's images, and a fold trains on all of it but its own share. So
the patches are cropped once for all folds and, with fixed statistics, go through the frozen part once too.
The final model leaves out each share in turn, so its batches are as large as a fold's and it meets every image.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from mcua_jax import devices
from mcua_jax.config import Config, Finetune
from mcua_jax.data.augment import PATCH_VARIANTS, training_patch
from mcua_jax.kernels.batching import map_folds
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.graph import Tree, Variables, updated_batch_stats
from mcua_jax.models.losses import example_losses
from mcua_jax.training.batches import DeviceRows, class_weights, shuffled, to_devices
from mcua_jax.training.loop import Plan
from mcua_jax.training.optimiser import TrainState, gradient_step, start_training, step_count


class PatchBatch(NamedTuple):
    """`picks` says which of the patches each fold trains on, and `example_weights` how much each counts.

    `key_numbers` gives each patch, and then each fold, its place in the batch of all folds. So a fold that trains alone
    meets the same augmentation. By default they are numbered as they come.
    """

    frames: UInt8[Array | np.ndarray, "patch height width 3"]
    origins: Int[Array | np.ndarray, "patch 2"]
    variants: Int[Array | np.ndarray, " patch"]
    labels: Int[Array | np.ndarray, " patch"]
    picks: Int[Array | np.ndarray, "fold pick"]
    example_weights: Float[Array | np.ndarray, "fold pick"]
    key_numbers: Int[Array | np.ndarray, " patch+fold"] | None = None


def finetune_step(
    model: BranchModel,
    settings: Finetune,
    state: TrainState,
    shared: Variables,
    batch: PatchBatch,
    key: PRNGKeyArray,
    step: Int[Array, ""] | int,
    mesh: Mesh | None = None,
) -> tuple[TrainState, Float[Array, " fold"]]:
    """One update of every fold, and each fold's loss. `state` has a leading fold axis.

    No gradient enters the frozen part, whose variables are `shared`. With a `mesh`, the patches are divided over it.

    >>> import mcua_jax
    >>> model, settings = mcua_jax.init("demo", classes=3, image_size=(96, 64)).branches["tiny"], Finetune()
    >>> variables = Variables.of(model.backbone.init(jax.random.key(0)))
    >>> state = jax.tree.map(lambda x: np.stack([x, x]), start_training(settings, variables))
    >>> frames, zeros = np.zeros((4, 64, 96, 3), np.uint8), np.zeros(4, int)
    >>> batch = PatchBatch(frames, np.zeros((4, 2), int), zeros, zeros, np.array([[2, 3], [0, 1]]), np.ones((2, 2)))
    >>> step = jax.jit(finetune_step, static_argnames=("model", "settings"))
    >>> state, losses = step(model, settings, state, Variables({}, {}), batch, jax.random.key(1), 0)
    >>> losses.shape
    (2,)
    """

    def cut(frame: Array, origin: Array, variant: Array, key: PRNGKeyArray) -> Array:
        return training_patch(frame / 255, origin, variant, key, model.branch.patch, model.augmentation)

    numbers = np.arange(len(batch.frames) + len(batch.picks)) if batch.key_numbers is None else batch.key_numbers
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(jax.random.fold_in(key, step), numbers)
    patch_keys, dropout_keys = keys[: len(batch.frames)], keys[len(batch.frames) :]
    to_cut = devices.shard_batch((batch.frames, batch.origins, batch.variants, patch_keys), mesh)
    patches = jax.vmap(cut)(*to_cut)

    frozen_part = model.backbone.bind(shared)
    inputs = frozen_part.normalise(patches)
    shares_frozen_pass = not model.has_frozen_variables(state.variables)
    if shares_frozen_pass:
        inputs = frozen_part.run_frozen(inputs)

    def update_fold(fold: tuple[TrainState, Array, Array, PRNGKeyArray]) -> tuple[TrainState, Array]:
        state, picks, example_weights, dropout_key = fold
        x = jax.tree.map(lambda rows: rows[picks], inputs)
        x = devices.shard_batch(x, mesh)
        labels = jnp.asarray(batch.labels)[picks]
        batch_stats = state.batch_stats
        if not shares_frozen_pass:
            backbone = model.backbone.bind(Variables(shared.params, batch_stats))
            backbone.set_attributes(use_running_average=False, raise_if_not_found=False)
            x = backbone.run_frozen(x)
            batch_stats = updated_batch_stats(backbone, batch_stats)

        def loss_fn(params: Tree) -> tuple[Array, Tree]:
            backbone = model.backbone.bind(Variables(params, batch_stats))
            backbone.train(expects_gradient=True)
            logits = backbone.classify(backbone.run_trained(x, dropout_key))
            losses = example_losses(settings, logits, labels)
            return (example_weights * losses).mean(), updated_batch_stats(backbone, batch_stats)

        return gradient_step(settings, state, loss_fn, dropout_key)

    return map_folds(update_fold, (state, batch.picks, batch.example_weights, dropout_keys), model)


def finetuning_settings(config: Config, model: BranchModel, folds: Int[np.ndarray, " image"]) -> Finetune:
    """The config's, with the steps counted and a batch size that the other folds' shares make up evenly."""
    others = config.folds - 1
    settings = replace(config.finetune, batch_size=math.ceil(config.finetune.batch_size / others) * others)
    images_per_fold = np.sum(folds >= 0) / config.folds * others
    patches_per_image = len(model.origins(model.branch.train_stride)) * PATCH_VARIANTS
    return replace(settings, steps=step_count(settings, images_per_fold * patches_per_image))


def plan_finetuning(
    config: Config,
    model: BranchModel,
    shared: Variables,
    initial: Variables,
    frames: DeviceRows,
    labels: Int[np.ndarray, " image"],
    folds: Int[np.ndarray, " image"],
    key: PRNGKeyArray,
    trained_folds: Sequence[int],
) -> Plan:
    """Training for these folds, each of which starts from `initial`."""
    settings = finetuning_settings(config, model, folds)
    origins = model.origins(model.branch.train_stride)
    shares = [np.flatnonzero(folds == fold) for fold in range(config.folds)]
    per_share = settings.batch_size // (config.folds - 1)

    share_of_patch = np.repeat(np.arange(config.folds), per_share)
    left_out = [[turn if fold == config.folds else fold for fold in trained_folds] for turn in range(config.folds)]
    picks_by_turn = np.array([[np.flatnonzero(share_of_patch != share) for share in turn] for turn in left_out])
    # Leaves out a share that no trained fold reads.
    used, picks_by_turn = np.unique(picks_by_turn, return_inverse=True)
    # A small share is drawn from as often as a large one, and these weights undo that.
    share_sizes = np.array([len(share) for share in shares])[share_of_patch[used][picks_by_turn]]
    share_weights = share_sizes / share_sizes.mean(axis=(0, 2), keepdims=True)
    classes = model.feature_spec.classes
    training_labels = (labels[(folds >= 0) & (folds != fold)] for fold in trained_folds)
    fold_class_weights = np.stack([class_weights(y, classes, config.balance_classes) for y in training_labels])
    key_numbers = np.concatenate([used, len(share_of_patch) + np.array(trained_folds)])
    seed = tuple(jax.random.key_data(key).tolist())

    def batch_at(step: int) -> PatchBatch:
        drawn = []
        for number, share in enumerate(shares):
            shape = len(share), len(origins), PATCH_VARIANTS
            examples = shuffled((*seed, number), math.prod(shape), step, per_share)
            rows, places, variants = np.unravel_index(examples, shape)
            drawn.append([share[rows], places, variants])
        images, places, variants = np.concatenate(drawn, axis=1)[:, used]
        picks, weights = picks_by_turn[step % config.folds], share_weights[step % config.folds]
        example_weights = weights * np.take_along_axis(fold_class_weights, labels[images][picks], axis=1)
        patches = frames.take(images), origins[places], variants, labels[images]
        return PatchBatch(*patches, picks, example_weights, key_numbers)

    shared = to_devices(shared, model.dtype)
    jitted_step = jax.jit(
        finetune_step,
        static_argnames=("model", "settings", "mesh"),
        donate_argnames="state",
        out_shardings=devices.replicated(),
    )

    def advance(state: TrainState, step: int) -> tuple[TrainState, Array]:
        return jitted_step(model, settings, state, shared, batch_at(step), key, step, devices.mesh())

    first_state = for_each_fold(start_training(settings, initial), len(trained_folds))

    def program() -> str:
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.replicated()), first_state
        )
        return jitted_step.lower(model, settings, state, shared, batch_at(0), key, 0, devices.mesh()).as_text()

    assert settings.steps is not None
    return Plan(first_state, advance, settings.steps, program)


def for_each_fold[T](tree: T, folds: int) -> T:
    return jax.tree.map(lambda x: np.stack([x] * folds), tree)
