"""The loss, the optimiser and one gradient step, shared by both stages."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from mcua_jax.config import Finetune, Optimisation
from mcua_jax.models.net import Net, Weights

_WARM_UP_SHARE = 0.1


class TrainState(NamedTuple):
    parameters: Weights
    statistics: Weights
    optimiser: optax.OptState

    @property
    def weights(self) -> Weights:
        return self.parameters | self.statistics


def step_count(settings: Optimisation, examples_per_epoch: float) -> int:
    return (
        math.ceil(settings.epochs * examples_per_epoch / settings.batch_size)
        if settings.steps is None
        else settings.steps
    )


def make_optimiser(settings: Optimisation) -> optax.GradientTransformation:
    """AdamW, which is Adam at a weight decay of 0. `settings.steps` must be set."""
    rate: float | optax.Schedule = settings.learning_rate
    if settings.schedule == "cosine":
        steps = max(settings.steps or 0, 2)
        warm_up = math.ceil(_WARM_UP_SHARE * steps)
        rate = optax.warmup_cosine_decay_schedule(
            settings.learning_rate / warm_up, settings.learning_rate, warm_up, steps
        )
    parts = [optax.clip_by_global_norm(settings.clip_norm)] if settings.clip_norm else []
    parts.append(optax.adamw(rate, weight_decay=settings.weight_decay, mask=_named(lambda name: not _is_offset(name))))
    if isinstance(settings, Finetune):
        parts.append(
            optax.masked(optax.scale(settings.head_rate_factor), _named(lambda name: name.startswith("head.")))
        )
    return optax.chain(*parts)


def _named(chosen: Callable[[str], bool]) -> Callable[[Weights], dict[str, bool]]:
    return lambda parameters: {name: chosen(name) for name in parameters}


def _is_offset(name: str) -> bool:
    """Biases, norms and embeddings, which weight decay should leave alone."""
    return any(part in name for part in ("bias", "norm", "scale", "prefix", "positions"))


def start_training(net: Net, settings: Optimisation, weights: Weights) -> TrainState:
    parameters, statistics = net.partition(weights)
    shapes = jax.eval_shape(make_optimiser(settings).init, parameters)
    # Adam starts from zeros, and making them on the host spares one small compilation for each shape.
    return TrainState(parameters, statistics, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))


def cross_entropy(
    logits: Float[Array, "example *member class"], labels: Int[Array, " example"], smoothing: float
) -> Float[Array, "example *member"]:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, jnp.expand_dims(targets, range(1, logits.ndim - 1)))


def gradient_step(
    settings: Optimisation, state: TrainState, loss_of: Callable[[Weights], tuple[Float[Array, ""], Weights]]
) -> tuple[TrainState, Float[Array, ""]]:
    """`loss_of` maps all weights to the loss, and to the weights with their running statistics moved."""
    differentiate = jax.value_and_grad(lambda parameters: loss_of(parameters | state.statistics), has_aux=True)
    (loss, moved), gradients = differentiate(state.parameters)
    updates, optimiser = make_optimiser(settings).update(gradients, state.optimiser, state.parameters)
    parameters: Weights = optax.apply_updates(state.parameters, updates)
    return TrainState(parameters, {name: moved[name] for name in state.statistics}, optimiser), loss
