"""The first stage: every fold's copy of a backbone trains in the same step.

A batch takes equally many patches from each fold's images, and a fold trains on all of it but its own share. So
the patches are cropped once for all folds and, with fixed statistics, go through the frozen part once too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.config import Config, Finetune
from mcua_jax.data.augment import PATCH_VARIANTS, training_patch
from mcua_jax.models.backbone import Activations, patch_logits
from mcua_jax.models.branch import BranchModel, Frames
from mcua_jax.models.net import Weights
from mcua_jax.training.batches import DeviceRows, class_weights, shuffled
from mcua_jax.training.optimiser import TrainState, cross_entropy, gradient_step, start_training, step_count

Advance = Callable[[TrainState, int], tuple[TrainState, Array]]


class PatchBatch(NamedTuple):
    """`picks` says which of the patches each fold trains on, and `weights` how much each counts."""

    frames: Frames
    origins: Int[Array | np.ndarray, "patch 2"]
    variants: Int[Array | np.ndarray, " patch"]
    labels: Int[Array | np.ndarray, " patch"]
    picks: Int[Array | np.ndarray, "fold pick"]
    weights: Float[Array | np.ndarray, "fold pick"]


def finetune_step(
    model: BranchModel,
    settings: Finetune,
    state: TrainState,
    shared: Weights,
    batch: PatchBatch,
    key: PRNGKeyArray,
    step: Int[Array, ""] | int,
) -> tuple[TrainState, Float[Array, " fold"]]:
    """One update of every fold. `state` has a leading fold axis. No gradient enters the frozen part."""
    backbone = model.backbone

    def cut(frame: Array, origin: Array, variant: Array, key: PRNGKeyArray) -> Array:
        return training_patch(frame / 255, origin, variant, key, model.branch.patch, model.augmentation)

    keys = jax.random.split(jax.random.fold_in(key, step), len(batch.frames))
    patches = jax.vmap(cut)(*devices.spread((batch.frames, batch.origins, batch.variants, keys)))
    inputs = backbone.prepare(patches, model.dtype)
    own_statistics = any(map(backbone.in_frozen_part, state.statistics))
    if not own_statistics:
        inputs = backbone.run_frozen(shared, inputs)[0]

    def update(fold: tuple[TrainState, Array, Array]) -> tuple[TrainState, Array]:
        state, picks, weights = fold
        x: Activations = devices.spread(jax.tree.map(lambda rows: rows[picks], inputs))
        if own_statistics:
            x, moved = backbone.run_frozen(shared | state.statistics, x, batch_statistics=True)
            state = state._replace(statistics={name: moved[name] for name in state.statistics})

        def loss_of(own: Weights) -> tuple[Array, Weights]:
            (_, pooled), moved = backbone.run_trained(own, x, training=True)
            logits = patch_logits(own, jnp.concatenate(pooled, -1))
            losses = cross_entropy(logits, jnp.asarray(batch.labels)[picks], settings.label_smoothing)
            return (weights * losses).mean(), moved

        return gradient_step(settings, state, loss_of)

    return devices.map_folds(update, (state, batch.picks, batch.weights))


def plan_finetuning(
    config: Config,
    model: BranchModel,
    initial: Weights,
    frames: DeviceRows,
    labels: Int[np.ndarray, " image"],
    folds: Int[np.ndarray, " image"],
    key: PRNGKeyArray,
    trained: Sequence[int],
) -> tuple[TrainState, Advance, int]:
    """The first state of the `trained` folds, the function that advances it by a step, and the number of steps."""
    count, classes = config.folds, len(initial["head.bias"])
    shares = [np.flatnonzero(folds == fold) for fold in range(count)]
    sizes = np.array([len(share) for share in shares])
    origins = model.origins(model.branch.train_stride)
    per_share = math.ceil(config.finetune.batch_size / (count - 1))
    settings = replace(config.finetune, batch_size=per_share * (count - 1))
    steps = step_count(settings, sizes.mean() * (count - 1) * len(origins) * PATCH_VARIANTS)
    settings = replace(settings, steps=steps)

    share_of = np.repeat(np.arange(count), per_share)
    picks = np.stack([np.flatnonzero(share_of != fold) for fold in trained])
    # Leaves out a share that no trained fold reads.
    used, picks = np.unique(picks, return_inverse=True)
    share_of = share_of[used]
    # A small share is drawn from as often as a large one, and these weights undo that.
    share_weights = sizes[share_of[picks]] / sizes[share_of[picks]].mean(1, keepdims=True)
    by_class = np.stack(
        [class_weights(labels[(folds >= 0) & (folds != fold)], classes, config.balance_classes) for fold in trained]
    )
    shared, own = model.backbone.divide(initial, settings.frozen_norm)
    shared, seed = model.for_device(shared), tuple(jax.random.key_data(key).tolist())

    def advance(state: TrainState, step: int) -> tuple[TrainState, Array]:
        drawn = []
        for number, share in enumerate(shares):
            shape = len(share), len(origins), PATCH_VARIANTS
            image, *rest = np.unravel_index(shuffled((*seed, number), math.prod(shape), step, per_share), shape)
            drawn.append([share[image], *rest])
        images, places, variants = np.concatenate(drawn, 1)[:, used]
        weights = share_weights * np.take_along_axis(by_class, labels[images][picks], 1)
        batch = PatchBatch(frames.take(images), origins[places], variants, labels[images], picks, weights)
        return devices.jit(finetune_step, 2, (2,))(model, settings, state, shared, batch, key, step)

    first = start_training(model.backbone.net, settings, own)
    return jax.tree.map(lambda x: np.stack([x] * len(trained)), first), advance, steps
