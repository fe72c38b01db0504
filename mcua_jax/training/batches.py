"""Which examples a step sees, as a function of the step alone, and how they reach the device."""

import functools

import jax
import numpy as np
from flax.traverse_util import path_aware_map
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from mcua_jax import devices
from mcua_jax.data.rows import DiskRows
from mcua_jax.models.graph import Variables


@functools.lru_cache(32)
def _order(seed: tuple[int, ...], epoch: int, length: int) -> Int[np.ndarray, " example"]:
    return np.random.default_rng([*seed, epoch]).permutation(length)


def shuffled(seed: tuple[int, ...], length: int, step: int, count: int) -> Int[np.ndarray, " count"]:
    """The `count` examples of a step, from an endless run of epochs that each list `range(length)` in a new order."""
    places = (divmod(place, length) for place in range(step * count, (step + 1) * count))
    return np.array([_order(seed, epoch, length)[index] for epoch, index in places], np.int64)


def class_weights(labels: Int[np.ndarray, " image"], classes: int, balance: bool) -> Float[np.ndarray, " class"]:
    """Loss weights with a mean of 1 over `labels`. Balanced ones give each class the same total."""
    if not balance:
        return np.ones(classes, np.float32)
    counts = np.bincount(labels, minlength=classes)
    per_class = len(labels) / np.count_nonzero(counts)
    return (per_class / np.maximum(counts, 1)).astype(np.float32)


def padded(rows: np.ndarray, count: int) -> np.ndarray:
    """Repeats the last row until there are `count`."""
    return rows[np.minimum(np.arange(count), len(rows) - 1)]


def to_devices(frozen: Variables, dtype: DTypeLike) -> Variables:
    """Replicates variables that never change, with their kernels already in the compute type."""

    def cast(path: tuple, array: np.ndarray) -> np.ndarray:
        return array.astype(dtype, copy=False) if path[-1] == "kernel" else array

    params = path_aware_map(cast, jax.device_get(frozen.params))
    return devices.replicate(frozen._replace(params=dict(params)))


def _gather(table: Array, indices: Int[Array, " row"]) -> Array:
    return table[indices]


class DeviceRows:
    """Rows of a file as device arrays. The table moves to the device whole if it fits, and streams if not."""

    def __init__(self, rows: DiskRows) -> None:
        self.rows = rows
        self.resident = None
        self._gather = jax.jit(_gather, out_shardings=devices.replicated())
        if 0 < len(rows) * rows.row_bytes <= devices.resident_bytes():
            self.resident = devices.replicate(rows.take(np.arange(len(rows))))

    def take(self, indices: Int[np.ndarray, " row"]) -> jax.Array:
        if self.resident is None:
            return devices.replicate(self.rows.take(indices))
        return self._gather(self.resident, indices.astype(np.int32))
