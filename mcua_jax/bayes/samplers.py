"""Samplers: ways to draw several plausible versions of a trained context network.

A sampler's keyword arguments are its settings, which the config's `samplers` can change. The examples use this
stand-in for a trained network of two members:

>>> import itertools
>>> from mcua_jax.config import Context, Member
>>> from mcua_jax.models import CONTEXT_NETWORKS, Features, FeatureSpec
>>> from mcua_jax.models.graph import Variables
>>> from mcua_jax.models.losses import FeatureBatch
>>> members, settings = (Member("left", ((0,),)), Member("pair", ((0, 1),))), Context(width=8)
>>> (graph,) = CONTEXT_NETWORKS["compact"].graphs(members, FeatureSpec(2, 10, 0, 3), settings)
>>> train = lambda seed: Variables.of(graph.init(jax.random.key(seed)))
>>> batch = FeatureBatch(Features(np.ones((5, 2, 10)), logits=np.zeros((5, 2, 3))), np.arange(5) % 3, np.ones(5))
>>> batches = lambda key=None: iter([batch]) if key is None else itertools.repeat(batch)
>>> trained, key = Trained(graph, train(0), range(2), settings, 5, batches, train, tuple), jax.random.key(0)
"""

from typing import Annotated, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from mcua_jax.bayes.swag import draw_swag, sgd_iterates
from mcua_jax.bayes.targets import (
    LastLayerLoss,
    Layers,
    as_last_layer,
    last_layer_gaussians,
    last_layer_rows,
    target_of,
)
from mcua_jax.bayes.trained import HiddenBatch
from mcua_jax.bayes.trained import Trained as Trained
from mcua_jax.config import Fraction
from mcua_jax.models.context import Draws as Draws
from mcua_jax.models.context import dropout_keys
from mcua_jax.models.head import Hidden
from mcua_jax.progress import log
from mcua_jax.registry import Registry

NEED_HEAD = ("laplace", "nuts")  # these work on the last layer of a `TrunkAndHead`


class Sampler(Protocol):
    def __call__(self, trained: Trained, count: int, key: PRNGKeyArray, /) -> Draws:
        """Up to `count` replacements for some of the variables, stacked on a new first axis.

        Draws are saved, so prediction needs no sampler.
        """


SAMPLERS: Registry[Sampler] = Registry("sampler")


@SAMPLERS.register("mc_dropout")
def mc_dropout(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """Dropout masks keyed on the seed, the member and the sample, as key data `[sample, member, 2]`.

    >>> mc_dropout(trained, 50, key).dropout_keys.shape
    (50, 2, 2)
    """
    return Draws(dropout_keys=dropout_keys(key, trained.members, count))


@SAMPLERS.register("deterministic")
def deterministic(trained: Trained, count: int, key: PRNGKeyArray) -> Draws:
    """No draws, which means one pass without dropout.

    >>> deterministic(trained, 50, key)
    Draws(params={}, batch_stats={}, dropout_keys=None)
    """
    return Draws()


@SAMPLERS.register("deep_ensemble")
def deep_ensemble(trained: Trained, count: int, key: PRNGKeyArray, *, seeds: PositiveInt = 5) -> Draws:
    """The context network trained from several seeds, over the same backbone. Every variable gets a sample axis.

    >>> deep_ensemble(trained, 50, key).params["head"]["last"]["bias"].shape
    (5, 2, 3)
    """
    replicas = [trained.retrain(seed) for seed in range(min(count, seeds))]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *replicas)
    return Draws(stacked.params, stacked.batch_stats)


@SAMPLERS.register("laplace")
def laplace(trained: Trained, count: int, key: PRNGKeyArray, *, prior_precision: PositiveFloat | None = None) -> Draws:
    """A Gaussian about the mode of each member's last layer. By default its prior maximises the marginal likelihood.

    >>> laplace(trained, 50, key).params["head"]["last"]["kernel"].shape
    (50, 2, 8, 3)
    """
    gaussians = last_layer_gaussians(trained, last_layer_rows(trained), prior_precision)
    drawn = [gaussian.draw(count, key) for gaussian, key in zip(gaussians, trained.keys(key), strict=True)]
    return Draws(as_last_layer(np.stack(drawn, axis=1)))


@SAMPLERS.register("swag")
def swag(
    trained: Trained,
    count: int,
    key: PRNGKeyArray,
    *,
    layers: Layers | None = None,
    learning_rate: PositiveFloat = 0.01,
    batch_size: PositiveInt = 16,
    snapshots: Annotated[int, Field(ge=2)] = 20,
    spacing: PositiveInt = 20,
) -> Draws:
    """A Gaussian fitted to where further SGD on the training loss wanders, at a constant rate.

    >>> swag(trained, 50, key, spacing=1).params["head"]["layers"][0]["kernel"].shape
    (50, 2, 8, 8)
    """
    batch_key, descent_key, draw_key = jax.random.split(key, 3)
    posterior, params, batches = target_of(trained, layers, None, batch_size)
    iterates = sgd_iterates(posterior.loss, params, batches(batch_key), descent_key, learning_rate, snapshots, spacing)
    return Draws(draw_swag(iterates, count, draw_key))


