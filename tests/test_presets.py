import json
import zlib
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import SHARED, needs_shared

from mcua_jax import UserError, load_config
from mcua_jax.config import resolve
from mcua_jax.models.backbone import build_backbone, describe_backbone
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import Draws, Features, sample_logits
from mcua_jax.models.planes import plane_shape
from mcua_jax.presets import from_dict, preset_names, to_dict

# Each member's parameter count in the authors' models, and a checksum of all the tuples.
PUBLISHED = {
    "mcua": (
        [
            2091333,
            2950917,
            3809925,
            3809925,
            4670085,
            5528517,
            2091909,
            2949765,
            3811077,
            4669509,
            5529093,
            8108997,
            1976645,
            2778885,
            3580549,
            3580549,
            4383365,
            5184453,
        ],
        307154367,
    ),
    "3enet_a": (
        [
            2092420,
            2091844,
            2093572,
            2952004,
            2952004,
            3811012,
            3811012,
            4670020,
            4670020,
            5530180,
            5529604,
            6389188,
            7249348,
            8109508,
            8969668,
            9829828,
            10689412,
        ],
        3173008944,
    ),
    "3enet_b": (
        [
            384644,
            384068,
            385796,
            390340,
            390340,
            395460,
            395460,
            400580,
            400580,
            406852,
            406276,
            411972,
            418244,
            424516,
            430788,
            437060,
            442756,
        ],
        3173008944,
    ),
}


def models(preset, **changes):
    config, classes = resolve(load_config(preset, changes), (448, 336)), 4 if preset == "mcua" else 3
    for branch in config.branches:
        yield BranchModel.of(config, branch, build_backbone(branch, describe_backbone(branch, None), classes))


@pytest.fixture(scope="module")
def paper_models():
    return {preset: list(models(preset)) for preset in PUBLISHED}


@pytest.mark.parametrize("preset", PUBLISHED)
def test_members_have_the_published_parameters_and_tuples(preset, paper_models):
    counts = [net.parameter_count() for model in paper_models[preset] for net in model.networks]
    tuples = [member.tuples for model in paper_models[preset] for member in model.branch.members]
    assert (counts, zlib.crc32(json.dumps(tuples).encode())) == PUBLISHED[preset]


@needs_shared
@pytest.mark.parametrize("preset", PUBLISHED)
def test_members_match_the_reference_list(preset, paper_models):
    reference = json.loads((SHARED / "spec/members.json").read_text())[preset]
    ours = [
        (m, member, net) for m in paper_models[preset] for member, net in zip(m.branch.members, m.networks, strict=True)
    ]
    for (model, member, net), (name, theirs) in zip(ours, reference.items(), strict=True):
        assert name.endswith(member.name) and [list(group) for group in member.tuples] == theirs["tuples"]
        assert (net.parameter_count(), net.module.head.dropout.rate) == (
            theirs["params"],
            np.float32(theirs["dropout"]),
        )
        assert list(plane_shape(model.backbone.module.map_size)) == theirs["plane_shape"]
        assert (model.branch.size, model.branch.context_stride) == (
            tuple(theirs["image_size"].values()),
            theirs["stride"],
        )


@pytest.mark.parametrize(
    ("preset", "branch", "total", "trained"),
    [
        ("mcua", 0, 26_480_836, 9_499_972),
        ("mcua", 2, 58_152_004, 14_972_932),
        ("3enet_a", 0, 26_478_627, 9_497_763),
        ("3enet_b", 0, 1_943_636, 1_943_636),
    ],
)
def test_backbones_train_the_published_part(preset, branch, total, trained, paper_models):
    backbone = paper_models[preset][branch].backbone
    _, trained_part = backbone.split(backbone.shapes, backbone.module.in_frozen_part)
    assert backbone.parameter_count() == total
    assert sum(leaf.size for leaf in jax.tree.leaves(trained_part.params)) == trained


def test_six_compact_members_cost_under_a_hundredth_of_one_of_the_papers(paper_models):
    def flops(model):
        net, backbone = model.networks[0], model.backbone.module
        features = Features(*(np.zeros((1, 6, size), "f") for size in (backbone.pooled_size, backbone.map_size, 4)))
        lowered = jax.jit(sample_logits, static_argnums=0).lower(net, net.shapes, Draws(), features)
        return lowered.cost_analysis()["flops"]

    assert 100 * flops(next(models("mcua", **{"context.network": "compact"}))) < flops(paper_models["mcua"][0])


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_survives_being_stored(preset):
    config = resolve(load_config(preset), (700, 460))
    assert config.name == preset and from_dict(json.loads(json.dumps(to_dict(config)))) == config


def test_small_images_keep_the_members_that_fit():
    branch, *_ = resolve(load_config("laptop"), (96, 96)).branches
    assert [member.tuples for member in branch.members] == [((0,),), ((0,),)]


@pytest.mark.parametrize(
    ("image_size", "frames"),
    [
        ((2048, 1536), [(448, 336), (224, 168), (299, 224)]),
        ((256, 256), [(224, 224), (112, 112), (224, 224)]),
        ((50, 50), [(112, 112), (56, 56), (112, 112)]),
        ((16, 8), [(112, 56)] * 3),
    ],
)
def test_the_scales_follow_the_images(image_size, frames):
    config = resolve(load_config("laptop"), image_size)
    assert [branch.size for branch in config.branches] == frames
    assert resolve(config, image_size) == config


def test_overrides_reach_lists_and_unset_fields():
    changes = {
        "branches.weights": "007",
        "branches.1.size": "300,224",
        "branches.0.trained_blocks": "all",
        "finetune.steps": "3",
        "finetune.learning_rate": "1e-3",
        "gate.samplers": "laplace,swag",
        "balance_classes": "true",
        "magnification": "100",
        "finetune.probe_penalty": "1,10",
    }
    config = load_config("mcua", changes)
    assert config.finetune.probe_penalty == (1, 10)
    assert [branch.weights for branch in config.branches] == ["007"] * 3
    assert [branch.size for branch in config.branches] == [(448, 336), (300, 224), (448, 336)]
    assert (config.finetune.steps, config.finetune.learning_rate, config.branches[0].trained_blocks) == (3, 1e-3, "all")
    assert (config.gate.samplers, config.balance_classes, config.magnification) == (("laplace", "swag"), True, "100")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fold", "3", "use: .*folds"),
        ("folds", "1", "config.folds cannot be 1"),
        ("branches.7.patch", "3", "use: 0, 1, 2"),
        ("context.dropout", "lots", "context.dropout cannot be 'lots'"),
    ],
)
def test_a_bad_override_is_named(name, value, message):
    with pytest.raises(UserError, match=message):
        load_config("mcua", {name: value})


def test_a_mistake_in_a_config_file_is_named(tmp_path):
    (tmp_path / "c.py").write_text("from mcua_jax.config import Config\nget_config = lambda: Config('x', ())")
    with pytest.raises(UserError, match=r"c\.py: Config.* cannot be \(\)"):
        load_config(tmp_path / "c.py")


def test_tuples_outside_the_grid_are_refused():
    config = load_config("mcua")
    with pytest.raises(UserError, match="1x3 grid"):
        resolve(replace(config, branches=(replace(config.branches[0], size=(448, 224)),)), (448, 336))
