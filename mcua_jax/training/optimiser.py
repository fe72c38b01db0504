"""Optimisers and one gradient step, shared by fine-tuning and the members."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import path_aware_map
from jaxtyping import Array, Float, PRNGKeyArray

from mcua_jax.config import Finetune, Optimisation
from mcua_jax.models.graph import Tree, Variables
from mcua_jax.registry import Registry

DEFAULT_OPTIMISER = Optimisation().optimiser
_WARM_UP_SHARE = 0.1
_OPTIMISER_STREAM = 2**31 - 1  # far from the small numbers that a network folds into the same key


class Optimiser(Protocol):
    def __call__(
        self, learning_rate: float | optax.Schedule, settings: Optimisation, /
    ) -> optax.GradientTransformation:
        """If its `update` takes extra arguments, it gets `value`, `grad`, `value_fn` and a fresh `key`."""


# Compiled steps know an optimiser by its name alone.
OPTIMISERS: Registry[Optimiser] = Registry("optimiser", on_change=jax.clear_caches)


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


@OPTIMISERS.register(DEFAULT_OPTIMISER)
def _adamw(learning_rate: float | optax.Schedule, settings: Optimisation) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, weight_decay=settings.weight_decay, mask=_kernels)


def make_optimiser(settings: Optimisation) -> optax.GradientTransformationExtraArgs:
    """The stage's optimiser, with its schedule and clipping. The cosine schedule needs `settings.steps`.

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
    optimiser = OPTIMISERS[settings.optimiser](learning_rate, settings)
    transforms.append(optimiser if settings.optimiser == DEFAULT_OPTIMISER else _holding_key_data(optimiser))
    if isinstance(settings, Finetune):
        transforms.append(optax.masked(optax.scale(settings.head_rate_factor), _patch_head))
    return optax.chain(*transforms)


def _holding_key_data(optimiser: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The same with any random key in its state held as plain numbers, which a checkpoint can store."""
    inner = optax.with_extra_args_support(optimiser)

    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)

    def unwrapped(state: optax.OptState) -> optax.OptState:
        return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)

    def update(grads: Any, state: optax.OptState, params: Any = None, **extra_args: Any) -> tuple[Any, optax.OptState]:
        like = jax.eval_shape(inner.init, params)
        state = jax.tree.map(lambda x, leaf: jax.random.wrap_key_data(leaf) if is_key(x) else leaf, like, state)
        updates, state = inner.update(grads, state, params, **extra_args)
        return updates, unwrapped(state)

    return optax.GradientTransformationExtraArgs(lambda params: unwrapped(inner.init(params)), update)  # type: ignore[arg-type]


def _kernels(params: Tree) -> Mapping:
    return path_aware_map(lambda path, _: path[-1] == "kernel", params)


def _patch_head(params: Tree) -> Mapping:
    return path_aware_map(lambda path, _: path[0] == "head", params)


def start_training(settings: Optimisation, variables: Variables) -> TrainState:
    """The state before the first step.

    >>> start_training(Optimisation(), Variables({"bias": np.ones(2)}, {})).params
    {'bias': array([1., 1.])}
    """
    init = make_optimiser(settings).init
    if settings.optimiser == DEFAULT_OPTIMISER:
        # Adam starts from zeros, and making them on the host spares a compilation.
        opt_state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init, variables.params))
    else:
        opt_state = jax.tree.map(np.array, jax.jit(init)(variables.params))
    return TrainState(variables.params, variables.batch_stats, opt_state)


def gradient_step(
    settings: Optimisation,
    state: TrainState,
    loss_fn: Callable[[Tree], tuple[Float[Array, ""], Tree]],
    key: PRNGKeyArray,
) -> tuple[TrainState, Float[Array, ""]]:
    """One update. `loss_fn` maps the parameters to the loss and the new batch statistics, and has drawn from `key`.

    >>> settings = Optimisation(learning_rate=0.5)
    >>> state = start_training(settings, Variables({"bias": jnp.ones(())}, {}))
    >>> state, loss = gradient_step(settings, state, lambda params: (params["bias"] ** 2, {}), jax.random.key(0))
    >>> float(loss), round(float(state.params["bias"]), 3)
    (1.0, 0.5)
    """
    (loss, new_batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    extra_args = {
        "value": loss,
        "grad": grads,
        "value_fn": lambda params: loss_fn(params)[0],
        "key": jax.random.fold_in(key, _OPTIMISER_STREAM),
    }
    updates, opt_state = make_optimiser(settings).update(grads, state.opt_state, state.params, **extra_args)
    params: Tree = optax.apply_updates(state.params, updates)
    return TrainState(params, new_batch_stats, opt_state), loss
