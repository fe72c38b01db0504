"""Stage 4: a sampler's draws for one fold's context networks."""

import traceback
from collections.abc import Iterator
from functools import cache

import jax
import optax
from jaxtyping import PRNGKeyArray

from mcua_jax import devices
from mcua_jax.bayes.settings import configured
from mcua_jax.bayes.trained import Trained
from mcua_jax.errors import SamplerFailed, UserError
from mcua_jax.models.branch import with_patch_logits
from mcua_jax.models.context import Draws
from mcua_jax.models.graph import Variables
from mcua_jax.models.losses import FeatureBatch
from mcua_jax.registry import PLUGINS
from mcua_jax.run import Run
from mcua_jax.training import checkpoints, storage
from mcua_jax.training.checks import check_draws
from mcua_jax.training.extraction import ImagesNeeded
from mcua_jax.training.members import step_settings, train_network
from mcua_jax.training.optimiser import make_optimiser
from mcua_jax.training.storage import FoldMembers
from mcua_jax.training.training_set import TrainingSet


def draw_from_posterior(data: TrainingSet, members: FoldMembers, sampler: str, into: Run) -> FoldMembers:
    """The members with this sampler's draws alone. They are kept in the checkpoints of `into`, or found there."""
    job = data.job
    all_draws = []
    for number, stored_draws in enumerate(members.draws):
        if sampler in stored_draws:
            all_draws.append({sampler: stored_draws[sampler]})
            continue
        path = storage.draws_path(into, job.name, data.fold, number, sampler)
        if not path.exists():
            checkpoints.save(path, checkpoints.by_name(_draw(data, members, number, sampler)))
        all_draws.append({sampler: storage.restore_draws(into, job.model, data.fold, number, sampler)})
    return members._replace(draws=all_draws)


def _draw(data: TrainingSet, members: FoldMembers, number: int, sampler: str) -> Draws:
    config = data.job.config
    trained = as_trained(data, members, number)
    key = jax.random.key(config.context_seed)
    # Dropout masks are keyed on the seed, the member and the sample alone. Other noise must differ between networks.
    if config.method_of(sampler) != "mc_dropout":
        key = jax.random.fold_in(key, trained.members[0])
    try:
        draws = configured(config, sampler)(trained, key)
    except ImagesNeeded:
        raise
    except UserError as error:
        raise SamplerFailed(f"The sampler {sampler} failed: {error}") from error
    except Exception as error:
        plugin = PLUGINS.get(("sampler", config.method_of(sampler)))
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if plugin and frame.filename == plugin.file
        ]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise SamplerFailed(f"The sampler {sampler} failed{where}, with {cause}") from error
    check_draws(sampler, draws, trained.graph)
    return draws


def as_trained(data: TrainingSet, members: FoldMembers, number: int) -> Trained:
    job, variables, settings = data.job, members.variables[number], step_settings(data)
    head = devices.replicate(members.head)
    add_logits = jax.jit(with_patch_logits, out_shardings=devices.replicated())

    def batches(key: PRNGKeyArray | None = None) -> Iterator[FeatureBatch]:
        return (batch._replace(features=add_logits(head, batch.features)) for batch in data.batches(key))

    @cache
    def retrain(seed: int) -> Variables:
        return train_network(data, members.head, number, seed).variables if seed else variables

    @cache
    def opt_state() -> optax.OptState:
        path = storage.optimiser_path(job.run, job.name, data.fold, number)
        if not path.exists():
            return train_network(data, members.head, number).opt_state
        names = checkpoints.names_in(jax.eval_shape(make_optimiser(settings).init, variables.params))
        return jax.tree.map(checkpoints.load(path).get, names)

    graph, numbers = job.model.networks[number], job.model.member_numbers[number]
    return Trained(graph, variables, numbers, settings, len(data.images), batches, retrain, opt_state)
