"""Settings for speed that affect the whole process. The command line makes them, and the library never does."""

import ctypes
import platform

from mcua_jax.files import cache_folder

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h


def tune_process() -> None:
    """Switches on the compilation cache and tunes the allocator. It must come before JAX starts its backend."""
    import jax

    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # On a CPU, XLA allocates its scratch space anew for every call. glibc would map and unmap it each time, and the
    # page faults can take as long as the arithmetic. It can be told not to, but only for the main thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_TOP_PAD, 2**26)
