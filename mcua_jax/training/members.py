"""Stage 3: one fold's patch head and context networks, fitted to the features of its backbone."""

from collections.abc import Callable
from dataclasses import replace

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.config import Context
from mcua_jax.files import write_json
from mcua_jax.models.branch import with_patch_logits
from mcua_jax.models.context import ContextNetwork
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.models.layers import Standardise
from mcua_jax.models.losses import FeatureBatch, network_loss
from mcua_jax.training import checkpoints, storage
from mcua_jax.training.job import MEMBERS
from mcua_jax.training.loop import Plan, Task, optimise
from mcua_jax.training.optimiser import DEFAULT_OPTIMISER, TrainState, gradient_step, start_training, step_count
from mcua_jax.training.probe import Probe, fit_probe
from mcua_jax.training.storage import FoldMembers
from mcua_jax.training.training_set import TrainingSet


def fit_members(data: TrainingSet, finetuned_head: Tree) -> FoldMembers:
    """The fold's patch head and context networks, trained or restored."""
    job, fold = data.job, data.fold
    run, model, settings = job.run, job.model, job.config.finetune
    if not storage.head_path(run, job.name, fold).exists():
        needs_probe = model.backbone.module.is_frozen or settings.refit_head
        _save_probe(data, fit_probe(data) if needs_probe else Probe(finetuned_head))
    head = storage.restore_head(run, model, fold)
    members = FoldMembers(head, variables=[], draws=[])
    for number in range(len(model.networks)):
        path = storage.network_path(run, job.name, fold, number)
        if not path.exists():
            state = train_network(data, head, number)
            state_path = storage.optimiser_path(run, job.name, fold, number)
            if job.config.context.optimiser != DEFAULT_OPTIMISER and not state_path.exists():
                checkpoints.save(state_path, checkpoints.by_name(state.opt_state))
            checkpoints.save(path, checkpoints.by_name(state.variables))
        variables, draws = storage.restore_network(run, model, fold, number)
        members.variables.append(variables)
        members.draws.append(draws)
    return members


def _save_probe(data: TrainingSet, probe: Probe) -> None:
    """The head comes last, since it marks the probe as done."""
    run, branch = data.job.run, data.job.name
    if probe.inner_heads is not None:
        storage.save_inner_heads(run, branch, data.fold, probe.inner_heads)
    if probe.choice is not None and devices.is_writer():
        write_json(run.choice_file(branch, data.fold), probe.choice)
    storage.save_head(run, branch, data.fold, probe.head)


def step_settings(data: TrainingSet) -> Context:
    """Only a schedule reads the step count, and leaving it out lets uneven folds share a compiled step."""
    settings = data.job.config.context
    reads_steps = settings.schedule == "cosine" or settings.optimiser != DEFAULT_OPTIMISER
    return replace(settings, steps=step_count(settings, data.epoch_length) if reads_steps else None)


def train_network(data: TrainingSet, head: Tree, number: int, replica: int = 0) -> TrainState:
    """Trains the branch's context network of this number. Each `replica` starts from another seed."""
    job = data.job
    graph, settings = job.model.networks[number], step_settings(data)
    key = job.key_for(MEMBERS, data.fold, number, replica)
    init_key, dropout_key = jax.random.split(key)
    network = graph.init(init_key)
    for _, layer in nnx.iter_modules(network):
        if isinstance(layer, Standardise):
            layer.mean[...], layer.std[...] = data.mean_and_std

    seed = tuple(jax.random.key_data(key).tolist())
    head = devices.replicate(head)
    jitted_step = jitted_context_step()

    def advance(state: TrainState, step: int) -> tuple[TrainState, Array]:
        return jitted_step(graph, settings, state, head, data.batch_at(seed, step), dropout_key, step, devices.mesh())

    name = f"{job.name}/fold{data.fold}/context{number}" + (f"-seed{replica}" if replica else "")
    # On the host, so that no two of the donated arrays share a buffer.
    first_state = start_training(settings, jax.device_get(Variables.of(network)))
    plan = Plan(first_state, advance, step_count(job.config.context, data.epoch_length))
    return jax.device_get(optimise(Task(job.run, name, "context", settings.network), plan))


def jitted_context_step() -> Callable[..., tuple[TrainState, Array]]:
    static = "graph", "settings", "mesh"
    return jax.jit(context_step, static_argnames=static, donate_argnames="state", out_shardings=devices.replicated())


def context_step(
    graph: Graph[ContextNetwork],
    settings: Context,
    state: TrainState,
    head: Tree,
    batch: FeatureBatch,
    key: PRNGKeyArray,
    step: Int[Array, ""] | int,
    mesh: Mesh | None = None,
) -> tuple[TrainState, Float[Array, ""]]:
    """One update of a network's members, and their mean loss.

    `head` is the patch head. With a `mesh`, the images are divided over it.

    >>> import numpy as np
    >>> import mcua_jax
    >>> from mcua_jax.models import Features
    >>> model, settings = mcua_jax.init("demo", classes=3, image_size=(96, 64)), Context()
    >>> (graph,), head = model.branches["tiny"].networks, model.params["tiny"]["backbone"]["head"]
    >>> state = start_training(settings, Variables.of(graph.init(jax.random.key(0))))
    >>> batch = FeatureBatch(Features(np.ones((4, 6, 32), np.float32)), np.zeros(4, int), np.ones(4))
    >>> step = jax.jit(context_step, static_argnames=("graph", "settings"))
    >>> state, loss = step(graph, settings, state, head, batch, jax.random.key(1), 0)
    >>> loss.shape
    ()
    """
    batch = batch._replace(features=with_patch_logits(head, devices.shard_batch(batch.features, mesh)))
    key = jax.random.fold_in(key, step)

    def loss_fn(params: Tree) -> tuple[Array, Tree]:
        return network_loss(graph, settings, Variables(params, state.batch_stats), batch, key)

    new_state, loss = gradient_step(settings, state, loss_fn, key)
    return new_state, loss / graph.module.member_count
