"""`laptop`'s recipe over a frozen pathology model, Midnight-12k (MIT licence), at two scales. It needs an accelerator.

We have no figure for it. By its parameter count a run folder takes 9 GB. For a far smaller model, such as Phikon:

mcua train --config=foundation --data=FOLDER --config.branches.weights=owkin/phikon
"""

from dataclasses import replace

from mcua_jax import load_config
from mcua_jax.config import Config


def get_config() -> Config:
    laptop = load_config("laptop")
    scales = {"fine": laptop.branches[0], "coarse": laptop.branches[1]}
    # This model's last block describes tissue, so the middle ones are not needed.
    branches = tuple(
        replace(branch, name=name, weights="kaiko-ai/midnight", pooled_depths=(1,)) for name, branch in scales.items()
    )
    return replace(laptop, name="foundation", branches=branches)
