"""Certifying a threshold by Learn-then-Test (Angelopoulos et al., 2021), with patients as the independent units.

The error that is bounded: draw a new patient, then one of their images; given that the image is answered, it is wrong.
With `a` and `e` the shares of a patient's images that are answered and answered wrongly, that error is at most `m`
exactly when `E[m a - e] >= 0`. Each threshold's test bets on that quantity, which lies in `[m - 1, m]`.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

# Fractions of the largest bet that cannot go bankrupt. Their mean wealth is an e-value in any order of patients.
_BETS = np.array([0.1, 0.25, 0.5, 0.7, 0.85, 0.98])
_STARTS = 3
_MOST_COPIES = 1000


class Certificate(NamedTuple):
    """`chosen` is a threshold's index, or None. Then `more_patients` is None if no number of them would do."""

    chosen: int | None
    more_patients: int | None = 0


def certify(
    answered: Bool[np.ndarray, "*risk threshold image"],
    wrong: Bool[np.ndarray, "*risk threshold image"],
    patients: Int[np.ndarray, " image"],
    max_error: Float[np.ndarray, " risk"] | float,
    confidence: float,
) -> Certificate:
    """The loosest threshold whose error is certified. They must run from strict to loose, fixed before the data.

    With a leading axis of risks, each with its own `max_error`, all their bounds hold together.
    Twenty patients without one error are too few to certify an error of 10%. It would take twenty more:

    >>> answered, wrong = np.ones((1, 20), bool), np.zeros((1, 20), bool)
    >>> certify(answered, wrong, np.arange(20), max_error=0.1, confidence=0.95)
    Certificate(chosen=None, more_patients=20)
    """
    _, patient_index, images_per_patient = np.unique(patients, return_inverse=True, return_counts=True)
    bounds = np.reshape(max_error, (-1, 1, 1))
    image_gains = answered * (bounds - wrong)
    total_gains = np.apply_along_axis(lambda gains: np.bincount(patient_index, weights=gains), -1, image_gains)
    patient_gains = total_gains / images_per_patient
    returns = (patient_gains / (1 - bounds))[:, :, None] * _BETS[:, None]
    log_wealth = np.log1p(returns).sum(axis=-1)
    index = _loosest_certified(log_wealth, confidence)
    if index is not None:
        return Certificate(index)
    # More patients like these would multiply every log wealth by the same factor.
    for copies in np.geomspace(1, _MOST_COPIES, 300)[1:]:
        if _loosest_certified(copies * log_wealth, confidence) is not None:
            more_patients = math.ceil((copies - 1) * len(images_per_patient))
            return Certificate(None, more_patients)
    return Certificate(None, None)


def _loosest_certified(log_wealth: Float[np.ndarray, "risk threshold bet"], confidence: float) -> int | None:
    """The fallback procedure: a few thresholds start with a share of the risk, and each success hands its own on."""
    log_e_values = special.logsumexp(log_wealth, axis=-1) - np.log(len(_BETS))
    # A threshold fails if any of its risks does, so the largest of their p-values tests it.
    p_values = np.exp(np.minimum(-log_e_values, 0)).max(axis=0)
    starts = np.linspace(0, len(p_values), _STARTS, endpoint=False).astype(int)
    shares = np.bincount(starts, minlength=len(p_values))
    chosen = None
    budget = 0.0
    for index, p_value in enumerate(p_values):
        budget += shares[index] * (1 - confidence) / _STARTS
        if budget and p_value <= budget:
            chosen = index
        else:
            budget = 0
    return chosen
