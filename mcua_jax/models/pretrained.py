"""Reading pretrained weights, and fitting them to a Flax module."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that some checkpoints use)
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from mcua_jax.config import RAW_PIXELS, hub_name
from mcua_jax.errors import UserError, first_few
from mcua_jax.models.graph import Tree
from mcua_jax.models.torch_file import read_torch_file
from mcua_jax.models.weight_files import locate

Tensors = dict[str, np.ndarray]
KeyMap = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]
Statistics = tuple[Sequence[float], Sequence[float]]
IMAGENET: Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# By rank: PyTorch puts the output channels of a dense layer or a convolution first, and Flax puts them last.
_FLAX_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}
_HALF: Statistics = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
# What these models' cards say. Their files say nothing, or something else.
_CARDS: dict[str, dict[str, Any]] = {
    "kaiko-ai/midnight": {"statistics": _HALF},
    "mahmoodlab/uni2-h": {"statistics": IMAGENET, "heads": 24},
}
CARD, SETTING = "the model's card", "the branch's setting"


@dataclass(frozen=True)
class Pretrained:
    """A checkpoint, and what no tensor shows of it: the pixels' mean and standard deviation, and a ViT's head count.

    Either is None if nothing states it. `sources` says where each stated one came from.
    """

    name: str
    tensors: Tensors
    config: dict[str, Any]
    statistics: Statistics | None = None
    heads: int | None = None
    sources: dict[str, str] = field(default_factory=dict)

    def stating(self, source: str, **values: Any) -> "Pretrained":
        """With those of the values that are not None."""
        stated = {name: value for name, value in values.items() if value is not None}
        return replace(self, **stated, sources=self.sources | dict.fromkeys(stated, source))


def load_pretrained(name: str) -> Pretrained:
    try:
        shards, find = locate(name)
        tensors = {key: np.asarray(x, np.float32) for shard in shards for key, x in _read_tensors(shard).items()}
        config = _read_json(find("config.json"))
        statistics, source = _statistics_in(config.get("pretrained_cfg", config)), "config.json"
        if statistics is None:
            source = "preprocessor_config.json"
            statistics = _statistics_in(_read_json(find(source)))
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read the weights {name}: {error}. Fetch them again.") from error
    repository, _ = hub_name(name)
    pretrained = Pretrained(name, tensors, config).stating(source, statistics=statistics)
    return pretrained.stating(CARD, **_CARDS.get(repository.lower(), {}))


def _read_tensors(file: Path) -> Tensors:
    return safetensors.numpy.load_file(file) if file.suffix == ".safetensors" else read_torch_file(file)


def _read_json(file: Path | None) -> dict[str, Any]:
    """Without the settings that are null."""
    settings = json.loads(file.read_bytes()) if file else {}
    if not isinstance(settings, dict):
        raise ValueError(f"{file} holds no settings")
    return {name: value for name, value in settings.items() if value is not None}


def _statistics_in(settings: dict[str, Any]) -> Statistics | None:
    """From timm's settings, or from those of a transformers image processor."""
    if settings.get("do_normalize") is False:
        return RAW_PIXELS
    mean = settings.get("mean", settings.get("image_mean"))
    std = settings.get("std", settings.get("image_std"))
    if mean is None or std is None:
        return None
    return np.broadcast_to(mean, 3).tolist(), np.broadcast_to(std, 3).tolist()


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
