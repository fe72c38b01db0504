"""Our networks against outputs stored from PyTorch by parity/generate.py."""

import json
import pickle
import zipfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict, path_aware_map
from parity import cases
from safetensors.numpy import save_file

from mcua_jax import UserError
from mcua_jax.config import Branch, Context, Member
from mcua_jax.kernels import accelerate
from mcua_jax.models.backbone import Activations, load_backbone
from mcua_jax.models.context import Features, FeatureSpec
from mcua_jax.models.graph import Variables, merge
from mcua_jax.models.planes import PlanesNetwork
from mcua_jax.models.pretrained import load_pretrained, torch_name

OUTPUTS, CHECKPOINTS = cases.stored()
VITS = [name for name in CHECKPOINTS if name not in (*cases.CNNS, "context")]
STATISTICS = {"mean": [0.7, 0.5, 0.6], "std": [0.2, 0.3, 0.1]}


def relative_error(ours, name):
    return np.abs(cases.thin(ours) - OUTPUTS[name]).max() / np.abs(OUTPUTS[name]).max()


def checkpoint(folder, name, edit=lambda tensors: tensors, statistics=STATISTICS):
    save_file(edit(cases.seeded_tensors(CHECKPOINTS[name]["shapes"])), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CHECKPOINTS[name]["config"] | {"pretrained_cfg": statistics}))
    return folder


@pytest.fixture(params=["reference", "fast"])
def kernels(request):
    """What turns a module into the form under test."""
    return accelerate if request.param == "fast" else lambda module: None


def load(architecture, weights, patch, kernels=lambda module: None):
    branch = Branch("b", architecture, str(weights), (Member("whole"),), patch=patch, trained_blocks="all")
    graph, variables, _ = load_backbone(branch, 4, jax.random.key(0))
    return graph.edited(kernels).module, variables


def forward(backbone, weights, patch, batch_statistics=False):
    def run(weights, pixels):
        module = nnx.clone(backbone)
        nnx.update(module, *weights)
        module.set_attributes(use_running_average=not batch_statistics, raise_if_not_found=False)
        return module.run_trained(Activations(pixels)).maps, Variables.of(module).batch_stats

    maps, batch_stats = jax.jit(run)(weights, cases.pixels(patch))
    return maps, {torch_name(path): value for path, value in flatten_dict(batch_stats).items()}


def slow_but_for(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_but_for(cases.CNNS, ("resnet18", "resnet50")))
def test_cnn_matches_torchvision(name, kernels, tmp_path):
    backbone, weights = load(name, checkpoint(tmp_path, name) / "model.safetensors", cases.CNN_PATCH, kernels)
    assert relative_error(forward(backbone, weights, cases.CNN_PATCH)[0], f"{name}/eval") < 1e-4


@pytest.mark.parametrize("name", slow_but_for(cases.CNNS, ("resnet18",)))
def test_cnn_matches_torchvision_with_batch_statistics(name, kernels, tmp_path):
    maps, moved = forward(*load(name, checkpoint(tmp_path, name), cases.CNN_PATCH, kernels), cases.CNN_PATCH, True)
    variances = np.sort(np.concatenate([value for key, value in moved.items() if key.endswith("running_var")]))
    assert relative_error(maps, f"{name}/train") < 1e-4
    assert relative_error(variances, f"{name}/running_var") < 1e-4


@pytest.mark.parametrize("name", VITS)
def test_vit_variant_matches_its_library(name, kernels, tmp_path):
    backbone, weights = load("vit", checkpoint(tmp_path, name), cases.VIT_PATCH, kernels)
    assert relative_error(forward(backbone, weights, cases.VIT_PATCH)[0], name) < 1e-4
    assert backbone.statistics == (tuple(STATISTICS["mean"]), tuple(STATISTICS["std"]))


@pytest.mark.slow
@pytest.mark.parametrize("repository", cases.HUB)
def test_real_weights_match(repository, kernels):
    try:
        load_pretrained(repository)
    except UserError as error:
        pytest.skip(str(error))
    backbone, weights = load(cases.HUB[repository], repository, cases.HUB_PATCH, kernels)
    assert relative_error(forward(backbone, weights, cases.HUB_PATCH)[0], repository) < 1e-4


@pytest.mark.parametrize("training", [False, True])
def test_planes_network_matches_pytorch(training, kernels):
    theirs = cases.seeded_tensors(CHECKPOINTS["context"]["shapes"])
    layers = {f"convolutions.layers.{n}.{kind}": 3 * n + k for n in range(6) for k, kind in enumerate(("conv", "norm"))}
    layers |= {"merge": 18, "dense": 20, "head.layers.0": 22, "head.layers.1": 24, "head.last": 26}
    network = PlanesNetwork([Member("m", cases.CONTEXT_TUPLES)], FeatureSpec(4, 0, 270, 4), Context(), nnx.Rngs(0))

    def from_pytorch(path, ours):
        if path == ("tuples",):
            return ours
        layer, _, kind = torch_name(path).rpartition(".")
        tensor = theirs[f"{layers[layer]}.{kind}"]
        return jnp.asarray(tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T).reshape(ours.shape)

    nnx.update(network, path_aware_map(from_pytorch, merge(*Variables.of(network))))
    kernels(network)
    network.set_attributes(use_running_average=not training)
    planes = 20 * cases.seeded_tensor("maps", cases.CONTEXT_MAPS).reshape(2, 4, -1)
    logits = network.sample(Features(None, jnp.asarray(planes)), keys=None)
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
