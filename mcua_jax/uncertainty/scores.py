"""Scores: how unsure a set of sampled predictions is. Lower is surer.

They work on float64 probabilities and never subtract from 1, so a logit lead of 40 still has an entropy.
"""

from typing import Protocol

import numpy as np
from jaxtyping import Float
from scipy import special

from mcua_jax.registry import Registry

Samples = Float[np.ndarray, "*batch sample class"]
Uncertainty = Float[np.ndarray, "*batch"]


class Score(Protocol):
    def __call__(self, probabilities: Samples, /) -> Uncertainty:
        """A finite number of at least 0 for each set of samples, whatever the order of samples or classes."""


SCORES: Registry[Score] = Registry("score")
NEED_SAMPLES = ("std", "mutual_information")  # these are 0 for a single pass


def to_probabilities(logits: Float[np.ndarray, "*batch class"]) -> Float[np.ndarray, "*batch class"]:
    """The softmax over the classes, in float64. In float32 it would round to 1 at a logit lead of 17.

    >>> top, _ = to_probabilities(np.array([20, 0], np.float32))
    >>> bool(top < 1)
    True
    """
    return special.softmax(np.asarray(logits, np.float64), axis=-1)


def _rivals(probabilities: Float[np.ndarray, "*batch class"]) -> Float[np.ndarray, "*batch rival"]:
    """Every probability but the largest, in rising order."""
    return np.sort(probabilities, axis=-1)[..., :-1]


def _entropy(probabilities: Float[np.ndarray, "*batch class"]) -> Uncertainty:
    rivals = _rivals(probabilities)
    rest = rivals.sum(axis=-1)
    log_top = np.log1p(-rest)
    return special.entr(rivals).sum(axis=-1) - (1 - rest) * log_top


@SCORES.register("std")
def standard_deviation(probabilities: Samples) -> Uncertainty:
    """MCUa's score is the population standard deviation of each class's probability, averaged over the classes.

    Like every score, it maps `[..., sample, class]` to `[...]`.

    >>> float(standard_deviation(np.array([[1.0, 0.0], [0.0, 1.0]])))
    0.5
    """
    return probabilities.std(axis=-2).mean(axis=-1)


@SCORES.register("entropy")
def entropy(probabilities: Samples) -> Uncertainty:
    """3E-Net's score is `-sum p ln p` in nats, where `p` is the mean over the samples of `[..., sample, class]`.

    >>> round(float(entropy(np.array([[0.5, 0.5]]))), 3)  # ln 2
    0.693
    """
    return _entropy(probabilities.mean(axis=-2))


@SCORES.register("mutual_information")
def mutual_information(probabilities: Samples) -> Uncertainty:
    """The entropy of the mean prediction less the mean entropy of the samples, over `[..., sample, class]`.

    It measures disagreement, so samples that are all unsure in the same way score 0.

    >>> agreeing, disagreeing = [[0.5, 0.5], [0.5, 0.5]], [[1.0, 0.0], [0.0, 1.0]]
    >>> mutual_information(np.array([agreeing, disagreeing])).round(3).tolist()
    [0.0, 0.693]
    """
    mean_entropy = _entropy(probabilities).mean(axis=-1)
    return np.maximum(entropy(probabilities) - mean_entropy, 0)


@SCORES.register("top_probability")
def top_probability(probabilities: Samples) -> Uncertainty:
    """`1 - max p`, where `p` is the mean over the samples of `[..., sample, class]`.

    >>> round(float(top_probability(np.array([[0.9, 0.1], [0.7, 0.3]]))), 3)
    0.2
    """
    rivals = _rivals(probabilities.mean(axis=-2))
    return rivals.sum(axis=-1)


@SCORES.register("margin")
def margin(probabilities: Samples) -> Uncertainty:
    """`1 - (p1 - p2)`, where `p1` and `p2` are the largest two in the mean over the samples of `[..., sample, class]`.

    >>> round(float(margin(np.array([[0.5, 0.4, 0.1]]))), 3)
    0.9
    """
    rivals = _rivals(probabilities.mean(axis=-2))
    runner_up = rivals[..., -1]
    return rivals.sum(axis=-1) + runner_up
