"""A run's record of what its training images are like in feature space: `familiarity.npz`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from mcua_jax import ledger
from mcua_jax.data.folds import TEST
from mcua_jax.errors import reading
from mcua_jax.run import Run, read_arrays, write_arrays
from mcua_jax.uncertainty.familiarity import ByBranch, Reference
from mcua_jax.uncertainty.scores import ImageFeatures

NO_REFERENCE = (
    "This run has no record of its training images' features, so it cannot refer unfamiliar tissue. "
    "`mcua sample --sampler=deterministic --data=TRAINING_DATA` adds one."
)
_MOST_FITTED = 2000  # images; the leading axes have long settled by then
_CHUNK = 1024


@dataclass(frozen=True)
class References:
    """Each branch's reference in each fold. `distances` are those of all the run's own images.

    A held-out image has its own fold's distance. Any other has the median over the folds, so a majority decides.
    """

    by_branch: dict[str, list[Reference]]
    distances: ByBranch

    @classmethod
    def open(cls, run: Run) -> "References | None":
        file = run.familiarity_file
        if not file.exists():
            return None
        ledger.require_own(run.folder, file.name)
        arrays = read_arrays(file)

        def stored(branch: str, fold: int) -> Reference:
            return Reference(*(arrays[f"{branch}/fold{fold}/{field}"] for field in Reference._fields))

        with reading(file):
            folds = range(run.config.folds)
            by_branch = {branch.name: [stored(branch.name, fold) for fold in folds] for branch in run.config.branches}
            return cls(by_branch, arrays["distances"])

    def of_new(
        self, features: Mapping[str, Float[np.ndarray, "image model feature"]], folds: Sequence[int]
    ) -> ByBranch:
        """From the features by branch that come with logits, as these fold models judge them."""
        by_branch = [
            [references[fold].distance(features[branch][:, fold]) for fold in folds]
            for branch, references in self.by_branch.items()
        ]
        return np.median(by_branch, axis=1).T


def add_references(run: Run) -> None:
    """Fits them to the features that the run has kept, unless it has them already or lacks those features."""
    if run.familiarity_file.exists():
        return
    folds = run.images().folds
    arrays: dict[str, np.ndarray] = {}
    distances = np.full((run.config.folds, len(folds), len(run.config.branches)), np.nan)
    for column, branch in enumerate(run.config.branches):
        for fold in range(run.config.folds):
            features = run.features(branch.name, fold)
            if features is None:
                return
            is_scored = np.isin(folds, (fold, TEST))
            reference = Reference.fit(features[_at_most(np.flatnonzero(~is_scored), _MOST_FITTED)])
            distances[fold, is_scored, column] = _distances(reference, features, np.flatnonzero(is_scored))
            arrays |= {f"{branch.name}/fold{fold}/{field}": array for field, array in reference._asdict().items()}
    write_arrays(run.familiarity_file, arrays | {"distances": np.nanmedian(distances, axis=0)})
    ledger.record(run.folder, [run.familiarity_file])


def _at_most(rows: Int[np.ndarray, " row"], count: int) -> Int[np.ndarray, " chosen"]:
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])


def _distances(reference: Reference, features: ImageFeatures, rows: np.ndarray) -> Float[np.ndarray, " row"]:
    chunks = (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))
    return np.concatenate([reference.distance(features[chunk]) for chunk in chunks])
