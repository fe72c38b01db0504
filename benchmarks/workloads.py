"""The peer's workloads, run through the functions that `mcua train` and `mcua predict` call.

    python benchmarks/workloads.py PRECISION WORKLOAD        prints one JSON line

Unlike the peer's, our steps start from whole uint8 images, so they also pay for cropping and augmentation.
"""

import fcntl
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from mcua_jax import devices, kernels, load_config
from mcua_jax.cli.tuning import tune_process
from mcua_jax.config import Config, resolve
from mcua_jax.data.rows import DiskRows
from mcua_jax.kernels import onednn
from mcua_jax.kernels.batching import inference_batch_size
from mcua_jax.models.backbone import load_backbone
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import Draws, Features, dropout_keys
from mcua_jax.models.graph import Variables
from mcua_jax.models.losses import FeatureBatch
from mcua_jax.pipelines.ensemble import TrainedBranch
from mcua_jax.training.batches import DeviceRows, to_devices
from mcua_jax.training.finetune import plan_finetuning
from mcua_jax.training.members import jitted_context_step
from mcua_jax.training.optimiser import start_training
from mcua_jax.training.storage import Backbones, FoldMembers

tune_process()
CLASSES, IMAGES = 4, 40
KEY = jax.random.key(0)
LOCK = os.open(os.environ["PEER_LOCK"], os.O_CREAT) if "PEER_LOCK" in os.environ else None
# The peer's settings for each kind of device.
CONTEXT_BATCH, RUNS, REPEATS = (2, 3, 1) if devices.platform() == "cpu" else (8, 5, 20)


def take_turn(kind: int) -> None:
    """As the peer does: all hold the lock while they compile, and each holds it alone while it is timed."""
    if LOCK is not None:
        fcntl.flock(LOCK, kind)


def timed(step: Callable[[], object], items: int) -> dict[str, float]:
    """Items per second, as the median of several runs, and how long the first call took."""
    start = time.perf_counter()
    jax.block_until_ready(step())
    first, rates = time.perf_counter() - start, []
    take_turn(fcntl.LOCK_EX)
    for _ in range(RUNS):
        start = time.perf_counter()
        for _ in range(REPEATS):
            result = step()
        jax.block_until_ready(result)
        rates.append(items * REPEATS / (time.perf_counter() - start))
    return {"per_second": statistics.median(rates), "first_call_s": first}


def build(config: Config, branch: int, precision: str) -> tuple[Config, BranchModel, Variables, Variables]:
    """Also gives the backbone's variables: those that folds share, and one fold's own."""
    config = resolve(load_config(config, {"branches.weights": "random", "precision": precision}), (448, 336))
    graph, variables, _ = load_backbone(config.branches[branch], CLASSES, KEY)
    shared, per_fold = graph.split(variables, graph.module.shared_by_folds(config.finetune.frozen_norm))
    return config, kernels.build_branch(config, config.branches[branch], graph), shared, per_fold


def random_frames(model: BranchModel, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, *model.branch.frame[::-1], 3), dtype=np.uint8)


def finetune(config: Config, branch: int, precision: str, folds: int = 5) -> dict[str, float]:
    """Patches that give a gradient: 32 for each of the `folds` that train. Nothing is cached between steps."""
    config, model, shared, per_fold = build(config, branch, precision)
    frames = random_frames(model, IMAGES)
    labels = np.arange(IMAGES) % CLASSES
    image_folds = np.arange(IMAGES) % config.folds
    with tempfile.TemporaryFile() as file:
        rows = DiskRows(file, frames.shape[1:], np.uint8)
        rows.write(0, frames)
        data = DeviceRows(rows), labels, image_folds
        plan = plan_finetuning(config, model, shared, per_fold, *data, KEY, range(folds))
        states = [devices.replicate(plan.state)]

        def step() -> object:
            states[0], loss = plan.advance(states[0], 0)
            return loss

        return timed(step, folds * config.finetune.batch_size)


