import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import seeded_network
from scipy import special, stats

from mcua_jax import UserError
from mcua_jax.bayes.laplace import fit_laplace
from mcua_jax.bayes.samplers import SAMPLERS, Trained, mc_dropout
from mcua_jax.bayes.swag import draw_swag, sgd_iterates
from mcua_jax.config import Context, Member
from mcua_jax.models import CONTEXT_NETWORKS, FeatureSpec, per_member
from mcua_jax.models.context import Draws, Features, sample_logits
from mcua_jax.models.graph import Graph, Variables
from mcua_jax.models.head import Head, Hidden, TrunkAndHead, member_dense
from mcua_jax.models.losses import FeatureBatch
from mcua_jax.training.checkpoints import by_name
from mcua_jax.training.checks import check_draws

KEY = jax.random.key(0)
MEMBERS = Member("pairs", ((0, 1), (1, 2))), Member("ends", ((3, 0, 1),))
FEATURES = Features(*(np.random.default_rng(size).normal(size=(5, 4, size)).astype("f") for size in (10, 64, 3)))
sample = jax.jit(sample_logits, static_argnums=0)


def build(architecture):
    architecture = CONTEXT_NETWORKS[architecture] if isinstance(architecture, str) else architecture
    return architecture.graphs(MEMBERS, FeatureSpec(4, 10, 64, 3), Context(width=8, dropout=0.5))[0]


def as_if_trained(graph):
    def batches(key=None):
        return itertools.repeat(FeatureBatch(FEATURES, np.arange(5) % 3, np.ones(5)), 1 if key is None else 10**6)

    variables, members = seeded_network(graph), range(graph.module.member_count)
    return Trained(graph, variables, members, Context(), 5, batches, lambda seed: seeded_network(graph, seed), tuple)


@pytest.fixture(scope="module", params=["planes", "compact"])
def trained_net(request):
    return as_if_trained(build(request.param))


BRIEFLY = {"sgld": {"steps": 2}, "sghmc": {"steps": 2}, "meanfield_vi": {"steps": 2}, "nuts": {"warm_up": 100}}


@pytest.mark.parametrize(
    ("name", "network"),
    [
        *((name, "compact") for name in SAMPLERS),
        *(pytest.param(name, "planes", marks=pytest.mark.slow) for name in SAMPLERS),
    ],
)
def test_every_sampler_conforms(name, network):
    trained_net = as_if_trained(build(network))
    graph, variables, settings = trained_net.graph, trained_net.variables, BRIEFLY.get(name, {})
    draws = SAMPLERS[name](trained_net, 4, KEY, **settings)
    check_draws(name, draws, graph)
    assert all(value.shape[1:] == by_name(variables)[key].shape for key, value in by_name(draws.variables).items())
    jax.tree.map(np.testing.assert_array_equal, draws, SAMPLERS[name](trained_net, 4, KEY, **settings))
    logits = np.asarray(sample(graph, variables, draws, FEATURES))
    assert logits.shape == (5, graph.module.member_count, 4 if by_name(draws) else 1, 3) and np.isfinite(logits).all()
    assert len(np.unique(logits[0, 0], axis=0)) == logits.shape[2]
    reversed_batch = sample(graph, variables, draws, jax.tree.map(lambda x: x[::-1], FEATURES))
    np.testing.assert_allclose(reversed_batch[::-1], logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"head.last.bias": np.zeros((4, 2, 3))}, r"must return Draws"),
        (
            Draws({"head": {"lats": {"bias": np.zeros((4, 2, 3))}}}),
            r"params\.head\.lats\.bias, which the network lacks",
        ),
        (Draws({"head": {"last": {"bias": np.zeros((2, 3))}}}), r"must be \[sample, 2, 3\]"),
        (Draws({"head": {"last": {"bias": np.full((4, 2, 3), np.nan)}}}), "not finite"),
        (Draws({"bias": np.zeros((4, 2, 1, 8))}, dropout_keys=np.zeros((5, 2, 2))), r"\[4, 5\] samples"),
    ],
)
def test_draws_that_do_not_fit_name_their_sampler(draws, message):
    with pytest.raises(UserError, match=f"sampler mine .*{message}"):
        check_draws("mine", draws, build("compact"))


