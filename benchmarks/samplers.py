"""How far each sampler of the last layer is from NUTS, on a finished run's held-out images.

    python benchmarks/samplers.py RUN [--prior_precision=P] [--data=SOURCE]

It works on a copy of the run.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

import mcua_jax
from mcua_jax.bayes.samplers import SAMPLERS, Draws, Trained, nuts
from mcua_jax.cli.tuning import tune_process
from mcua_jax.run import CROSS_VALIDATION, Run
from mcua_jax.uncertainty.scores import standard_deviation, to_probabilities

SAMPLES = 100
REFERENCE = "nuts"
VARIANTS = {
    REFERENCE: {"method": "nuts"},
    "nuts_again": {"method": "other_chain"},
    "laplace_last": {"method": "laplace"},
    **{f"{method}_last": {"method": method, "layers": "last"} for method in ("sgld", "sghmc", "meanfield_vi", "swag")},
}


@SAMPLERS.register("other_chain")
def other_chain(trained: Trained, count: int, key: jax.Array, prior_precision: float | None = None) -> Draws:
    """Its distance from the reference is the noise of this many samples."""
    return nuts(trained, count, jax.random.fold_in(key, 1), prior_precision=prior_precision)


def distances(samples: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Between two arrays of probabilities `[image, member, sample, class]`, averaged over images and members."""
    mean_gap = np.abs(samples.mean(axis=2) - reference.mean(axis=2))
    quantile_gap = np.abs(np.sort(samples, axis=2) - np.sort(reference, axis=2))
    return {
        "total variation": mean_gap.sum(axis=-1).mean() / 2,
        "Wasserstein": quantile_gap.mean(),
        "spread": standard_deviation(samples).mean() / standard_deviation(reference).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--data", help="the run's data, if the cache no longer has its features")
    parser.add_argument("--prior_precision", type=float, help="by default, that with the most evidence")
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(options.run, Path(scratch, "run"))
        for name, settings in VARIANTS.items():
            prior = {} if settings["method"] == "swag" else {"prior_precision": options.prior_precision}
            mcua_jax.sample(folder, name, settings | prior | {"samples": SAMPLES}, options.data)
            logits = Run.open(folder).logits(CROSS_VALIDATION).members
            found = distances(to_probabilities(logits[name][:, 0]), to_probabilities(logits[REFERENCE][:, 0]))
            print(f"{name}: " + ", ".join(f"{measure} {value:.4f}" for measure, value in found.items()), flush=True)


if __name__ == "__main__":
    main()
