"""Each command's flags, the public function that it calls, and what it prints."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

import mcua_jax
from mcua_jax.errors import UserError

if TYPE_CHECKING:
    from mcua_jax.evaluation.predictions import Prediction
    from mcua_jax.pipelines.evaluate import Evaluation


class Flag(NamedTuple):
    name: str
    help: str
    define: Callable[..., Any] = flags.DEFINE_string
    default: Any = None
    required: bool = False


class Invocation(NamedTuple):
    options: dict[str, Any]
    inputs: list[str]
    overrides: dict[str, str]


class Command(NamedTuple):
    """`run` returns the exit status. `inputs` names the arguments that follow the flags, if there are any.

    `runs_models` says, from the flags, whether it will start JAX.
    """

    summary: str
    example: str
    run: Callable[[Invocation], int]
    flags: tuple[Flag, ...]
    inputs: str = ""
    runs_models: Callable[[dict[str, Any]], bool] = lambda options: True


def _train(call: Invocation) -> int:
    options = call.options
    if options.pop("multihost"):
        import jax

        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UserError(f"--multihost found no Slurm job, MPI job or TPU pod ({error})") from error
    from mcua_jax.pipelines.train import default_preset

    config = mcua_jax.load_config(options.pop("config") or default_preset(options["data"] is not None), call.overrides)
    if evaluation := mcua_jax.train(config, **options):
        _print_evaluation(evaluation)
    return 0


def _evaluate(call: Invocation) -> int:
    _print_evaluation(mcua_jax.evaluate(**call.options))
    return 0


def _print_evaluation(evaluation: "Evaluation") -> None:
    from mcua_jax.evaluation.wording import headline

    print("\n".join(headline(evaluation.metrics)))
    print(f"Report: {evaluation.report}")


def _tally(results: Iterable["Prediction"]) -> str:
    counts = Counter(result.prediction or f"referred ({result.referral.partition(':')[0]})" for result in results)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def _predict(call: Invocation) -> int:
    results = mcua_jax.predict(inputs=call.inputs, **call.options)
    print(f"Images: {_tally(results.values())}.\nWrote {call.options['out']}")
    unreadable = [f"{path} is {result.referral}." for path, result in results.items() if result.is_unreadable]
    for line in unreadable:
        print(f"Error: {line}", file=sys.stderr)
    return 1 if unreadable else 0


def _audit(call: Invocation) -> int:
    audit = mcua_jax.audit(**call.options)
    for name, count in audit.images.items():
        print(f"{name}: {count} images, {audit.patients[name]} known patients")
    print(f"Images with no patient: {audit.without_patient}")
    print("Sizes: " + ", ".join(f"{count} of {width}x{height}" for (width, height), count in audit.sizes.items()))
    findings = [*audit.warnings(shown=sys.maxsize), *(f"Leak: {leak}" for leak in audit.leaks)]
    print("\n".join(findings) or "No blank images, duplicates, conflicting labels or leaks.")
    return 1 if audit.leaks else 0


def _calibrate(call: Invocation) -> int:
    result = mcua_jax.calibrate(**call.options)
    goal = f"an error of at most {100 * result.max_error:g}% among answered images"
    goal += f", at {100 * result.confidence:g}% confidence"
    if result.threshold is None:
        remedy = f"about {result.more_patients} more patients needed"
        if result.more_patients is None:
            remedy = "the error on these images is too high at every threshold, so more patients would not help"
        print(f"Cannot certify: {remedy}.\nThe goal was {goal}, from {result.patients} patients. Nothing was changed.")
    else:
        value = f"threshold {result.threshold:.3g}" if result.threshold < 1e300 else "answering however uncertain"
        print(f"Certified {value} for {goal}. `predict` now uses it.")
        print(f"On these {result.patients} patients: error {result.error:.1%}, with {result.referred:.1%} referred.")
        print("The bound assumes independent patients, drawn as future ones will be, and weighs each patient equally.")
    return 0


def _explain(call: Invocation) -> int:
    for path in mcua_jax.explain(inputs=call.inputs, **call.options):
        print(f"Wrote {path}")
    return 0


def _slide(call: Invocation) -> int:
    if len(call.inputs) > 1:
        raise UserError("`mcua slide` takes one slide at a time.")
    result = mcua_jax.classify_slide(slide=call.inputs[0], **call.options)
    print(f"Fields with tissue: {_tally(result.fields.values())}.")
    print("\n".join(f"Wrote {path}" for path in result.files))
    return 0


_RUN = Flag("workdir", "The folder of a finished run.", required=True)
_DATA = Flag("data", "Class folders, a CSV manifest, bach, breakhis, grading or tfds:NAME.")
_FOLDER = Flag("out", "The folder to write to.", required=True)
_THRESHOLD = Flag("threshold", "Refer at this uncertainty, in place of the run's own.", flags.DEFINE_float)
_LEAKS = Flag("allow_leaks", "Score images or patients seen in training, and stamp every output.", flags.DEFINE_bool)
_PLUGIN = Flag("plugin", "A Python file that registers your own parts. May be repeated.", flags.DEFINE_multi_string)

COMMANDS = {
    "train": Command(
        "Train and evaluate on every fold. With no flags it runs the demo; run again, it resumes.",
        "mcua train --config=laptop --data=images --workdir=runs/first --config.folds=3",
        _train,
        (
            Flag("config", "A preset or a file. Default: best, or laptop on a CPU. --config.FIELD=VALUE sets a field."),
            _DATA,
            Flag("workdir", "The run folder. Default: runs/CONFIG-DATA."),
            _LEAKS,
            Flag("multihost", "Join the other hosts of a Slurm job or TPU pod.", flags.DEFINE_bool),
            _PLUGIN,
        ),
    ),
    "eval": Command(
        "Recompute a run's figures and report from its logits, or score another labelled set.",
        "mcua eval --workdir=runs/demo --score=entropy",
        _evaluate,
        (
            _RUN,
            _DATA,
            _THRESHOLD,
            Flag("compare", "Other runs on the same folds, separated by commas.", flags.DEFINE_list, []),
            Flag("sampler", "Another of the samplers that the run was trained with."),
            Flag("score", "std, entropy, mutual_information, top_probability, margin or your own."),
            Flag("combiner", "hard_gate, static_mean, weighted_mean, stacking or your own."),
            _LEAKS,
            _PLUGIN,
        ),
        runs_models=lambda options: options["data"] is not None,
    ),
    "predict": Command(
        "Classify or refer new images.",
        "mcua predict --workdir=runs/first --out=answers.csv new_images/",
        _predict,
        (_RUN, Flag("out", "The CSV file to write.", required=True), _THRESHOLD, _PLUGIN),
        "FILE_OR_FOLDER ...",
    ),
    "audit": Command(
        "Check a data set for blank images, duplicates, conflicting labels and leaks.",
        "mcua audit --data=manifest.csv",
        _audit,
        (_DATA._replace(required=True), Flag("magnification", "For BreakHis: 40, 100, 200, 400 or all.", default="40")),
        runs_models=lambda options: False,
    ),
    "calibrate": Command(
        "Certify a threshold that bounds the error among answered images, on patients that training never saw.",
        "mcua calibrate --workdir=runs/first --data=new_patients.csv --max_error=0.05",
        _calibrate,
        (
            _RUN,
            _DATA._replace(required=True),
            Flag("max_error", "The largest error allowed, as a fraction.", flags.DEFINE_float, 0.05),
            Flag("confidence", "The probability that the bound holds.", flags.DEFINE_float, 0.95),
            Flag("independent", "Images with no patient id are each from a different patient.", flags.DEFINE_bool),
            _PLUGIN,
        ),
    ),
    "explain": Command(
        "Draw where the evidence and the doubt lie in an image, and which members voted.",
        "mcua explain --workdir=runs/first --out=pictures image.tif",
        _explain,
        (_RUN, _FOLDER, _PLUGIN),
        "IMAGE ...",
    ),
    "slide": Command(
        "Classify a whole slide field by field, into heatmaps, a table and GeoJSON for QuPath.",
        "mcua slide --workdir=runs/first --out=maps --model_mpp=0.42 slide.svs",
        _slide,
        (
            _RUN,
            _FOLDER,
            Flag("model_mpp", "Microns per pixel of the training files, if the run lacks it.", flags.DEFINE_float),
            Flag("slide_mpp", "Microns per pixel of the slide, if it does not say.", flags.DEFINE_float),
            _THRESHOLD,
            _PLUGIN,
        ),
        "SLIDE",
    ),
}
