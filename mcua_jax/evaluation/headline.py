"""The `static` and `selective` blocks of `metrics.json`."""

import numpy as np

from mcua_jax.evaluation import metrics as m
from mcua_jax.evaluation.breakdown import Outcomes
from mcua_jax.evaluation.intervals import Resamples
from mcua_jax.evaluation.metrics import Metrics
from mcua_jax.run import Images
from mcua_jax.uncertainty.gate import Decisions


def headline_blocks(images: Images, decisions: Decisions) -> Metrics:
    """`static` is every member on every image; `selective` is the gate on the images that it answers."""
    labels, static, answered = images.labels, decisions.votes.static, decisions.answered
    outcomes = Outcomes.of(images, decisions)
    right = outcomes.guesses == labels
    everything = np.ones(len(labels), bool)
    is_screened = decisions.quality != ""
    reasons, counts = np.unique(decisions.quality[is_screened], return_counts=True)
    return {
        "static": {
            **outcomes.share("accuracy", right, everything),
            **_class_tables(images, static, everything),
            **_class_intervals(labels, static, everything, outcomes.resamples),
        },
        "selective": {
            **outcomes.share("wa_acc", decisions.classes == labels, answered),
            "abstain": m.share(~answered & ~is_screened),
            "quality_referred": m.share(is_screened),
            "quality_reasons": dict(zip(map(str, reasons), counts.tolist(), strict=True)),
            **outcomes.share("referred", ~answered, everything),
            "referred_by_class": [m.abstain(answered[labels == label]) for label in range(static.shape[1])],
            "referred_accuracy": m.share(right[~answered]),
            "answered": int(answered.sum()),
            **_class_tables(images, decisions.probabilities, answered),
            **_class_intervals(labels, decisions.probabilities, answered, outcomes.resamples),
        },
    }


def _class_intervals(
    labels: m.Labels, probabilities: m.Probabilities, included: m.Flags, resamples: Resamples
) -> Metrics:
    right = probabilities.argmax(axis=1) == labels
    by_class = np.eye(probabilities.shape[1], dtype=bool)[labels] & included[:, None]
    present = by_class[:, by_class.any(axis=0)]
    recalls = resamples.sums(present & right[:, None]) / resamples.sums(present)
    return {
        "balanced_accuracy_interval": resamples.balanced(recalls.mean(axis=1), present) if included.any() else None,
        "recall_interval": [resamples.share(right & in_class, in_class) for in_class in by_class.T],
        "auc_interval": [
            resamples.auc(in_class, included & ~in_class, scores)
            for in_class, scores in zip(by_class.T, probabilities.T, strict=True)
        ],
    }


def _class_tables(images: Images, probabilities: m.Probabilities, included: m.Flags) -> Metrics:
    labels, folds, probabilities = images.labels[included], images.folds[included], probabilities[included]
    classes, predicted = probabilities.shape[1], probabilities.argmax(1)
    by_fold = []
    for fold in np.unique(folds):
        own = folds == fold
        rows = m.class_measures(m.confusion(labels[own], predicted[own], classes))
        overall = {name: m.mean_of([row[name] for row in rows]) for name in m.CLASS_MEASURES}
        by_fold.append([*rows, overall | {"accuracy": m.share(labels[own] == predicted[own])}])
    *per_class, total = (
        {name: _mean_and_deviation([rows[index][name] for rows in by_fold]) for name in m.CLASS_MEASURES}
        for index in range(classes + 1)
    )
    matrix = m.confusion(labels, predicted, classes)
    curves = [m.roc(labels == label, probabilities[:, label]) for label in range(classes)]
    return {
        "balanced_accuracy": m.balanced_accuracy(matrix),
        "per_class": per_class,
        "total": total,
        "confusion": matrix.tolist(),
        "recall": [measures["recall"] for measures in m.class_measures(matrix)],
        "auc": [curve and curve.auc for curve in curves],
    }


def _mean_and_deviation(values: list[float | None]) -> Metrics:
    defined = [value for value in values if value is not None]
    return {"mean": m.mean_of(values), "deviation": float(np.std(defined, ddof=1)) if len(defined) > 1 else None}
