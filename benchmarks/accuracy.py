"""The tables of docs/results.md: the mean over finished runs, such as several seeds of one recipe.

python benchmarks/accuracy.py RUN ...
"""

import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mcua_jax import evaluate

PERCENT = ("accuracy", "balanced_accuracy", "wa_acc", "abstain", "accuracy_at_90")


def table(rows: Sequence[dict], names: Sequence[str]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    print("", " | ".join([*names, *PERCENT, "aurc", "ece", "runs"]), sep="\n")
    for key, group in groups.items():
        cells = [f"{100 * np.mean([row[name] for row in group]):.1f}" for name in PERCENT]
        cells += [f"{np.mean([row[name] for row in group]):.4f}" for name in ("aurc", "ece")]
        print(" | ".join([*key, *cells, str(len(group))]))


if __name__ == "__main__":
    results = [evaluate(folder).metrics for folder in sys.argv[1:]]
    headline = {"static": ("accuracy", "balanced_accuracy"), "selective": ("wa_acc", "referred")}
    for block, names in headline.items():
        for name in names:
            values = [100 * metrics[block][name] for metrics in results]
            intervals = [
                np.round(100 * np.array(metrics[block][f"{name}_interval"]), 1).tolist() for metrics in results
            ]
            print(f"{name}: mean {np.mean(values):.1f}, by run {np.round(values, 1).tolist()}, intervals {intervals}")
    table([row for metrics in results for row in metrics["ablation"]], ["step"])
    table([row for metrics in results for row in metrics["rules"]], ["sampler", "combiner", "score"])
