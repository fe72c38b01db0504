"""The checks that `audit` prints and `train` acts on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from mcua_jax.data.copies import find_copies
from mcua_jax.data.dataset import Dataset, name_key, rows_by_name
from mcua_jax.data.duplicates import sets_of_copies
from mcua_jax.data.leaks import feature_leaks, find_leaks
from mcua_jax.data.quality import is_blank
from mcua_jax.data.scan import Scan, holds_bags
from mcua_jax.errors import first_few
from mcua_jax.tiling import Size


@dataclass(frozen=True)
class Audit:
    """`duplicates` lists sets of copies; `conflicts` lists those among them whose labels disagree.

    `dominant` lists the patients who have over a third of the images.
    """

    images: dict[str, int]
    patients: dict[str, int]
    without_patient: int
    sizes: dict[Size, int]
    blank: list[str]
    duplicates: list[list[str]]
    conflicts: list[list[str]]
    leaks: list[str]
    copies: Int[np.ndarray, "pair 2"]
    dominant: list[str]

    def warnings(self, shown: int = 5) -> list[str]:
        found = {
            "blank images": self.blank,
            "sets of duplicates": [" = ".join(paths) for paths in self.duplicates],
            "sets of duplicates with conflicting labels": [" = ".join(paths) for paths in self.conflicts],
            "patients with over a third of the images, which makes folds uneven": self.dominant,
        }
        return [f"{len(items)} {kind}: {first_few(items, shown)}." for kind, items in found.items() if items]


def audit_dataset(dataset: Dataset, sizes: Sequence[Size], scan: Scan) -> Audit:
    classes = dataset.classes
    labels = dataset.labels(classes)
    paths = [example.path for example in dataset.examples]
    patients = [example.patient for example in dataset.examples]

    are_bags = holds_bags(dataset.examples)
    copies = find_copies(scan.sketches, scan.digests, None if are_bags else scan.thumbnails.__getitem__)
    duplicate_rows = sets_of_copies(len(paths), copies)
    conflict_rows = [rows for rows in duplicate_rows if len(set(labels[rows])) > 1]

    class_patients = {(label, name_key(patient)) for label, patient in zip(labels, patients, strict=True) if patient}
    patient_counts = Counter(label for label, _ in class_patients)
    blank_rows = [] if are_bags else np.flatnonzero(is_blank(scan.measures)).tolist()
    return Audit(
        images=dict(zip(classes, np.bincount(labels).tolist(), strict=True)),
        patients={name: patient_counts[label] for label, name in enumerate(classes)},
        without_patient=patients.count(""),
        sizes=dict(Counter(sizes).most_common()),
        blank=[paths[row] for row in blank_rows],
        duplicates=[[paths[row] for row in rows] for rows in duplicate_rows],
        conflicts=[[paths[row] for row in rows] for rows in conflict_rows],
        leaks=find_leaks(paths, patients, copies, dataset.test_side) + feature_leaks(dataset),
        copies=copies,
        dominant=[
            f"{name} ({len(rows)})" for name, rows in rows_by_name(patients).items() if 3 * len(rows) > len(paths)
        ],
    )
