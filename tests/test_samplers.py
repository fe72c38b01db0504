import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from mcua_jax.config import Context, Member
from mcua_jax.models.context import DROPOUT_KEYS, Features, build_networks, member_count, sample_logits
from mcua_jax.models.net import weights_of
from mcua_jax.uncertainty.posteriors import draw_laplace, draw_swag, sgd_iterates
from mcua_jax.uncertainty.samplers import SAMPLERS, Trained, mc_dropout

KEY = jax.random.key(0)
MEMBERS = Member("pairs", ((0, 1), (1, 2))), Member("ends", ((3, 0, 1),))
FEATURES = Features(*(jax.random.normal(jax.random.key(size), (5, 4, size)) for size in (10, 3, 64)))
sample = jax.jit(sample_logits, static_argnums=0)


def build(network):
    return build_networks(MEMBERS, Context(network=network, width=8, dropout=0.5), 4, 10, 64, 3)[0]


def as_if_trained(net):
    def weights(seed):
        rng, drawn = np.random.default_rng(seed), net.initialise(jax.random.key(seed))
        noise = {name: 0.1 * rng.normal(size=drawn[name].shape) for name in sorted(net.trainable)}
        return {name: jnp.asarray(value + noise.get(name, 0)) for name, value in drawn.items()}

    def hidden():
        return net.bind(weights(0)).trunk(FEATURES), jnp.arange(5) % 3

    return Trained(net, weights(0), range(member_count(net)), hidden, weights)


@pytest.fixture(scope="module", params=["planes", "compact"])
def trained_net(request):
    return as_if_trained(build(request.param))


@pytest.mark.parametrize("name", list(SAMPLERS))
def test_every_sampler_conforms(name, trained_net):
    net, weights = trained_net.net, trained_net.weights
    draws = SAMPLERS[name](trained_net, 4, KEY)
    assert all(key == DROPOUT_KEYS or value.shape[1:] == weights[key].shape for key, value in draws.items())
    jax.tree.map(np.testing.assert_array_equal, draws, SAMPLERS[name](trained_net, 4, KEY))
    logits = np.asarray(sample(net, weights, draws, FEATURES))
    assert logits.shape == (5, member_count(net), 4 if draws else 1, 3) and np.isfinite(logits).all()
    assert len(np.unique(logits[0, 0], axis=0)) == logits.shape[2]
    reversed_batch = sample(net, weights, draws, jax.tree.map(lambda x: x[::-1], FEATURES))
    np.testing.assert_allclose(reversed_batch[::-1], logits, rtol=1e-4, atol=1e-5)


def test_trunk_once_equals_fifty_whole_passes(trained_net):
    net, weights = trained_net.net, trained_net.weights
    draws = mc_dropout(trained_net, 50, KEY)

    @jax.jit
    def whole_pass(keys):
        network = net.bind(weights)
        hidden = network.trunk(FEATURES)
        return jax.vmap(lambda one: network.head(one, jax.random.wrap_key_data(keys)))(hidden), weights_of(network)

    passes = [whole_pass(keys) for keys in draws[DROPOUT_KEYS]]
    expected = np.stack([logits for logits, _ in passes], 2)
    np.testing.assert_allclose(sample(net, weights, draws, FEATURES), expected, atol=1e-5 * np.abs(expected).max())
    jax.tree.map(np.testing.assert_array_equal, passes[-1][1], weights)


def test_fifty_passes_cost_little_more_than_one():
    trained = as_if_trained(build("planes"))
    costs = [
        sample.lower(trained.net, trained.weights, mc_dropout(trained, count, KEY), FEATURES).cost_analysis()["flops"]
        for count in (1, 50)
    ]
    assert costs[1] < 1.2 * costs[0]


def test_masks_depend_on_the_seed_the_member_and_the_sample_alone():
    def keys(members, count, seed=0):
        return np.asarray(mc_dropout(Trained(None, {}, members, None, None), count, jax.random.key(seed))[DROPOUT_KEYS])

    np.testing.assert_array_equal(keys([3, 4, 5], 9)[:2, 1], keys([4], 2)[:, 0])
    assert len(np.unique(np.concatenate([keys([3, 4], 9), keys([3, 4], 9, 1)]).reshape(-1, 2), axis=0)) == 36


def test_an_untrained_compact_member_is_the_vote_of_its_patches():
    net = build("compact")
    probabilities = special.softmax(sample(net, net.initialise(KEY), {}, FEATURES)[:, :, 0], -1)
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
