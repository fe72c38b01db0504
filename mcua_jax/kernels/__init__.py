"""Fast forms of the models' layers, and all that knows the hardware's tricks.

A fast form is a subclass with another `__call__` over the same variables, so the models know nothing of it. It gives
the plain form's result within rounding. Its derivatives of any order are right, or else raise an error.
"""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from mcua_jax import devices
from mcua_jax.config import Branch, Config
from mcua_jax.kernels import convnets, hardware, onednn, transformer
from mcua_jax.models.backbone import Backbone
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.graph import Graph

FAST_FORMS = convnets.FAST_FORMS | transformer.FAST_FORMS


def accelerate(module: nnx.Module) -> None:
    """Turns each layer that has a fast form into it, in place. A subclass or an altered layer stays as it is.

    >>> conv = nnx.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0))
    >>> dilated = nnx.Conv(8, 8, (3, 3), kernel_dilation=2, rngs=nnx.Rngs(0))
    >>> accelerate(nnx.Sequential(conv, dilated))
    >>> type(conv).__name__, type(dilated).__name__
    ('FastConv', 'Conv')
    """
    layers = [layer for _, layer in nnx.iter_modules(module) if type(layer) in FAST_FORMS]
    fitting = [layer for layer in layers if FAST_FORMS[type(layer)].fits(layer)]
    for layer in fitting:
        object.__setattr__(layer, "__class__", FAST_FORMS[type(layer)])


def build_branch(config: Config, branch: Branch, backbone: Graph[Backbone]) -> BranchModel:
    """The branch in the config's precision, and with its kernels. All such forms take the same variables.

    >>> import mcua_jax
    >>> model = mcua_jax.init("demo", classes=3, image_size=(96, 64), kernels="fast").branches["tiny"]
    >>> type(model.backbone.module.blocks[0]).__name__
    'FastBlock'
    """
    model = BranchModel.of(config, branch, backbone, hardware.compute_dtype(config.precision))
    if config.kernels == "reference":
        return model
    networks = tuple(network.edited(accelerate) for network in model.networks)
    return replace(model, backbone=model.backbone.edited(accelerate), networks=networks)


def kernel_path(kernels: str, dtype: DTypeLike) -> str:
    """What the setting `kernels` comes to here and now: `reference`, `hopper`, `onednn`, or the platform's name.

    >>> kernel_path("reference", jnp.float32)
    'reference'
    """
    if kernels == "reference":
        return kernels
    if dtype == jnp.bfloat16 and hardware.is_one_hopper():
        return "hopper"
    return "onednn" if onednn.serves(dtype) else devices.platform()
