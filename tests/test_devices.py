"""Several devices and several hosts give one device's result."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, TINY_FLAGS, held_out_logits, mcua, read_csv, tiny

from mcua_jax import predict, train

# Neither stage's batch divides among four devices, nor the second stage's among two.
UNEVEN = {"finetune.batch_size": 6, "finetune.steps": 8, "context.batch_size": 5}
FLAGS = [*TINY_FLAGS, *(f"--config.{name}={value}" for name, value in UNEVEN.items())]
HOST = """
import sys, jax
address, number, *arguments = sys.argv[1:]
loopback = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, int(number), **loopback)
from mcua_jax.cli.main import main
sys.exit(main(arguments))
"""


@pytest.fixture(scope="module")
def one_device(manifest, tmp_path_factory):
    return train(tiny(**UNEVEN), manifest, tmp_path_factory.mktemp("one")).folder


@pytest.mark.slow
def test_four_devices_match_one_and_the_run_loads_on_one(one_device, manifest, tmp_path):
    four = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    output, _ = mcua("train", *FLAGS, f"--data={manifest}", f"--workdir={tmp_path}/run", env=four).communicate()
    assert "4 x cpu" in output and "Report:" in output, output
    np.testing.assert_allclose(held_out_logits(tmp_path / "run"), held_out_logits(one_device), atol=2e-3)
    images = manifest.with_suffix("") / "sparse"
    mcua("predict", f"--workdir={tmp_path}/run", f"--out={tmp_path}/four.csv", images, env=four).communicate()
    here = [result.probabilities["sparse"] for result in predict(tmp_path / "run", images).values()]
    assert [float(row["p_sparse"]) for row in read_csv(tmp_path / "four.csv")] == pytest.approx(here, abs=1e-4)


def on_two_hosts(manifest, workdir):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["train", *FLAGS, "--config.checkpoint_seconds=0", f"--data={manifest}", f"--workdir={workdir}"]
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options["env"] = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, address, str(n), *flags], **options) for n in range(2)]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], outputs
    return outputs


@pytest.mark.slow
def test_two_hosts_match_one_and_write_once_and_share_the_first_ones_cache(one_device, manifest, tmp_path, store_on):
    outputs = on_two_hosts(manifest, tmp_path)
    assert "2 x cpu" in outputs[0] and ["Report:" in output for output in outputs] == [True, False]
    assert len(list(tmp_path.glob("tensorboard/tiny/finetune/*"))) == 1
    np.testing.assert_allclose(held_out_logits(tmp_path), held_out_logits(one_device), atol=2e-3)
    assert "backbone of fold 2 comes from the cache" in on_two_hosts(manifest, tmp_path / "again")[0]
    np.testing.assert_array_equal(held_out_logits(tmp_path / "again"), held_out_logits(tmp_path))
