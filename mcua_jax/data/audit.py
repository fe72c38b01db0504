"""The checks that `audit` prints and `train` acts on."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from mcua_jax.data.dataset import Dataset, name_key
from mcua_jax.data.duplicates import connected, duplicate_pairs
from mcua_jax.data.leaks import find_leaks
from mcua_jax.data.quality import is_blank
from mcua_jax.data.scan import Scan
from mcua_jax.errors import first_few
from mcua_jax.tiling import Size


@dataclass(frozen=True)
class Audit:
    """`duplicates` lists sets of copies; `conflicts` lists those among them whose labels disagree."""

    images: dict[str, int]
    patients: dict[str, int]
    without_patient: int
    sizes: dict[Size, int]
    blank: list[str]
    duplicates: list[list[str]]
    conflicts: list[list[str]]
    leaks: list[str]
    copies: Int[np.ndarray, "pair 2"]

    def warnings(self, shown: int = 5) -> list[str]:
        found = {
            "blank images": self.blank,
            "sets of duplicates": [" = ".join(paths) for paths in self.duplicates],
            "sets of duplicates with conflicting labels": [" = ".join(paths) for paths in self.conflicts],
        }
        return [f"{len(items)} {kind}: {first_few(items, shown)}." for kind, items in found.items() if items]


def audit_dataset(dataset: Dataset, sizes: Sequence[Size], scan: Scan) -> Audit:
    classes = dataset.classes
    labels = dataset.labels(classes)
    paths, patients = [e.path for e in dataset.examples], [e.patient for e in dataset.examples]
    copies = duplicate_pairs(scan.sketches, scan.digests)
    pictures, sets = connected(len(paths), copies), defaultdict(list)
    for row in np.unique(copies):
        sets[pictures[row]].append(row)
    known = Counter(
        label for label, _ in {(label, name_key(p)) for label, p in zip(labels, patients, strict=True) if p}
    )
    return Audit(
        images=dict(zip(classes, np.bincount(labels).tolist(), strict=True)),
        patients={name: known[label] for label, name in enumerate(classes)},
        without_patient=patients.count(""),
        sizes=dict(Counter(sizes).most_common()),
        blank=[paths[row] for row in np.flatnonzero(is_blank(scan.measures))],
        duplicates=[[paths[row] for row in rows] for rows in sets.values()],
        conflicts=[[paths[row] for row in rows] for rows in sets.values() if len(set(labels[rows])) > 1],
        leaks=find_leaks(paths, patients, copies, dataset.test_side),
        copies=copies,
    )
