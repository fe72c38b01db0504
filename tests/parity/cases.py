"""Seeded weights and inputs that PyTorch and our code can both make, so only the outputs need storing."""

import json
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
CNNS = ("resnet18", "resnet50", "resnet152", "densenet121", "densenet161", "densenet169")
HUB = {
    "timm/resnet18.a1_in1k": "resnet18",
    "timm/resnet50.tv_in1k": "resnet50",
    "timm/densenet121.tv_in1k": "densenet121",
    "timm/vit_small_patch14_dinov2.lvd142m": "vit",
    "facebook/dinov2-small": "vit",
}
CNN_PATCH, VIT_PATCH, HUB_PATCH = 64, 48, 224
CONTEXT_TUPLES, CONTEXT_MAPS = ((0, 1), (3, 0), (2, 2)), (2, 4, 30, 3, 3)  # image, patch, channel, row, column
STORED_VALUES = 1500


def seeded_tensor(name, shape):
    """Scaled so that activations neither vanish nor explode, and no norm is the identity."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    noise = (rng.random_sample(shape).astype(np.float32) - 0.5) * 12**0.5
    if name.endswith("running_var"):
        return 1 + 0.3 * noise
    if len(shape) == 1 and name.endswith(("weight", "gamma", "lambda1")):
        return (0.25 if ".bn3." in name else 1) * (1 + 0.2 * noise)
    return noise / np.sqrt(np.prod(shape[1:]), dtype=np.float32) if len(shape) in (2, 4) else 0.2 * noise


def seeded_tensors(shapes):
    return {name: np.asarray(seeded_tensor(name, tuple(shape)), np.float32) for name, shape in shapes.items()}


def pixels(patch):
    return np.random.RandomState(0).random_sample((4, patch, patch, 3)).astype(np.float32)


def thin(output):
    """An even sample of the values, which keeps the stored file small."""
    flat = np.asarray(output, np.float32).ravel()
    return flat[np.linspace(0, len(flat) - 1, min(STORED_VALUES, len(flat))).astype(int)]


def stored():
    """The outputs by case, and each seeded checkpoint's tensor shapes and config."""
    arrays = dict(np.load(FOLDER / "outputs.npz"))
    return arrays, json.loads(arrays.pop("checkpoints").tobytes())
