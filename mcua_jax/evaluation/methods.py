"""A paragraph on how the figures were made, for the methods section of a paper."""

from mcua_jax.config import Branch
from mcua_jax.evaluation import wording
from mcua_jax.evaluation.metrics import Metrics
from mcua_jax.run import Run


def methods_paragraph(run: Run, metrics: Metrics) -> str:
    config, gate, level = run.config, metrics["gate"], metrics["patient_level"]
    training = metrics["training_cohort"] or metrics["cohort"]
    sentences = [
        f"An ensemble of {len(config.member_names)} members was trained with mcua_jax {run.package_version} "
        f"(config {config.name}, seed {config.seed}) on {wording.cohort_phrase(training)}, "
        f"in the classes {', '.join(run.classes)}.",
        f"The members read {'; '.join(map(_branch_phrase, config.branches))}.",
    ]
    if metrics["training_cohort"] and config.final_model:
        sentences.append(
            f"One model, trained on all of these, was tested on {wording.cohort_phrase(metrics['cohort'])}. "
            f"Its threshold, temperature and limits came from {config.folds}-fold cross-validation."
        )
    elif metrics["training_cohort"]:
        sentences.append(
            f"Its {config.folds} fold models were tested on {wording.cohort_phrase(metrics['cohort'])}, "
            "and an image was answered only if a majority of them were sure of the same class."
        )
    else:
        sentences.append(f"It was cross-validated in {wording.split_sentence(metrics)}")
    checks = [] if config.reads_bags else ["failed a quality check", "showed too little tissue"]
    checks += ["lay far from the training images in feature space"] if metrics["familiarity"] else []
    sentences += [
        f"Predictions were sampled by {gate['sampler']}, and the threshold on their uncertainty was "
        f"{wording.threshold_sentence(metrics)}",
        f"An image was also referred if it {_either(checks)}." if checks else "",
        "Probabilities were calibrated by temperature scaling on other held-out images.",
        f"The diagnosis of a {level['per']} was {wording.POOLING[level['pooling']]}." if level else "",
        "The 95% intervals are from a Bayesian bootstrap over patients, widened by one unseen patient with the worst "
        "or the best result.",
        "An image with no known patient counted as a patient of its own."
        if metrics["cohort"]["without_patient"]
        else "",
    ]
    return " ".join(filter(None, [*wording.stamps(metrics), *sentences]))


def _either(phrases: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _branch_phrase(branch: Branch) -> str:
    if branch.reads_bags:
        return "precomputed patch features"
    state = "frozen" if branch.trained_blocks == 0 else "fine-tuned"
    width, height = branch.frame
    return (
        f"a {state} {branch.architecture} (weights: {branch.weights}) on {branch.patch}-pixel patches "
        f"of the image at {width}x{height}"
    )