def test_trunk_once_equals_fifty_whole_passes(trained_net):
    graph, variables = trained_net.graph, trained_net.variables
    draws = mc_dropout(trained_net, 50, KEY)

    @jax.jit
    def whole_pass(variables, keys):
        network = graph.bind(variables)
        return network.sample(FEATURES, jax.random.wrap_key_data(keys)), Variables.of(network)

    passes = [whole_pass(variables, keys) for keys in draws.dropout_keys]
    expected = np.stack([logits for logits, _ in passes], 2)
    np.testing.assert_allclose(sample(graph, variables, draws, FEATURES), expected, atol=1e-5 * np.abs(expected).max())
    jax.tree.map(np.testing.assert_array_equal, passes[-1][1], variables)


def test_fifty_passes_cost_little_more_than_one():
    trained = as_if_trained(build("planes"))
    programs = [sample.lower(trained.graph, trained.variables, mc_dropout(trained, n, KEY), FEATURES) for n in (1, 50)]
    one, fifty = (program.cost_analysis()["flops"] for program in programs)
    assert fifty < 1.2 * one


def test_masks_depend_on_the_seed_the_member_and_the_sample_alone():
    def keys(members, count, seed=0):
        trained = Trained(None, {}, members, *[None] * 5)
        return np.asarray(mc_dropout(trained, count, jax.random.key(seed)).dropout_keys)

    np.testing.assert_array_equal(keys([3, 4, 5], 9)[:2, 1], keys([4], 2)[:, 0])
    assert len(np.unique(np.concatenate([keys([3, 4], 9), keys([3, 4], 9, 1)]).reshape(-1, 2), axis=0)) == 36


class HoldsItsStream(nnx.Module):
    def __init__(self, member, spec, settings, rngs):
        self.norm = nnx.BatchNorm(spec.features, rngs=rngs)
        self.dropout = nnx.Dropout(settings.dropout, rngs=rngs)
        self.linear = nnx.Linear(spec.features, spec.classes, rngs=rngs)

    def __call__(self, features):
        return self.linear(self.dropout(self.norm(features.pooled))).mean(1)


class TakesRngs(HoldsItsStream):
    def __init__(self, member, spec, settings, rngs):
        super().__init__(member, spec, settings, rngs)
        self.dropout = nnx.Dropout(settings.dropout)

    def __call__(self, features, rngs):
        return self.linear(self.dropout(self.norm(features.pooled), rngs=rngs)).mean(1)


@pytest.mark.parametrize("module", [HoldsItsStream, TakesRngs])
def test_stock_dropout_differs_by_sample_and_never_by_batch(module):
    trained = as_if_trained(build(per_member(module)))
    graph, variables, draws = trained.graph, trained.variables, mc_dropout(trained, 4, KEY)
    logits = np.asarray(sample(graph, variables, draws, FEATURES))
    assert len(np.unique(logits[0, 0], axis=0)) == 4
    alone = sample(graph, variables, draws, jax.tree.map(lambda x: x[3:4], FEATURES))
    np.testing.assert_allclose(alone[0], logits[3], atol=1e-5)
    norm, linear = variables.params["network"]["norm"], variables.params["network"]["linear"]
    stats = variables.batch_stats["network"]["norm"]
    normalised = (FEATURES.pooled - stats["mean"]) / np.sqrt(stats["var"] + 1e-5) * norm["scale"] + norm["bias"]
    plain = (normalised @ linear["kernel"] + linear["bias"]).mean(1)
    np.testing.assert_allclose(sample(graph, variables, Draws(), FEATURES)[:, 0, 0], plain, atol=1e-5)


def test_an_untrained_compact_member_is_the_vote_of_its_patches():
    graph = build("compact")
    probabilities = special.softmax(sample(graph, Variables.of(graph.init(KEY)), Draws(), FEATURES)[:, :, 0], -1)
    patches = special.softmax(np.asarray(FEATURES.logits), -1)
    np.testing.assert_allclose(
        probabilities, np.stack([patches[:, :3].mean(1), patches[:, [0, 1, 3]].mean(1)], 1), 1e-5
    )


