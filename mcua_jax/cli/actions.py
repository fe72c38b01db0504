"""What each command does: it calls a public function, prints the result, and returns the exit status."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import mcua_jax
from mcua_jax.errors import UserError, first_few

if TYPE_CHECKING:
    from mcua_jax.evaluation.predictions import Prediction
    from mcua_jax.pipelines.evaluate import Evaluation


class Invocation(NamedTuple):
    options: dict[str, Any]
    inputs: list[Any]
    overrides: dict[str, str]


def train(call: Invocation) -> int:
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
        print(f"--fold={options['fold']} is trained. When all are, the same command without --fold finishes the run.")
    return 0


def sample(call: Invocation) -> int:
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


def compare(call: Invocation) -> int:
    comparison = mcua_jax.compare(call.inputs, **call.options)
    print(f"{comparison}\n\nWrote {', '.join(file.name for file in comparison.files)} in {call.options['out']}")
    return 0


def embed(call: Invocation) -> int:
    files = mcua_jax.embed(inputs=call.inputs, **call.options)
    print(f"Wrote {files[0]}" if len(files) == 1 else f"Wrote {len(files)} files in {call.options['out']}")
    return 0


def cache(call: Invocation) -> int:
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


def evaluate(call: Invocation) -> int:
    _print_evaluation(mcua_jax.evaluate(**call.options))
    return 0


def _print_evaluation(evaluation: "Evaluation") -> None:
    from mcua_jax.evaluation.wording import headline

    print("\n".join(headline(evaluation.metrics)))
    print(f"Report: {evaluation.report}")


def _tally(results: Iterable["Prediction"]) -> str:
    counts = Counter(result.prediction or f"referred ({result.referral.partition(':')[0]})" for result in results)
    return _listed(counts)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def predict(call: Invocation) -> int:
    results = mcua_jax.predict(inputs=call.inputs, **call.options)
    print(f"Images: {_tally(results.values())}.\nWrote {call.options['out']}")
    if results.diagnoses:
        from mcua_jax.pipelines.predict import diagnoses_file

        counts = Counter(one.diagnosis or f"referred ({one.referral})" for one in results.diagnoses.values())
        print(f"By {call.options['per']}: {_listed(counts)}.\nWrote {diagnoses_file(call.options['out'])}")
    unreadable = defaultdict(list)
    for path, result in results.items():
        if result.is_unreadable:
            unreadable[result.referral].append(path)
    for reason, paths in unreadable.items():
        print(f"Error: {first_few(paths)} {'is' if len(paths) == 1 else 'are'} {reason}.", file=sys.stderr)
    return 1 if unreadable else 0


def audit(call: Invocation) -> int:
    audit = mcua_jax.audit(**call.options)
    for name, count in audit.images.items():
        print(f"{name}: {count} images, {audit.patients[name]} known patients")
    print(f"Images with no patient: {audit.without_patient}")
    if audit.sizes:
        print("Sizes: " + ", ".join(f"{count} of {width}x{height}" for (width, height), count in audit.sizes.items()))
    findings = [*audit.warnings(shown=sys.maxsize), *(f"Leak: {leak}" for leak in audit.leaks)]
    print("\n".join(findings) or "No blank images, duplicates, conflicting labels or leaks.")
    return 1 if audit.leaks else 0


def calibrate(call: Invocation) -> int:
    from mcua_jax.evaluation.wording import certified_goal, percent

    result = mcua_jax.calibrate(**call.options)
    goal = f"{certified_goal(result.max_error, result.max_miss)} among answered images"
    goal += f", at {100 * result.confidence:g}% confidence"
    if result.threshold is None:
        remedy = f"about {result.more_patients} more patients needed"
        if result.more_patients is None:
            remedy = "these images exceed the bound at every threshold, so more patients would not help"
        print(f"Cannot certify: {remedy}.\nThe goal was {goal}, from {result.patients} patients.")
        print(_standing_certificate(call.options["workdir"]))
    else:
        value = f"threshold {result.threshold:.3g}" if result.threshold < 1e300 else "answering however uncertain"
        print(f"Certified {value} for {goal}. `predict` now uses it.")
        print(f"On these {result.patients} patients: error {result.error:.1%}, with {result.referred:.1%} referred.")
        for name, rate in result.miss_rates.items():
            print(f"Of the answered images with {name}, {percent(rate)} were missed.")
        print("The bound assumes independent patients, drawn as future ones will be, and weighs each patient equally.")
    return 0


def _standing_certificate(workdir: str) -> str:
    from mcua_jax.evaluation.certificate import goal_of, read_certificate
    from mcua_jax.run import Run

    earlier = read_certificate(Run.open(workdir))
    if earlier is None:
        return "The run has no certificate, so `predict` keeps its usual threshold."
    return f"The earlier certificate still stands: threshold {earlier['threshold']:.3g}, for {goal_of(earlier)}."


def explain(call: Invocation) -> int:
    for path, explanation in mcua_jax.explain(inputs=call.inputs, **call.options).items():
        print(f"Wrote {path}" + (f". {explanation.training_note}" if explanation.training_note else ""))
    return 0


def slide(call: Invocation) -> int:
    from mcua_jax.evaluation.diagnosis import MIXED

    if len(call.inputs) > 1:
        raise UserError("`mcua slide` takes one slide at a time.")
    result = mcua_jax.classify_slide(slide=call.inputs[0], **call.options)
    print(f"Fields with tissue: {_tally(result.fields.values())}.")
    found = result.diagnosis
    remedy = " --severity gives the worst finding." if found.referral == MIXED else ""
    print(f"Slide: {found.diagnosis or f'referred ({found.referral})'}.{remedy}")
    print("\n".join(f"Wrote {path}" for path in result.files))
    return 0
