"""A table of equal arrays in a file, so that memory does not grow with the data set."""

import math
import os
from typing import IO

import numpy as np
from jaxtyping import Int
from numpy.typing import DTypeLike


class DiskRows:
    """Plain reads and writes, since a memory map turns a full disk into a crash without a message."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.file = file
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.row_bytes = math.prod(shape) * self.dtype.itemsize

    def __len__(self) -> int:
        """Whole rows only: a kill may have left part of one."""
        return self.file.seek(0, os.SEEK_END) // self.row_bytes

    def write(self, start: int, rows: np.ndarray) -> None:
        self.file.seek(start * self.row_bytes)
        self.file.write(rows.astype(self.dtype, copy=False).tobytes())
        self.file.flush()

    def put(self, indices: Int[np.ndarray, " row"], rows: np.ndarray) -> None:
        """Rows that follow each other are written at once."""
        breaks = np.flatnonzero(np.diff(indices) != 1) + 1
        for places, part in zip(np.split(indices, breaks), np.split(rows, breaks), strict=True):
            self.write(int(places[0]), part)

    def read(self, start: int, count: int) -> np.ndarray:
        self.file.seek(start * self.row_bytes)
        return np.frombuffer(self.file.read(count * self.row_bytes), self.dtype).reshape(count, *self.shape)

    def take(self, indices: Int[np.ndarray, " row"]) -> np.ndarray:
        raw = np.empty((len(indices), self.row_bytes), np.uint8)
        for row, index in zip(raw, indices, strict=True):
            self.file.seek(int(index) * self.row_bytes)
            if self.file.readinto(row) != self.row_bytes:  # type: ignore[attr-defined]
                raise IndexError(f"row {index} is past the end of {self.file.name}")
        return raw.view(self.dtype).reshape(len(indices), *self.shape)
