"""MCUa on BreakHis at 40X. The paper changes nothing but the data.

mcua train --config=mcua_breakhis --data=breakhis --config.split=image
"""

from mcua_jax import load_config
from mcua_jax.config import Config


def get_config() -> Config:
    return load_config("mcua", {"name": "mcua_breakhis", "magnification": "40"})
