"""Pictures in, predictions out: what `predict`, `explain` and `slide` share."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from mcua_jax.data import quality
from mcua_jax.data.bags import Bag
from mcua_jax.data.duplicates import sketch
from mcua_jax.data.images import Pixels
from mcua_jax.data.scan import Framing, framing, to_frames
from mcua_jax.data.tissue import tissue_shares
from mcua_jax.errors import UserError
from mcua_jax.evaluation.certificate import certified_threshold
from mcua_jax.evaluation.distances import FeatureDistances
from mcua_jax.evaluation.policy import Signs
from mcua_jax.evaluation.predictions import Prediction, predictions
from mcua_jax.evaluation.references import NO_REFERENCE, References
from mcua_jax.evaluation.rule import Rule, check_threshold
from mcua_jax.evaluation.scored import ScoredSet, distances_of_new, members_of
from mcua_jax.evaluation.stored_policy import StoredPolicy
from mcua_jax.pipelines.ensemble import Ensemble
from mcua_jax.progress import log, one_behind
from mcua_jax.run import Logits, Run
from mcua_jax.uncertainty.gate import Decisions


class Prepared(NamedTuple):
    """A picture after the work that needs no device, which reader threads do."""

    frames: dict[Framing, Pixels | Bag]
    measures: Float[np.ndarray, " measure"]
    tissue: float = 1.0


def require_images(run: Run, command: str) -> None:
    if run.config.reads_bags:
        raise UserError(f"`mcua {command}` needs a backbone, and {run.folder.name} was trained on feature files.")


class Classifier:
    """A run's deciding models and its gate. A given threshold comes first, then a certified one, then the fitted one.

    With `fold` it is that fold's model alone, with a policy that owes nothing to the images which it held out.
    """

    def __init__(self, run: Run, threshold: float | None = None, fold: int | None = None) -> None:
        check_threshold(threshold)
        self.run = run
        self.rule = Rule.of(run.config.gate)
        threshold = certified_threshold(run) if threshold is None else threshold
        if run.data.synthetic:
            log.warning("SYNTHETIC DATA: this model was trained on generated pictures, not on tissue.")
        self.references = References.open(run)
        if self.references is None:
            log.warning(NO_REFERENCE)
        self.stored = StoredPolicy.open(run)
        if fold is None:
            self.folds = run.config.deciding_models
            self.policy = self.stored.at(threshold)
        else:
            self.folds = [fold]
            self.policy = ScoredSet.held_out_of(run).policy(self.rule, threshold, without_fold=fold)
        self.ensemble = Ensemble.load(run, [self.rule.sampler], self.folds)
        self.distances = FeatureDistances(run)

    def prepare(self, picture: Image.Image) -> Prepared:
        (tissue,) = tissue_shares(sketch(picture)[None])
        return Prepared({**to_frames(picture, self.run.config.branches)}, quality.measure(picture), tissue)

    def prepare_bag(self, bag: Bag) -> Prepared:
        return Prepared({framing(self.run.config.branches[0]): bag}, quality.UNMEASURED)

    def _start(self, batch: Sequence[Prepared]) -> Callable[[], Logits]:
        frames = {key: np.array([item.frames[key] for item in batch]) for key in batch[0].frames}
        return self.ensemble.start(frames, means=True)

    def logits(self, batch: Sequence[Prepared]) -> Logits:
        return self._start(batch)()

    def decide(self, batch: Sequence[Prepared], logits: Logits) -> Decisions:
        models = members_of(logits, self.rule.sampler, distances_of_new(logits, self.distances, self.folds))
        signs = Signs(
            measures=np.stack([item.measures for item in batch]),
            tissue=np.array([item.tissue for item in batch]),
            distances=None if self.references is None else self.references.of_new(logits.features, self.folds),
        )
        return self.policy.decide(models, signs)

    def classify[T](self, items: Iterable[tuple[T, Prepared]]) -> Iterator[tuple[T, Prediction]]:
        """Streams named pictures through the models, a batch at a time."""

        def started() -> Iterator[tuple[Sequence[T], Sequence[Prepared], Callable[[], Logits]]]:
            stream = iter(items)
            while batch := list(itertools.islice(stream, self.ensemble.batch_size)):
                names, prepared = zip(*batch, strict=True)
                yield names, prepared, self._start(prepared)

        for names, prepared, wait in one_behind(started()):
            decisions = self.decide(prepared, wait())
            yield from zip(names, predictions(decisions, self.run.classes), strict=True)
