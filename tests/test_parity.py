"""Our networks against outputs stored from PyTorch by parity/generate.py."""

import json
import pickle
import zipfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from parity import cases
from safetensors.numpy import save_file

from mcua_jax import UserError
from mcua_jax.config import Branch, Member
from mcua_jax.models.backbone import Activations, load_backbone
from mcua_jax.models.context import Features, PlanesNetwork
from mcua_jax.models.layers import Mode
from mcua_jax.models.net import Net
from mcua_jax.models.pretrained import load_pretrained

OUTPUTS, CHECKPOINTS = cases.stored()
VITS = [name for name in CHECKPOINTS if name not in (*cases.CNNS, "context")]
STATISTICS = {"mean": [0.7, 0.5, 0.6], "std": [0.2, 0.3, 0.1]}


def relative_error(ours, name):
    return np.abs(cases.thin(ours) - OUTPUTS[name]).max() / np.abs(OUTPUTS[name]).max()


def checkpoint(folder, name, edit=lambda tensors: tensors, statistics=STATISTICS):
    save_file(edit(cases.seeded_tensors(CHECKPOINTS[name]["shapes"])), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CHECKPOINTS[name]["config"] | {"pretrained_cfg": statistics}))
    return folder


def load(architecture, weights, patch):
    branch = Branch("b", architecture, str(weights), (Member("whole"),), patch=patch)
    return load_backbone(branch, 4, jax.random.key(0))[:2]


def forward(backbone, weights, patch, batch_statistics=False):
    def run(weights, pixels):
        return backbone.run(weights, Activations(pixels), range(backbone.depth), Mode(batch_statistics))

    (maps, _), moved = jax.jit(run)(weights, cases.pixels(patch))
    return maps, moved


@pytest.mark.parametrize("name", cases.CNNS)
def test_cnn_matches_torchvision(name, tmp_path):
    backbone, weights = load(name, checkpoint(tmp_path, name) / "model.safetensors", cases.CNN_PATCH)
    assert relative_error(forward(backbone, weights, cases.CNN_PATCH)[0], f"{name}/eval") < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("resnet18", "densenet121") else pytest.param(name, marks=pytest.mark.slow)
        for name in cases.CNNS
    ],
)
def test_cnn_matches_torchvision_with_batch_statistics(name, tmp_path):
    maps, moved = forward(*load(name, checkpoint(tmp_path, name), cases.CNN_PATCH), cases.CNN_PATCH, True)
    variances = np.sort(np.concatenate([value for key, value in moved.items() if key.endswith("running_var")]))
    assert relative_error(maps, f"{name}/train") < 1e-4
    assert relative_error(variances, f"{name}/running_var") < 1e-4


@pytest.mark.parametrize("name", VITS)
def test_vit_variant_matches_its_library(name, tmp_path):
    backbone, weights = load("vit", checkpoint(tmp_path, name), cases.VIT_PATCH)
    assert relative_error(forward(backbone, weights, cases.VIT_PATCH)[0], name) < 1e-4
    assert backbone.statistics == (tuple(STATISTICS["mean"]), tuple(STATISTICS["std"]))


@pytest.mark.slow
@pytest.mark.parametrize("repository", cases.HUB)
def test_real_weights_match(repository):
    try:
        load_pretrained(repository)
    except UserError as error:
        pytest.skip(str(error))
    backbone, weights = load(cases.HUB[repository], repository, cases.HUB_PATCH)
    assert relative_error(forward(backbone, weights, cases.HUB_PATCH)[0], repository) < 1e-4


@pytest.mark.parametrize("training", [False, True])
def test_planes_network_matches_pytorch(training):
    theirs = cases.seeded_tensors(CHECKPOINTS["context"]["shapes"])
    layers = {f"convolutions.layers.{n}.{kind}": 3 * n + k for n in range(6) for k, kind in enumerate(("conv", "norm"))}
    layers |= {"merge": 18, "dense": 20, "head.layers.0": 22, "head.layers.1": 24, "head.last": 26}
    net = Net.of(PlanesNetwork(Member("m", cases.CONTEXT_TUPLES), 270, 4, 0.7))
    weights = net.initialise(jax.random.key(0))
    for name in set(weights) - {"tuples"}:
        layer, _, kind = name.rpartition(".")
        tensor = theirs[f"{layers[layer]}.{kind}"]
        weights[name] = (tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T).reshape(weights[name].shape)
    planes = 20 * cases.seeded_tensor("maps", cases.CONTEXT_MAPS).reshape(2, 4, -1)
    network = net.bind(jax.tree.map(jnp.asarray, weights))
    hidden = network.trunk(Features(None, jnp.zeros((2, 4, 4)), jnp.asarray(planes)), training)
    logits = jax.vmap(lambda hidden: network.head(hidden))(hidden)
    assert relative_error(logits, "context/train" if training else "context/eval") < 1e-4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors | {"layer1.0.extra.weight": np.ones(3, "f")}, "unmapped.*extra"),
        (lambda tensors: {k: v for k, v in tensors.items() if k != "bn1.running_var"}, "missing.*running_var"),
        (lambda tensors: tensors | {"bn1.bias": np.ones(3, "f")}, "another shape.*bias"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(edit, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load("resnet18", checkpoint(tmp_path, "resnet18", edit), 32)


def test_vit_without_input_statistics_asks_for_them(tmp_path):
    with pytest.raises(UserError, match="input_statistics"):
        load("vit", checkpoint(tmp_path, "lunit", statistics={}), 48)


def test_missing_weights_never_become_random_ones(tmp_path):
    with pytest.raises(UserError, match="not a local path"):
        load("resnet18", tmp_path / "absent.safetensors", 32)


def test_bfloat16_safetensors_are_read(tmp_path):
    save_file({"x": np.arange(4).astype(ml_dtypes.bfloat16)}, tmp_path / "model.safetensors")
    assert load_pretrained(str(tmp_path)).tensors["x"].tolist() == [0, 1, 2, 3]


def test_torch_files_are_read_without_torch(tmp_path):
    OUTPUTS["torch_file"].tofile(tmp_path / "pytorch_model.bin")
    tensors, counting = load_pretrained(str(tmp_path)).tensors, np.arange(12).reshape(3, 4)
    for name, expected in {"plain": counting, "view": counting.T[1:], "half": counting}.items():
        np.testing.assert_array_equal(tensors[name], expected)


def test_torch_file_that_holds_other_objects_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"x": tmp_path}))
    with pytest.raises(UserError, match="only plain tensors"):
        load_pretrained(str(tmp_path))
