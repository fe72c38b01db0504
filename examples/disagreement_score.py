"""A score and a combiner of your own. They join the report's comparison, with no training:

mcua eval --workdir=runs/demo --plugin=examples/disagreement_score.py --score=disagreement
"""

import numpy as np

from mcua_jax.uncertainty.combiners import COMBINERS, Ballot, Members, Record, as_one
from mcua_jax.uncertainty.scores import SCORES, Samples, Score, Uncertainty


@SCORES.register("disagreement")
def disagreement(probabilities: Samples) -> Uncertainty:
    """The chance that two labels drawn from the mean prediction differ."""
    mean = probabilities.mean(-2)
    return (mean * (1 - mean)).sum(-1)


@COMBINERS.register("by_accuracy")
def by_accuracy(members: Members, score: Score, record: Record) -> Ballot:
    """Weighs each member by how often it was right on the other folds."""
    right = record.means.argmax(-1) == record.labels[:, None]
    return as_one(members, score, 1 + np.sum(right, axis=0))
