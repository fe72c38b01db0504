"""Hessian-vector products of the reference networks against finite differences of their gradients, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import seeded_network, seeded_variables

from mcua_jax.config import FEATURE_FILES, Branch, Context, Member
from mcua_jax.models import BACKBONES, CONTEXT_NETWORKS, FeatureSpec, vit_weights
from mcua_jax.models.backbone import build_backbone, describe_backbone
from mcua_jax.models.context import Features
from mcua_jax.models.graph import Variables

STEP = 1e-8  # so small that a ReLU hardly ever changes sides, and none does with these seeds
QUICK = ("tiny_cnn", "vit")
# These two only repeat the blocks of ResNet-50 and DenseNet-121 more often, and take minutes.
BUILT_IN = [name for name in BACKBONES if name not in (FEATURE_FILES, "resnet152", "densenet169")]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def assert_hessian_matches(logits_of, point):
    """`point` holds the parameters and the inputs, so the mixed derivatives are checked too."""
    rng = np.random.default_rng(1)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape) * np.abs(x).mean(), point)

    def loss(point):
        logits = logits_of(*point)
        assert logits.dtype == jnp.float64
        return jnp.log1p(jnp.square(logits)).mean()

    # One program gives both the gradient and the product. It runs three times, so it is not worth optimising.
    both = jax.jit(
        lambda point, direction: jax.jvp(jax.grad(loss), (point,), (direction,)),
        compiler_options={"xla_backend_optimization_level": 0},
    )

    def gradient(step):
        return flat(both(jax.tree.map(lambda x, v: x + step * v, point, direction), direction)[0])

    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    differences = (gradient(STEP) - gradient(-STEP)) / (2 * STEP)
    product = flat(both(point, direction)[1])
    assert np.linalg.norm(product - differences) < 1e-5 * np.linalg.norm(differences)


@pytest.mark.parametrize(
    ("name", "training"),
    [
        *(pytest.param(name, False, marks=() if name in QUICK else pytest.mark.slow) for name in BUILT_IN),
        ("tiny_cnn", True),
    ],
)
def test_a_backbones_hessian(name, training, monkeypatch):
    small_vit = {"width": 16, "depth": 2, "heads": 2, "hidden": 24, "cell": 8}
    monkeypatch.setattr(vit_weights, "DINOV2_SMALL", vit_weights.DINOV2_SMALL | small_vit)
    branch = Branch("b", name, "random", (Member("whole"),), patch=32, trained_blocks="all")
    graph = build_backbone(branch, describe_backbone(branch, None), 3)
    params, batch_stats = seeded_variables(graph, dtype=np.float64)

    def logits_of(params, patches):
        backbone = graph.bind(Variables(params, batch_stats))
        backbone.set_attributes(use_running_average=not training, raise_if_not_found=False)
        return backbone(patches)

    assert_hessian_matches(logits_of, (params, np.random.default_rng(2).random((1 + training, 32, 32, 3))))


@pytest.mark.parametrize("name", list(CONTEXT_NETWORKS))
def test_a_context_networks_hessian(name):
    members = Member("pairs", ((0, 1), (1, 2))), Member("ends", ((3, 0, 1),))
    graph = CONTEXT_NETWORKS[name].graphs(members, FeatureSpec(4, 10, 16, 3), Context(width=8, dropout=0.3))[0]
    params, batch_stats = seeded_network(graph, dtype=np.float64)
    features = Features(*(np.random.default_rng(size).normal(size=(3, 4, size)) for size in (10, 16, 3)))
    bags = {"mask": np.tri(3, 4, 1, bool), "windows": np.random.default_rng(0).integers(-1, 4, (3, 4, 9))}

    def logits_of(params, features):
        network = graph.bind(Variables(params, batch_stats))
        network.train()
        return network(features._replace(**bags), jax.random.key(0))

    assert_hessian_matches(logits_of, (params, features))
