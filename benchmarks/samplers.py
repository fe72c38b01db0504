"""How far each sampler of the last layer is from NUTS, on a finished run's held-out images.

    python benchmarks/samplers.py RUN [SOURCE]

It works on a copy of the run. SOURCE is the run's data, for when the cache no longer has its features.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mcua_jax
from mcua_jax.cli.tuning import tune_process
from mcua_jax.run import CROSS_VALIDATION, Run
from mcua_jax.uncertainty.scores import standard_deviation, to_probabilities

SAMPLES = 100
REFERENCE = "nuts"
VARIANTS = {
    REFERENCE: {"method": "nuts"},
    # Another warm-up gives another chain, whose distance is the noise of this many samples.
    "nuts_again": {"method": "nuts", "warm_up": 201},
    "laplace_last": {"method": "laplace"},
    **{f"{method}_last": {"method": method, "layers": "last"} for method in ("sgld", "sghmc", "meanfield_vi", "swag")},
}


def distances(samples: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Between two arrays of probabilities `[image, member, sample, class]`, averaged over images and members."""
    mean_gap = np.abs(samples.mean(axis=2) - reference.mean(axis=2))
    quantile_gap = np.abs(np.sort(samples, axis=2) - np.sort(reference, axis=2))
    return {
        "total variation": mean_gap.sum(axis=-1).mean() / 2,
        "Wasserstein": quantile_gap.mean(),
        "spread": standard_deviation(samples).mean() / standard_deviation(reference).mean(),
    }


def main(workdir: str, data: str | None = None) -> None:
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(workdir, Path(scratch, "run"))
        for name, settings in VARIANTS.items():
            start = time.perf_counter()
            mcua_jax.sample(folder, name, settings | {"samples": SAMPLES}, data)
            seconds = time.perf_counter() - start
            logits = Run.open(folder).logits(CROSS_VALIDATION).members
            found = distances(to_probabilities(logits[name][:, 0]), to_probabilities(logits[REFERENCE][:, 0]))
            figures = ", ".join(f"{measure} {value:.4f}" for measure, value in found.items())
            print(f"{name}: {figures}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
