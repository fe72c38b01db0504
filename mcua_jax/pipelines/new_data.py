"""Scoring a labelled set that a run was not trained on."""

from dataclasses import replace

import numpy as np

from mcua_jax.data.dataset import Dataset
from mcua_jax.data.duplicates import duplicate_pairs
from mcua_jax.data.folds import TEST
from mcua_jax.data.leaks import feature_leaks, find_leaks, refuse_leaks
from mcua_jax.data.scan import bag_width, holds_bags, note_other_shapes, read_sizes, scanned
from mcua_jax.data.sources import Source, open_source
from mcua_jax.errors import UserError
from mcua_jax.evaluation.distances import FeatureDistances
from mcua_jax.evaluation.references import References
from mcua_jax.evaluation.scored import ScoredSet, distances_of_new
from mcua_jax.pipelines.ensemble import Ensemble
from mcua_jax.progress import log, one_behind, progress
from mcua_jax.run import Images, Logits, Provenance, Run


def open_unseen(run: Run, data: Source) -> Dataset:
    """The set, or its test side if it has a split."""
    dataset = open_source(data, run.config.magnification)
    if (test := dataset.test_side).any():
        log.info(f"{dataset.name} has a split, so its {test.sum()} test images are scored.")
        dataset = replace(dataset, examples=tuple(dataset.examples[row] for row in np.flatnonzero(test)))
    dataset.labels(run.classes)
    if holds_bags(dataset.examples) != run.config.reads_bags:
        kind = "feature files" if run.config.reads_bags else "images"
        raise UserError(f"{run.folder.name} was trained on {kind}, so --data must list {kind} too.")
    return dataset


def score_unseen(run: Run, dataset: Dataset, allow_leaks: bool = False, remedy: str | None = None) -> ScoredSet:
    """Refuses training images and training patients, before any model runs."""
    held_out = ScoredSet.held_out_of(run)
    count = len(dataset.examples)
    note_other_shapes(read_sizes(dataset.examples), run.config.branches, run.image_size)
    with scanned(dataset.examples, run.config.branches) as scan:
        images = Images.of(dataset, run.classes, np.full(count, TEST), scan)
        both = held_out.images + images
        copies = duplicate_pairs(both.sketches, both.digests)
        leaks = find_leaks(both.paths.tolist(), both.patients.tolist(), copies, both.folds == TEST) + feature_leaks(
            dataset
        )
        refuse_leaks(leaks, allow_leaks, remedy)
        ensemble = Ensemble.load(run, run.config.gate.samplers)
        if run.config.reads_bags and (width := bag_width(dataset.examples)) != ensemble.bag_width:
            raise UserError(f"{dataset.name} has {width} features for each patch, and the run {ensemble.bag_width}.")
        batches = np.split(np.arange(count), range(ensemble.batch_size, count, ensemble.batch_size))
        frames = ({key: table.take(rows) for key, table in scan.frames.items()} for rows in batches)
        started = one_behind(ensemble.start(batch, votes=True, means=True) for batch in frames)
        parts = [wait() for wait in progress(started, "Scoring", len(batches))]
    provenance = Provenance(dataset.name, images.fingerprint(), "given", dataset.synthetic, leaks)
    logits = Logits.join(parts)
    distances = distances_of_new(logits, FeatureDistances(run, run.images()))
    references = References.open(run)
    far = None if references is None else references.of_new(logits.features, range(run.config.folds))
    thumbnail = scan.thumbnails.__getitem__
    return ScoredSet(run, images, logits, provenance, thumbnail, distances, held_out, far, dataset.columns)
