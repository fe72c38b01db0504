"""Which examples a step sees, as a function of the step alone, and how they reach the device."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mcua_jax import devices
from mcua_jax.data.rows import DiskRows


@functools.lru_cache(32)
def _order(seed: tuple[int, ...], epoch: int, length: int) -> Int[np.ndarray, " example"]:
    return np.random.default_rng([*seed, epoch]).permutation(length)


def shuffled(seed: tuple[int, ...], length: int, step: int, count: int) -> Int[np.ndarray, " count"]:
    """The `count` examples of a step, from an endless run of epochs that each list `range(length)` in a new order."""
    places = (divmod(place, length) for place in range(step * count, (step + 1) * count))
    return np.array([_order(seed, epoch, length)[index] for epoch, index in places], np.int64)


def class_weights(labels: Int[np.ndarray, " image"], classes: int, balance: bool) -> Float[np.ndarray, " class"]:
    """Loss weights with a mean of 1 over `labels`. Balanced ones give each class the same total."""
    counts = np.bincount(labels, minlength=classes)
    weights = len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1)) if balance else np.ones(classes)
    return weights.astype(np.float32)


def _gather(table: Array, indices: Int[Array, " row"]) -> Array:
    return table[indices]


class DeviceRows:
    """Rows of a file as device arrays. The table moves to the device whole if it fits, and streams if not."""

    def __init__(self, rows: DiskRows) -> None:
        self.rows, self.resident = rows, None
        if 0 < len(rows) * rows.row_bytes <= devices.resident_bytes():
            self.resident = devices.replicate(rows.take(np.arange(len(rows))))

    def take(self, indices: Int[np.ndarray, " row"]) -> jax.Array:
        if self.resident is None:
            return devices.replicate(self.rows.take(indices))
        return devices.jit(_gather)(self.resident, indices.astype(np.int32))
