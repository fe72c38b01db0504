"""Each command's flags and help."""

from collections.abc import Callable
from typing import Any, NamedTuple

from absl import flags

from mcua_jax.cli import actions
from mcua_jax.cli.actions import Invocation


class Flag(NamedTuple):
    name: str
    help: str
    define: Callable[..., Any] = flags.DEFINE_string
    default: Any = None
    required: bool = False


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


_SAMPLERS = "laplace, swag, sgld, sghmc, meanfield_vi, nuts, deep_ensemble, deterministic, mc_dropout"
_RUN = Flag("workdir", "The folder of a finished run.", required=True)
_DATA = Flag("data", "Class folders, a manifest, bach, breakhis, grading or tfds:NAME.")
READING = (
    Flag("path_column", "The manifest's column of files, if it is not found by its heading."),
    Flag("patient_column", "Its column of patients, or none."),
    Flag("patient_pattern", r"A regular expression that finds the patient in a file's name, as ^(\d+)_ does."),
    Flag("label_column", "Its column of classes."),
    Flag("split_column", "Its column that says train or test, or none."),
    Flag("fold_column", "Its column of folds, or none."),
    Flag("layout", "What the levels of a folder are, as in class/patient or patient/class."),
)
_FOLDER = Flag("out", "The folder to write to.", required=True)
_THRESHOLD = Flag("threshold", "Refer at this uncertainty, in place of the run's own.", flags.DEFINE_float)
_LEAKS = Flag("allow_leaks", "Score images or patients seen in training, and stamp every output.", flags.DEFINE_bool)
_GROUP = Flag("group", "Classes taken together, as NAME:CLASS,CLASS. May be repeated.", flags.DEFINE_multi_string)
_SEVERITY = Flag("severity", "All classes, mildest first, to diagnose by the worst finding.", flags.DEFINE_list, [])
_PER = Flag("per", "The manifest's column whose images get one diagnosis.", default="patient")
_PLUGIN = Flag("plugin", "A Python file that registers your own parts. May be repeated.", flags.DEFINE_multi_string)

