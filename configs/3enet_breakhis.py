"""3E-Net on BreakHis at 40X. Its six members were never released, so these are those of MCUa's first branch.

mcua train --config=3enet_breakhis --data=breakhis --config.split=image
"""

from dataclasses import replace

from mcua_jax import load_config
from mcua_jax.config import Config


def get_config() -> Config:
    branches = load_config("mcua").branches[:1]
    return replace(load_config("3enet_a"), name="3enet_breakhis", branches=branches, magnification="40")
