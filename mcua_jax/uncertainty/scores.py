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
    return special.softmax(np.asarray(logits, np.float64), -1)


def _entropy(probabilities: Float[np.ndarray, "*batch class"]) -> Uncertainty:
    rivals = np.sort(probabilities, -1)[..., :-1]
    rest = rivals.sum(-1)
    return special.entr(rivals).sum(-1) - (1 - rest) * np.log1p(-rest)


@SCORES.register("std")
def standard_deviation(probabilities: Samples) -> Uncertainty:
    """MCUa's: the population deviation of each class's probability, averaged over the classes.

    >>> float(standard_deviation(np.array([[1.0, 0.0], [0.0, 1.0]])))
    0.5
    """
    return probabilities.std(-2).mean(-1)


@SCORES.register("entropy")
def entropy(probabilities: Samples) -> Uncertainty:
    """3E-Net's: `-sum p ln p` of the mean prediction, in nats."""
    return _entropy(probabilities.mean(-2))


@SCORES.register("mutual_information")
def mutual_information(probabilities: Samples) -> Uncertainty:
    """The entropy of the mean prediction less the mean entropy of the samples."""
    return np.maximum(entropy(probabilities) - _entropy(probabilities).mean(-1), 0)


@SCORES.register("top_probability")
def top_probability(probabilities: Samples) -> Uncertainty:
    """1 less the mean prediction's largest probability."""
    return np.sort(probabilities.mean(-2), -1)[..., :-1].sum(-1)


@SCORES.register("margin")
def margin(probabilities: Samples) -> Uncertainty:
    """1 less the lead of the mean prediction's first class over its second."""
    rivals = np.sort(probabilities.mean(-2), -1)[..., :-1]
    return rivals.sum(-1) + rivals[..., -1]
