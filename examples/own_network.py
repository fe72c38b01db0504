"""A backbone, a context network, a pattern and a sampler of your own, and a config that uses them:

mcua train --config=examples/own_network.py
mcua predict --plugin=examples/own_network.py --workdir=runs/own_network --out=answers.csv IMAGE
"""

import jax
import numpy as np
from flax import nnx

from mcua_jax import load_config
from mcua_jax.bayes.samplers import SAMPLERS, Draws, Trained
from mcua_jax.config import Config, Context, Member
from mcua_jax.models import BACKBONES, CONTEXT_NETWORKS, Architecture, Features, FeatureSpec, per_member
from mcua_jax.patterns import PATTERNS, of_shapes


class ConvBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, kernel_size=(3, 3), rngs=rngs)
        self.batch_norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.batch_norm(self.conv(x)))
        return self.dropout(nnx.avg_pool(x, window_shape=(2, 2), strides=(2, 2)))


class TupleMlp(nnx.Module):
    """Classifies each of a member's tuples from its patches' features, and averages the logits."""

    def __init__(self, member: Member, spec: FeatureSpec, settings: Context, rngs: nnx.Rngs) -> None:
        self.tuples = member.tuples
        self.linear1 = nnx.Linear(len(member.tuples[0]) * spec.features, settings.width, rngs=rngs)
        self.batch_norm = nnx.BatchNorm(settings.width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(settings.dropout)
        self.linear2 = nnx.Linear(settings.width, spec.classes, rngs=rngs)

    def __call__(self, features: Features, rngs: nnx.Rngs) -> jax.Array:
        x = features.pooled[:, np.array(self.tuples)]  # [image, tuple, place, feature]
        x = self.linear1(x.reshape(*x.shape[:2], -1))
        x = self.dropout(nnx.relu(self.batch_norm(x)), rngs=rngs)
        return self.linear2(x).mean(axis=1)


BACKBONES["shallow"] = Architecture(lambda spec, patch, rngs: [ConvBlock(3, 16, rngs), ConvBlock(16, 32, rngs)])
CONTEXT_NETWORKS["tuple_mlp"] = per_member(TupleMlp)
PATTERNS["steps"] = of_shapes("RDR", "RUR")


@SAMPLERS.register("noisy_bias")
def noisy_bias(trained: Trained, count: int, key: jax.Array) -> Draws:
    bias = trained.params["network"]["linear2"]["bias"]
    drawn = bias + 0.3 * jax.random.normal(key, (count, *bias.shape))
    return Draws(params={"network": {"linear2": {"bias": drawn}}})


def get_config() -> Config:
    changes = {
        "name": "own_network",
        "branches.architecture": "shallow",
        "branches.members": [{"name": "steps"}, {"name": "pairs"}],
        "context.network": "tuple_mlp",
        "gate.samplers": ["mc_dropout", "noisy_bias"],
    }
    return load_config("demo", changes)