@SAMPLERS.register("sgld")
def sgld(
    trained: Trained,
    count: int,
    key: PRNGKeyArray,
    *,
    layers: Layers | None = None,
    prior_precision: PositiveFloat | None = None,
    batch_size: PositiveInt = 64,
    steps: PositiveInt = 50,
    step_size: PositiveFloat = 1.0,
    temperature: NonNegativeFloat = 1.0,
    exploration: Fraction = 0.0,
) -> Draws:
    """Cyclical stochastic-gradient Langevin dynamics, with one draw at the end of each cycle of `steps`.

    >>> sgld(trained, 3, key, steps=2).params["head"]["layers"][0]["kernel"].shape
    (3, 2, 8, 8)
    """
    # Imported on use, here and below, so that a run without these samplers does not wait for BlackJAX.
    from mcua_jax.bayes.chains import Cycles, run_sgld

    batch_key, chain_key = jax.random.split(key)
    posterior, params, batches = target_of(trained, layers, prior_precision, batch_size)
    cycles = Cycles(steps, step_size, temperature, exploration)
    return Draws(run_sgld(posterior, params, batches(batch_key), count, chain_key, cycles))


@SAMPLERS.register("sghmc")
def sghmc(
    trained: Trained,
    count: int,
    key: PRNGKeyArray,
    *,
    layers: Layers | None = None,
    prior_precision: PositiveFloat | None = None,
    batch_size: PositiveInt = 64,
    steps: PositiveInt = 50,
    step_size: PositiveFloat = 0.5,
    temperature: NonNegativeFloat = 1.0,
    exploration: Fraction = 0.0,
    friction: PositiveFloat = 0.5,
) -> Draws:
    """Stochastic-gradient Hamiltonian Monte Carlo, in the same cycles as `sgld`.

    >>> sghmc(trained, 3, key, steps=2).params["head"]["last"]["bias"].shape
    (3, 2, 3)
    """
    from mcua_jax.bayes.chains import Cycles, run_sghmc

    batch_key, chain_key = jax.random.split(key)
    posterior, params, batches = target_of(trained, layers, prior_precision, batch_size)
    cycles = Cycles(steps, step_size, temperature, exploration)
    return Draws(run_sghmc(posterior, params, batches(batch_key), count, chain_key, cycles, friction))


@SAMPLERS.register("meanfield_vi")
def meanfield_vi(
    trained: Trained,
    count: int,
    key: PRNGKeyArray,
    *,
    layers: Layers | None = None,
    prior_precision: PositiveFloat | None = None,
    batch_size: PositiveInt = 64,
    steps: PositiveInt = 2000,
    learning_rate: PositiveFloat = 0.02,
) -> Draws:
    """Variational inference with an independent Gaussian for each parameter.

    >>> meanfield_vi(trained, 50, key, steps=2).params["head"]["last"]["bias"].shape
    (50, 2, 3)
    """
    from mcua_jax.bayes.chains import run_meanfield_vi

    batch_key, fit_key = jax.random.split(key)
    posterior, params, batches = target_of(trained, layers, prior_precision, batch_size)
    return Draws(run_meanfield_vi(posterior, params, batches(batch_key), count, fit_key, learning_rate, steps))


@SAMPLERS.register("nuts")
def nuts(
    trained: Trained,
    count: int,
    key: PRNGKeyArray,
    *,
    prior_precision: PositiveFloat | None = None,
    warm_up: Annotated[int, Field(ge=100)] = 200,
    spacing: PositiveInt = 2,
) -> Draws:
    """The No-U-Turn sampler over each member's last layer, on all training views: the reference for that posterior.

    >>> nuts(trained, 4, key, warm_up=100).params["head"]["last"]["kernel"].shape
    (4, 2, 8, 3)
    """
    from mcua_jax.bayes.chains import run_nuts

    rows = last_layer_rows(trained)
    gaussians = last_layer_gaussians(trained, rows, prior_precision)
    drawn = []
    for member, (gaussian, member_key) in enumerate(zip(gaussians, trained.keys(key), strict=True)):
        own_rows = rows._replace(hidden=Hidden(*(x[:, [member]] for x in rows.hidden)))
        loss = LastLayerLoss(trained.settings)
        log_density = jax.tree_util.Partial(_log_density, loss, own_rows, trained.images, gaussian.prior_precision)
        mean, scale = np.float32(gaussian.mean.ravel()), np.float32(gaussian.scale)
        weights, divergences = run_nuts(log_density, mean, scale, count, member_key, warm_up, spacing)
        if divergences:
            log.warning(f"{divergences} of NUTS's {count * spacing} transitions diverged. Raise its warm_up.")
        drawn.append(np.reshape(weights, (count, *gaussian.mean.shape)))
    return Draws(as_last_layer(np.stack(drawn, axis=1)))


def _log_density(
    loss: LastLayerLoss, rows: HiddenBatch, images: int, prior_precision: float, weights: Float[Array, " weight"]
) -> Float[Array, ""]:
    params = as_last_layer(weights.reshape(1, -1, rows.hidden.offset.shape[-1]))  # type: ignore[arg-type]
    return -images * loss(params, rows) - prior_precision * jnp.square(weights).sum() / 2
