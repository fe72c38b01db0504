"""Folds within one fold's training images, in which its probe is cross-validated."""

import numpy as np
from jaxtyping import Int

from mcua_jax.data.duplicates import duplicate_pairs
from mcua_jax.data.folds import group_images
from mcua_jax.run import Images

_MOST_FOLDS = 4
Numbers = Int[np.ndarray, " image"]


def inner_folds(training: Images, by_patient: bool) -> Numbers:
    """Numbered from 0. They are made of the run's other folds where it has several, and so divide no patient."""
    groups = training.folds if np.ptp(training.folds) else _patients_by_class(training, by_patient)
    folds = _from_zero(groups) % _MOST_FOLDS
    count = max(folds.max() + 1, 2)
    for label in np.unique(training.labels):
        in_class = training.labels == label
        # Leaving its only fold out would leave nothing to learn the class from, so its images are dealt out singly.
        if not np.ptp(folds[in_class]):
            folds[in_class] = (label + np.arange(in_class.sum())) % count
    return _from_zero(folds)


def _patients_by_class(training: Images, by_patient: bool) -> Numbers:
    """Each patient's place in an order by class, so that dealing them out in turn stratifies them."""
    patients = [patient if by_patient else "" for patient in training.patients.tolist()]
    groups = group_images(patients, duplicate_pairs(training.sketches, training.digests))
    _, first_images, groups = np.unique(groups, return_index=True, return_inverse=True)
    order = np.argsort(training.labels[first_images], kind="stable")
    return np.argsort(order)[groups]


def _from_zero(numbers: Numbers) -> Numbers:
    return np.unique(numbers, return_inverse=True)[1]
