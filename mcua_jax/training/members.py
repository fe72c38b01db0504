"""The second stage: one fold's context networks, trained on the features of its backbone."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.config import Config, Context
from mcua_jax.data.augment import ORIENTATIONS
from mcua_jax.models.branch import to_features
from mcua_jax.models.context import ContextNetwork, Hidden, member_count
from mcua_jax.models.net import Net, Weights, weights_of
from mcua_jax.training.batches import class_weights, shuffled
from mcua_jax.training.features import FeatureTable, Pairs, padded, pairs
from mcua_jax.training.finetune import Advance
from mcua_jax.training.optimiser import TrainState, cross_entropy, gradient_step, start_training, step_count
from mcua_jax.training.probe import Pooled, centre_and_spread, fit_probe

_SAMPLE_VALUES = 2**27  # what the probe and the normaliser may hold in memory at once
_READ_ROWS = 64


def training_views(context: Context) -> Int[np.ndarray, " view"]:
    return np.concatenate([np.arange(context.clean_views), ORIENTATIONS + np.arange(context.augmented_views)])


def context_step(
    net: Net[ContextNetwork],
    settings: Context,
    state: TrainState,
    head: Weights,
    values: Float[Array, "image patch value"],
    labels: Int[Array, " image"],
    weights: Float[Array, " image"],
    key: PRNGKeyArray,
    step: Int[Array, ""] | int,
) -> tuple[TrainState, Float[Array, ""]]:
    """One update of the members in `net`. They share no parameter, so their losses add. Returns their mean loss."""
    features, members = to_features(head, devices.spread(values)), member_count(net)
    keys = jax.random.split(jax.random.fold_in(key, step), (len(labels), members))

    def loss_of(own: Weights) -> tuple[Array, Weights]:
        network = net.bind(own)
        hidden = network.trunk(features, training=True)
        logits = jax.vmap(lambda hidden, keys: network.head(hidden, keys))(hidden, keys)
        losses = cross_entropy(logits, labels, settings.label_smoothing)
        return (weights * losses.sum(1)).mean(), weights_of(network)

    state, loss = gradient_step(settings, state, loss_of)
    return state, loss / members


def _trunk(net: Net[ContextNetwork], weights: Weights, head: Weights, values: Array) -> Hidden:
    return net.bind(weights).trunk(to_features(head, devices.spread(values)))


@dataclass(frozen=True)
class TrainingSet:
    """One fold's training images. Nothing else of the table, and no other label, is read."""

    config: Config
    table: FeatureTable
    images: Int[np.ndarray, " training_image"]
    labels: Int[np.ndarray, " image"]
    classes: int

    @cached_property
    def rows(self) -> Pairs:
        return pairs(self.images, training_views(self.config.context))

    @cached_property
    def class_weights(self) -> Float[np.ndarray, " class"]:
        return class_weights(self.labels[self.images], self.classes, self.config.balance_classes)

    @cached_property
    def _sample(self) -> tuple[Pooled, Int[np.ndarray, " row"]]:
        """Pooled features and labels of all rows or, in a large set, of as many as fit."""
        size = self.table.extractor.model.backbone.pooled_size
        room = max(_SAMPLE_VALUES // (size * self.table.cached.rows.shape[0]), 1)
        rows = self.rows[np.sort(np.random.default_rng(self.config.seed).permutation(len(self.rows))[:room])]
        chunks = np.array_split(rows, len(rows) // _READ_ROWS + 1)
        pooled = np.concatenate([self.table.read(chunk)[..., :size].astype(np.float32) for chunk in chunks])
        return pooled, self.labels[rows[:, 0]]

    @cached_property
    def _normaliser(self) -> Weights:
        return dict(zip(("centre", "spread"), centre_and_spread(self._sample[0]), strict=True))

    def probe(self) -> Weights:
        return fit_probe(*self._sample, self.class_weights, self.config.finetune)

    def plan(self, net: Net[ContextNetwork], head: Weights, key: PRNGKeyArray) -> tuple[TrainState, Advance, int]:
        """The first state, the function that advances it by a step, and the number of steps."""
        steps = step_count(self.config.context, len(self.rows))
        # Only a schedule reads the step count, and leaving it out lets uneven folds share a compiled step.
        settings = replace(self.config.context, steps=steps if self.config.context.schedule == "cosine" else None)
        initial_key, dropout_key = jax.random.split(key)
        weights, seed = net.initialise(initial_key), tuple(jax.random.key_data(key).tolist())
        if "centre" in weights:
            weights |= self._normaliser

        def advance(state: TrainState, step: int) -> tuple[TrainState, Array]:
            rows = self.rows[shuffled(seed, len(self.rows), step, settings.batch_size)]
            labels = self.labels[rows[:, 0]]
            batch = self.table.take(rows), labels, self.class_weights[labels]
            return devices.jit(context_step, 2, (2,))(net, settings, state, head, *batch, dropout_key, step)

        return start_training(net, settings, weights), advance, steps

    def hidden(self, net: Net[ContextNetwork], weights: Weights, head: Weights) -> tuple[Hidden, Int[Array, " image"]]:
        """The trunk's result for the plain view of every training image, and their labels."""
        rows, size = pairs(self.images, np.arange(1)), self.config.context.batch_size
        batches = (self.table.take(padded(rows[start : start + size], size)) for start in range(0, len(rows), size))
        parts = [jax.device_get(devices.jit(_trunk, 1)(net, weights, head, values)) for values in batches]
        hidden = jax.tree.map(lambda *arrays: jnp.asarray(np.concatenate(arrays)[: len(rows)]), *parts)
        return hidden, jnp.asarray(self.labels[self.images])
