"""Scores: how unsure a set of sampled predictions is. Lower is surer.

Each is written once, for NumPy and JAX arrays alike, so it runs in float64 on saved logits and also under `jit` and
`grad`. None subtracts from 1, so a logit lead of 40 still has an entropy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float, Int

from mcua_jax.errors import Unscorable
from mcua_jax.registry import Registry

Samples = Float[np.ndarray, "*batch sample class"]
Uncertainty = Float[np.ndarray, "*batch"]
ImageFeatures = Float[np.ndarray, "image feature"]
Distance = Callable[[ImageFeatures], Float[np.ndarray, " image"]]


class Score(Protocol):
    def __call__(self, probabilities: Samples, /) -> Uncertainty:
        """A finite number of at least 0 for each set of samples, whatever the order of samples or classes."""


class MemberScore:
    """A score that reads more of a member than its probabilities. For several members, it is their weighted mean."""

    def __call__(self, probabilities: Samples, /) -> Uncertainty:
        raise Unscorable("This score reads more than probabilities. A combiner must call members.uncertainty(score).")


@dataclass(frozen=True)
class LogitScore(MemberScore):
    """Wraps a function from logits `[..., sample, class]` to `[...]`, such as an evidential head's vacuity."""

    of_logits: Callable[[Samples], Uncertainty]


@dataclass(frozen=True)
class FeatureScore(MemberScore):
    """Wraps `fit(features, labels)`, which sees one fold's training images and returns a function of other features.

    An image's features are the mean over its patches, from the backbone of the member's branch.
    """

    fit: Callable[[ImageFeatures, Int[np.ndarray, " image"]], Distance]


SCORES: Registry[Score] = Registry("score")
NEED_SAMPLES = ("std", "mutual_information")  # these are 0 for a single pass


def _namespace(array: Any) -> Any:
    """`jax.numpy` for a JAX array, without this module importing it, and else NumPy."""
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else np


def to_probabilities(logits: Float[np.ndarray, "*batch class"]) -> Float[np.ndarray, "*batch class"]:
    """The softmax over the classes, in the widest float at hand. In float32 it would round to 1 at a lead of 17.

    >>> top, _ = to_probabilities(np.array([20, 0], np.float32))
    >>> bool(top < 1)
    True
    """
    xp = _namespace(logits)
    logits = xp.asarray(logits, dtype=float)
    odds = xp.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def have_spread(logits: Float[np.ndarray, "*batch sample class"]) -> bool:
    """Whether the samples differ anywhere by more than rounding.

    >>> have_spread(np.array([[1.0, 0.0], [1.0, 0.0]])), have_spread(np.array([[1.0, 0.0], [1.1, 0.0]]))
    (False, True)
    """
    spread = np.ptp(logits, axis=-2)
    return bool((spread > 1e-6 * np.abs(logits[..., 0, :]).max()).any())


def _rivals(probabilities: Float[np.ndarray, "*batch class"]) -> Float[np.ndarray, "*batch rival"]:
    """Every probability but the largest, in rising order."""
    return _namespace(probabilities).sort(probabilities, axis=-1)[..., :-1]


def _entropy(probabilities: Float[np.ndarray, "*batch class"]) -> Uncertainty:
    xp = _namespace(probabilities)
    rivals = _rivals(probabilities)
    rest = rivals.sum(axis=-1)
    log_top = xp.log1p(-rest)
    log_rivals = xp.log(xp.where(rivals > 0, rivals, 1))
    return (rest - 1) * log_top - (rivals * log_rivals).sum(axis=-1)


@SCORES.register("std")
def standard_deviation(probabilities: Samples) -> Uncertainty:
    """MCUa's score is the population standard deviation of each class's probability, averaged over the classes.

    Like every score, it maps `[..., sample, class]` to `[...]`.

    >>> float(standard_deviation(np.array([[1.0, 0.0], [0.0, 1.0]])))
    0.5
    """
    xp = _namespace(probabilities)
    variance = probabilities.var(axis=-2)
    # The root has no gradient at 0.
    std = xp.sqrt(xp.where(variance > 0, variance, 1)) * (variance > 0)
    return std.mean(axis=-1)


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
    return _namespace(probabilities).maximum(entropy(probabilities) - mean_entropy, 0)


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
