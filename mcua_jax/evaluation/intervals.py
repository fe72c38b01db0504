"""95% intervals in which patients, and not images, are the independent units.

Each draw gives every patient a random weight, as the Bayesian bootstrap does. A few patients who happen to agree would
make that interval far too narrow. So the lower bound also admits one unseen patient who scores 0, and the upper bound
one who scores 1. That is Gaffke's bound for a mean, and with one image to a patient it is Clopper and Pearson's.
"""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse, special

Interval = list[float] | None
Draws = Float[np.ndarray, " draw"]
Amounts = Float[np.ndarray, " row"] | Bool[np.ndarray, " row"]
FEWEST_PATIENTS = 5
_DRAWS = 2000
_MOST_UNITS = 2000  # more patients than this are pooled at random, which keeps the units independent
_SCORE_BINS = 200


def one_hot(columns: Int[np.ndarray, " row"], values: np.ndarray | float = 1.0, width: int = 0) -> sparse.csr_array:
    """`[row, column]`, with each row's value in its own column."""
    rows = np.arange(len(columns))
    shape = len(rows), max(width, columns.max() + 1)
    return sparse.csr_array((np.broadcast_to(values, rows.shape).astype(float), (rows, columns)), shape)


class Resamples:
    """Draws of weights for rows, of which `patients` numbers each one's patient from 0.

    They depend only on the number of patients, so figures on the same patients are paired.
    Ten patients who are all classified correctly still leave room for an accuracy of 70%:

    >>> right = np.ones(10, bool)
    >>> [round(bound, 1) for bound in Resamples(np.arange(10)).share(right, right)]
    [0.7, 1.0]
    """

    def __init__(self, patients: Int[np.ndarray, " row"]) -> None:
        rng = np.random.default_rng(0)
        self.units = (rng.permutation(patients.max() + 1) % _MOST_UNITS)[patients]
        self._by_unit = one_hot(self.units).T.tocsr()
        self.weights = rng.standard_exponential((_DRAWS, self._by_unit.shape[0]))
        self._unseen_weight = rng.standard_exponential(_DRAWS)

    def sums(self, terms: np.ndarray | sparse.csr_array) -> Float[np.ndarray, "draw *term"]:
        """The weighted sum over the rows of `[row]` or `[row, term]`."""
        return self.weights @ (self._by_unit @ terms)

    def count(self, counted: Amounts) -> int:
        """How many patients have any of these rows."""
        return int(np.count_nonzero(self._by_unit @ counted))

    def unseen_share(self, counted: Amounts) -> Draws:
        """The share of the counted rows that one more patient has. That patient is as large as a random row's."""
        sizes = self._by_unit @ counted
        unseen = self._unseen_weight * (sizes @ sizes) / sizes.sum()
        return unseen / (unseen + self.weights @ sizes)

    def bounded(self, estimates: Draws, counted: Amounts) -> Interval:
        """For any figure from 0 to 1 over the counted rows."""
        return _widened(estimates, self.unseen_share(counted)) if self.count(counted) >= FEWEST_PATIENTS else None

    def area(self, estimates: Draws, counted: Amounts) -> Interval:
        """For the area under the risk-coverage curve. The worst unseen patient is wrong, and the surest of all."""
        if self.count(counted) < FEWEST_PATIENTS:
            return None
        unseen = self.unseen_share(counted)
        low, _ = _widened(estimates, unseen)
        _, high = _widened(estimates, unseen * (1 - np.log(unseen)))
        return [low, high]

    def share(self, part: Amounts, whole: Amounts) -> Interval:
        """For `sum(part) / sum(whole)`."""
        return self.bounded(self.sums(part) / self.sums(whole), whole) if whole.any() else None

    def balanced(self, estimates: Draws, by_class: Float[np.ndarray, "row class"]) -> Interval:
        """For a mean over the classes that occur. The unseen patient is of the class where one counts most."""
        if self.count(by_class.sum(axis=1)) < FEWEST_PATIENTS:
            return None
        shares = [self.unseen_share(counted) for counted in by_class.T if counted.any()]
        in_one_class = np.max(shares, axis=0) / len(shares)
        return _widened(estimates, np.maximum(in_one_class, self.unseen_share(by_class.sum(axis=1))))

    def auc(self, positive: Amounts, negative: Amounts, scores: Float[np.ndarray, " row"]) -> Interval:
        """For the area under the ROC curve. Scores of nearly the same rank count as tied."""
        if min(self.count(positive), self.count(negative)) < FEWEST_PATIENTS:
            return None
        levels = np.linspace(0, 1, _SCORE_BINS)
        edges = np.concatenate(
            [np.quantile(scores[side > 0], levels, method="nearest") for side in (positive, negative)]
        )
        bins = np.searchsorted(np.unique(edges), scores)
        positives, negatives = (self.sums(one_hot(bins, side)) for side in (positive, negative))
        outscored = negatives.cumsum(axis=1) - negatives / 2
        areas = (positives * outscored).sum(axis=1) / positives.sum(axis=1) / negatives.sum(axis=1)
        return _widened(areas, np.maximum(self.unseen_share(positive), self.unseen_share(negative)))

    def symmetric(self, value: float, estimates: Draws, counted: Amounts, unseen_effect: float = 0) -> Interval:
        """Student's interval, for a difference or a figure without bounds.

        `unseen_effect` is how far the figure could move if all patients were like one that has not been seen.
        """
        patients = self.count(counted)
        if patients < FEWEST_PATIENTS:
            return None
        variance = estimates.var() * (patients + 1) / (patients - 1)
        unseen = unseen_effect * self.unseen_share(counted).mean()
        margin = float(special.stdtrit(patients - 1, 0.975) * np.sqrt(variance + unseen**2))
        return [value - margin, value + margin]


def _widened(estimates: Draws, unseen_share: Draws) -> list[float]:
    with_worst = (1 - unseen_share) * estimates
    with_best = with_worst + unseen_share
    bounds = np.quantile(with_worst, 0.025), np.quantile(with_best, 0.975)
    return np.round(bounds, 12).tolist()
