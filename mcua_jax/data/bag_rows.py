"""The bags of a data set on disk, and the parts of them that training reads."""

from dataclasses import dataclass, field
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mcua_jax.data.bags import Bag
from mcua_jax.data.rows import DiskRows

_BLOCK = 6  # patches along the side of a block that training takes whole


class Patches(NamedTuple):
    """Some or all of a bag. `mask` is False for a patch that is there only as a neighbour."""

    features: Float[np.ndarray, "patch feature"]
    mask: Bool[np.ndarray, " patch"]
    windows: Int[np.ndarray, "patch 9"]

    @classmethod
    def of(cls, bag: Bag) -> "Patches":
        return cls(bag.features, np.ones(len(bag.features), bool), bag.windows)


class _Placed(NamedTuple):
    start: int
    coords: np.ndarray | None
    windows: np.ndarray
    blocks: Int[np.ndarray, " patch"]


@dataclass
class BagRows:
    """Each patch is a row of one file. The mean and variance of each bag's features stay in memory."""

    file: IO[bytes]
    width: int
    means: list[np.ndarray] = field(default_factory=list)
    variances: list[np.ndarray] = field(default_factory=list)
    _placed: list[_Placed] = field(default_factory=list)

    @property
    def _rows(self) -> DiskRows:
        return DiskRows(self.file, (self.width,), np.float32)

    @property
    def lengths(self) -> Int[np.ndarray, " bag"]:
        return np.array([len(placed.windows) for placed in self._placed])

    def append(self, bag: Bag) -> None:
        start = len(self._rows)
        self._rows.write(start, bag.features)
        blocks = np.arange(len(bag.features))
        if bag.cells is not None:
            _, blocks = np.unique(bag.cells // _BLOCK, axis=0, return_inverse=True)
        self._placed.append(_Placed(start, bag.coords, bag.windows, blocks))
        self.means.append(bag.features.mean(axis=0))
        self.variances.append(bag.features.var(axis=0))

    def take(self, indices: Int[np.ndarray, " bag"]) -> np.ndarray:
        """Whole bags, as an array of objects that stands in for a batch of frames."""
        placed = (self._placed[index] for index in indices)
        return np.array([Bag(self._rows.read(one.start, len(one.windows)), one.coords) for one in placed])

    def part(self, index: int, limit: int, rng: np.random.Generator) -> Patches:
        """The whole bag or, past `limit` patches, random blocks of it with all their true neighbours."""
        start, _, windows, blocks = self._placed[index]
        if len(windows) <= limit:
            return Patches(self._rows.read(start, len(windows)), np.ones(len(windows), bool), windows)
        order = np.argsort(rng.permutation(blocks.max() + 1)[blocks], kind="stable")[:limit]
        # How many patches the first n of that order need, with their neighbours.
        needed, first_use = np.unique(windows[order], return_index=True)
        first_needed_by = first_use[needed >= 0] // windows.shape[1]
        totals = np.cumsum(np.bincount(first_needed_by, minlength=len(order)))
        pooled = order[: np.searchsorted(totals, limit, side="right")]
        kept = np.setdiff1d(windows[pooled], [-1])
        new_numbers = np.full(len(windows) + 1, -1, np.int32)
        new_numbers[kept] = np.arange(len(kept))
        return Patches(self._rows.take(start + kept), np.isin(kept, pooled), new_numbers[windows[kept]])
