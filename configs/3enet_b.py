"""3E-Net version B: version A with a small patch network trained from random weights.

mcua train --config=3enet_b --data=grading
"""

from mcua_jax import load_config
from mcua_jax.config import Config


def get_config() -> Config:
    patch_network = {"name": "cnn", "architecture": "two_stage_cnn", "weights": "random", "trained_blocks": "all"}
    changes = {f"branches.{field}": value for field, value in patch_network.items()}
    return load_config("3enet_a", {"name": "3enet_b", "context.dropout": 0.5, **changes})
