"""Finding a checkpoint, and never running it as another function than its own."""

import json
import logging

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from parity import cases
from safetensors.numpy import save_file

from mcua_jax import UserError, load_config, train
from mcua_jax.config import RAW_PIXELS, Branch, Member, resolve
from mcua_jax.models.backbone import describe_backbone
from mcua_jax.models.pretrained import Pretrained, load_pretrained
from mcua_jax.models.vit_weights import describe

OUTPUTS, CHECKPOINTS = cases.stored()
PHIKON = CHECKPOINTS["phikon"]
HALF = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
PROCESSOR = {"image_mean": [0.7, 0.5, 0.6], "image_std": [0.2, 0.3, 0.1]}
COMMIT = "a" * 40


def write_vit(folder, file="model.safetensors"):
    save_file(cases.seeded_tensors(PHIKON["shapes"]), folder / file)
    (folder / "config.json").write_text(json.dumps(PHIKON["config"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def write_shards(folder):
    tensors = cases.seeded_tensors(PHIKON["shapes"])
    shard_of = {name: f"part{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: x for name, x in tensors.items() if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return tensors


def spec_of(weights, **settings):
    branch = Branch("b", "vit", str(weights), (Member("whole"),), patch=16, **settings)
    return describe_backbone(branch, load_pretrained(branch.weights))


@pytest.fixture
def cached_model(tmp_path, monkeypatch):
    """Makes a model's folder in an empty hub cache, with the network switched off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def make(name):
        root = tmp_path / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text(COMMIT)
        (root / "snapshots" / COMMIT).mkdir(parents=True)
        return root / "snapshots" / COMMIT

    return make


def test_the_log_gives_the_source_of_each_value(tmp_path, caplog):
    caplog.set_level(logging.INFO, "mcua_jax")
    assert spec_of(write_vit(tmp_path))["heads"] == 2
    for source in ("pixels from the tensors", "2 heads from config.json", "0.1] from preprocessor_config.json"):
        assert source in caplog.text
    assert spec_of(tmp_path, heads=4)["heads"] == 4
    assert "4 heads from the branch's setting" in caplog.text


@pytest.mark.parametrize(
    "conflict",
    [{"hidden_size": 64}, {"num_hidden_layers": 3}, {"patch_size": 16}, {"model_args": {"depth": 9}}],
)
def test_a_config_that_contradicts_the_tensors_is_not_believed_in_anything(conflict, tmp_path):
    write_vit(tmp_path)
    stated = {"num_attention_heads": 8, "layer_norm_eps": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(stated | conflict))
    with pytest.raises(UserError, match=r"(?s)another model.*heads=.*input_statistics="):
        spec_of(tmp_path)
    with pytest.raises(UserError, match="input_statistics="):
        spec_of(tmp_path, heads=2)
    spec = spec_of(tmp_path, heads=2, input_statistics=HALF)
    assert (spec["heads"], spec["statistics"], spec["epsilon"]) == (2, HALF, 1e-6)


def test_a_config_belongs_to_the_folders_own_weights(tmp_path):
    write_vit(tmp_path, "tuned.safetensors")
    assert spec_of(tmp_path / "tuned.safetensors")["heads"] == 2
    write_vit(tmp_path)
    with pytest.raises(UserError, match="heads="):
        spec_of(tmp_path / "tuned.safetensors")


def timm_vit(width, depth, config):
    shapes = {"patch_embed.proj.weight": (width, 3, 14, 14), "cls_token": (1, 1, width), "pos_embed": (1, 5, width)}
    for block in range(depth):
        shapes |= {f"blocks.{block}.mlp.fc1.weight": (8, width), f"blocks.{block}.mlp.fc2.weight": (width, 8)}
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return Pretrained("made", tensors, config).stating("config.json", statistics=HALF)


def test_a_head_count_is_never_guessed_from_the_width():
    assert describe(timm_vit(384, 12, {"architecture": "vit_small_patch14_224"}))["heads"] == 6
    assert describe(timm_vit(1536, 40, {"architecture": "vit_giant_patch14_reg4_dinov2"}))["heads"] == 24
    narrowed = {"architecture": "vit_base_patch14_224", "model_args": {"embed_dim": 384}}
    for config in ({}, {"architecture": "vit_base_patch14_224"}, narrowed):
        with pytest.raises(UserError, match="heads=COUNT"):
            describe(timm_vit(384, 12, config))
    with pytest.raises(UserError, match="5 heads cannot share"):
        describe(timm_vit(384, 12, {"num_attention_heads": 5}))


def test_shards_are_joined_and_a_missing_one_is_named(tmp_path):
    tensors = write_shards(tmp_path)
    np.testing.assert_equal(load_pretrained(str(tmp_path)).tensors, tensors)
    (tmp_path / "part1.safetensors").unlink()
    with pytest.raises(UserError, match=r"shard part1\.safetensors"):
        load_pretrained(str(tmp_path))


@pytest.mark.parametrize("name", ["lab/model", "hf-hub:lab/model", f"hf_hub:lab/model@{COMMIT}"])
def test_a_cached_model_loads_offline_under_each_spelling(name, cached_model):
    write_vit(cached_model("lab/model"))
    assert spec_of(name)["statistics"] == tuple(PROCESSOR.values())


def test_a_cached_model_with_only_a_pytorch_file_loads_offline(cached_model):
    OUTPUTS["torch_file"].tofile(cached_model("lab/old") / "pytorch_model.bin")
    assert load_pretrained("lab/old").tensors["plain"].shape == (3, 4)
    with pytest.raises(UserError, match="could not be had"):
        load_pretrained("lab/absent")


def test_missing_shards_are_fetched_from_the_commit_of_their_index(cached_model, tmp_path_factory, monkeypatch):
    remote = tmp_path_factory.mktemp("remote")
    tensors = write_shards(remote)
    index = remote / "model.safetensors.index.json"
    index.rename(cached_model("lab/large") / index.name)

    def download(repository, file, revision):
        assert 1000 * constants.HF_HUB_ETAG_TIMEOUT < 2**31, "the wait for a connection would overflow"
        if (repository, revision) != ("lab/large", COMMIT) or not (remote / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        return remote / file

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    np.testing.assert_equal(load_pretrained("lab/large").tensors, tensors)


@pytest.mark.slow
def test_foundation_trains_over_seeded_weights_of_midnights_shape(cached_model, manifest, tmp_path_factory):
    """Every tensor has its real shape, but only the first of the 40 blocks is there."""
    sizes = {32: 1536, 88: 4096, 176: 8192, 8: 14, 122: 1370}
    tiny = CHECKPOINTS["midnight"]
    shapes = {name: [sizes.get(n, n) for n in shape] for name, shape in tiny["shapes"].items() if ".1." not in name}
    config = {"hidden_size": 1536, "num_attention_heads": 24, "num_hidden_layers": 1, "patch_size": 14}
    folder = cached_model("kaiko-ai/midnight")
    save_file(cases.seeded_tensors(shapes), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(tiny["config"] | config))
    brief = load_config("foundation", {"folds": 2, "branches.max_zoom": 0.5, "context.steps": 5})
    result = train(brief, manifest, tmp_path_factory.mktemp("run"))
    spec = json.loads((result.folder / "checkpoints/fine/backbone.json").read_text())
    assert (spec["heads"], spec["hidden"], spec["gated"], spec["statistics"]) == (24, 4096, True, [[0.5] * 3] * 2)
    assert result.metrics["static"]["accuracy"] > 0.5


def test_midnight_gets_the_statistics_of_its_card(cached_model):
    write_vit(cached_model("kaiko-ai/midnight"))
    assert spec_of("hf-hub:kaiko-ai/midnight")["statistics"] == HALF


@pytest.mark.parametrize("preset", ["mcua", "3enet_a", "bayesian_densenet169"])
def test_the_papers_raw_pixels_do_not_outlive_their_weights(preset, tmp_path):
    def first_branch(**changes):
        config = load_config(preset, {f"branches.{name}": value for name, value in changes.items()})
        return resolve(config, (448, 336)).branches[0]

    assert first_branch().stated_statistics == RAW_PIXELS
    assert first_branch(weights=f"hf-hub:{first_branch().weights}").stated_statistics == RAW_PIXELS
    swapped = first_branch(architecture="vit", weights=write_vit(tmp_path))
    assert describe_backbone(swapped, load_pretrained(swapped.weights))["statistics"] == tuple(PROCESSOR.values())
    assert first_branch(weights=tmp_path, input_statistics=HALF).stated_statistics == HALF
