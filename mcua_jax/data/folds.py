"""Cutting a data set into folds that keep patients and copies together."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from mcua_jax.data.dataset import Dataset, name_key, natural_order, number_patients
from mcua_jax.data.duplicates import connected
from mcua_jax.errors import UserError, first_few

TEST = -1  # the fold of an image that no model trains on


def group_images(patients: Sequence[str], copies: Int[np.ndarray, "pair 2"]) -> Int[np.ndarray, " image"]:
    """Images share a group if a chain of common patients and copies joins them."""
    patient_index = number_patients(patients)
    patient_groups = connected(patient_index.max() + 1, patient_index[copies])
    return patient_groups[patient_index]


def refuse_dominant_group(groups: Int[np.ndarray, " image"], names: np.ndarray, count: int) -> None:
    """The model that holds such a group out has little to learn from, and its score swamps the other folds'.

    `names` has each image's patient, or its path.
    """
    sizes = np.bincount(groups)
    largest, rest = sizes.max(), len(groups) - sizes.max()
    if np.count_nonzero(sizes) >= count and largest > max(0.5, 1.5 / count) * len(groups):
        raise UserError(
            f"One patient or set of copies ({names[groups == sizes.argmax()][0]}) has {largest} of the {len(groups)} "
            f"training images. They must share a fold, whose model would learn from at most {rest}.\n"
            f"Keep about {max(rest // (count - 1), 1)} of them, add patients, or mark them `test` in a split column."
        )


def assign_folds(
    labels: Int[np.ndarray, " image"], groups: Int[np.ndarray, " image"], count: int, seed: int, classes: Sequence[str]
) -> Int[np.ndarray, " image"]:
    """Stratified folds in which no group is divided."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    for label, name in enumerate(classes):
        in_class = labels == label
        images = np.sum(in_class)
        independent = len(np.unique(groups[in_class]))
        if independent < count:
            fewer = f", or set --config.folds={independent}" if independent > 1 else ", or remove the class"
            raise UserError(
                f"Class {name!r} has {images} training images from {independent} patients or distinct pictures, "
                f"and {count} folds need {count}. Add more{fewer}."
            )
    grouped = len(np.unique(groups)) < len(groups)
    splitter_class = StratifiedGroupKFold if grouped else StratifiedKFold
    splitter = splitter_class(n_splits=count, shuffle=True, random_state=seed)
    splits = splitter.split(labels, labels, groups=groups if grouped else None)
    folds = np.empty(len(labels), np.int32)
    for fold, (_, held_out) in enumerate(splits):
        folds[held_out] = fold
    if len(np.unique(folds)) < count:
        raise UserError(f"A few patients supply too many of the images to fill {count} folds. Lower --config.folds.")
    return folds


def given_folds(dataset: Dataset) -> Int[np.ndarray, " image"] | None:
    """The folds that the data states, numbered from 0 in the natural order of their names."""
    keys = [name_key(example.fold) for example in dataset.examples]
    is_test = dataset.test_side
    names = sorted({key for key, test in zip(keys, is_test, strict=True) if not test}, key=natural_order)
    if names in ([], [""]):
        return None
    if "" in names or len(names) < 2:
        raise UserError(
            f"{dataset.name} needs a fold for every training image, and two folds. Or pass --fold_column=none."
        )
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([TEST if test else numbers[key] for key, test in zip(keys, is_test, strict=True)], np.int32)


def require_trainable(
    folds: Int[np.ndarray, " image"], labels: Int[np.ndarray, " image"], classes: Sequence[str]
) -> None:
    for label, name in enumerate(classes):
        if len(np.unique(folds[(labels == label) & (folds != TEST)])) < 2:
            raise UserError(
                f"Class {name!r} is in fewer than two of the given folds, so some model would never see it. "
                "Change the folds, or pass --fold_column=none."
            )


def fold_leaks(dataset: Dataset, patients: Sequence[str], copies: Int[np.ndarray, "pair 2"]) -> list[str]:
    """A sentence if the folds that the data states divide any patient or set of copies."""
    folds = given_folds(dataset)
    if folds is None:
        return []
    rows = np.flatnonzero(folds != TEST)
    groups = group_images(patients, copies)[rows]
    group_of_pair, _ = np.unique([groups, folds[rows]], axis=1)
    found, first_rows = np.unique(groups, return_index=True)
    divided = rows[first_rows[np.bincount(group_of_pair)[found] > 1]]
    names = [patients[row] or dataset.examples[row].path for row in divided]
    return (
        [f"{len(names)} patients or pictures are in several of the given folds: {first_few(names)}."] if names else []
    )


def knows_patients(split: str, patients: np.ndarray) -> bool:
    """Whether folds of this `split` keep most of these images with their patients."""
    return split == "patient" and bool(np.mean(patients != "") > 0.5)


def split_name(patients: Sequence[str]) -> str:
    """What grouping by these patients achieves: `patient`, `partial` or `image`."""
    if all(patients):
        return "patient"
    return "partial" if any(patients) else "image"
