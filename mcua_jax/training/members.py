"""Stage 3: one fold's patch head and context networks, fitted to the features of its backbone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.config import Context
from mcua_jax.models.branch import with_patch_logits
from mcua_jax.models.context import ContextNetwork, Features
from mcua_jax.models.graph import Graph, Tree, Variables, updated_batch_stats
from mcua_jax.models.layers import Standardise
from mcua_jax.training import checkpoints, storage
from mcua_jax.training.batches import class_weights, shuffled
from mcua_jax.training.features import FeatureTable, Pairs, pairs, training_views
from mcua_jax.training.job import MEMBERS, Job, training_images
from mcua_jax.training.loop import Plan, Task, optimise
from mcua_jax.training.optimiser import TrainState, cross_entropy, gradient_step, start_training, step_count
from mcua_jax.training.probe import Pooled, fit_probe, mean_and_std
from mcua_jax.training.storage import FoldMembers

_SAMPLE_VALUES = 2**27  # what the probe and the normaliser may hold in memory at once
_READ_ROWS = 64


class FeatureBatch(NamedTuple):
    features: Features
    labels: Int[Array | np.ndarray, " image"]
    example_weights: Float[Array | np.ndarray, " image"]


@dataclass(frozen=True)
class TrainingSet:
    """One fold's training images. Nothing else of the table, and no other label, is read."""

    job: Job
    table: FeatureTable
    fold: int

    @cached_property
    def images(self) -> Int[np.ndarray, " image"]:
        return training_images(self.job.images, self.fold)

    @cached_property
    def rows(self) -> Pairs:
        return pairs(self.images, training_views(self.job.config.context))

    @cached_property
    def class_weights(self) -> Float[np.ndarray, " class"]:
        job = self.job
        return class_weights(job.images.labels[self.images], len(job.run.classes), job.config.balance_classes)

    def batch(self, rows: Pairs) -> FeatureBatch:
        labels = self.job.images.labels[rows[:, 0]]
        return FeatureBatch(self.table.take(rows), labels, self.class_weights[labels])

    @cached_property
    def sample(self) -> tuple[Pooled, Int[np.ndarray, " row"]]:
        """Pooled features and labels of all rows or, in a large set, of as many as fit in memory."""
        spec = self.job.model.feature_spec
        room = max(_SAMPLE_VALUES // (spec.patches * spec.features), 1)
        order = np.random.default_rng(self.job.config.seed).permutation(len(self.rows))
        rows = self.rows[np.sort(order[:room])]
        chunks = np.array_split(rows, len(rows) // _READ_ROWS + 1)
        pooled = np.concatenate([self.table.read(chunk).pooled.astype(np.float32) for chunk in chunks])
        return pooled, self.job.images.labels[rows[:, 0]]

    @cached_property
    def mean_and_std(self) -> tuple[Float[np.ndarray, " feature"], Float[np.ndarray, " feature"]]:
        return mean_and_std(self.sample[0])


def fit_members(data: TrainingSet, finetuned_head: Tree) -> FoldMembers:
    """The fold's patch head and context networks, trained or restored."""
    job, fold = data.job, data.fold
    run, model, settings = job.run, job.model, job.config.finetune
    if not storage.head_path(run, job.name, fold).exists():
        needs_probe = model.backbone.module.is_frozen or settings.refit_head
        head = fit_probe(*data.sample, data.class_weights, settings) if needs_probe else finetuned_head
        storage.save_head(run, job.name, fold, head)
    head = storage.restore_head(run, model, fold)
    members = FoldMembers(head, variables=[], draws=[])
    for number in range(len(model.networks)):
        path = storage.network_path(run, job.name, fold, number)
        if not path.exists():
            checkpoints.save(path, checkpoints.by_name(train_network(data, head, number)))
        variables, draws = storage.restore_network(run, model, fold, number)
        members.variables.append(variables)
        members.draws.append(draws)
    return members


def train_network(data: TrainingSet, head: Tree, number: int, replica: int = 0) -> Variables:
    """Trains the branch's context network of this number. Each `replica` starts from another seed."""
    job = data.job
    graph, settings = job.model.networks[number], job.config.context
    key = job.key_for(MEMBERS, data.fold, number, replica)
    init_key, dropout_key = jax.random.split(key)
    network = graph.init(init_key)
    for _, layer in nnx.iter_modules(network):
        if isinstance(layer, Standardise):
            layer.mean[...], layer.std[...] = data.mean_and_std

    steps = step_count(settings, len(data.rows))
    # Only a schedule reads the step count, and leaving it out lets uneven folds share a compiled step.
    settings = replace(settings, steps=steps if settings.schedule == "cosine" else None)
    seed = tuple(jax.random.key_data(key).tolist())
    head = devices.replicate(head)
    jitted_step = jitted_context_step()

    def advance(state: TrainState, step: int) -> tuple[TrainState, Array]:
        rows = data.rows[shuffled(seed, len(data.rows), step, settings.batch_size)]
        return jitted_step(graph, settings, state, head, data.batch(rows), dropout_key, step, devices.mesh())

    name = f"{job.name}/fold{data.fold}/context{number}" + (f"-seed{replica}" if replica else "")
    # On the host, so that no two of the donated arrays share a buffer.
    first_state = start_training(settings, jax.device_get(Variables.of(network)))
    state = optimise(Task(job.run, name, "context", settings.network), Plan(first_state, advance, steps))
    return jax.device_get(state.variables)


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
    """One update of a network's members, and their mean loss. They share no parameter, so their losses add.

    `head` is the patch head. With a `mesh`, the images are divided over it.

    >>> import mcua_jax
    >>> model, settings = mcua_jax.init("demo", classes=3, image_size=(96, 64)), Context()
    >>> (graph,), head = model.branches["tiny"].networks, model.params["tiny"]["backbone"]["head"]
    >>> state = start_training(settings, Variables.of(graph.init(jax.random.key(0))))
    >>> batch = FeatureBatch(Features(np.ones((4, 6, 32), np.float32)), np.zeros(4, int), np.ones(4))
    >>> step = jax.jit(context_step, static_argnames=("graph", "settings"))
    >>> state, loss = step(graph, settings, state, head, batch, jax.random.key(1), 0)
    >>> loss.shape
    ()
    """
    features = with_patch_logits(head, devices.shard_batch(batch.features, mesh))

    def loss_fn(params: Tree) -> tuple[Array, Tree]:
        network = graph.bind(Variables(params, state.batch_stats))
        network.train(expects_gradient=True)
        logits = network(features, jax.random.fold_in(key, step))
        losses = cross_entropy(logits, jnp.asarray(batch.labels), settings.label_smoothing)
        loss = (batch.example_weights * losses.sum(axis=1)).mean()
        return loss, updated_batch_stats(network, state.batch_stats)

    new_state, loss = gradient_step(settings, state, loss_fn)
    return new_state, loss / graph.module.member_count
