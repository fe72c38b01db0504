"""A rule names one way to get from logits to decisions."""

from typing import NamedTuple

import numpy as np

from mcua_jax.config import Gate
from mcua_jax.errors import UserError
from mcua_jax.uncertainty.combiners import COMBINERS
from mcua_jax.uncertainty.scores import NEED_SAMPLES, SCORES

PATCH_VOTE = "patch vote"  # in place of a sampler: each branch's mean patch prediction is a member


class Rule(NamedTuple):
    sampler: str
    score: str
    combiner: str

    @classmethod
    def of(
        cls, gate: Gate, sampler: str | None = None, score: str | None = None, combiner: str | None = None
    ) -> "Rule":
        """The config's own rule, with any part replaced."""
        if sampler and sampler not in gate.samplers:
            raise UserError(
                f"This run drew no {sampler} samples. It has {', '.join(gate.samplers)}; `mcua sample` adds more."
            )
        rule = cls(sampler or gate.samplers[0], score or gate.score, combiner or gate.combiner)
        SCORES[rule.score], COMBINERS[rule.combiner]
        if rule.score in NEED_SAMPLES and (rule.sampler == "deterministic" or gate.samples == 1):
            flag = "--score" if sampler or score else "--config.gate.score"
            raise UserError(f"The score {rule.score} is 0 for a single pass. Set {flag}=entropy.")
        return rule


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold < np.inf:
        raise UserError(f"--threshold={threshold} must be a finite number of at least 0.")
