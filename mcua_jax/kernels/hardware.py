"""What the hardware at hand can do."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from mcua_jax import devices

_HOPPER_JAX = 0, 11  # the only series with which the kernels have run on a GPU, and their interface is experimental


@functools.cache
def _cpu_has_bfloat16() -> bool:
    features = Path("/proc/cpuinfo")
    return features.exists() and "avx512_bf16" in features.read_text()


def _compute_capability() -> str:
    return str(getattr(jax.local_devices()[0], "compute_capability", ""))


def has_fast_bfloat16() -> bool:
    if devices.platform() == "cpu":
        return _cpu_has_bfloat16()
    # NVIDIA cards before compute capability 8 only emulate it.
    return not _compute_capability().startswith(("5.", "6.", "7."))


def is_one_hopper() -> bool:
    """Whether the kernels in `hopper/` can run. The compiler cannot divide them among devices."""
    return _compute_capability() == "9.0" and jax.device_count() == 1 and jax.__version_info__[:2] == _HOPPER_JAX


def light_compilation() -> dict[str, int]:
    """Compiler options for a small program. On a CPU, optimising its random bits takes seconds and gains nothing."""
    return {"xla_backend_optimization_level": 1} if devices.platform() == "cpu" else {}


def compute_dtype(precision: str) -> np.dtype:
    """The type that the setting `precision` stands for here."""
    if precision == "auto":
        precision = "bfloat16" if has_fast_bfloat16() else "float32"
    return jnp.dtype(precision)
