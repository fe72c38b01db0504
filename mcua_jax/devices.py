"""How the commands' work spreads over devices, and how hosts keep in step.

Every array between steps is replicated on all devices. Inside a step `shard_batch` divides the batch, and the
compiler pads and masks a batch that does not divide evenly, so results do not depend on the device count.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcua_jax.errors import UserError


def platform() -> str:
    return jax.default_backend()


def describe() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def resident_bytes() -> int:
    """How large a table of images or features may be and still stay on the device. It passes through host memory."""
    statistics = jax.local_devices()[0].memory_stats()
    return min(statistics["bytes_limit"] // 8, 2**32) if statistics else 2**29


@functools.cache
def mesh() -> Mesh:
    """All the devices, along one axis called `batch`."""
    return Mesh(np.array(jax.devices()), ("batch",))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def divided() -> NamedSharding:
    """Along an array's first axis."""
    return NamedSharding(mesh(), PartitionSpec("batch"))


def replicate(tree: Any) -> Any:
    """Puts arrays that every host holds alike on every device."""
    if jax.process_count() == 1:
        return jax.device_put(tree, replicated())
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(replicated(), np.asarray(x)), tree)


def shard_batch(tree: Any, mesh: Mesh | None) -> Any:
    """Inside `jit`, divides each array's first axis among the mesh's devices. With no mesh it does nothing."""
    if mesh is None or mesh.size == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def is_writer() -> bool:
    """Only the first host writes files."""
    return jax.process_index() == 0


def any_host(*flags: bool) -> list[bool]:
    """Whether each flag is set on any host. Hosts wait for each other here."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def from_writer(array: np.ndarray) -> np.ndarray:
    """The first host's array, on every host. All must pass one of the same shape and type."""
    if jax.process_count() == 1:
        return array
    return np.asarray(multihost_utils.broadcast_one_to_all(array)).astype(array.dtype)


def wait_for_hosts() -> None:
    any_host(False)


@contextmanager
def out_of_memory_remedy(remedy: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"The device ran out of memory. {remedy}.") from error