def context(branch: int, member: int, precision: str) -> dict[str, float]:
    config, model, _, per_fold = build(load_config("mcua"), branch, precision)
    graph, backbone = model.networks[member], model.backbone.module
    head = devices.replicate(per_fold.params["head"])
    grid = CONTEXT_BATCH, len(model.origins(model.branch.context_stride))
    rng = np.random.default_rng(0)
    pooled, planes = (
        rng.random((*grid, size)).astype(model.dtype) for size in (backbone.pooled_size, backbone.map_size)
    )
    features = devices.replicate(Features(pooled, planes))
    batch = FeatureBatch(features, np.arange(CONTEXT_BATCH) % CLASSES, np.ones(CONTEXT_BATCH))
    variables = jax.device_get(Variables.of(graph.init(KEY)))
    states = [devices.replicate(start_training(config.context, variables))]
    context_step = jitted_context_step()

    def step() -> object:
        states[0], loss = context_step(graph, config.context, states[0], head, batch, KEY, 0, devices.mesh())
        return loss

    return timed(step, CONTEXT_BATCH)


def infer(branch: int, precision: str) -> dict[str, float]:
    """One fold model of one branch, from frames on the host to logits on the host."""
    config, model, shared, per_fold = build(load_config("mcua"), branch, precision)
    variables = [Variables.of(graph.init(KEY)) for graph in model.networks]
    masks = [dropout_keys(KEY, members, config.gate.samples) for members in model.member_numbers]
    members = FoldMembers(per_fold.params["head"], variables, [{"mc": Draws(dropout_keys=keys)} for keys in masks])
    by_fold = jax.tree.map(lambda x: np.asarray(x)[None], per_fold)
    backbones = Backbones(to_devices(shared, model.dtype), devices.replicate(by_fold))
    trained = TrainedBranch(model, backbones, [devices.replicate(members)])
    frames = random_frames(model, inference_batch_size(model, model.branch.context_stride))
    return timed(lambda: trained.score(frames, views=1)[0].flat(), len(frames))


def dinov2(architecture: str) -> Config:
    """As the peer trains it: the last four blocks, with a head on the last one."""
    changes = {"architecture": architecture, "trained_blocks": 4, "pooled_depths": [1], "pool_roughness": False}
    config = load_config("best", {f"branches.{field}": value for field, value in changes.items()})
    return replace(config, finetune=replace(config.finetune, clip_norm=None))


def register_dinov2_base() -> str:
    from mcua_jax.models import BACKBONES
    from mcua_jax.models.vit_weights import DINOV2_SMALL

    shape = DINOV2_SMALL | {"width": 768, "heads": 12, "hidden": 3072}
    BACKBONES["vit_base"] = replace(BACKBONES["vit"], describe=lambda pretrained: shape)
    return "vit_base"


FIXED = load_config("mcua", {"finetune.frozen_norm": "fixed"})
WORKLOADS = {
    "finetune_densenet161": partial(finetune, load_config("mcua"), 0),
    "finetune_resnet152": partial(finetune, load_config("mcua"), 2),
    "finetune_densenet161_fixed": partial(finetune, FIXED, 0),
    "finetune_resnet152_fixed": partial(finetune, FIXED, 2),
    "finetune_dinov2_small": partial(finetune, dinov2("vit"), 0),
    "finetune_dinov2_base": partial(finetune, dinov2(register_dinov2_base()), 0),
    "context_pairs": partial(context, 0, 0),
    "context_sixes": partial(context, 0, 5),
    "context_nines": partial(context, 1, 5),  # not the peer's, but the largest in memory
    **{f"infer_{branch}": partial(infer, branch) for branch in range(3)},
}

if __name__ == "__main__":
    take_turn(fcntl.LOCK_SH)
    precision, name, *folds = sys.argv[1:]
    # Each workload stands for a job of hours.
    with onednn.for_job(math.inf):
        result = WORKLOADS[name](precision, *map(int, folds))
    print(json.dumps({"device": devices.describe()} | result))
