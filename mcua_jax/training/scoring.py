"""One fold's trained members, from their checkpoints to logits. Training and prediction both score this way."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.models.branch import BranchModel, member_logits, vote_logits
from mcua_jax.models.net import Weights
from mcua_jax.run import Logits, Run
from mcua_jax.training import checkpoints

Values = Float[Array | np.ndarray, "view image patch value"]


def head_path(run: Run, branch: str, fold: int) -> Path:
    return run.checkpoint(branch, f"fold{fold}/head")


def network_path(run: Run, branch: str, fold: int, number: int) -> Path:
    return run.checkpoint(branch, f"fold{fold}/context{number}")


class FoldWeights(NamedTuple):
    """The patch head, and each context network's `weights` and `draws` by sampler."""

    head: Weights
    networks: list[checkpoints.Tree]

    @classmethod
    def load(cls, run: Run, model: BranchModel, fold: int) -> "FoldWeights":
        name = model.branch.name
        networks = [checkpoints.load(network_path(run, name, fold, number)) for number in range(len(model.networks))]
        return devices.replicate(cls(checkpoints.load(head_path(run, name, fold)), networks))


def score_fold(
    model: BranchModel, weights: FoldWeights, samplers: Sequence[str], values: Values, voting: Values | None
) -> Logits:
    """Member logits from the features on the context grid, and patch logits from any on the voting grid.

    They stay on the device, so the host need not wait for them until they are joined.
    """
    members = {}
    for sampler in samplers:
        parts = [
            devices.jit(member_logits, 1)(net, weights.head, stored["weights"], stored["draws"][sampler], values)
            for net, stored in zip(model.networks, weights.networks, strict=True)
        ]
        members[sampler] = devices.jit(_as_one_model)(parts)
    if voting is None:
        return Logits(members, {})
    votes = devices.jit(vote_logits)(weights.head, voting)
    return Logits(members, {model.branch.name: devices.jit(_as_one_model)([votes])})


def _as_one_model(parts: list[Float[Array, "image *rest"]]) -> Float[Array, "image 1 *rest"]:
    return jnp.concatenate(parts, 1)[:, None]
