"""Stage 4: each sampler's draws for one fold's context networks."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mcua_jax import devices
from mcua_jax.bayes.samplers import SAMPLERS, Trained
from mcua_jax.errors import UserError
from mcua_jax.models.branch import with_patch_logits
from mcua_jax.models.context import Features
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.models.head import Hidden, TrunkAndHead
from mcua_jax.training import checkpoints, storage
from mcua_jax.training.batches import padded
from mcua_jax.training.checks import check_draws
from mcua_jax.training.features import pairs
from mcua_jax.training.members import TrainingSet, train_network
from mcua_jax.training.storage import FoldMembers


def draw_from_posterior(data: TrainingSet, members: FoldMembers) -> FoldMembers:
    """The members with the draws of every sampler in the config, drawn or restored."""
    job, gate = data.job, data.job.config.gate
    key = jax.random.key(job.config.seed)
    all_draws = []
    for number, stored_draws in enumerate(members.draws):
        trained = _as_trained(data, members, number)
        draws = dict(stored_draws)
        for sampler in gate.samplers:
            if sampler in draws:
                continue
            path = storage.draws_path(job.run, job.name, data.fold, number, sampler)
            if not path.exists():
                drawn = SAMPLERS[sampler](trained, gate.samples, key)
                check_draws(sampler, drawn, trained.graph)
                checkpoints.save(path, checkpoints.by_name(drawn))
            draws[sampler] = storage.restore_draws(job.run, job.model, data.fold, number, sampler)
        all_draws.append(draws)
    return members._replace(draws=all_draws)


def _as_trained(data: TrainingSet, members: FoldMembers, number: int) -> Trained:
    model, variables = data.job.model, members.variables[number]
    graph = model.networks[number]

    @cache
    def hidden() -> tuple[Hidden, Int[Array, " image"]]:
        return _hidden(data, graph, variables, members.head)

    @cache
    def retrain(seed: int) -> Variables:
        return train_network(data, members.head, number, seed) if seed else variables

    return Trained(graph, variables, model.member_numbers[number], hidden, retrain)


def _hidden(data: TrainingSet, graph: Graph, variables: Variables, head: Tree) -> tuple[Hidden, Int[Array, " image"]]:
    """The trunk's result for the plain view of every training image, and their labels."""
    if not isinstance(graph.module, TrunkAndHead):
        raise UserError("A sampler called `hidden()`, but this context network has no trunk. Change gate.samplers.")
    rows = pairs(data.images, views=np.arange(1))
    size = data.job.config.context.batch_size
    run_trunk = jax.jit(_run_trunk, static_argnames="graph", out_shardings=devices.replicated())
    variables, head = devices.replicate((variables, head))
    parts = []
    for start in range(0, len(rows), size):
        features = data.table.take(padded(rows[start : start + size], size))
        parts.append(jax.device_get(run_trunk(graph, variables, head, features)))
    hidden = jax.tree.map(lambda *arrays: jnp.asarray(np.concatenate(arrays)[: len(rows)]), *parts)
    return hidden, jnp.asarray(data.job.images.labels[data.images])


def _run_trunk(graph: Graph, variables: Variables, head: Tree, features: Features) -> Hidden:
    features = with_patch_logits(head, devices.shard_batch(features, devices.mesh()))
    return graph.bind(variables).trunk(features)
