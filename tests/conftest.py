import os
import shutil

import pytest
from helpers import tiny, write_images, write_manifest
from hypothesis import settings

import mcua_jax
from mcua_jax.cli.tuning import tune_process

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MCUA_CACHE", str(tmp_path_factory.mktemp("cache")))
        tune_process()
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
