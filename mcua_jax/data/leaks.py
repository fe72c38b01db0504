"""Ways in which images that are scored as unseen may have been seen."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from mcua_jax.data.bags import has_seen_label
from mcua_jax.data.dataset import Dataset, name_key
from mcua_jax.data.duplicates import connected
from mcua_jax.errors import UserError, first_few


def find_leaks(
    paths: Sequence[str], patients: Sequence[str], copies: Int[np.ndarray, "pair 2"], unseen: Bool[np.ndarray, " image"]
) -> list[str]:
    """One sentence for each kind of overlap between the `unseen` images and the rest."""
    leaks = []
    training_patients = {patients[row] for row in np.flatnonzero(~unseen).tolist()}
    scored_patients = {patients[row] for row in np.flatnonzero(unseen).tolist()}
    training_keys = {name_key(patient) for patient in training_patients} - {""}
    shared = sorted(patient for patient in scored_patients if name_key(patient) in training_keys)
    if shared:
        leaks.append(f"{len(shared)} patients are in both the training and the scored images: {first_few(shared)}.")
    pictures = connected(len(paths), copies)
    in_training = np.isin(pictures, pictures[~unseen])
    repeated = np.array(paths)[unseen & in_training].tolist()
    if repeated:
        leaks.append(f"{len(repeated)} scored images are copies of training images: {first_few(repeated)}.")
    return leaks


def feature_leaks(dataset: Dataset) -> list[str]:
    """A sentence if any feature file that will be scored comes from a backbone that has learnt its label."""
    is_scored = dataset.test_side if dataset.test_side.any() else np.ones(len(dataset.examples), bool)
    seen = [
        example.path for example in itertools.compress(dataset.examples, is_scored) if has_seen_label(example.source)
    ]
    return (
        [f"{len(seen)} scored files are from a backbone that was fine-tuned on them: {first_few(seen)}."]
        if seen
        else []
    )


def refuse_leaks(leaks: Sequence[str], allowed: bool, remedy: str | None = None) -> None:
    if leaks and not allowed:
        remedy = remedy or "Remove them, or pass --allow_leaks to go on and stamp every output."
        raise UserError(f"{' '.join(leaks)}\n{remedy}")
