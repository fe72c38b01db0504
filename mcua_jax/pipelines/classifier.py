"""Pictures in, predictions out: what `predict`, `explain` and `slide` share."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float
from PIL import Image

from mcua_jax.data import quality
from mcua_jax.data.images import Pixels
from mcua_jax.data.scan import Framing, to_frames
from mcua_jax.evaluation.judge import Judge, Rule, Verdicts, check_threshold
from mcua_jax.evaluation.predictions import Prediction, predictions
from mcua_jax.pipelines.ensemble import Ensemble
from mcua_jax.progress import log, one_behind
from mcua_jax.run import Logits, Run, reading

T = TypeVar("T")


class Prepared(NamedTuple):
    """A picture after the work that needs no device, which reader threads do."""

    frames: dict[Framing, Pixels]
    measures: Float[np.ndarray, " measure"]


def calibration_file(run: Run) -> Path:
    return run.folder / "calibration.json"


@dataclass(frozen=True)
class Classifier:
    """With a `threshold` of None it uses the one fitted on the held-out images."""

    run: Run
    ensemble: Ensemble
    judge: Judge
    rule: Rule
    threshold: float | None

    @classmethod
    def load(cls, run: Run, threshold: float | None = None) -> "Classifier":
        """A given threshold comes first, then a certified one."""
        check_threshold(threshold)
        if threshold is None and (file := calibration_file(run)).exists():
            with reading(file):
                stored = json.loads(file.read_bytes())
                threshold = stored["threshold"]
                log.info(f"Using the threshold certified for an error of at most {stored['max_error']:.1%}.")
        if run.data.synthetic:
            log.warning("SYNTHETIC DATA: this model was trained on generated pictures, not on tissue.")
        return cls(run, Ensemble.load(run), Judge(run), Rule.of(run.config.gate), threshold)

    def prepare(self, picture: Image.Image) -> Prepared:
        return Prepared(to_frames(picture, self.run.config.branches), quality.measure(picture))

    def _start(self, batch: Sequence[Prepared]) -> Callable[[], Logits]:
        frames = {key: np.stack([item.frames[key] for item in batch]) for key in batch[0].frames}
        return self.ensemble.start(frames, [self.rule.sampler])

    def logits(self, batch: Sequence[Prepared]) -> Logits:
        return self._start(batch)()

    def verdicts(self, batch: Sequence[Prepared], logits: Logits) -> Verdicts:
        measures = np.stack([item.measures for item in batch])
        return self.judge.verdicts(self.rule, logits, measures, self.threshold)

    def classify(self, items: Iterable[tuple[T, Prepared]]) -> Iterator[tuple[T, Prediction]]:
        """Streams labelled pictures through the models, a batch at a time."""

        def started() -> Iterator[tuple[Sequence[T], Sequence[Prepared], Callable[[], Logits]]]:
            stream = iter(items)
            while batch := list(itertools.islice(stream, self.ensemble.batch_size)):
                names, prepared = zip(*batch, strict=True)
                yield names, prepared, self._start(prepared)

        for names, prepared, wait in one_behind(started()):
            yield from zip(names, predictions(self.verdicts(prepared, wait()), self.run.classes), strict=True)
