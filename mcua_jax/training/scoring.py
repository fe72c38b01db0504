"""Stage 5: from one fold's features to its logits. Training and prediction both score through `score_batch`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.kernels.batching import inference_batch_size
from mcua_jax.models.backbone import patch_logits
from mcua_jax.models.branch import BranchModel, member_logits
from mcua_jax.models.context import Draws, Features
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.progress import progress
from mcua_jax.run import Logits
from mcua_jax.training.batches import padded
from mcua_jax.training.features import FeatureTable, pairs
from mcua_jax.training.job import Job, scored_images
from mcua_jax.training.storage import FoldMembers


def score(job: Job, table: FeatureTable, fold: int, members: FoldMembers) -> Logits:
    """The logits of the fold's `scored_images`."""
    model, branch, views = job.model, job.model.branch, job.config.test_views
    images = scored_images(job.images, fold)
    size = inference_batch_size(model, branch.context_stride)
    members = devices.replicate(members)
    parts = []
    for start in progress(range(0, len(images), size), f"{job.name}/scoring", math.ceil(len(images) / size)):
        rows = pairs(padded(images[start : start + size], size), np.arange(views))
        features = voting_features = table.take(rows)
        if branch.vote_stride != branch.context_stride:
            voting_features = devices.replicate(table.extractor(rows, branch.vote_stride))
        parts.append(score_batch(model, members, views, features, voting_features))
    return Logits.join(parts)[: len(images)]


def score_batch(
    model: BranchModel, members: FoldMembers, views: int, features: Features, voting_features: Features | None
) -> Logits:
    """Member logits for each sampler, and patch logits if there are features on the voting grid.

    The features list the images view by view. The logits stay on the device, so the host need not wait for them.
    """
    replicated = devices.replicated()
    run_network = jax.jit(_member_logits, static_argnames=("graph", "views"), out_shardings=replicated)
    join = jax.jit(_as_one_model, out_shardings=replicated)
    logits = Logits(members={}, patches={})
    for sampler in members.draws[0]:
        networks = zip(model.networks, members.variables, members.draws, strict=True)
        parts = [
            run_network(graph, members.head, variables, draws[sampler], features, views)
            for graph, variables, draws in networks
        ]
        logits.members[sampler] = join(parts)
    if voting_features is not None:
        run_head = jax.jit(_vote_logits, static_argnames="views", out_shardings=replicated)
        logits.patches[model.branch.name] = run_head(members.head, voting_features.pooled, views)
    return logits


def _member_logits(
    graph: Graph, head: Tree, variables: Variables, draws: Draws, features: Features, views: int
) -> Float[Array, "image member sample class"]:
    return member_logits(graph, head, variables, draws, devices.shard_batch(features, devices.mesh()), views)


def _as_one_model(parts: list[Float[Array, "image member sample class"]]) -> Float[Array, "image 1 *rest"]:
    return jnp.concatenate(parts, axis=1)[:, None]


def _vote_logits(head: Tree, pooled: Float[Array, "row patch feature"], views: int) -> Float[Array, "image 1 *rest"]:
    """Each patch of each view is a vote."""
    logits = patch_logits(head, pooled)
    by_image = logits.reshape(views, -1, *logits.shape[1:]).swapaxes(0, 1)
    return by_image.reshape(len(by_image), 1, -1, logits.shape[-1])
