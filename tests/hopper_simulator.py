"""Runs the Hopper kernels in NumPy, one block at a time. JAX's own interpreter cannot reshape shared memory.

Unwritten memory holds NaN. A copy lands only when it is waited for, so reading early or reusing a slot early shows.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import batching


class Ref:
    """A view of `store`, as the place of each value in it, or -1 outside."""

    def __init__(self, store, places=None):
        self.store = store
        self.places = np.arange(store.size).reshape(store.shape) if places is None else places
        self.shape = self.places.shape

    @property
    def at(self):
        return type("At", (), {"__getitem__": lambda _, index: self._view(index)})()

    @property
    def T(self):
        return Ref(self.store, self.places.T)

    def reshape(self, *shape):
        return Ref(self.store, self.places.reshape(shape))

    def _view(self, index):
        places, index = self.places, () if index is ... else index if isinstance(index, tuple) else (index,)
        for axis, part in reversed(list(enumerate(index))):
            if isinstance(part, pl.Slice):
                wanted = int(part.start) + np.arange(part.size)
                inside = (wanted >= 0) & (wanted < places.shape[axis])
                places = np.where(inside, np.moveaxis(places.take(wanted, axis, mode="clip"), axis, -1), -1)
                places = np.moveaxis(places, -1, axis)
            elif not isinstance(part, slice):
                assert 0 <= part < places.shape[axis]
                places = places.take(int(part), axis)
        return Ref(self.store, places)

    def read(self):
        return np.where(self.places >= 0, self.store.reshape(-1)[self.places], np.zeros((), self.store.dtype))

    def write(self, values):
        self.store.reshape(-1)[self.places[self.places >= 0]] = np.broadcast_to(values, self.shape)[self.places >= 0]

    def _inner_view(self, index):
        view = self._view(index)
        assert (view.places >= 0).all(), "only copies may leave an array"
        return view

    def __getitem__(self, index):
        return jnp.asarray(self._inner_view(index).read())

    def __setitem__(self, index, values):
        self._inner_view(index).write(np.asarray(values))


class Barrier:
    def __init__(self, num_arrivals, num_barriers=0):
        self.arrivals, self.copies = num_arrivals, []
        self.at = [Barrier(num_arrivals) for _ in range(num_barriers)]

    def wait(self):
        assert len(self.copies) == self.arrivals, "the kernel would hang"
        while self.copies:
            source, target = self.copies.pop()
            target.write(source.read())


def unwritten(shape, dtype, **_):
    return Ref(np.full(shape, np.nan, dtype))


def as_primitive(run, out_type):
    """Lets JAX trace and map a function that needs real values. As on the card, each fold runs the whole grid."""
    primitive = Primitive("simulated")
    primitive.multiple_results = True
    results, result_structure = jax.tree.flatten(out_type)
    primitive.def_impl(lambda *arrays, structure: jax.tree.leaves(run(*structure.unflatten(arrays))))
    primitive.def_abstract_eval(lambda *_, structure: [jax.core.ShapedArray(x.shape, x.dtype) for x in results])

    def fold_by_fold(arrays, axes, structure):
        pairs = list(zip(arrays, axes, strict=True))
        folds = next(array.shape[axis] for array, axis in pairs if axis is not None)
        by_fold = [
            primitive.bind(*(x if axis is None else x.take(fold, axis) for x, axis in pairs), structure=structure)
            for fold in np.arange(folds)
        ]
        return [jnp.stack(parts) for parts in zip(*by_fold, strict=True)], [0] * len(results)

    batching.primitive_batchers[primitive] = fold_by_fold

    def call(*operands):
        arrays, structure = jax.tree.flatten(operands)
        return result_structure.unflatten(primitive.bind(*arrays, structure=structure))

    return call


@contextlib.contextmanager
def simulated():
    block, stores = [0], []

    def kernel(body, out_type, scratch_types, grid, **_):
        def run(*operands):
            given = jax.tree.map(lambda array: Ref(np.asarray(array)), operands)
            results = jax.tree.map(lambda kind: unwritten(kind.shape, kind.dtype), out_type)
            for block[0] in range(*grid):
                body(*given, *jax.tree.leaves(results), *scratch_types)
                barriers = [b for item in scratch_types if isinstance(item, Barrier) for b in (item, *item.at)]
                assert not stores and not any(barrier.copies for barrier in barriers), "a copy outlives its block"
            return jax.tree.map(lambda result: result[...], results)

        return as_primitive(run, out_type)

    def fetch(source, target, barrier):
        target.write(np.nan)
        barrier.copies.append((source, target))

    def finish_stores(*_, **__):
        while stores:
            source, target = stores.pop()
            target.write(source.read())

    def wgmma(total, left, right):
        total.store += np.asarray(left[...], "f") @ np.asarray(right[...], "f")

    gpu = {
        "kernel": kernel,
        "SMEM": unwritten,
        "ACC": lambda shape: shape,
        "Barrier": Barrier,
        "barrier_wait": Barrier.wait,
        "copy_gmem_to_smem": fetch,
        "copy_smem_to_gmem": lambda source, target: stores.append((source, target)),
        "wait_smem_to_gmem": finish_stores,
        "warp_map": lambda body: [body(warp) for warp in range(4)],
        "commit_smem": lambda: None,
        "load": lambda ref, **_: ref[...],
        "broadcasted_iota": lambda *arguments, layout: jax.lax.broadcasted_iota(*arguments),
        "wgmma": wgmma,
        "wgmma_wait": lambda pending: None,
    }
    with (
        mock.patch.multiple(plgpu, create=True, **gpu),
        mock.patch.object(pl, "run_scoped", lambda body, *shapes: body(*(Ref(np.zeros(s, "f")) for s in shapes))),
        mock.patch.object(jax.lax, "axis_index", lambda name: block[0]),
        jax.disable_jit(),
    ):
        yield
