"""A run's record of what its training images are like in feature space: `familiarity.npz`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from mcua_jax import ledger
from mcua_jax.data.folds import TEST
from mcua_jax.errors import reading
from mcua_jax.run import Run, write_arrays
from mcua_jax.uncertainty.familiarity import ByBranch, Reference

NO_REFERENCE = (
    "This run has no record of its training images' features, so it cannot refer unfamiliar tissue. "
    "`mcua sample --sampler=deterministic --data=TRAINING_DATA` adds one."
)
_MOST_FITTED = 2000  # images; the leading axes have long settled by then
_CHUNK = 1024


@dataclass(frozen=True)
class References:
    """Each branch's reference in each model.

    A held-out image has its own fold's distance. Any other has the deciding models' median, so a majority decides.
    """

    by_branch: dict[str, list[Reference]]
    file: Path

    @classmethod
    def open(cls, run: Run) -> "References | None":
        file = run.familiarity_file
        if not file.exists():
            return None
        ledger.require_own(run.folder, file.name)

        def stored(branch: str, fold: int) -> Reference:
            return Reference(*(arrays[f"{branch}/fold{fold}/{field}"] for field in Reference._fields))

        with reading(file), np.load(file) as arrays:
            folds = range(run.config.model_count)
            by_branch = {branch.name: [stored(branch.name, fold) for fold in folds] for branch in run.config.branches}
            return cls(by_branch, file)

    @property
    def distances(self) -> ByBranch:
        """Those of all the run's own images."""
        with reading(self.file), np.load(self.file) as arrays:
            return arrays["distances"]

    def of_new(
        self, features: Mapping[str, Float[np.ndarray, "image model feature"]], folds: Sequence[int]
    ) -> ByBranch:
        """From the features by branch that come with the logits of these models."""
        by_branch = [
            [references[fold].distance(features[branch][:, place]) for place, fold in enumerate(folds)]
            for branch, references in self.by_branch.items()
        ]
        return np.median(by_branch, axis=1).T


def add_references(run: Run) -> None:
    """Fits them to the features that the run has kept, unless it has them already or lacks those features."""
    if run.familiarity_file.exists():
        return
    folds = run.images().folds
    arrays: dict[str, np.ndarray] = {}
    distances = np.full((run.config.model_count, len(folds), len(run.config.branches)), np.nan)
    for column, branch in enumerate(run.config.branches):
        for fold in range(run.config.model_count):
            features = run.features(branch.name, fold)
            if features is None:
                return
            reference = Reference.fit(features[_at_most(np.flatnonzero(~np.isin(folds, (fold, TEST))), _MOST_FITTED)])
            scored = np.flatnonzero(np.isin(folds, (fold, TEST) if fold in run.config.deciding_models else fold))
            for start in range(0, len(scored), _CHUNK):
                rows = scored[start : start + _CHUNK]
                distances[fold, rows, column] = reference.distance(features[rows])
            arrays |= {f"{branch.name}/fold{fold}/{field}": array for field, array in reference._asdict().items()}
    write_arrays(run.familiarity_file, arrays | {"distances": np.nanmedian(distances, axis=0)})
    ledger.record(run.folder, [run.familiarity_file])


def _at_most(rows: Int[np.ndarray, " row"], count: int) -> Int[np.ndarray, " chosen"]:
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])
