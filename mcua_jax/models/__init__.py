"""Backbones, context networks and weight import, in plain Flax NNX. Their fast forms are in `mcua_jax.kernels`."""

from mcua_jax.models import bags, compact, densenet, planes, resnet, small_cnn, vit  # noqa: F401  (they register)
from mcua_jax.models.architecture import BACKBONES, Architecture
from mcua_jax.models.context import CONTEXT_NETWORKS, Features, FeatureSpec, per_member
from mcua_jax.models.layers import Block, ConvUnit, Standardise
from mcua_jax.models.losses import LOSSES

__all__ = [
    "BACKBONES",
    "CONTEXT_NETWORKS",
    "LOSSES",
    "Architecture",
    "Block",
    "ConvUnit",
    "FeatureSpec",
    "Features",
    "Standardise",
    "per_member",
]
