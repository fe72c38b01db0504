"""The tables of docs/results.md: one preset, unchanged, on several cohorts and seeds, beside a plain baseline.

    python benchmarks/cohorts.py --out=FOLDER [--config=laptop] [--samplers=laplace,sgld] [NAME=]SOURCE ...

A SOURCE is what `mcua train --data` takes. The runs stay in FOLDER, so a stopped call resumes, and the tables go to
FOLDER/PRESET.md. Each seed also cuts the folds anew. Further samplers are drawn for the first seed.
"""

import argparse
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import plain_baseline
from markdown_tables import table

import mcua_jax
from mcua_jax.cli.tuning import tune_process
from mcua_jax.config import Config
from mcua_jax.data.scan import holds_bags
from mcua_jax.data.sources import open_source
from mcua_jax.evaluation.comparison import Cohort, Entrant, Method, compare_entrants, outcome_of
from mcua_jax.evaluation.comparison_tables import TITLES, as_text
from mcua_jax.evaluation.headline import headline_blocks
from mcua_jax.evaluation.rule import PATCH_VOTE, Rule
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.evaluation.summary import ablation_rules
from mcua_jax.run import Logits, Run
from mcua_jax.uncertainty.combiners import COMBINERS
from mcua_jax.uncertainty.scores import SCORES

MEASURES = "balanced_accuracy", "aurc"


@dataclass(frozen=True)
class Trial:
    """One cohort's runs, and the baseline on the same folds, by seed."""

    name: str
    runs: list[ScoredSet]
    baselines: list[ScoredSet]

    @property
    def rule(self) -> Rule:
        return Rule.of(self.runs[0].run.config.gate)

    def entrant(self, name: str, rule: Rule, sets: Sequence[ScoredSet] = ()) -> Entrant:
        cohort = Cohort(self.runs[0])
        return Entrant(name, [], rule, [outcome_of(one, rule, cohort.patients_of(one)) for one in sets or self.runs])

    def compare(self, *entrants: Entrant) -> list[Method]:
        """Each with its paired differences from the first."""
        return compare_entrants(entrants, Cohort(self.runs[0]).patients)


def run_trial(name: str, source: str, config: Config, options: argparse.Namespace) -> Trial:
    examples = open_source(source, config.magnification).examples
    if holds_bags(examples):
        raise mcua_jax.UserError(f"{source} holds feature files, and the baseline needs images.")
    runs = []
    for seed in range(options.seeds):
        changes: dict[str, object] = {"seed": seed, "fold_seed": seed}
        if seed == 0:
            changes["gate.samplers"] = list(dict.fromkeys([*config.gate.samplers, *options.samplers]))
        folder = options.out / f"{config.name}-{name}-seed{seed}"
        mcua_jax.train(mcua_jax.load_config(config, changes), source, folder)
        runs.append(ScoredSet.of_run(Run.open(folder)))
    # `train` has refused the folder if its images have changed, so these features are still theirs.
    file = runs[0].run.folder / "plain_baseline.npy"
    if not file.exists():
        sources = [example.source for example in examples]
        np.save(file, plain_baseline.whole_image_features(sources, runs[0].run.image_size))
    return Trial(name, runs, [plain_baseline.score_plainly(scored, np.load(file)) for scored in runs])


def value(method: Method, measure: str) -> str:
    return as_text(measure, method.measures[measure])[0]


def with_interval(method: Method, measure: str) -> str:
    return " ".join(as_text(measure, method.measures[measure]))


def gain(method: Method, measure: str) -> str:
    return " ".join(as_text(measure, method.differences[measure], signed=True)) if method.differences else ""


def headline(trials: Sequence[Trial]) -> str:
    rows = []
    for trial in trials:
        baseline = trial.entrant("baseline", plain_baseline.RULE, trial.baselines)
        plain, ours = trial.compare(baseline, trial.entrant("ours", trial.rule))
        blocks = [headline_blocks(scored.images, scored.decide(trial.rule)) for scored in trial.runs]
        by_seed = ", ".join(f"{100 * block['static']['balanced_accuracy']:.1f}" for block in blocks)
        selective = [np.mean([block["selective"][key] for block in blocks]) for key in ("wa_acc", "referred")]
        balanced = with_interval(ours, MEASURES[0]), by_seed, value(plain, MEASURES[0]), gain(ours, MEASURES[0])
        areas = value(ours, "aurc"), value(plain, "aurc")
        rows.append([trial.name, *balanced, *areas, *(f"{100 * share:.1f}" for share in selective)])
    header = "Cohort", TITLES[MEASURES[0]], "By seed", "Baseline", "Gain", "AURC", "Baseline", "WA-ACC", "Referred"
    return table("Beside the baseline", header, rows)


