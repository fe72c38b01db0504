"""A comparison method: a fine-tuned DenseNet-169 with Monte Carlo dropout in one head over all patches.

mcua train --config=bayesian_densenet169 --data=bach
"""

from dataclasses import replace

from mcua_jax import load_config
from mcua_jax.config import Config, Member


def get_config() -> Config:
    mcua = load_config("mcua")
    branch = replace(
        mcua.branches[0],
        name="densenet169",
        architecture="densenet169",
        weights="timm/densenet169.tv_in1k",
        raw_pixels_for=("timm/densenet169.tv_in1k", "random"),
        members=(Member("whole"),),
    )
    context = replace(mcua.context, network="compact", dropout=0.5, learning_rate=1e-3)
    return replace(mcua, name="bayesian_densenet169", branches=(branch,), context=context)
