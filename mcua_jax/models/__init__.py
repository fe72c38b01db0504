"""Backbones, weight import and context networks."""

from mcua_jax.models import densenet, resnet, small_cnn, vit  # noqa: F401  (each registers its architectures)
from mcua_jax.models.architecture import BACKBONES, Architecture
from mcua_jax.models.layers import Block, ConvUnit, Mode

__all__ = ["BACKBONES", "Architecture", "Block", "ConvUnit", "Mode"]
