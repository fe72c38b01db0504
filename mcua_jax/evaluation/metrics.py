"""Metrics as plain functions of arrays. Each gives fractions, and None where it is undefined."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mcua_jax.uncertainty.gate import Votes, referral_threshold

Labels = Int[np.ndarray, " image"]
Flags = Bool[np.ndarray, " image"]
Probabilities = Float[np.ndarray, "image class"]
CLASS_MEASURES = ("precision", "recall", "f1", "accuracy")
_CURVE_POINTS = 400


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def share(flags: Flags) -> float | None:
    return ratio(np.sum(flags), np.size(flags))


def mean_of(values: Sequence[float | None]) -> float | None:
    """Leaves out what is undefined."""
    defined = [value for value in values if value is not None]
    return ratio(sum(defined), len(defined))


def wa_acc(correct: Flags, answered: Flags) -> float | None:
    """Fold accuracies weighted by answered images (MCUa's Eq. 10), which is the accuracy on all answered images."""
    return share(correct[answered])


def abstain(answered: Flags) -> float | None:
    """The share of images that are not answered (MCUa's Eq. 11)."""
    return share(~answered)


def confusion(labels: Labels, predicted: Labels, classes: int) -> Int[np.ndarray, "true predicted"]:
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)


def balanced_accuracy(matrix: Int[np.ndarray, "true predicted"]) -> float | None:
    """The mean recall of the classes that occur."""
    return mean_of([measures["recall"] for measures in class_measures(matrix)])


def class_measures(matrix: Int[np.ndarray, "true predicted"]) -> list[dict[str, float | None]]:
    """Each class against the rest (MCUa's Eqs. 6 to 9). A class that occurs but is never predicted has precision 0."""
    return [
        {
            "precision": ratio(hits, predicted) if predicted or not true else 0.0,
            "recall": ratio(hits, true),
            "f1": ratio(2 * hits, true + predicted),
            "accuracy": ratio(matrix.sum() - true - predicted + 2 * hits, matrix.sum()),
        }
        for hits, true, predicted in zip(matrix.diagonal(), matrix.sum(1), matrix.sum(0), strict=True)
    ]


class Roc(NamedTuple):
    false_positive_rate: Float[np.ndarray, " point"]
    true_positive_rate: Float[np.ndarray, " point"]
    auc: float


def roc(positive: Flags, scores: Float[np.ndarray, " image"]) -> Roc | None:
    # Not scikit-learn's, whose import alone takes a quarter of `eval`'s time. A test holds the two equal.
    if positive.all() or not positive.any():
        return None
    _, rank = np.unique(-scores, return_inverse=True)
    false, true = (np.cumsum([0, *np.bincount(rank, flags)]) / flags.sum() for flags in (~positive, positive))
    return Roc(false, true, float(np.trapezoid(true, false)))


def negative_log_likelihood(probabilities: Probabilities, labels: Labels) -> float:
    return float(-np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-300)).mean())


def brier(probabilities: Probabilities, labels: Labels) -> float:
    """Summed over the classes, so from 0 to 2."""
    return float(np.square(probabilities - np.eye(probabilities.shape[1])[labels]).sum(1).mean())


def reliability(probabilities: Probabilities, labels: Labels, bins: int = 10) -> Float[np.ndarray, "bin 3"]:
    """Images, mean confidence and accuracy in each occupied bin, of equal width, of the top probability."""
    confidence = probabilities.max(1)
    index = np.minimum((confidence * bins).astype(int), bins - 1)
    count, *sums = (np.bincount(index, x) for x in (None, confidence, probabilities.argmax(1) == labels))
    return np.stack([count, *(total / np.maximum(count, 1) for total in sums)], 1)[count > 0]


def expected_calibration_error(probabilities: Probabilities, labels: Labels, bins: int = 10) -> float:
    count, confidence, accuracy = reliability(probabilities, labels, bins).T
    return float(count @ np.abs(confidence - accuracy) / len(labels))


class RiskCoverage(NamedTuple):
    """The error among answered images as the threshold rises."""

    coverage: Float[np.ndarray, " point"]
    risk: Float[np.ndarray, " point"]

    @property
    def aurc(self) -> float:
        """The mean risk over coverage."""
        return float(np.diff(self.coverage, prepend=0) @ self.risk)

    @property
    def augrc(self) -> float:
        """The area under the share of all images that are answered wrongly."""
        return float(np.trapezoid([0, *(self.coverage * self.risk)], [0, *self.coverage]))


def risk_coverage(votes: Votes, labels: Labels) -> RiskCoverage:
    """The voters are chosen anew at each threshold. Exact up to 400 images, and on 400 even steps beyond."""
    ranks = np.linspace(0, len(labels), _CURVE_POINTS + 1)[1:]
    thresholds = np.unique(np.sort(votes.uncertainty)[np.ceil(ranks - 1e-9).astype(int) - 1])
    points = []
    for threshold in np.nextafter(thresholds, np.inf):
        answered, classes = votes.answers(threshold)
        points.append((answered.mean(), np.mean(classes[answered] != labels[answered])))
    return RiskCoverage(*np.array(points).T)


def accuracy_at_coverage(votes: Votes, labels: Labels, coverage: float) -> float | None:
    """With the threshold set on these very images, so it compares gates and promises nothing."""
    answered, classes = votes.answers(referral_threshold(votes.uncertainty, 1 - coverage))
    return wa_acc(classes == labels, answered) if coverage else None


def hard_vote(patch_logits: Sequence[Float[np.ndarray, "image *vote class"]]) -> Labels:
    """EMS-Net's rule: each patch votes, the backbones' vote shares are averaged, and ties go to the highest class."""
    classes = patch_logits[0].shape[-1]
    shares = np.stack([np.eye(classes)[x.argmax(-1).reshape(len(x), -1)].mean(1) for x in patch_logits]).mean(0)
    return classes - 1 - np.round(shares, 9)[:, ::-1].argmax(1)


def resampled_interval(
    statistic: Callable[[Float[np.ndarray, " image"]], float | None], patients: Labels, repeats: int = 1000
) -> list[float] | None:
    """The 95% percentile interval when patients, numbered from 0, are drawn with replacement.

    `statistic` takes the number of times that each image was drawn.
    """
    rng, count = np.random.default_rng(0), patients.max() + 1
    values = (
        statistic(np.bincount(rng.integers(count, size=count), minlength=count)[patients]) for _ in range(repeats)
    )
    defined = [value for value in values if value is not None]
    if not defined or count < 2:
        return None
    # With no exception to resample, the interval would be a point. These are the exact binomial bounds.
    edge = float(0.025 ** (1 / count))
    if min(defined) == 1 or max(defined) == 0:
        return [edge, 1.0] if defined[0] else [0.0, 1 - edge]
    return np.quantile(defined, [0.025, 0.975]).tolist()
