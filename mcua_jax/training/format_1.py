"""The names that arrays have in the checkpoints of run-folder format 1. Their shapes and meaning are unchanged."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from mcua_jax.models.graph import Graph
from mcua_jax.models.pretrained import KeyMap, torch_name
from mcua_jax.training.checkpoints import names_in

Arrays = Mapping[str, np.ndarray]
_RESNET: KeyMap = ((r"\.(conv|norm)(\d)\.", r".unit\2.\1."),)
_DENSENET: KeyMap = ((r"^(blocks\.[1-4])\.layers\.(\d+)", lambda match: f"{match[1]}.dense.{int(match[2]) + 1}"),)
# By architecture or context network: from PyTorch's name for one of our variables to the name in format 1.
_KEY_MAPS: dict[str, KeyMap] = {
    **dict.fromkeys(("resnet18", "resnet50", "resnet152"), _RESNET),
    **dict.fromkeys(("densenet121", "densenet161", "densenet169"), _DENSENET),
    "vit": ((r"\.(attention|mlp)\.", "."),),
    "compact": (
        (r"^standardise\.running_mean$", "centre"),
        (r"^standardise\.std$", "spread"),
        (r"^(project|mix)\.weight$", r"\1"),
    ),
}


def _old_name(path: tuple, architecture: str) -> str:
    name = torch_name(path)
    for pattern, replacement in _KEY_MAPS.get(architecture, ()):
        name = re.sub(pattern, replacement, name)
    return name


def upgrade_names(arrays: Arrays, graph: Graph, architecture: str) -> dict[str, np.ndarray]:
    """Some of a network's arrays under today's names. A name that is not format 1's stays as it is."""
    new_names = {}
    for tree in names_in(graph.shapes):
        for path, name in flatten_dict(tree).items():
            new_names[_old_name(path, architecture)] = name
            # A stock Flax layer in a user's block kept Flax's names.
            new_names[".".join(map(str, path))] = name
    return {new_names.get(name, name): array for name, array in arrays.items()}


def is_numbered(arrays: Arrays) -> bool:
    """Whether this is a training state of format 1, which numbered its arrays in the order of their names."""
    return all(name.isdigit() for name in arrays)


def upgrade_training_state(arrays: Arrays, state: Any, architecture: str) -> dict[str, np.ndarray]:
    """Numbered arrays under the names that they have in `state`."""

    def is_tree(node: Any) -> bool:
        return isinstance(node, dict)

    def with_old_keys(node: Any) -> Any:
        if not is_tree(node):
            return node
        return {_old_name(path, architecture): name for path, name in flatten_dict(node).items()}

    names = jax.tree.leaves(jax.tree.map(with_old_keys, names_in(state), is_leaf=is_tree))
    return {name: arrays[number] for name, number in zip(names, sorted(arrays), strict=False)}
