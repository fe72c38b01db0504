"""Writes outputs.npz with PyTorch. Needs torch, torchvision, timm and transformers, and nothing of ours.

python tests/parity/generate.py
"""

import json
import tempfile
from pathlib import Path

import cases
import numpy as np
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import nn

TINY_TIMM = {"patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 0, "dynamic_img_size": True}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU, "mlp_ratio": 16 / 3}
TIMM_VARIANTS = {
    "lunit": {"img_size": 48},
    "kaiko_large": {"img_size": 88, "init_values": 1, "reg_tokens": 4, "no_embed_class": True},
    "h_optimus": {"img_size": 48, "init_values": 1, "reg_tokens": 4, "no_embed_class": True, **SWIGLU},
    "uni2": {"img_size": 32, "init_values": 1, "reg_tokens": 8, "no_embed_class": True, **SWIGLU},
    "positioned_registers": {"img_size": 64, "reg_tokens": 2},
}
TINY = {"patch_size": 8, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TRANSFORMERS_VARIANTS = {
    "phikon": transformers.ViTConfig(image_size=32, intermediate_size=48, **TINY),
    "midnight": transformers.Dinov2Config(image_size=88, use_swiglu_ffn=True, **TINY),
    "dinov2_registers": transformers.Dinov2WithRegistersConfig(image_size=88, **TINY),
}
outputs, checkpoints = {}, {}


def batch(patch):
    return torch.from_numpy(cases.pixels(patch)).permute(0, 3, 1, 2)


def seed(name, state, config=None):
    shapes = {key: list(value.shape) for key, value in state.items()}
    checkpoints[name] = {"shapes": shapes, "config": config or {}}
    return {key: torch.from_numpy(value) for key, value in cases.seeded_tensors(shapes).items()}


def feature_layers(net):
    return net.features if hasattr(net, "features") else nn.Sequential(*list(net.children())[:-2])


def seeded_cnn(name):
    net = getattr(torchvision.models, name)(num_classes=4)
    net.load_state_dict(seed(name, net.state_dict()))
    for mode in ("eval", "train"):
        maps = feature_layers(net).train(mode == "train")(batch(cases.CNN_PATCH))
        outputs[f"{name}/{mode}"] = maps.permute(0, 2, 3, 1)
    variances = [value for key, value in net.state_dict().items() if key.endswith("running_var")]
    outputs[f"{name}/running_var"] = torch.cat(variances).sort().values


def real(repository, architecture):
    images = batch(cases.HUB_PATCH)
    if architecture != "vit":
        net = getattr(torchvision.models, architecture)()
        net.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
        return feature_layers(net).eval()(images).permute(0, 2, 3, 1)
    if repository.startswith("timm/"):
        return timm.create_model(f"hf-hub:{repository}", True, dynamic_img_size=True).eval().forward_features(images)
    return transformers.AutoModel.from_pretrained(repository)(images).last_hidden_state


def seeded_transformers(name, config):
    """Goes through the files, whose tensor names are not always the model's."""
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        file, saved = Path(folder, "model.safetensors"), json.loads(Path(folder, "config.json").read_text())
        save_file(seed(name, load_file(file), saved), file, {"format": "pt"})
        net = transformers.AutoModel.from_pretrained(folder)
        options = {"interpolate_pos_encoding": True} if config.model_type == "vit" else {}
        return net(batch(cases.VIT_PATCH), **options).last_hidden_state


def context_network():
    """The papers' context network, written from their description: 30x3x3 maps fold into 18x15 planes."""
    layers, channels = [], len(cases.CONTEXT_TUPLES)
    for width in (64, 128):
        for shape in ((3, 1, 1), (3, 1, 1), (2, 2, 0)):
            layers += [nn.Conv2d(channels, width, *shape), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
    layers += [nn.Conv2d(128, 1, 1), nn.Flatten()]
    for inputs, width in ((9 * 3, 128), (128, 128), (128, 64)):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Linear(64, 4))
    net.load_state_dict(seed("context", net.state_dict()))
    maps = torch.from_numpy(cases.seeded_tensor("maps", cases.CONTEXT_MAPS)) * 20
    planes = maps.reshape(*maps.shape[:2], 18, 15)
    stacked = torch.stack([torch.cat([planes[:, patch] for patch in group], 1) for group in cases.CONTEXT_TUPLES], 1)
    for mode in ("eval", "train"):
        outputs[f"context/{mode}"] = net.train(mode == "train")(stacked)


with torch.no_grad():
    for name in cases.CNNS:
        seeded_cnn(name)
    for repository, architecture in cases.HUB.items():
        outputs[repository] = real(repository, architecture)
    for name, options in TIMM_VARIANTS.items():
        net = timm.models.VisionTransformer(**TINY_TIMM, **options).eval()
        net.load_state_dict(seed(name, net.state_dict(), {"model_args": {"num_heads": 2}}))
        outputs[name] = net.forward_features(batch(cases.VIT_PATCH))
    for name, config in TRANSFORMERS_VARIANTS.items():
        outputs[name] = seeded_transformers(name, config)
    context_network()

with tempfile.TemporaryDirectory() as folder:
    counting = torch.arange(12.0).reshape(3, 4)
    torch.save({"plain": counting, "view": counting.T[1:], "half": counting.bfloat16()}, Path(folder, "tensors.bin"))
    torch_file = np.fromfile(Path(folder, "tensors.bin"), np.uint8)
np.savez_compressed(
    cases.FOLDER / "outputs.npz",
    checkpoints=np.frombuffer(json.dumps(checkpoints).encode(), np.uint8),
    torch_file=torch_file,
    **{name: cases.thin(output) for name, output in outputs.items()},
)
