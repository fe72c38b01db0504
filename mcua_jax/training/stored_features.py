"""Rows of features on their way to and from the store. A row's id is its image's digest and its view."""

import time
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from mcua_jax.data.rows import DiskRows
from mcua_jax.store import Entry

# Fresh features go to the store when either is reached, which bounds both memory and what a kill loses.
_CHUNK_BYTES, _CHUNK_SECONDS = 2**26, 30


def copy_stored(
    entry: Entry, ids: np.ndarray, tables: Sequence[DiskRows], slots: Int[np.ndarray, " row"]
) -> Bool[np.ndarray, " row"]:
    """Copies the rows that the store has, and says which those are."""
    wanted: dict[str, list[int]] = {}
    for row, name in enumerate(ids.tolist()):
        wanted.setdefault(name, []).append(row)
    is_stored = np.zeros(len(ids), bool)
    for file in entry.files():
        listed = entry.read(file, "ids")
        is_useful = listed is not None and not wanted.keys().isdisjoint(listed["ids"].tolist())
        if not is_useful or (stored := entry.read(file)) is None:
            continue
        found = [(row, place) for place, name in enumerate(stored["ids"].tolist()) for row in wanted.pop(name, ())]
        rows, places = np.array(found).T
        for number, table in enumerate(tables):
            table.put(slots[rows], stored[str(number)].view(table.dtype)[places])
        is_stored[rows] = True
    return is_stored


class Chunks:
    """Gathers fresh features into files of the store. What it holds is stored even if the run is being stopped."""

    def __init__(self, entry: Entry | None) -> None:
        self.entry = entry
        self.parts: list[list[np.ndarray]] = []
        self.since = time.monotonic()

    def append(self, ids: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        if self.entry is None:
            return
        self.parts.append([ids, *arrays])
        size = len(self.parts) * sum(array.nbytes for array in arrays)
        if size > _CHUNK_BYTES or time.monotonic() - self.since > _CHUNK_SECONDS:
            self._store()

    def _store(self) -> None:
        parts, self.parts, self.since = self.parts, [], time.monotonic()
        if self.entry is not None and parts:
            ids, *arrays = (np.concatenate(column) for column in zip(*parts, strict=True))
            # As bytes, because NumPy's files cannot name bfloat16.
            self.entry.add({"ids": ids} | {str(number): array.view(np.uint8) for number, array in enumerate(arrays)})

    def __enter__(self) -> "Chunks":
        return self

    def __exit__(self, *error: object) -> None:
        self._store()
