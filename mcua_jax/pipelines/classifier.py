"""Pictures in, predictions out: what `predict`, `explain` and `slide` share."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float
from PIL import Image

from mcua_jax.data import quality
from mcua_jax.data.bags import Bag
from mcua_jax.data.images import Pixels
from mcua_jax.data.scan import Framing, framing, to_frames
from mcua_jax.errors import UserError
from mcua_jax.evaluation.distances import FeatureDistances
from mcua_jax.evaluation.predictions import Prediction, predictions
from mcua_jax.evaluation.rule import Rule, check_threshold
from mcua_jax.evaluation.scored import ScoredSet, distances_of_new, members_of
from mcua_jax.pipelines.ensemble import Ensemble
from mcua_jax.plugins import gate_digests
from mcua_jax.progress import log, one_behind
from mcua_jax.run import Logits, Run, reading
from mcua_jax.uncertainty.gate import Decisions
from mcua_jax.uncertainty.scores import SCORES, FeatureScore

T = TypeVar("T")


class Prepared(NamedTuple):
    """A picture after the work that needs no device, which reader threads do."""

    frames: dict[Framing, Pixels | Bag]
    measures: Float[np.ndarray, " measure"]


def require_images(run: Run, command: str) -> None:
    if run.config.reads_bags:
        raise UserError(f"`mcua {command}` needs a backbone, and {run.folder.name} was trained on feature files.")


def _certified_threshold(run: Run) -> float | None:
    file = run.calibration_file
    if not file.exists():
        return None
    with reading(file):
        stored = json.loads(file.read_bytes())
        if stored.get("plugins", {}).items() - gate_digests(run.config).items():
            raise UserError(
                f"The plugin of the score or combiner has changed since {file}. Calibrate again, or delete it."
            )
        log.info(f"Using the threshold certified for an error of at most {stored['max_error']:.1%}.")
        return stored["threshold"]


class Classifier:
    """A run's fold models and its gate. A given threshold comes first, then a certified one, then the fitted one."""

    def __init__(self, run: Run, threshold: float | None = None) -> None:
        check_threshold(threshold)
        rule = Rule.of(run.config.gate)
        if threshold is None:
            threshold = _certified_threshold(run)
        if run.data.synthetic:
            log.warning("SYNTHETIC DATA: this model was trained on generated pictures, not on tissue.")
        held_out = ScoredSet.held_out_of(run)
        self.run = run
        self.sampler = rule.sampler
        self.ensemble = Ensemble.load(run, [rule.sampler])
        self.vote, fitted = held_out.fit_gate(rule)
        self.threshold = fitted if threshold is None else threshold
        self.limits = held_out.fit_limits()
        self.reads_features = isinstance(SCORES[rule.score], FeatureScore)
        self.distances = FeatureDistances(run, run.images() if self.reads_features else held_out.images)

    def prepare(self, picture: Image.Image) -> Prepared:
        return Prepared({**to_frames(picture, self.run.config.branches)}, quality.measure(picture))

    def prepare_bag(self, bag: Bag) -> Prepared:
        return Prepared({framing(self.run.config.branches[0]): bag}, quality.UNMEASURED)

    def _start(self, batch: Sequence[Prepared]) -> Callable[[], Logits]:
        frames = {key: np.array([item.frames[key] for item in batch]) for key in batch[0].frames}
        return self.ensemble.start(frames, means=self.reads_features)

    def logits(self, batch: Sequence[Prepared]) -> Logits:
        return self._start(batch)()

    def decide(self, batch: Sequence[Prepared], logits: Logits) -> Decisions:
        votes = self.vote(members_of(logits, self.sampler, distances_of_new(logits, self.distances)))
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
