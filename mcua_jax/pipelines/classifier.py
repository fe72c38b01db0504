"""Pictures in, predictions out: what `predict`, `explain` and `slide` share."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float
from PIL import Image

from mcua_jax.data import quality
from mcua_jax.data.images import Pixels
from mcua_jax.data.scan import Framing, to_frames
from mcua_jax.evaluation.predictions import Prediction, predictions
from mcua_jax.evaluation.rule import Rule, check_threshold
from mcua_jax.evaluation.scored import ScoredSet, members_of
from mcua_jax.pipelines.ensemble import Ensemble
from mcua_jax.progress import log, one_behind
from mcua_jax.run import Logits, Run, reading
from mcua_jax.uncertainty.gate import Decisions

T = TypeVar("T")


class Prepared(NamedTuple):
    """A picture after the work that needs no device, which reader threads do."""

    frames: dict[Framing, Pixels]
    measures: Float[np.ndarray, " measure"]


def calibration_file(run: Run) -> Path:
    return run.folder / "calibration.json"


def _certified_threshold(run: Run) -> float | None:
    file = calibration_file(run)
    if not file.exists():
        return None
    with reading(file):
        stored = json.loads(file.read_bytes())
        log.info(f"Using the threshold certified for an error of at most {stored['max_error']:.1%}.")
        return stored["threshold"]


class Classifier:
    """A run's fold models and its gate. A given threshold comes first, then a certified one, then the fitted one."""

    def __init__(self, run: Run, threshold: float | None = None) -> None:
        check_threshold(threshold)
        if threshold is None:
            threshold = _certified_threshold(run)
        if run.data.synthetic:
            log.warning("SYNTHETIC DATA: this model was trained on generated pictures, not on tissue.")
        rule = Rule.of(run.config.gate)
        held_out = ScoredSet.held_out_of(run)
        self.run = run
        self.sampler = rule.sampler
        self.ensemble = Ensemble.load(run, [rule.sampler])
        self.vote, fitted = held_out.fit_gate(rule)
        self.threshold = fitted if threshold is None else threshold
        self.limits = held_out.fit_limits()

    def prepare(self, picture: Image.Image) -> Prepared:
        return Prepared(to_frames(picture, self.run.config.branches), quality.measure(picture))

    def _start(self, batch: Sequence[Prepared]) -> Callable[[], Logits]:
        frames = {key: np.stack([item.frames[key] for item in batch]) for key in batch[0].frames}
        return self.ensemble.start(frames)

    def logits(self, batch: Sequence[Prepared]) -> Logits:
        return self._start(batch)()

    def decide(self, batch: Sequence[Prepared], logits: Logits) -> Decisions:
        votes = self.vote(members_of(logits, self.sampler))
        measures = np.stack([item.measures for item in batch])
        return votes.decide(self.threshold, self.limits.reasons(measures))

    def classify(self, items: Iterable[tuple[T, Prepared]]) -> Iterator[tuple[T, Prediction]]:
        """Streams named pictures through the models, a batch at a time."""

        def started() -> Iterator[tuple[Sequence[T], Sequence[Prepared], Callable[[], Logits]]]:
            stream = iter(items)
            while batch := list(itertools.islice(stream, self.ensemble.batch_size)):
                names, prepared = zip(*batch, strict=True)
                yield names, prepared, self._start(prepared)

        for names, prepared, wait in one_behind(started()):
            decisions = self.decide(prepared, wait())
            yield from zip(names, predictions(decisions, self.run.classes), strict=True)
