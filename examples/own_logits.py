"""The gates and metrics on logits from any framework. It needs no run folder and never imports JAX.

python examples/own_logits.py
"""

import numpy as np

from mcua_jax.evaluation import metrics
from mcua_jax.uncertainty.combiners import COMBINERS, Members
from mcua_jax.uncertainty.gate import cross_fit
from mcua_jax.uncertainty.scores import SCORES

# Stand-ins for your out-of-fold logits, [image, member, sample, class], as from `tensor.numpy()`.
rng = np.random.default_rng(0)
labels, folds = rng.integers(4, size=500), np.arange(500) % 5
logits = (2.5 * np.eye(4)[labels] + rng.normal(size=(500, 4)))[:, None, None] + rng.normal(size=(500, 6, 20, 4))

members = Members.from_logits(logits)
for score, combiner in (("std", "hard_gate"), ("margin", "stacking")):
    votes, thresholds = cross_fit(members, labels, folds, SCORES[score], COMBINERS[combiner], target_referral=0.1)
    decisions = votes.decide(thresholds)
    accuracy = metrics.wa_acc(decisions.classes == labels, decisions.answered)
    referred, aurc = metrics.abstain(decisions.answered), metrics.risk_coverage(votes, labels).aurc
    print(f"{score}, {combiner} [synthetic]: WA-ACC {accuracy:.1%} with {referred:.1%} referred, AURC {aurc:.3f}")
