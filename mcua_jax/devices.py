"""The hardware: which precision pays, how work spreads over devices, and how hosts keep in step.

Every array between steps is replicated on all devices. Inside a step `spread` divides the batch, and the
compiler pads and masks a batch that does not divide evenly, so results do not depend on the device count.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from platform import libc_ver
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcua_jax.errors import UserError
from mcua_jax.files import cache_folder

T = TypeVar("T")
HOPPER_JAX = 0, 11, 2  # the release that the GPU kernels ran with
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def platform() -> str:
    return jax.default_backend()


def describe() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


@functools.cache
def _cpu_has_bfloat16() -> bool:
    features = Path("/proc/cpuinfo")
    return features.exists() and "avx512_bf16" in features.read_text()


def has_fast_bfloat16() -> bool:
    if platform() == "cpu":
        return _cpu_has_bfloat16()
    # NVIDIA cards before compute capability 8 only emulate it.
    return not str(getattr(jax.local_devices()[0], "compute_capability", "")).startswith(("5.", "6.", "7."))


def is_one_hopper() -> bool:
    """Whether the kernels in `models/hopper` can run. The compiler cannot divide them among devices."""
    capability = getattr(jax.local_devices()[0], "compute_capability", None)
    return capability == "9.0" and jax.device_count() == 1 and jax.__version_info__ >= HOPPER_JAX


def suits_onednn() -> bool:
    """Whether `models/onednn.py` may be called. XLA can neither divide its calls among devices nor store them."""
    return platform() == "cpu" and jax.device_count() == 1 and has_fast_bfloat16() and not _caches_programs()


def _caches_programs() -> bool:
    return bool(jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]


def compute_dtype(precision: str) -> np.dtype:
    if precision == "auto":
        precision = "bfloat16" if has_fast_bfloat16() else "float32"
    return jnp.dtype(precision)


def configure() -> None:
    """Process-wide settings for speed: the compilation cache and, on a CPU, the allocator. Call it before using JAX."""
    # XLA allocates its scratch space anew for every call. glibc would map and unmap it each time, and the page faults
    # can take as long as the arithmetic. It can be told not to, but only for the main thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform() == "cpu" and libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_TOP_PAD, 2**26)
    if not _caches_programs() and not suits_onednn():
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def resident_bytes() -> int:
    """How large a table of images or features may be and still stay on the device. It passes through host memory."""
    statistics = jax.local_devices()[0].memory_stats()
    return min(statistics["bytes_limit"] // 8, 2**32) if statistics else 2**29


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec(*axes))


def replicate(tree: Any) -> Any:
    """Puts arrays that every host holds alike on every device."""
    if jax.process_count() == 1:
        return jax.device_put(tree, _sharding())
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(_sharding(), np.asarray(x)), tree)


def spread(tree: Any) -> Any:
    """Inside `jit`, divides each array's first axis among the devices."""
    return tree if jax.device_count() == 1 else jax.lax.with_sharding_constraint(tree, _sharding("batch"))


@functools.cache
def jit(function: Callable[..., Any], static: int = 0, donate: tuple[int, ...] = ()) -> Callable[..., Any]:
    """`jax.jit` with replicated results, and the first `static` arguments static."""
    return jax.jit(function, static_argnums=tuple(range(static)), donate_argnums=donate, out_shardings=_sharding())


def map_folds(function: Callable[[Any], T], stacked: Any) -> T:
    """An accelerator gains from running the folds side by side. A CPU's batched kernels are slower than a loop."""
    return jax.lax.map(function, stacked) if platform() == "cpu" else jax.vmap(function)(stacked)


def is_writer() -> bool:
    """Only the first host writes files."""
    return jax.process_index() == 0


def any_host(*flags: bool) -> list[bool]:
    """Whether each flag is set on any host. Hosts wait for each other here."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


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