COMMANDS = {
    "train": Command(
        "Train and evaluate on every fold. With no flags it runs the demo; run again, it resumes.",
        "mcua train --config=laptop --data=images --workdir=runs/first --config.folds=3",
        actions.train,
        (
            Flag("config", "A preset or a file. Default: best, or laptop on a CPU. --config.FIELD=VALUE sets a field."),
            _DATA,
            *READING,
            Flag("workdir", "The run folder. Default: runs/CONFIG-DATA."),
            Flag(
                "fold",
                "Train only this fold, from 0, as one job of an array. A final model is last.",
                flags.DEFINE_integer,
            ),
            _LEAKS,
            Flag("multihost", "Join the other hosts of a Slurm job or TPU pod.", flags.DEFINE_bool),
            _PLUGIN,
        ),
    ),
    "eval": Command(
        "Recompute a run's figures and report from its logits, or score another labelled set.",
        "mcua eval --workdir=runs/demo --score=entropy",
        actions.evaluate,
        (
            _RUN,
            _DATA,
            *READING,
            Flag("out", "A folder for the results, in place of the run's. The run may then be read-only."),
            _THRESHOLD,
            Flag("target_referral", "The share of images to refer, in place of the config's.", flags.DEFINE_float),
            Flag("compare", "Other runs on the same images, separated by commas.", flags.DEFINE_list, []),
            Flag("sampler", "Another of the run's samplers."),
            Flag("score", "std, entropy, mutual_information, top_probability, margin or your own."),
            Flag("combiner", "hard_gate, static_mean, weighted_mean, earned_mean, stacking or your own."),
            _GROUP,
            _SEVERITY,
            _PER,
            Flag("by", "Columns to give results by. Default: those with up to 20 values.", flags.DEFINE_list, []),
            _LEAKS,
            _PLUGIN,
        ),
        runs_models=lambda options: options["data"] is not None,
    ),
    "sample": Command(
        "Add a sampler's draws and logits to a finished run, without training it again.",
        "mcua sample --workdir=runs/demo --sampler=sgld --config.samplers.sgld.temperature=0.5",
        actions.sample,
        (
            _RUN,
            Flag("sampler", f"{_SAMPLERS} or your own. --config.samplers.NAME.SETTING=VALUE tunes it.", required=True),
            Flag("data", "What the run was trained on. Needed only if the cache no longer has its features."),
            *READING,
            _PLUGIN,
        ),
    ),
    "compare": Command(
        "Tabulate runs, samplers, scores and combiners with paired intervals, as CSV, LaTeX and figures.",
        "mcua compare --out=tables --scores=std,entropy runs/first runs/second",
        actions.compare,
        (
            _FOLDER,
            Flag("samplers", "Samplers, separated by commas. Default: all that each run has.", flags.DEFINE_list, []),
            Flag("scores", "Scores, separated by commas. Default: each run's own.", flags.DEFINE_list, []),
            Flag("combiners", "Combiners, separated by commas. Default: each run's own.", flags.DEFINE_list, []),
            Flag("baseline", "The row that differences are taken from. Default: the first."),
            Flag("calibrated", "Apply cross-fitted temperature scaling before NLL, Brier and ECE.", flags.DEFINE_bool),
            Flag("data", "A labelled set that every run scores, in place of its own held-out images."),
            *READING,
            _LEAKS,
            _PLUGIN,
        ),
        "RUN ...",
        runs_models=lambda options: options["data"] is not None,
    ),
    "predict": Command(
        "Classify or refer new images, from files, folders or a manifest.",
        "mcua predict --workdir=runs/first --out=answers.csv new_images/",
        actions.predict,
        (
            _RUN,
            Flag("out", "The CSV file to write.", required=True),
            _THRESHOLD,
            _GROUP,
            _SEVERITY,
            _PER,
            *READING[:3],
            _PLUGIN,
        ),
        "FILE_OR_FOLDER ...",
    ),
    "audit": Command(
        "Check a data set for blank images, duplicates, conflicting labels and leaks.",
        "mcua audit --data=manifest.csv",
        actions.audit,
        (
            _DATA._replace(required=True),
            *READING,
            Flag("magnification", "For BreakHis: 40, 100, 200, 400 or all.", default="40"),
        ),
        runs_models=lambda options: False,
    ),
    "calibrate": Command(
        "Certify a threshold that bounds errors or missed cancers, on patients that training never saw.",
        "mcua calibrate --workdir=runs/first --data=new_patients.csv --max_error=0.05",
        actions.calibrate,
        (
            _RUN,
            _DATA._replace(required=True),
            *READING,
            Flag("max_error", "The largest error. Default: 0.05, unless --max_miss is given.", flags.DEFINE_float),
            Flag("max_miss", "The largest missed share of a --group's answered images.", flags.DEFINE_float),
            _GROUP,
            Flag("confidence", "The probability that the bound holds.", flags.DEFINE_float, 0.95),
            Flag("independent", "Images with no patient id are each from a different patient.", flags.DEFINE_bool),
            _PLUGIN,
        ),
    ),
    "explain": Command(
        "Draw where the evidence and the doubt lie in an image, and which members voted.",
        "mcua explain --workdir=runs/first --out=pictures image.tif",
        actions.explain,
        (_RUN, _FOLDER, _PLUGIN),
        "IMAGE ...",
    ),
    "slide": Command(
        "Classify a whole slide field by field, into heatmaps, a table and GeoJSON for QuPath.",
        "mcua slide --workdir=runs/first --out=maps --model_mpp=0.42 slide.svs",
        actions.slide,
        (
            _RUN,
            _FOLDER,
            Flag("model_mpp", "Microns per pixel of the training files, if the run lacks it.", flags.DEFINE_float),
            Flag("slide_mpp", "Microns per pixel of the slide, if it does not say.", flags.DEFINE_float),
            _THRESHOLD,
            _SEVERITY,
            _PLUGIN,
        ),
        "SLIDE",
    ),
    "embed": Command(
        "Write the patch features of images, and their coordinates, as HDF5.",
        "mcua embed --workdir=runs/first --out=features.h5 images/",
        actions.embed,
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
        actions.cache,
        (Flag("clear", "Remove them all. No run folder needs them.", flags.DEFINE_bool),),
        runs_models=lambda options: False,
    ),
}
