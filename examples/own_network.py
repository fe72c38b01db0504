"""A backbone, a pattern and a sampler of your own, and a config that uses them:

mcua train --config=examples/own_network.py
mcua predict --plugin=examples/own_network.py --workdir=runs/own_network --out=answers.csv IMAGE
"""

import jax

from mcua_jax import load_config
from mcua_jax.config import Config
from mcua_jax.models import BACKBONES, Architecture, Block, ConvUnit
from mcua_jax.patterns import PATTERNS, of_shapes
from mcua_jax.uncertainty.samplers import SAMPLERS, Draws, Trained

BACKBONES["shallow"] = Architecture(lambda spec, patch: [Block(ConvUnit(3, 16, 5, 2)), Block(ConvUnit(16, 32, 3, 2))])
PATTERNS["steps"] = of_shapes("RDR", "RUR")


@SAMPLERS.register("noisy_bias")
def noisy_bias(trained: Trained, count: int, key: jax.Array) -> Draws:
    bias = trained.weights["head.last.bias"]
    return {"head.last.bias": bias + 0.3 * jax.random.normal(key, (count, *bias.shape))}


def get_config() -> Config:
    changes = {"branches.architecture": "shallow", "branches.members": [{"name": "steps"}, {"name": "pairs"}]}
    return load_config("demo", {"name": "own_network", "gate.samplers": ["mc_dropout", "noisy_bias"], **changes})
