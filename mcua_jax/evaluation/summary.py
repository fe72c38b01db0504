"""Everything in `metrics.json`. docs/evaluation.md describes each key."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from mcua_jax.data.dataset import natural_order, number_patients
from mcua_jax.errors import Unscorable
from mcua_jax.evaluation import metrics as m
from mcua_jax.evaluation.rule import PATCH_VOTE, Rule
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.run import Images
from mcua_jax.uncertainty.combiners import COMBINERS
from mcua_jax.uncertainty.gate import UNCERTAIN, Decisions, Votes
from mcua_jax.uncertainty.scores import SCORES
from mcua_jax.uncertainty.temperature import apply_temperature

Metrics = dict[str, Any]
_DECADES = [float(f"{digit}e{power}") for power in (-3, -2) for digit in range(1, 10)]
MCUA_SWEEP = (*_DECADES, 0.1, 0.2, *(0.25 * n for n in range(1, 8)))
ENTROPY_SWEEP = (
    *(float(f"{digit}e{power}") for power in range(-8, -3) for digit in (1, 5, 9)),
    *_DECADES,
    *(0.1, 0.2, 0.25, 0.3, 0.4),
    *(0.25 * n for n in range(2, 9)),
)


def summarise(scored: ScoredSet, rule: Rule, decisions: Decisions, threshold_given: bool = False) -> Metrics:
    run, images, votes = scored.run, scored.images, decisions.votes
    labels = images.labels
    temperature = scored.temperature(rule, lambda votes: votes.static)
    fitted_on = "other_folds" if scored.held_out is None else "held_out"
    coverage = float(np.mean(votes.uncertainty < decisions.thresholds))
    return {
        "split": scored.data.split,
        "known_patient_share": m.share(images.patients != ""),
        "synthetic": scored.data.synthetic or run.data.synthetic,
        "leaks": scored.data.leaks,
        "data": {"name": scored.data.name, "fingerprint": scored.data.fingerprint, "images": len(labels)},
        "run": {"name": run.config.name, "folds": run.config.folds, "package_version": run.package_version},
        "classes": list(run.classes),
        "gate": rule._asdict()
        | {
            "target_referral": run.config.gate.target_referral,
            "threshold_source": "given" if threshold_given else fitted_on,
            "thresholds": _by_fold(decisions.thresholds, images),
        },
        **headline_blocks(images, decisions),
        "sweep": sweep(votes, labels, _sweep_thresholds(rule, votes)),
        "members": _member_rows(run.config.member_names, labels, decisions),
        "backbones": {name: m.share(m.hard_vote([x]) == labels) for name, x in scored.logits.patches.items()},
        "backbone_vote": m.share(m.hard_vote(list(scored.logits.patches.values())) == labels),
        "ablation": [
            {"step": step} | _rule_row(scored, step_rule, coverage) for step, step_rule in ablation_rules(rule).items()
        ],
        "rules": list(_compared_rules(scored, rule)),
        "calibration": {
            "temperatures": _by_fold(temperature, images),
            "before": _calibration(votes.static, labels),
            "after": _calibration(apply_temperature(votes.static, temperature), labels),
        },
        "patients": _patients(images, decisions),
    }


def _member_rows(names: list[str], labels: m.Labels, decisions: Decisions) -> list[Metrics]:
    classes = decisions.votes.means.mean(axis=1).argmax(axis=-1)
    weights = np.mean(decisions.votes.static_weights, axis=(0, 1))
    return [
        {
            "name": name,
            "accuracy": m.share(classes[:, n] == labels),
            "voting": m.share(decisions.voting[..., n]),
            "weight": float(weights[n] / weights.sum()),
        }
        for n, name in enumerate(names)
    ]


def ablation_rules(rule: Rule) -> dict[str, Rule]:
    """Each step adds one part. The first two refer by their top probability, the baseline for any gate."""
    baseline = Rule(rule.sampler, "top_probability", "static_mean")
    return {"patch vote": baseline._replace(sampler=PATCH_VOTE), "plus context": baseline, "plus gate": rule}


def headline_blocks(images: Images, decisions: Decisions) -> Metrics:
    """`static` is every member on every image; `selective` is the gate on the images that it answers."""
    labels, static, answered = images.labels, decisions.votes.static, decisions.answered
    classes = static.shape[1]
    patients = number_patients(images.patients)
    right = static.argmax(axis=1) == labels
    gated_right = (decisions.classes == labels) & answered

    def balanced(times: np.ndarray) -> float | None:
        hits, counts = (np.bincount(labels, weights, classes) for weights in (times * right, times))
        return m.mean_of([m.ratio(*pair) for pair in zip(hits, counts, strict=True)])

    reasons, counts = np.unique(decisions.quality[decisions.quality != ""], return_counts=True)
    return {
        "static": {
            "accuracy": m.share(right),
            "accuracy_interval": m.resampled_interval(lambda times: m.ratio(times @ right, times.sum()), patients),
            "balanced_accuracy_interval": m.resampled_interval(balanced, patients),
            **_class_tables(images, static, np.ones(len(labels), bool)),
        },
        "selective": {
            "wa_acc": m.wa_acc(gated_right, answered),
            "wa_acc_interval": m.resampled_interval(
                lambda times: m.ratio(times @ gated_right, times @ answered), patients
            ),
            "abstain": m.share(decisions.referrals == UNCERTAIN),
            "quality_referred": m.share(decisions.quality != ""),
            "quality_reasons": dict(zip(map(str, reasons), counts.tolist(), strict=True)),
            "referred": m.abstain(answered),
            "referred_interval": m.resampled_interval(lambda times: m.ratio(times @ ~answered, times.sum()), patients),
            "referred_by_class": [m.abstain(answered[labels == label]) for label in range(classes)],
            "referred_accuracy": m.share(right[~answered]),
            "answered": int(answered.sum()),
            **_class_tables(images, decisions.probabilities, answered),
        },
    }


def _sweep_thresholds(rule: Rule, votes: Votes) -> tuple[float, ...]:
    """The paper's own for its score. No list suits every other score, so those follow the images' uncertainty."""
    quantiles = np.quantile(votes.uncertainty, np.linspace(0.04, 1, 25))
    rounded = sorted({float(f"{value:.2g}") for value in (*quantiles, 1.1 * quantiles[-1])} - {0}) or [1.0]
    return {"std": MCUA_SWEEP, "entropy": ENTROPY_SWEEP}.get(rule.score, tuple(rounded))


def sweep(votes: Votes, labels: m.Labels, thresholds: tuple[float, ...]) -> list[Metrics]:
    """The papers' table by threshold. `referred_accuracy` is the static ensemble's on the images left out."""
    right = votes.static.argmax(axis=1) == labels
    rows = []
    for threshold in thresholds:
        answered, classes = votes.answers(threshold)
        rows.append(
            {
                "threshold": threshold,
                "answered": int(answered.sum()),
                "wa_acc": m.wa_acc(classes == labels, answered),
                "abstain": m.abstain(answered),
                "referred_accuracy": m.share(right[~answered]),
            }
        )
    return rows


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
        "auc": [curve and curve.auc for curve in curves],
    }


def _mean_and_deviation(values: list[float | None]) -> Metrics:
    defined = [value for value in values if value is not None]
    return {"mean": m.mean_of(values), "deviation": float(np.std(defined, ddof=1)) if len(defined) > 1 else None}


def _compared_rules(scored: ScoredSet, rule: Rule) -> Iterator[Metrics]:
    """Every score with every combiner, and every other sampler of the run under the chosen pair."""
    rules = [Rule(rule.sampler, score, combiner) for combiner in COMBINERS for score in SCORES]
    rules += [rule._replace(sampler=sampler) for sampler in scored.run.config.gate.samplers if sampler != rule.sampler]
    for other in dict.fromkeys(map(scored.usable, rules)):
        with suppress(Unscorable):
            yield _rule_row(scored, other)


def _rule_row(scored: ScoredSet, rule: Rule, coverage: float | None = None) -> Metrics:
    labels = scored.images.labels
    votes, thresholds = scored.votes(rule)
    curve = m.risk_coverage(votes, labels)
    decisions = votes.decide(thresholds)
    everyone = votes.decide(np.inf)
    row = rule._asdict() | {
        "accuracy": m.share(everyone.classes == labels),
        "balanced_accuracy": m.balanced_accuracy(m.confusion(labels, everyone.classes, votes.static.shape[1])),
        "wa_acc": m.wa_acc(decisions.classes == labels, decisions.answered),
        "abstain": m.abstain(decisions.answered),
        "accuracy_at_90": m.accuracy_at_coverage(votes, labels, 0.9),
        "aurc": curve.aurc,
        "augrc": curve.augrc,
        "ece": m.expected_calibration_error(everyone.probabilities, labels),
    }
    if coverage is not None:
        row |= {
            "equal_coverage": coverage,
            "accuracy_at_equal_coverage": m.accuracy_at_coverage(votes, labels, coverage),
        }
        row |= {"curve": {"coverage": curve.coverage.round(5).tolist(), "risk": curve.risk.round(5).tolist()}}
    return row


def _calibration(probabilities: m.Probabilities, labels: m.Labels) -> Metrics:
    return {
        "nll": m.negative_log_likelihood(probabilities, labels),
        "brier": m.brier(probabilities, labels),
        "ece": m.expected_calibration_error(probabilities, labels),
        "reliability": m.reliability(probabilities, labels).tolist(),
    }


def _by_fold(values: np.ndarray | float, images: Images) -> list[float]:
    """One value for each fold, or a single one for all."""
    return (
        values[np.unique(images.folds, return_index=True)[1]].tolist() if isinstance(values, np.ndarray) else [values]
    )


def _patients(images: Images, decisions: Decisions) -> list[Metrics]:
    numbers = number_patients(images.patients)
    columns = {
        "images": None,
        "static_correct": decisions.votes.static.argmax(1) == images.labels,
        "answered": decisions.answered,
        "answered_correct": decisions.answered & (decisions.classes == images.labels),
    }
    totals = {name: np.bincount(numbers, flags) for name, flags in columns.items()}
    names = images.patients[np.unique(numbers, return_index=True)[1]]
    rows = [
        {"patient": str(name)} | {key: int(x[n]) for key, x in totals.items()} for n, name in enumerate(names) if name
    ]
    return sorted(rows, key=lambda row: natural_order(str(row["patient"])))
