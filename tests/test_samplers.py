import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import seeded_network
from scipy import special

from mcua_jax import UserError
from mcua_jax.bayes.posteriors import draw_laplace, draw_swag, sgd_iterates
from mcua_jax.bayes.samplers import SAMPLERS, Trained, mc_dropout
from mcua_jax.config import Context, Member
from mcua_jax.models import CONTEXT_NETWORKS, FeatureSpec, per_member
from mcua_jax.models.context import Draws, Features, sample_logits
from mcua_jax.models.graph import Variables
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
    variables = seeded_network(graph)
    hidden = jax.jit(lambda variables: (graph.bind(variables).trunk(FEATURES), jnp.arange(5) % 3))
    members = range(graph.module.member_count)
    return Trained(graph, variables, members, lambda: hidden(variables), lambda seed: seeded_network(graph, seed))


@pytest.fixture(scope="module", params=["planes", "compact"])
def trained_net(request):
    return as_if_trained(build(request.param))


@pytest.mark.parametrize("name", list(SAMPLERS))
def test_every_sampler_conforms(name, trained_net):
    graph, variables = trained_net.graph, trained_net.variables
    draws = SAMPLERS[name](trained_net, 4, KEY)
    check_draws(name, draws, graph)
    assert all(value.shape[1:] == by_name(variables)[key].shape for key, value in by_name(draws.variables).items())
    jax.tree.map(np.testing.assert_array_equal, draws, SAMPLERS[name](trained_net, 4, KEY))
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
        return np.asarray(mc_dropout(Trained(None, {}, members, None, None), count, jax.random.key(seed)).dropout_keys)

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


def test_laplace_recovers_a_posterior_found_by_quadrature():
    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(1, 1, 500), np.ones(500)], 1)
    y = rng.random(500) < special.expit(x @ [1.0, -0.5])
    grid = np.stack(np.meshgrid(np.linspace(0.2, 2, 150), np.linspace(-1.5, 0.5, 150)), -1).reshape(-1, 2)
    # Two classes depend only on the difference of their weights, whose prior variance is then 2.
    log_density = special.log_expit((2 * y - 1) * (grid @ x.T)).sum(1) - (grid**2).sum(1) / 4
    density, mode = special.softmax(log_density), grid[log_density.argmax()]
    weights = np.stack([-mode / 2, mode / 2], 1)
    drawn = np.diff(draw_laplace(weights, x, x @ weights, 1.0, 20_000, KEY))[..., 0]
    np.testing.assert_allclose(drawn.mean(0), density @ grid, atol=0.025)
    np.testing.assert_allclose(np.cov(drawn.T), np.cov(grid.T, aweights=density), rtol=0.08)


def test_swag_recovers_the_posterior_of_a_gaussian_mean():
    """At the rate `2 * batch / n`, SGD wanders with the posterior's covariance, which is `1 / n` here."""
    data = np.random.default_rng(0).normal(size=(200, 3))
    data = (data - data.mean(0)) / data.std(0) + [1, -2, 3]

    def loss(weights, batch, key):
        return jnp.square(batch - weights["mean"]).sum(1).mean() / 2

    iterates = sgd_iterates(loss, {"mean": jnp.array([1.0, -2, 3])}, jnp.asarray(data), 8 / 200, 4, KEY, 1500, 40)
    drawn = draw_swag(iterates, 5000, KEY)["mean"]
    np.testing.assert_allclose(drawn.mean(0), [1, -2, 3], atol=0.01)
    np.testing.assert_allclose(drawn.var(0), 1 / 200, rtol=0.12)
