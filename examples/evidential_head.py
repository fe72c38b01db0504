"""An evidential head, its loss and its score. Try it with `mcua train --config=examples/evidential_head.py`."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.scipy.special import digamma

from mcua_jax import load_config
from mcua_jax.config import Config, Context, Member
from mcua_jax.models import CONTEXT_NETWORKS, LOSSES, Features, FeatureSpec, Standardise, per_member
from mcua_jax.uncertainty.scores import SCORES, LogitScore


class EvidentialHead(nnx.Module):  # Its logits are a Dirichlet's log concentrations, so their softmax is its mean.
    def __init__(self, member: Member, spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> None:
        hidden = nnx.Linear(spec.features, settings.width, rngs=rngs)
        last = nnx.Linear(settings.width, spec.classes, rngs=rngs)
        self.evidence = nnx.Sequential(Standardise(spec.features), hidden, nnx.relu, last, nnx.softplus)

    def __call__(self, features: Features) -> jax.Array:
        return jnp.log1p(self.evidence(features.pooled).mean(axis=1))


@LOSSES.register("evidential")
def evidential(logits: jax.Array, targets: jax.Array) -> jax.Array:
    alpha = jnp.exp(logits)
    expected_cross_entropy = digamma(alpha.sum(axis=-1)) - (targets * digamma(alpha)).sum(axis=-1)
    misleading_evidence = ((1 - targets) * logits).sum(axis=-1)
    return expected_cross_entropy + 0.1 * misleading_evidence


CONTEXT_NETWORKS["evidential"] = per_member(EvidentialHead)
SCORES["vacuity"] = LogitScore(lambda logits: 1 / np.exp(logits).mean(axis=(-2, -1)))


def get_config() -> Config:
    parts = {"context.network": "evidential", "context.loss": "evidential", "gate.score": "vacuity"}
    return load_config("demo", parts | {"name": "evidential", "gate.samplers": "deterministic"})
