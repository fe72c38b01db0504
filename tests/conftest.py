import gc
import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import jax
import pytest
from helpers import tiny, write_images, write_manifest
from hypothesis import settings

import mcua_jax
from mcua_jax.bayes.samplers import SAMPLERS
from mcua_jax.cli.tuning import tune_process
from mcua_jax.models import BACKBONES, CONTEXT_NETWORKS, LOSSES
from mcua_jax.patterns import PATTERNS
from mcua_jax.registry import PLUGINS
from mcua_jax.training.optimiser import OPTIMISERS
from mcua_jax.uncertainty.combiners import COMBINERS
from mcua_jax.uncertainty.scores import SCORES

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Most programs here run briefly, so compiling them well costs more than it gains. The slow tests' run longer."""
    level = 0 if config.option.markexpr == "not slow" else 1
    os.environ.setdefault(
        "XLA_FLAGS", f"--xla_backend_optimization_level={level} --xla_llvm_disable_expensive_passes=true"
    )


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        cache = tmp_path_factory.mktemp("cache")
        patch.setenv("MCUA_CACHE", str(cache))
        # The workers share their compiled programs. JAX's own variable for that would switch oneDNN off.
        compiled = Path(os.environ.get("MCUA_TEST_COMPILED") or tmp_path_factory.getbasetemp().parent / "compiled")
        compiled.mkdir(exist_ok=True)
        (cache / "compiled").symlink_to(compiled)
        # Most tests must really train. Those of the store take the fixture `store_on`.
        patch.setenv("MCUA_CACHE_GB", "0")
        tune_process()
        yield


@pytest.fixture(autouse=True)
def library_logging():
    """Undoes what a call of the command line does to the package's logger."""
    yield
    log = logging.getLogger("mcua_jax")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    """Each compiled kernel holds memory mappings. Linux allows a process 65,530, and XLA crashes past that.

    The largest test takes 36,000.
    """
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def store_on(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MCUA_CACHE", str(tmp_path_factory.mktemp("store")))
    monkeypatch.delenv("MCUA_CACHE_GB")


@pytest.fixture
def registries():
    """What a test registers is gone after it."""
    with mock.patch.dict(PLUGINS), ExitStack() as stack:
        for registry in (BACKBONES, CONTEXT_NETWORKS, LOSSES, OPTIMISERS, PATTERNS, SAMPLERS, SCORES, COMBINERS):
            stack.enter_context(mock.patch.dict(registry))
        yield


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return write_manifest(folder.with_suffix(".csv"), [
        row | {"path": f"{folder.name}/{row['path']}"} for row in write_images(folder)
    ])  # fmt: skip


@pytest.fixture(scope="session")
def trained(tmp_path_factory, manifest):
    """A finished run of the tiny config. Tests that write to a run take `run_copy`."""
    return mcua_jax.train(tiny(), manifest, tmp_path_factory.mktemp("runs") / "tiny").folder


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo itself, for tests that need a model that has learnt something."""
    return mcua_jax.train(workdir=tmp_path_factory.mktemp("runs") / "demo")


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved run")
