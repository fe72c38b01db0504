"""The headline figures in plain words, for the terminal and the top of the report alike."""

from collections.abc import Sequence

from mcua_jax.evaluation.summary import Metrics


def percent(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None else f"{100 * value:.{digits}f}%"


def interval(bounds: Sequence[float] | None) -> str:
    return "" if bounds is None else f"95% interval {100 * bounds[0]:.1f} to {percent(bounds[1])}"


def stamps(metrics: Metrics) -> list[str]:
    """What must be read before any figure."""
    lines = [f"LEAKING SPLIT: these figures are too good. {' '.join(metrics['leaks'])}"] if metrics["leaks"] else []
    if metrics["synthetic"]:
        lines.append("SYNTHETIC DATA: these figures come from generated pictures and say nothing about real tissue.")
    return lines


def split_sentence(metrics: Metrics) -> str:
    folds, known = metrics["run"]["folds"], percent(metrics["known_patient_share"], 0)
    return {
        "patient": f"{folds} folds by patient: each image was scored by a model that never saw its patient.",
        "partial": f"{folds} folds, partly by patient: the patient is known for {known} of the images, and the others "
        "may share a patient with training images.",
        "image": f"{folds} image-wise folds: a patient's images can be on both sides, so expect less on new patients.",
        "given": f"A given test set, scored by all {folds} fold models. The patient is known for {known} of it.",
    }[metrics["split"]]


def threshold_sentence(metrics: Metrics) -> str:
    gate = metrics["gate"]
    low, high = (f"{pick(gate['thresholds']):.3g}" for pick in (min, max))
    value = f"{low} to {high}" if low != high else low if gate["thresholds"][0] < 1e300 else "none"
    target = percent(gate["target_referral"], 0)
    source = {
        "given": "as given on the command line",
        "other_folds": f"set for each fold to refer {target} of the other folds' held-out images",
        "held_out": f"set to refer {target} of the training side's held-out images",
    }[gate["threshold_source"]]
    return f"{value} ({gate['score']}, {gate['combiner']}), {source}."


def headline(metrics: Metrics) -> list[str]:
    static, selective = metrics["static"], metrics["selective"]

    def with_interval(block: Metrics, name: str) -> str:
        return percent(block[name]) + (f" ({interval(bounds)})" if (bounds := block[f"{name}_interval"]) else "")

    tag = " [synthetic]" if metrics["synthetic"] else ""
    return [
        *stamps(metrics),
        f"Split ({metrics['split']}): {split_sentence(metrics)}",
        f"Static accuracy on all {metrics['data']['images']} images: {with_interval(static, 'accuracy')}{tag}",
        f"Balanced accuracy: {with_interval(static, 'balanced_accuracy')}{tag}",
        f"WA-ACC on the {selective['answered']} answered: {with_interval(selective, 'wa_acc')}, with "
        f"{percent(selective['abstain'])} referred as uncertain (Abstain) and "
        f"{percent(selective['quality_referred'])} for image quality{tag}",
        f"Threshold: {threshold_sentence(metrics)}",
    ]


def sampler_lines(metrics: Metrics) -> list[str]:
    """Each sampler under the run's own score and combiner, or under entropy if it makes a single pass."""
    gate = metrics["gate"]
    rows = [row for row in metrics["rules"] if row["combiner"] == gate["combiner"]]
    rows = [row for row in rows if row["sampler"] != gate["sampler"] or row["score"] == gate["score"]]
    width = max(len(row["sampler"]) for row in rows)
    figures = [
        f"{row['sampler']:<{width}}  accuracy {percent(row['accuracy'])}, AURC {row['aurc']:.4f} by {row['score']}, "
        f"ECE {row['ece']:.3f}"
        for row in rows
    ]
    return [*stamps(metrics), f"Split ({metrics['split']}): {split_sentence(metrics)}", *figures]
