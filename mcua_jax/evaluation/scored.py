"""A labelled set together with its logits: the input of every table and figure."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mcua_jax.data.folds import TEST
from mcua_jax.evaluation.judge import Judge, Rule, Verdicts, members_of
from mcua_jax.run import TEST_SIDE, Images, Logits, Provenance, Run
from mcua_jax.uncertainty.combiners import Members
from mcua_jax.uncertainty.gate import Thresholds, Votes


@dataclass(frozen=True)
class ScoredSet:
    """Either a run's held-out folds, or `new` images that every fold model has scored."""

    judge: Judge
    images: Images
    logits: Logits
    data: Provenance
    thumbnail: Callable[[int], bytes]
    new: bool
    _members: dict[str, list[Members]] = field(default_factory=dict)

    @classmethod
    def of_run(cls, run: Run) -> "ScoredSet":
        """The test side of a given split, or else the held-out folds."""
        judge, images = Judge(run), run.images()
        if len(rows := np.flatnonzero(images.folds == TEST)):
            return cls(
                judge, images[rows], run.logits(TEST_SIDE), run.data, lambda n: run.thumbnail(int(rows[n])), True
            )
        return cls(judge, judge.images, judge.logits, run.data, run.thumbnail, False)

    def votes(self, rule: Rule) -> tuple[Votes, Thresholds]:
        if self.new and rule.sampler not in self._members:
            self._members[rule.sampler] = members_of(self.logits, rule.sampler)
        return self.judge.votes(rule, self._members.get(rule.sampler))

    def verdicts(self, rule: Rule, threshold: float | None = None) -> Verdicts:
        votes, fitted = self.votes(rule)
        quality = self.judge.quality(self.images.measures if self.new else None)
        return Verdicts(votes, fitted if threshold is None else threshold, quality)
