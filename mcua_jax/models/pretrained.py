"""Finding and reading pretrained weights: a hub name, a folder or a file."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that some checkpoints use)
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from mcua_jax.errors import UserError, first_few
from mcua_jax.models.graph import Tree
from mcua_jax.models.torch_file import read_torch_file

Tensors = dict[str, np.ndarray]
KeyMap = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]
Statistics = tuple[Sequence[float], Sequence[float]]
IMAGENET: Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# By rank: PyTorch puts the output channels of a dense layer or a convolution first, and Flax puts them last.
_FLAX_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Stated on the model's card and in none of its files.
_CARD_STATISTICS: dict[str, Statistics] = {"kaiko-ai/midnight": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))}


@dataclass(frozen=True)
class Pretrained:
    """`statistics` are the mean and standard deviation of the pixels that the weights expect, where their files say."""

    name: str
    tensors: Tensors
    config: dict[str, Any]
    statistics: Statistics | None


def load_pretrained(name: str) -> Pretrained:
    path = Path(name).expanduser()
    candidates = (_find(name, file) for file in _WEIGHT_FILES)
    file = path if path.is_file() else next(filter(None, candidates), None)
    if file is None:
        raise UserError(f"{name} has no {' or '.join(_WEIGHT_FILES)}. Name the weights file itself.")
    try:
        tensors = safetensors.numpy.load_file(file) if file.suffix == ".safetensors" else read_torch_file(file)
        config = _read_json(name, "config.json")
        timm = config.get("pretrained_cfg", config)
        stated = timm if "mean" in timm else _read_json(name, "preprocessor_config.json")
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"Cannot read the weights {name}: {error}. Fetch them again.") from error
    mean = stated.get("mean", stated.get("image_mean"))
    std = stated.get("std", stated.get("image_std"))
    statistics = (mean, std) if mean and std else _CARD_STATISTICS.get(name)
    return Pretrained(name, {key: np.asarray(value, np.float32) for key, value in tensors.items()}, config, statistics)


def _find(name: str, file: str) -> Path | None:
    """A file beside the weights, or None if there is no such file."""
    path = Path(name).expanduser()
    if path.exists():
        local = (path if path.is_dir() else path.parent) / file
        return local if local.is_file() else None
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, errors.HFValidationError) as error:
        raise UserError(
            f"The weights {name!r} are not a local path and could not be had from the Hugging Face hub "
            f"({type(error).__name__}).\nCheck the name, the network and `hf auth login`, "
            "or set --config.branches.N.weights to a local copy."
        ) from error


def _read_json(name: str, file: str) -> dict[str, Any]:
    path = _find(name, file)
    return json.loads(path.read_bytes()) if path else {}


def rename(tensors: Tensors, key_map: KeyMap, ignored: str) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        if not re.fullmatch(ignored, name):
            for pattern, replacement in key_map:
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
    return renamed


def torch_name(path: tuple[str | int, ...]) -> str:
    """What PyTorch would call the variable at this path of a Flax module.

    >>> torch_name(("layers", 0, "norm", "mean"))
    'layers.0.norm.running_mean'
    """
    *layer, variable = map(str, path)
    return ".".join([*layer, _TORCH_NAMES.get(variable, variable)])


def fit_to(tensors: Tensors, shapes: Tree, source: str) -> Tree:
    """PyTorch's tensors as a tree like `shapes`, in Flax's layouts. It insists on exactly these names and shapes."""
    tensors = {name: _in_flax_layout(tensor) for name, tensor in tensors.items()}
    leaves = flatten_dict(shapes)
    wanted = {torch_name(path): leaf.shape for path, leaf in leaves.items()}
    problems = {
        "missing": [name for name in wanted if name not in tensors],
        "unmapped": [name for name in tensors if name not in wanted],
        "of another shape": [name for name in wanted if name in tensors and tensors[name].shape != wanted[name]],
    }
    if any(problems.values()):
        found = "; ".join(f"{kind}: {first_few(names, 2)}" for kind, names in problems.items() if names)
        raise UserError(f"The weights {source} do not fit the branch's architecture. Tensors {found}.")
    return unflatten_dict({path: np.ascontiguousarray(tensors[torch_name(path)]) for path in leaves})


def _in_flax_layout(tensor: np.ndarray) -> np.ndarray:
    return tensor.transpose(_FLAX_AXES[tensor.ndim]) if tensor.ndim in _FLAX_AXES else tensor