class Logistic(TrunkAndHead):
    """A last layer straight over the features."""

    member_count = 1

    def __init__(self, rngs):
        self.head = Head([member_dense(1, 1, 2, std=0.5, rngs=rngs)], dropout=0)

    def trunk(self, features):
        return Hidden(features.pooled, jnp.zeros((len(features.pooled), 1, 2)))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("laplace", {}),
        ("sgld", {"layers": "last"}),
        pytest.param("sgld", {"layers": "all"}, marks=pytest.mark.slow),
        ("sghmc", {"layers": "head"}),
        ("meanfield_vi", {"layers": "last"}),
        pytest.param("nuts", {}, marks=pytest.mark.slow),
    ],
)
def test_a_sampler_recovers_a_posterior_found_by_quadrature(name, settings):
    """Every image has two views, which must count as one. The labels are smoothed and weighted."""
    rng = np.random.default_rng(0)
    x = rng.normal(0.3, 1, 100)
    labels = (rng.random(100) < special.expit(x - 0.5)).astype(int)
    weights, targets = np.array([0.8, 1.3])[labels], 0.9 * labels + 0.05
    rows = FeatureBatch(Features(np.float32(x[:, None, None])), labels, weights)

    def batches(key=None):
        picks = [np.arange(100)] * 2 if key is None else (rng.integers(100, size=64) for _ in itertools.count())
        return (jax.tree.map(lambda array, picked=picked: array[picked], rows) for picked in picks)

    graph = Graph.of(Logistic)
    trained = Trained(graph, Variables.of(graph.init(KEY)), [0], Context(label_smoothing=0.1), 100, batches, None, None)
    last = SAMPLERS[name](trained, 400, KEY, prior_precision=10, **settings).params["head"]["last"]
    drawn = np.stack([np.diff(last["kernel"][:, 0, 0])[:, 0], np.diff(last["bias"][:, 0])[:, 0]], 1)

    grid = np.stack(np.meshgrid(np.linspace(-1, 2.5, 120), np.linspace(-2, 1.5, 120)), -1).reshape(-1, 2)
    leads = grid[:, :1] * x + grid[:, 1:]
    log_likelihood = (targets * special.log_expit(leads) + (1 - targets) * special.log_expit(-leads)) @ weights
    # Two classes depend only on the difference of their weights, whose prior variance is then 2 / 10.
    density = special.softmax(log_likelihood - 2.5 * np.square(grid).sum(1))
    covariance = np.cov(grid.T, aweights=density)
    # The best independent Gaussian gives each class's weight its conditional precision, with the whole prior's 10.
    variances = 2 / (np.diag(np.linalg.inv(covariance)) + 5) if name == "meanfield_vi" else np.diag(covariance)
    np.testing.assert_allclose(drawn.mean(0), density @ grid, atol=0.25 * np.sqrt(variances).min())
    np.testing.assert_allclose(drawn.std(0), np.sqrt(variances), rtol=0.13)


def test_laplace_takes_the_prior_with_the_largest_marginal_likelihood():
    """In linear regression that likelihood is exact."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 12))
    y = x @ rng.normal(0, 0.3, (12, 1)) + rng.normal(size=(60, 1))
    gaussian = fit_laplace(x, 1, lambda outputs: (np.square(outputs - y)[:, 0] / 2, outputs - y, np.ones((60, 1, 1))))
    precisions = np.geomspace(0.1, 1000, 200)
    evidence = [stats.multivariate_normal(cov=np.eye(60) + x @ x.T / p).logpdf(y[:, 0]) for p in precisions]
    assert gaussian.prior_precision == pytest.approx(precisions[np.argmax(evidence)], rel=0.06)
    covariance = np.linalg.inv(x.T @ x + gaussian.prior_precision * np.eye(12))
    np.testing.assert_allclose(gaussian.scale @ gaussian.scale.T, covariance, atol=1e-9)
    np.testing.assert_allclose(gaussian.mean, covariance @ x.T @ y, atol=1e-9)


def test_swag_recovers_the_posterior_of_a_gaussian_mean():
    """At the rate `2 * batch / n`, SGD wanders with the posterior's covariance, which is `1 / n` here."""
    rng = np.random.default_rng(0)
    data = rng.normal(size=(200, 3))
    data = (data - data.mean(0)) / data.std(0) + [1, -2, 3]
    loss = jax.tree_util.Partial(lambda params, batch, key: jnp.square(batch - params["mean"]).sum(1).mean() / 2)
    batches = iter(data[rng.integers(200, size=(40_000, 4))])
    iterates = sgd_iterates(loss, {"mean": jnp.array([1.0, -2, 3])}, batches, KEY, 8 / 200, 1000, 40)
    drawn = draw_swag(iterates, 5000, KEY)["mean"]
    np.testing.assert_allclose(drawn.mean(0), [1, -2, 3], atol=0.01)
    np.testing.assert_allclose(drawn.var(0), 1 / 200, rtol=0.15)
