"""Stage 5: from one fold's features to its logits. Training and prediction both score through `score_batch`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.kernels.hardware import light_compilation
from mcua_jax.models.backbone import patch_logits
from mcua_jax.models.branch import BranchModel, member_logits
from mcua_jax.models.context import Draws, Features
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.run import Logits
from mcua_jax.training.job import scored_images
from mcua_jax.training.storage import FoldMembers
from mcua_jax.training.training_set import TrainingSet


def score(data: TrainingSet, members: FoldMembers, votes: bool) -> Logits:
    """The logits of the fold's `scored_images`. `votes` adds the patch logits."""
    job, views = data.job, data.job.config.test_views
    members = devices.replicate(members)
    images = scored_images(job.images, data.fold)
    batches = data.table.scoring_batches(images, views, votes)
    parts = [score_batch(job.model, members, views, batch.features, batch.voting_features) for batch in batches]
    return Logits.join(parts)[: len(images)]


def score_batch(
    model: BranchModel, members: FoldMembers, views: int, features: Features, voting_features: Features | None
) -> Logits:
    """Member logits for each sampler, and patch logits if there are features on the voting grid.

    The features list the images view by view. The logits stay on the device, so the host need not wait for them.
    """
    replicated = devices.replicated()
    is_small = not (model.keeps_planes or model.branch.reads_bags)
    options = light_compilation() if is_small else None
    run_network = jax.jit(
        _member_logits, static_argnames=("graph", "views"), out_shardings=replicated, compiler_options=options
    )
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
