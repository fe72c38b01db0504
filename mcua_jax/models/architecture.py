"""What a backbone must provide, and the registry of backbones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mcua_jax.models.layers import Block
from mcua_jax.models.pretrained import Pretrained, Tensors
from mcua_jax.registry import Registry

Spec = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    """A family of patch networks.

    build: the blocks, stem first, from a spec and the patch size.
    key_map: (pattern, replacement) rules, applied in order, from a checkpoint's tensor names to ours.
    ignored: a pattern for the tensors that we have no use for. Any other unknown tensor is an error.
    describe: the spec, as JSON, of given weights or of random ones. A run stores it.
    adapt: last changes to the renamed tensors, given the spec and the patch size.
    """

    build: Callable[[Spec, int], Sequence[Block]]
    key_map: tuple[tuple[str, str], ...] = ()
    ignored: str = r"(fc|classifier|head)\..*|.*\.num_batches_tracked"
    describe: Callable[[Pretrained | None], Spec] = lambda pretrained: {}
    adapt: Callable[[Tensors, Spec, int], Tensors] = lambda tensors, spec, patch: tensors
    head_deviation: float | None = None


BACKBONES: Registry[Architecture] = Registry("architecture")
