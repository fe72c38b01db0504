"""A comparison method: 3E-Net version B's patch network, and one context network over all twelve patches.

mcua train --config=two_stage_cnn --data=bach
"""

from mcua_jax import load_config
from mcua_jax.config import Config


def get_config() -> Config:
    # One patch for each tuple, so that the twelve planes are the input channels.
    return load_config("3enet_b", {"name": "two_stage_cnn", "branches.members": [{"name": "singles"}]})
