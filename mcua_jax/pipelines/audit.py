"""`mcua audit`."""

from dataclasses import replace

from mcua_jax.data.audit import Audit, audit_dataset
from mcua_jax.data.folds import fold_leaks
from mcua_jax.data.scan import read_sizes, scanned
from mcua_jax.data.sources import Source, open_source


def audit(data: Source, magnification: str = "40") -> Audit:
    """Counts, sizes, blank images, duplicates, conflicting labels, and leaks across a given split or given folds.

    >>> audit("images").images
    {'crowded': 12, 'glandular': 12, 'sparse': 12}
    """
    dataset = open_source(data, magnification)
    sizes = read_sizes(dataset.examples)
    with scanned(dataset.examples) as scan:
        found = audit_dataset(dataset, sizes, scan)
    patients = [example.patient for example in dataset.examples]
    return replace(found, leaks=found.leaks + fold_leaks(dataset, patients, found.copies))
