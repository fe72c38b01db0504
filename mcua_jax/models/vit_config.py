"""What a ViT's `config.json` adds to its tensors. It is believed only if it agrees with them."""

import re
from typing import Any

from mcua_jax.errors import UserError
from mcua_jax.models.architecture import Spec
from mcua_jax.models.pretrained import CARD, SETTING, Pretrained
from mcua_jax.progress import log

_TRANSFORMERS_KEYS = {
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "patch_size": "cell",
    "num_register_tokens": "registers",
    "use_swiglu_ffn": "gated",
}
_TIMM_KEYS = {"embed_dim": "width", "depth": "depth", "num_heads": "heads", "patch_size": "cell"}
# The width, depth and head count that a name in timm stands for.
_TIMM_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
    "giant": (1408, 40, 16),
}
_DINOV2_GIANT = 1536, 40, 24
_REMEDIES = {
    "heads": "--config.branches.N.heads=COUNT",
    "statistics": "--config.branches.N.input_statistics='[[0.5,0.5,0.5],[0.5,0.5,0.5]]' (its mean and deviation)",
}


def stated_sizes(config: dict[str, Any]) -> Spec:
    """Those of a timm or transformers config, under a spec's names.

    >>> stated_sizes({"architecture": "vit_base_patch16_224", "model_args": {"patch_size": 8}})
    {'width': 768, 'depth': 12, 'heads': 12, 'cell': 8}
    """
    sizes = {"width": config["num_features"]} if "num_features" in config else {}
    name = str(config.get("architecture"))
    if match := re.match(rf"(?:vit|deit3?)_({'|'.join(_TIMM_SIZES)})_patch(\d+)", name):
        is_dinov2_giant = match[1] == "giant" and "dinov2" in name
        width, depth, heads = _DINOV2_GIANT if is_dinov2_giant else _TIMM_SIZES[match[1]]
        sizes = {"width": width, "depth": depth, "heads": heads, "cell": int(match[2])}
    arguments = config.get("model_args", {})
    if "embed_dim" in arguments and arguments["embed_dim"] != sizes.get("width"):
        sizes.pop("heads", None)
    sizes |= {ours: arguments[key] for key, ours in _TIMM_KEYS.items() if key in arguments}
    return sizes | {ours: config[key] for key, ours in _TRANSFORMERS_KEYS.items() if key in config}


def complete(shape: Spec, pretrained: Pretrained) -> Spec:
    """Adds what no tensor shows to the sizes that the tensors give. Nothing is guessed."""
    name, config = pretrained.name, pretrained.config
    stated = stated_sizes(config)
    if conflicts := [key for key, size in shape.items() if stated.get(key, size) not in (size, [size, size])]:
        key = conflicts[0]
        problem = f"has a config.json of another model: its {key} is {stated[key]}, and the tensors' is {shape[key]}"
        _require(pretrained, problem, [key for key in _REMEDIES if pretrained.sources.get(key) not in (CARD, SETTING)])
        log.info(f"{name} {problem}. It is not used.")
        config = {}
    elif pretrained.heads is None:
        pretrained = pretrained.stating("config.json", heads=stated.get("heads"))
    _require(pretrained, "does not say how to run it", [key for key in _REMEDIES if key not in pretrained.sources])
    heads = pretrained.heads
    if not heads or shape["width"] % heads:
        raise UserError(f"{name} has a width of {shape['width']}, which {heads} heads cannot share. Correct the count.")
    activation = config.get("hidden_act") or config.get("model_args", {}).get("act_layer", "gelu")
    if activation != "gelu" and not shape["gated"]:
        raise UserError(f"{name} uses the activation {activation}; only GELU and SwiGLU are known.")

    family = config.get("model_type")
    epsilon = config.get("layer_norm_eps", 1e-12 if family == "vit" else 1e-6)
    log.info(
        f"{name}: width {shape['width']}, depth {shape['depth']} and cells of {shape['cell']} pixels from the tensors; "
        f"{heads} heads from {pretrained.sources['heads']}; "
        f"norm epsilon {epsilon:g} from {'config.json' if 'layer_norm_eps' in config else 'the library default'}."
    )
    return shape | {"heads": heads, "epsilon": epsilon, "antialias": family not in ("vit", "dinov2")}


def _require(pretrained: Pretrained, problem: str, missing: list[str]) -> None:
    if missing:
        flags = " and ".join(_REMEDIES[key] for key in missing)
        raise UserError(f"{pretrained.name} {problem}.\nPut its own files beside it, or set {flags}.")
