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
        for name, cause in evaluation.failed_samplers.items():
            print(
                f"Warning: {cause}\nThe run has no {name}. Once it is mended, `mcua sample` adds it.", file=sys.stderr
            )
    elif options["fold"] is not None:
        print(f"Fold {options['fold']} is trained. When all are, the same command without --fold finishes the run.")
    return 0


def _sample(call: Invocation) -> int:
    name = call.options["sampler"]
    prefix = f"samplers.{name}."
    if others := [field for field in call.overrides if not field.startswith(prefix)]:
        raise UserError(f"--config.{others[0]} cannot change in a finished run. This takes --config.{prefix}SETTING.")
    settings = {field.removeprefix(prefix): value for field, value in call.overrides.items()}
    evaluation = mcua_jax.sample(settings=settings, **call.options)
    from mcua_jax.evaluation.wording import sampler_lines

    print("\n".join(sampler_lines(evaluation.metrics)))
    print(f"Report: {evaluation.report}\n`mcua compare` gives intervals and paired differences.")
    return 0


def _compare(call: Invocation) -> int:
    comparison = mcua_jax.compare(call.inputs, **call.options)
    print(f"{comparison}\n\nWrote {', '.join(file.name for file in comparison.files)} in {call.options['out']}")
    return 0


def _embed(call: Invocation) -> int:
    files = mcua_jax.embed(inputs=call.inputs, **call.options)
    print(f"Wrote {files[0]}" if len(files) == 1 else f"Wrote {len(files)} files in {call.options['out']}")
    return 0


def _cache(call: Invocation) -> int:
    from mcua_jax import store

    if call.options["clear"]:
        print(f"Freed {mcua_jax.clear_cache() / 1e6:,.1f} MB.")
    stages = mcua_jax.list_cache()
    for stage in stages:
        print(f"{stage.last_used:%Y-%m-%d %H:%M}  {stage.size / 1e6:>9,.1f} MB  {stage.description}")
    total = sum(stage.size for stage in stages)
    print(
        f"{store.store_folder()} holds {total / 1e9:.2f} GB, of at most {store.limit_bytes() / 1e9:g} (MCUA_CACHE_GB)."
    )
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
    if audit.sizes:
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


_SAMPLERS = "laplace, swag, sgld, sghmc, meanfield_vi, nuts, deep_ensemble, deterministic, mc_dropout"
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
            Flag("fold", "Train only this fold, numbered from 0, as one job of an array.", flags.DEFINE_integer),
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
            Flag("target_referral", "The share of images to refer, in place of the config's.", flags.DEFINE_float),
            Flag("compare", "Other runs on the same images, separated by commas.", flags.DEFINE_list, []),
            Flag("sampler", "Another of the run's samplers."),
            Flag("score", "std, entropy, mutual_information, top_probability, margin or your own."),
            Flag("combiner", "hard_gate, static_mean, weighted_mean, stacking or your own."),
            _LEAKS,
            _PLUGIN,
        ),
        runs_models=lambda options: options["data"] is not None,
    ),
    "sample": Command(
        "Add a sampler's draws and logits to a finished run, without training it again.",
        "mcua sample --workdir=runs/demo --sampler=sgld --config.samplers.sgld.temperature=0.5",
        _sample,
        (
            _RUN,
            Flag("sampler", f"{_SAMPLERS} or your own. --config.samplers.NAME.SETTING=VALUE tunes it.", required=True),
            Flag("data", "What the run was trained on. Needed only if the cache no longer has its features."),
            _PLUGIN,
        ),
    ),
    "compare": Command(
        "Tabulate runs, samplers, scores and combiners with paired intervals, as CSV, LaTeX and figures.",
        "mcua compare --out=tables --scores=std,entropy runs/first runs/second",
        _compare,
        (
            _FOLDER,
            Flag("samplers", "Samplers, separated by commas. Default: all that each run has.", flags.DEFINE_list, []),
            Flag("scores", "Scores, separated by commas. Default: each run's own.", flags.DEFINE_list, []),
            Flag("combiners", "Combiners, separated by commas. Default: each run's own.", flags.DEFINE_list, []),
            Flag("baseline", "The row that differences are taken from. Default: the first."),
            Flag("calibrated", "Apply cross-fitted temperature scaling before NLL, Brier and ECE.", flags.DEFINE_bool),
            Flag("data", "A labelled set that every run scores, in place of its own held-out images."),
            _LEAKS,
            _PLUGIN,
        ),
        "RUN ...",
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
    "embed": Command(
        "Write the patch features of images, and their coordinates, as HDF5.",
        "mcua embed --workdir=runs/first --out=features.h5 images/",
        _embed,
        (
            _RUN,
            Flag("out", "One .h5 file for all images, or a folder for one file each.", required=True),
            Flag("fold", "The fold whose backbone is used. Default: 0.", flags.DEFINE_integer, 0),
            Flag("branch", "The branch whose backbone is used. Default: the first."),
            _PLUGIN,
        ),
        "FILE_OR_FOLDER ...",
    ),
    "cache": Command(
        "List the fine-tuned backbones and features that are kept for later runs.",
        "mcua cache --clear",
        _cache,
        (Flag("clear", "Remove them all. No run folder needs them.", flags.DEFINE_bool),),
        runs_models=lambda options: False,
    ),
}
