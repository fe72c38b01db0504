"""Metrics as plain functions of arrays. Each gives fractions, and None where it is undefined."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mcua_jax.evaluation.intervals import Interval, Resamples
from mcua_jax.uncertainty.gate import Votes, referral_threshold

Metrics = dict[str, Any]
Labels = Int[np.ndarray, " image"]
Flags = Bool[np.ndarray, " image"]
Probabilities = Float[np.ndarray, "image class"]
CLASS_MEASURES = ("precision", "recall", "f1", "accuracy")
_CURVE_POINTS = 400


def ratio(part: float, whole: float) -> float | None:
    """`part / whole`, or None if `whole` is 0.

    >>> ratio(3, 4), ratio(0, 0)
    (0.75, None)
    """
    return float(part / whole) if whole else None


def share(flags: Flags) -> float | None:
    """The fraction of the flags that are set, or None if there are no flags.

    >>> share(np.array([True, True, True, False]))
    0.75
    """
    return ratio(np.sum(flags), np.size(flags))


def mean_of(values: Sequence[float | None]) -> float | None:
    """The mean leaves out what is undefined.

    >>> mean_of([1.0, None, 0.5]), mean_of([None])
    (0.75, None)
    """
    defined = [value for value in values if value is not None]
    return ratio(sum(defined), len(defined))


def wa_acc(correct: Flags, answered: Flags) -> float | None:
    """Fold accuracies weighted by answered images (MCUa's Eq. 10), which is the accuracy on all answered images.

    >>> wa_acc(correct=np.array([True, False, False]), answered=np.array([True, True, False]))
    0.5
    """
    return share(correct[answered])


def abstain(answered: Flags) -> float | None:
    """The share of images that are not answered (MCUa's Eq. 11).

    >>> abstain(np.array([True, True, True, False]))
    0.25
    """
    return share(~answered)


def confusion(labels: Labels, predicted: Labels, classes: int) -> Int[np.ndarray, "true predicted"]:
    """Counts the images, with a row for each true class and a column for each predicted class.

    >>> confusion(labels=np.array([0, 0, 1]), predicted=np.array([0, 1, 1]), classes=2).tolist()
    [[1, 1], [0, 1]]
    """
    cells = labels * classes + predicted
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def balanced_accuracy(matrix: Int[np.ndarray, "true predicted"]) -> float | None:
    """The mean recall of the classes that occur.

    Always predicting the common class is 90% accurate here, and no better than chance once balanced:

    >>> balanced_accuracy(np.array([[9, 0], [1, 0]]))
    0.5
    """
    return mean_of([measures["recall"] for measures in class_measures(matrix)])


def class_measures(matrix: Int[np.ndarray, "true predicted"]) -> list[dict[str, float | None]]:
    """Each class against the rest (MCUa's Eqs. 6 to 9). A class that occurs but is never predicted has precision 0.

    >>> class_measures(np.array([[9, 0], [1, 0]]))[1]
    {'precision': 0.0, 'recall': 0.0, 'f1': 0.0, 'accuracy': 0.9}
    """
    total = matrix.sum()
    return [
        {
            "precision": ratio(hits, predicted) if predicted or not true else 0.0,
            "recall": ratio(hits, true),
            "f1": ratio(2 * hits, true + predicted),
            "accuracy": ratio(total - true - predicted + 2 * hits, total),
        }
        for hits, true, predicted in zip(matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0), strict=True)
    ]


class Roc(NamedTuple):
    false_positive_rate: Float[np.ndarray, " point"]
    true_positive_rate: Float[np.ndarray, " point"]
    auc: float


def roc(positive: Flags, scores: Float[np.ndarray, " image"]) -> Roc | None:
    """The ROC curve has a point for each distinct score, after (0, 0). It is None unless both kinds of image occur.

    The area is the chance that a positive outscores a negative, as in three of these four pairs:

    >>> roc(np.array([False, False, True, True]), np.array([0.1, 0.6, 0.4, 0.8])).auc
    0.75
    """
    # Not scikit-learn's, whose import alone takes a quarter of `eval`'s time. A test holds the two equal.
    if positive.all() or not positive.any():
        return None
    _, rank = np.unique(-scores, return_inverse=True)

    def rate(flags: Flags) -> Float[np.ndarray, " point"]:
        counts = np.bincount(rank, weights=flags)
        return np.cumsum([0, *counts]) / flags.sum()

    false_positive_rate = rate(~positive)
    true_positive_rate = rate(positive)
    auc = float(np.trapezoid(true_positive_rate, false_positive_rate))
    return Roc(false_positive_rate, true_positive_rate, auc)


def log_losses(probabilities: Probabilities, labels: Labels) -> Float[np.ndarray, " image"]:
    """`-ln p[label]` in nats. A floor of 1e-300 keeps it finite.

    >>> log_losses(np.array([[0.5, 0.5]]), np.array([0])).round(3).tolist()
    [0.693]
    """
    likelihood = probabilities[np.arange(len(labels)), labels]
    return -np.log(np.maximum(likelihood, 1e-300))


def negative_log_likelihood(probabilities: Probabilities, labels: Labels) -> float:
    """The mean of `log_losses`, for `[image, class]` probabilities.

    >>> round(negative_log_likelihood(np.array([[0.5, 0.5]]), np.array([0])), 3)  # ln 2
    0.693
    """
    return float(log_losses(probabilities, labels).mean())


def squared_errors(probabilities: Probabilities, labels: Labels) -> Float[np.ndarray, " image"]:
    """`sum (p - one_hot(label))^2` over the classes.

    >>> squared_errors(np.array([[0.5, 0.5]]), np.array([0])).tolist()
    [0.5]
    """
    one_hot = np.eye(probabilities.shape[1])[labels]
    return np.square(probabilities - one_hot).sum(axis=1)


def brier(probabilities: Probabilities, labels: Labels) -> float:
    """`mean sum (p - one_hot(label))^2`. It is summed over the classes, so it runs from 0 to 2.

    >>> brier(np.array([[1.0, 0.0]]), np.array([1]))  # sure and wrong
    2.0
    """
    return float(squared_errors(probabilities, labels).mean())


def confidence_bins(probabilities: Probabilities, bins: int = 10) -> Int[np.ndarray, " image"]:
    """Which of the bins of equal width each image's top probability falls in.

    >>> confidence_bins(np.array([[0.75, 0.25], [0.0, 1.0]])).tolist()
    [7, 9]
    """
    return np.minimum((probabilities.max(axis=1) * bins).astype(int), bins - 1)


def reliability(probabilities: Probabilities, labels: Labels, bins: int = 10) -> Float[np.ndarray, "bin 3"]:
    """Images, mean confidence and accuracy in each occupied bin, of equal width, of the top probability.

    >>> reliability(np.array([[0.75, 0.25], [0.75, 0.25], [0.0, 1.0]]), np.array([0, 1, 1])).tolist()
    [[2.0, 0.75, 0.5], [1.0, 1.0, 1.0]]
    """
    confidence = probabilities.max(axis=1)
    correct = probabilities.argmax(axis=1) == labels
    bin_index = confidence_bins(probabilities, bins)
    count = np.bincount(bin_index)
    mean_confidence = np.bincount(bin_index, weights=confidence) / np.maximum(count, 1)
    accuracy = np.bincount(bin_index, weights=correct) / np.maximum(count, 1)
    table = np.stack([count, mean_confidence, accuracy], axis=1)
    return table[count > 0]


def expected_calibration_error(probabilities: Probabilities, labels: Labels, bins: int = 10) -> float:
    """The mean of `|confidence - accuracy|` over the bins of `reliability`, weighted by their images.

    >>> expected_calibration_error(np.array([[0.75, 0.25], [0.75, 0.25]]), np.array([0, 1]))  # 75% sure, 50% right
    0.25
    """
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
        generalised_risk = self.coverage * self.risk
        return float(np.trapezoid([0, *generalised_risk], [0, *self.coverage]))


def coverage_thresholds(uncertainty: Float[np.ndarray, " image"]) -> Float[np.ndarray, " point"]:
    """Rising thresholds that each answer one more image or, beyond 400 images, a 400th more.

    >>> coverage_thresholds(np.array([0.4, 0.1, 0.1])).round(6).tolist()
    [0.1, 0.4]
    """
    steps = np.linspace(0, len(uncertainty), _CURVE_POINTS + 1)[1:]
    ranks = np.ceil(steps - 1e-9).astype(int) - 1
    levels = np.unique(np.sort(uncertainty)[ranks])
    return np.nextafter(levels, np.inf)


def rising_answers(votes: Votes) -> Iterator[tuple[Flags, Labels]]:
    """Which images are answered, and with what class, at each of the `coverage_thresholds`.

    Images that the fold models dispute at every threshold come last, so that the coverage always ends at 1.

    >>> votes = Votes(np.array([[[[0.9, 0.1]], [[0.2, 0.8]]]]), np.ones((1, 2, 1)), np.zeros((1, 2, 1)))
    >>> [answered.tolist() for answered, _ in rising_answers(votes)]
    [[True]]
    """
    for threshold in coverage_thresholds(votes.uncertainty):
        answered, classes = votes.answers(threshold)
        if answered.any():
            yield answered, classes
    if not answered.all():
        yield np.ones_like(answered), np.where(answered, classes, votes.all_voting.argmax(axis=1))


def risk_coverage(votes: Votes, labels: Labels) -> RiskCoverage:
    """The voters are chosen anew at each threshold. Exact up to 400 images, and on 400 even steps beyond.

    The surer of these two images is right and the other is wrong:

    >>> from mcua_jax.uncertainty.combiners import Ballot, Members
    >>> members = Members(np.array([[[[0.9, 0.1]]], [[[0.6, 0.4]]]]))
    >>> votes = Votes.of([members], [Ballot(np.ones((2, 1)), np.array([[0.1], [0.4]]))])
    >>> [axis.tolist() for axis in risk_coverage(votes, labels=np.array([0, 1]))]
    [[0.5, 1.0], [0.0, 0.5]]
    """
    points = []
    for answered, classes in rising_answers(votes):
        wrong = classes[answered] != labels[answered]
        points.append((answered.mean(), wrong.mean()))
    coverage, risk = np.array(points).T
    return RiskCoverage(coverage, risk)


def accuracy_at_coverage(votes: Votes, labels: Labels, coverage: float) -> float | None:
    """The accuracy when the surest `coverage` of the images are answered.

    The threshold is set on these very images, so it compares gates and promises nothing.

    >>> from mcua_jax.uncertainty.combiners import Ballot, Members
    >>> members = Members(np.array([[[[0.9, 0.1]]], [[[0.6, 0.4]]]]))
    >>> votes = Votes.of([members], [Ballot(np.ones((2, 1)), np.array([[0.1], [0.4]]))])
    >>> [accuracy_at_coverage(votes, np.array([0, 1]), coverage) for coverage in (0.5, 1.0)]
    [1.0, 0.5]
    """
    threshold = referral_threshold(votes.uncertainty, 1 - coverage)
    answered, classes = votes.answers(threshold)
    return wa_acc(classes == labels, answered) if coverage else None


def hard_vote(patch_logits: Sequence[Float[np.ndarray, "image *vote class"]]) -> Labels:
    """EMS-Net's rule: each patch votes, the backbones' vote shares are averaged, and ties go to the highest class.

    There is one array of logits for each backbone. Two hesitant patches outvote a sure one:

    >>> hard_vote([np.array([[[0.1, 0.0], [0.1, 0.0], [0.0, 9.0]]])]).tolist()
    [0]
    """
    classes = patch_logits[0].shape[-1]
    backbone_shares = []
    for logits in patch_logits:
        patch_votes = logits.argmax(axis=-1).reshape(len(logits), -1)
        one_hot = np.eye(classes)[patch_votes]
        backbone_shares.append(one_hot.mean(axis=1))
    shares = np.stack(backbone_shares).mean(axis=0)
    # Rounding keeps floating-point error from breaking a tie, and `argmax` gives a tie to the first it meets.
    highest_first = np.round(shares, 9)[:, ::-1]
    return classes - 1 - highest_first.argmax(axis=1)


def resampled_interval(statistic: Callable[[Float[np.ndarray, " image"]], float], patients: Labels) -> Interval:
    """The 95% interval of your own figure from 0 to 1. `patients` are numbered from 0, and five are needed.

    `statistic` takes a weight for each image. Ten patients who are all classified correctly still leave room for an
    accuracy of 70%:

    >>> correct = np.ones(10, bool)
    >>> interval = resampled_interval(lambda weights: weights @ correct / weights.sum(), patients=np.arange(10))
    >>> [round(bound, 1) for bound in interval]
    [0.7, 1.0]
    """
    resamples = Resamples(patients)
    estimates = np.array([statistic(weights[resamples.units]) for weights in resamples.weights], float)
    return None if np.isnan(estimates).any() else resamples.bounded(estimates, np.ones(len(patients)))
