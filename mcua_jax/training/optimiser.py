"""The loss, the optimiser and one gradient step, shared by fine-tuning and the members."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import path_aware_map
from jaxtyping import Array, Float, Int

from mcua_jax.config import Finetune, Optimisation
from mcua_jax.models.graph import Tree, Variables

_WARM_UP_SHARE = 0.1


class TrainState(NamedTuple):
    params: Tree
    batch_stats: Tree
    opt_state: optax.OptState

    @property
    def variables(self) -> Variables:
        return Variables(self.params, self.batch_stats)


def step_count(settings: Optimisation, examples_per_epoch: float) -> int:
    """`settings.steps` if that is set, and else enough for its epochs.

    >>> step_count(Optimisation(epochs=2, batch_size=32), examples_per_epoch=100)
    7
    """
    if settings.steps is not None:
        return settings.steps
    return math.ceil(settings.epochs * examples_per_epoch / settings.batch_size)


def make_optimiser(settings: Optimisation) -> optax.GradientTransformation:
    """AdamW, which decays only parameters called `kernel`. The cosine schedule needs `settings.steps`.

    >>> optimiser, params = make_optimiser(Optimisation(learning_rate=0.5)), {"bias": jnp.zeros(())}
    >>> updates, _ = optimiser.update({"bias": jnp.ones(())}, optimiser.init(params), params)
    >>> round(float(updates["bias"]), 3)
    -0.5
    """
    learning_rate: float | optax.Schedule = settings.learning_rate
    if settings.schedule == "cosine":
        peak = settings.learning_rate
        steps = max(settings.steps or 0, 2)
        warm_up = math.ceil(_WARM_UP_SHARE * steps)
        learning_rate = optax.warmup_cosine_decay_schedule(peak / warm_up, peak, warm_up, steps)
    transforms = [optax.clip_by_global_norm(settings.clip_norm)] if settings.clip_norm else []
    transforms.append(optax.adamw(learning_rate, weight_decay=settings.weight_decay, mask=_kernels))
    if isinstance(settings, Finetune):
        transforms.append(optax.masked(optax.scale(settings.head_rate_factor), _patch_head))
    return optax.chain(*transforms)


def _kernels(params: Tree) -> Mapping:
    return path_aware_map(lambda path, _: path[-1] == "kernel", params)


def _patch_head(params: Tree) -> Mapping:
    return path_aware_map(lambda path, _: path[0] == "head", params)


def start_training(settings: Optimisation, variables: Variables) -> TrainState:
    """The state before the first step.

    >>> start_training(Optimisation(), Variables({"bias": np.ones(2)}, {})).params
    {'bias': array([1., 1.])}
    """
    shapes = jax.eval_shape(make_optimiser(settings).init, variables.params)
    # Adam starts from zeros, and making them on the host spares one small compilation for each shape.
    opt_state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return TrainState(variables.params, variables.batch_stats, opt_state)


def cross_entropy(
    logits: Float[Array, "example *member class"], labels: Int[Array, " example"], smoothing: float
) -> Float[Array, "example *member"]:
    """`-sum t ln softmax(logits)`, where the targets `t` spread `smoothing` evenly over the classes.

    >>> round(float(cross_entropy(jnp.zeros((1, 2)), jnp.array([0]), smoothing=0)[0]), 3)
    0.693
    """
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    member_axes = range(1, logits.ndim - 1)
    return optax.softmax_cross_entropy(logits, jnp.expand_dims(targets, member_axes))


def gradient_step(
    settings: Optimisation, state: TrainState, loss_fn: Callable[[Tree], tuple[Float[Array, ""], Tree]]
) -> tuple[TrainState, Float[Array, ""]]:
    """One update. `loss_fn` maps the parameters to the loss and the new batch statistics.

    >>> settings = Optimisation(learning_rate=0.5)
    >>> state = start_training(settings, Variables({"bias": jnp.ones(())}, {}))
    >>> state, loss = gradient_step(settings, state, lambda params: (params["bias"] ** 2, {}))
    >>> float(loss), round(float(state.params["bias"]), 3)
    (1.0, 0.5)
    """
    (loss, new_batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    updates, opt_state = make_optimiser(settings).update(grads, state.opt_state, state.params)
    params: Tree = optax.apply_updates(state.params, updates)
    return TrainState(params, new_batch_stats, opt_state), loss
