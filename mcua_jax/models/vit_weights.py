"""Reading a ViT's shape and weights from a timm or transformers checkpoint."""

import math
import re

import numpy as np
from jaxtyping import Float

from mcua_jax.errors import UserError
from mcua_jax.models.architecture import Spec
from mcua_jax.models.pretrained import Pretrained, Tensors, rename
from mcua_jax.models.vit_config import complete

IGNORED = r"(head|classifier|(vit\.)?pooler)\..*|.*mask_token"
KEY_MAP = (
    # transformers, to timm's names
    (r"^(vit|dinov2|dinov2_with_registers)\.", ""),
    (r"^embeddings\.", ""),
    (r"^patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^position_embeddings$", "pos_embed"),
    (r"^register_tokens$", "reg_token"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.(intermediate\.dense|mlp\.weights_in)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out)\.", ".mlp.fc2."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"^layernorm\.", "norm."),
    # both, to ours; `adapt` numbers the blocks
    (r"\.(ls|layer_scale)(\d)\.(gamma|lambda1)$", r".scale\2"),
    (r"\.attn\.", ".attention."),
    (r"^patch_embed\.proj\.", "0.project."),
)
DINOV2_SMALL = {
    "width": 384, "depth": 12, "heads": 6, "hidden": 1536, "cell": 14,
    "registers": 0, "gated": False, "layer_scale": True, "epsilon": 1e-6,
}  # fmt: skip


def describe(pretrained: Pretrained | None) -> Spec:
    if pretrained is None:
        return dict(DINOV2_SMALL)
    tensors = rename(pretrained.tensors, KEY_MAP, IGNORED)
    needed = ("0.project.weight", "cls_token", "pos_embed", "blocks.0.mlp.fc1.weight", "blocks.0.mlp.fc2.weight")
    if missing := [name for name in needed if name not in tensors]:
        raise UserError(f"{pretrained.name} is not a ViT that we know: it has no {missing[0]}. Check the architecture.")
    width, _, cell, _ = tensors["0.project.weight"].shape
    hidden = tensors["blocks.0.mlp.fc2.weight"].shape[1]
    shape = {
        "width": width,
        "depth": sum(name.endswith(".fc1.weight") for name in tensors),
        "hidden": hidden,
        "cell": cell,
        "registers": tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        "gated": len(tensors["blocks.0.mlp.fc1.weight"]) == 2 * hidden,
        "layer_scale": "blocks.0.scale1" in tensors,
    }
    return complete(shape, pretrained)


def adapt(tensors: Tensors, spec: Spec, patch: int) -> Tensors:
    """Joins query, key and value, and resamples the positions to this patch size once and for all."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[name.replace("query", "qkv")] = np.concatenate([tensors.pop(part) for part in parts])
    prefix = np.concatenate([tensors.pop(name) for name in ("cls_token", "reg_token") if name in tensors], 1)
    positions = tensors.pop("pos_embed")
    # The grid's positions may follow those of no prefix token, of the class token, or of the registers too.
    extra = positions.shape[1] - math.isqrt(positions.shape[1]) ** 2
    prefix[:, :extra] += positions[:, :extra]
    old = math.isqrt(positions.shape[1])
    new = patch // spec["cell"]
    resample = _bicubic(old, new, spec["antialias"])
    grid = positions[0, extra:].reshape(old, old, -1)
    grid = np.einsum("ai,bj,ijc->abc", resample, resample, grid, optimize=True)
    tensors |= {"0.prefix": prefix, "0.positions": grid.reshape(1, new * new, -1).astype(np.float32)}
    return {_numbered(name, spec["depth"]): tensor for name, tensor in tensors.items()}


def _numbered(name: str, depth: int) -> str:
    name = re.sub(r"^blocks\.(\d+)", lambda match: str(int(match[1]) + 1), name)
    return f"{depth}.{name}" if name.startswith("norm.") else name


def _bicubic(old: int, new: int, antialias: bool) -> Float[np.ndarray, "new old"]:
    """PyTorch's two bicubic filters as a matrix. They differ in sharpness, in width and at the border."""
    sharpness, width = (-0.5, max(old / new, 1)) if antialias else (-0.75, 1)
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)
    distance = np.abs(taps + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / width
    near = ((sharpness + 2) * distance - sharpness - 3) * distance**2 + 1
    far = sharpness * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.select([distance < 1, distance < 2], [near, far]) @ np.eye(old)[taps.clip(0, old - 1)]
    return weights / weights.sum(1, keepdims=True)
