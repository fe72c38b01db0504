"""`mcua calibrate`."""

from dataclasses import dataclass

import numpy as np

from mcua_jax.data.duplicates import duplicate_pairs
from mcua_jax.data.folds import group_images
from mcua_jax.data.sources import Source
from mcua_jax.errors import UserError
from mcua_jax.evaluation import metrics
from mcua_jax.evaluation.rule import Rule
from mcua_jax.files import PathLike, write_json
from mcua_jax.pipelines.new_data import open_unseen, score_unseen
from mcua_jax.plugins import gate_digests
from mcua_jax.run import Run
from mcua_jax.uncertainty.gate import referral_threshold
from mcua_jax.uncertainty.risk_control import certify

# The candidates refer these shares of the run's held-out images, so they are fixed before the new data is seen.
_CANDIDATE_REFERRALS = np.linspace(0.8, 0, 33)


@dataclass(frozen=True)
class Calibration:
    """With no `threshold`, nothing was certified: `more_patients` might be enough, or none would if that is None.

    `error` and `referred` are those seen on the calibration images at the threshold.
    """

    max_error: float
    confidence: float
    patients: int
    images: int
    fingerprint: str
    threshold: float | None = None
    error: float | None = None
    referred: float | None = None
    more_patients: int | None = 0


def calibrate(
    workdir: PathLike, data: Source, max_error: float = 0.05, confidence: float = 0.95, independent: bool = False
) -> Calibration:
    """Certifies the threshold with the most coverage whose error among answered images stays under `max_error`.

    `predict` uses it from then on. `independent` states that images with no patient id are from different patients.

    >>> result = calibrate("runs/demo", "images", max_error=0.01, independent=True)
    >>> result.threshold is None, result.patients  # too few for so strict a bound
    (True, 36)
    """
    for flag, value in (("max_error", max_error), ("confidence", confidence)):
        if not 0 < value < 1:
            raise UserError(f"--{flag}={value} must be a fraction between 0 and 1.")
    run = Run.open(workdir)
    rule = Rule.of(run.config.gate)
    dataset = open_unseen(run, data)
    unknown = sum(not example.patient for example in dataset.examples)
    if unknown and not independent:
        raise UserError(
            f"{unknown} images have no patient id, and one patient's images are not independent evidence.\n"
            "Give a manifest with a patient column, or pass --independent if each is from a different patient."
        )
    scored = score_unseen(run, dataset, remedy="Calibration needs images and patients that training never saw.")
    assert scored.held_out is not None
    held_out_votes, _ = scored.held_out.votes(rule)
    thresholds = np.unique([referral_threshold(held_out_votes.uncertainty, share) for share in _CANDIDATE_REFERRALS])
    images = scored.images
    decisions = scored.decide(rule)
    outcomes = [decisions.votes.decide(threshold, decisions.quality) for threshold in thresholds]
    answered = np.stack([outcome.answered for outcome in outcomes])
    wrong = np.stack([outcome.classes != images.labels for outcome in outcomes])
    patients = group_images(images.patients.tolist(), duplicate_pairs(images.sketches, images.digests))
    index, more = certify(answered, wrong, patients, max_error, confidence)
    facts = max_error, confidence, len(np.unique(patients)), len(patients), scored.data.fingerprint
    if index is None:
        return Calibration(*facts, more_patients=more)
    error = metrics.share(wrong[index][answered[index]])
    referred = metrics.abstain(answered[index])
    result = Calibration(*facts, float(thresholds[index]), error, referred)
    write_json(run.calibration_file, vars(result) | {"plugins": gate_digests(run.config)})
    return result