def one_branch(scored: ScoredSet, branch: str) -> ScoredSet:
    held_out = scored.held_out and one_branch(scored.held_out, branch)
    return replace(scored, logits=Logits({}, {branch: scored.logits.patches[branch]}), held_out=held_out)


def ablation(trials: Sequence[Trial]) -> str:
    """The single member is the branch's patch head that did best in hindsight, which favours it."""
    rows = []
    for trial in trials:
        rules = ablation_rules(trial.rule)
        singles = [
            trial.entrant(f"best single member ({name})", rules[PATCH_VOTE], [one_branch(x, name) for x in trial.runs])
            for name in trial.runs[0].logits.patches
        ]
        best = np.argmax([method.measures[MEASURES[0]].value for method in trial.compare(*singles)])
        names = "plus scales and backbones", "plus context", "plus gate"
        steps = [singles[best], *map(trial.entrant, names, rules.values())]
        methods = [*trial.compare(steps[0]), *(trial.compare(*pair)[1] for pair in itertools.pairwise(steps))]
        for method in methods:
            cells = [cell(method, measure) for measure in MEASURES for cell in (value, gain)]
            rows.append([trial.name if method is methods[0] else "", method.name, *cells])
    return table("What each part adds", ("Cohort", "Step", TITLES[MEASURES[0]], "Change", "AURC", "Change"), rows)


def gates(trials: Sequence[Trial]) -> str:
    """Test sides are left out where there are other cohorts, so that choosing by this table does not spend them."""
    trials = [trial for trial in trials if trial.runs[0].held_out is None] or trials

    def mean_aurc(score: str, combiner: str) -> str:
        areas = []
        for trial in trials:
            rule = trial.runs[0].usable(trial.rule._replace(score=score, combiner=combiner))
            (method,) = trial.compare(trial.entrant("", rule))
            areas.append(method.measures["aurc"].value)
        return f"{np.mean(areas):.4f}"

    rows = [[f"`{combiner}`", *(mean_aurc(score, combiner) for score in SCORES)] for combiner in COMBINERS]
    return table("Mean AURC of each gate", ("Combiner", *(f"`{score}`" for score in SCORES)), rows)


def samplers(trials: Sequence[Trial]) -> str:
    measures, rows = (*MEASURES, "nll"), []
    for trial in trials:
        first = trial.runs[0]
        rules = [first.usable(trial.rule._replace(sampler=name)) for name in first.run.config.gate.samplers]
        deciding, *others = trial.compare(*(trial.entrant(f"`{rule.sampler}`", rule, [first]) for rule in rules))
        rows.append([trial.name, deciding.name, *(value(deciding, measure) for measure in measures)])
        rows += [["", method.name, *(gain(method, measure) for measure in measures)] for method in others]
    return table("Samplers", ("Cohort", "Sampler", *(TITLES[measure] for measure in measures)), rows)


def named(argument: str) -> tuple[str, str]:
    """A manifest goes by its folder's name and its own, since many are called alike."""
    name, is_named, source = argument.partition("=")
    if is_named and not Path(argument).exists():
        return name, source
    path = Path(argument).absolute()
    return f"{path.parent.name}-{path.stem}", argument


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cohorts", nargs="+", type=named, metavar="[NAME=]SOURCE")
    parser.add_argument("--out", type=Path, default=Path("runs/cohorts"))
    parser.add_argument("--config", default="laptop")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--samplers", type=lambda text: text.split(","), default=[])
    options = parser.parse_args(arguments)
    if len(dict(options.cohorts)) < len(options.cohorts) or options.seeds < 1:
        parser.error("give each cohort its own NAME=, and at least one seed")
    config = mcua_jax.load_config(options.config)
    trials = [run_trial(name, source, config, options) for name, source in options.cohorts]
    text = "\n\n".join(make(trials) for make in (headline, ablation, gates, samplers))
    (options.out / f"{config.name}.md").write_text(f"{text}\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mcua_jax").setLevel(logging.INFO)
    tune_process()
    try:
        main()
    except mcua_jax.UserError as error:
        raise SystemExit(str(error)) from error
