"""Whether hiding the regions that `explain` highlights lowers the class's probability more than hiding random ones.

python benchmarks/explanations.py RUN IMAGE ...
"""

import sys
from pathlib import Path

import numpy as np

from mcua_jax.data.images import decode
from mcua_jax.pipelines.classifier import Classifier
from mcua_jax.pipelines.explain import class_probability, hide, occlusion_evidence
from mcua_jax.run import Run

HIDDEN_SHARE, RANDOM_DRAWS = 0.25, 5


def probabilities(classifier: Classifier, file: Path, rng: np.random.Generator) -> list[float]:
    """Untouched, with the strongest evidence hidden, and with as many random cells hidden."""
    picture = decode(file)
    batch = [classifier.prepare(picture)]
    label = classifier.decide(batch, classifier.logits(batch)).classes[0]
    evidence = occlusion_evidence(classifier, picture, label)
    best = evidence > np.quantile(evidence, 1 - HIDDEN_SHARE)
    masks = [best & False, best, *(rng.permutation(best.ravel()).reshape(best.shape) for _ in range(RANDOM_DRAWS))]
    plain, guided, *random = class_probability(classifier, [hide(picture, mask) for mask in masks], label)
    return [plain, guided, np.mean(random)]


if __name__ == "__main__":
    model, generator = Classifier(Run.open(sys.argv[1])), np.random.default_rng(0)
    rows = np.array([probabilities(model, Path(file), generator) for file in sys.argv[2:]])
    print(
        "Mean probability: {:.3f} untouched, {:.3f} evidence hidden, {:.3f} random cells hidden".format(*rows.mean(0))
    )
    print(f"Hiding the evidence lowered it more in {np.sum(rows[:, 1] < rows[:, 2])} of {len(rows)} images")
