"""What pyproject.toml promises, and the Slurm job script."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import metadata

import pytest
from helpers import ROOT
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_whatever_the_tests_install_has_a_lower_bound():
    for line in [*PROJECT["dependencies"], *EXTRAS["test"], *EXTRAS["slide"], *EXTRAS["tfds"]]:
        assert ">=" in line or Requirement(line).name == PROJECT["name"], line


@pytest.mark.parametrize("extra", ["cuda", "cuda12", "tpu"])
def test_jax_has_the_extras_that_ours_name(extra):
    """pip only warns of an unknown extra, and the user would train on the CPU."""
    assert Requirement(EXTRAS[extra][0]).extras <= set(metadata("jax").get_all("Provides-Extra"))


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_the_slurm_script_gives_a_task_all_its_hosts_gpus(tmp_path):
    stand_ins = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "mcua": 'printf "%s\\n" "$JAX_LOCAL_DEVICE_IDS" "$@"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = [ROOT / "examples/slurm.sh", "--data=my images"]
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "2"}
    result = subprocess.run(command, env=job | {"SLURM_GPUS_ON_NODE": "4"}, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["0,1,2,3", "train", "--multihost", "--data=my images"]
    result = subprocess.run(command, env=job, capture_output=True, text=True)
    assert result.returncode and "--gpus-per-node" in result.stderr
