"""What a backbone must provide, and the registry of backbones."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flax import nnx

from mcua_jax.errors import UserError
from mcua_jax.models.layers import Block
from mcua_jax.models.pretrained import KeyMap, Pretrained, Tensors
from mcua_jax.registry import Registry

Spec = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    """A family of patch networks.

    build: the blocks, stem first, from a spec, the patch size and `nnx.Rngs`. Any module can serve as a block.
    key_map: (pattern, replacement) rules, applied in order, from a checkpoint's layer names to our attribute paths.
    ignored: a pattern for the tensors that we have no use for. Any other unknown tensor is an error.
    describe: the spec, as JSON, of given weights or of random ones. A run stores it.
    adapt: last changes to the renamed tensors, given the spec and the patch size.
    head_std: the patch head starts normal with this standard deviation, or else as PyTorch's dense layer does.

    >>> one_layer = Architecture(lambda spec, patch, rngs: [nnx.Conv(3, 8, (3, 3), rngs=rngs)])
    >>> [type(block).__name__ for block in one_layer.blocks({}, 32, nnx.Rngs(0))]
    ['Block']
    """

    build: Callable[[Spec, int, nnx.Rngs], Sequence[nnx.Module] | nnx.Module]
    key_map: KeyMap = ()
    ignored: str = r"(fc|classifier|head)\..*|.*\.num_batches_tracked"
    describe: Callable[[Pretrained | None], Spec] = lambda pretrained: {}
    adapt: Callable[[Tensors, Spec, int], Tensors] = lambda tensors, spec, patch: tensors
    head_std: float | None = None

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.build).bind("spec", "patch", "rngs")
        except TypeError as error:
            raise UserError(
                "An Architecture's build function must take (spec, patch, rngs), and pass rngs=rngs to its layers."
            ) from error

    def blocks(self, spec: Spec, patch: int, rngs: nnx.Rngs) -> list[Block]:
        modules = self.build(spec, patch, rngs)
        if not isinstance(modules, Sequence):
            modules = [modules]
        return [module if isinstance(module, Block) else Block(module) for module in modules]


BACKBONES: Registry[Architecture] = Registry("architecture")
