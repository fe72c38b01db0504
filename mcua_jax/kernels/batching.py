"""How much work goes into one call: how many images, and how the folds run beside each other."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from mcua_jax import devices
from mcua_jax.kernels.hopper.tilings import GROUP
from mcua_jax.models.branch import BranchModel

_PATCHES_PER_CPU, _PATCHES_PER_ACCELERATOR = 6, 192  # of 224x224
_MOST_IMAGES = 32
_PLANES_CHANNELS = 64


def inference_batch_size(model: BranchModel, stride: int, folds: int = 1) -> int:
    """Images per call outside training. It is fixed, and short batches are padded, so one program serves."""
    on_cpu = devices.platform() == "cpu"
    patch_budget = _PATCHES_PER_CPU if on_cpu else _PATCHES_PER_ACCELERATOR // folds
    image_pixels = len(model.origins(stride)) * model.branch.patch**2
    images = min(max(patch_budget * 224**2 // image_pixels, 1), _MOST_IMAGES)
    if model.keeps_planes and not on_cpu:
        # Two of a planes network's widest maps must fit. Within that, the fused kernels take images in groups.
        planes = max(len(member.tuples[0]) for member in model.branch.members)
        map_bytes = _PLANES_CHANNELS * planes * model.feature_spec.pixels * model.dtype.itemsize
        fitting = max(devices.resident_bytes() // (2 * map_bytes), 1)
        images = min(max(images, GROUP), fitting)
        images = images // GROUP * GROUP or images
    return images * jax.device_count()


def map_folds[T](function: Callable[[Any], T], stacked: Any, model: BranchModel) -> T:
    """Maps a function of the model's backbone over a leading fold axis.

    An accelerator gains from running the folds side by side. A CPU's batched kernels are slower than a loop.
    """
    if devices.platform() != "cpu":
        return jax.vmap(function)(stacked)
    # On a CPU the gradient of XLA's own convolution is many times slower inside a loop, so that loop is unrolled.
    layers = (layer for _, layer in nnx.iter_modules(model.backbone.module))
    has_plain_convolution = any(type(layer).__call__ is nnx.Conv.__call__ for layer in layers)
    _, results = jax.lax.scan(lambda _, fold: (None, function(fold)), None, stacked, unroll=has_plain_convolution)
    return results
