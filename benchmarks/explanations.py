"""Whether hiding the regions that `explain` highlights lowers the class's probability more than hiding random ones.

python benchmarks/explanations.py RUN IMAGE ...
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mcua_jax.data.images import decode
from mcua_jax.pipelines.classifier import Classifier
from mcua_jax.pipelines.explain import explain_picture
from mcua_jax.run import Run
from mcua_jax.uncertainty.temperature import apply_temperature

HIDDEN_SHARE, RANDOM_DRAWS = 0.25, 5


def hide(picture: Image.Image, cells: np.ndarray) -> Image.Image:
    """Paints these cells of a grid over with the picture's mean colour."""
    mask = Image.fromarray(cells).resize(picture.size, Image.Resampling.NEAREST)
    mean_colour = picture.resize((1, 1), Image.Resampling.BOX).resize(picture.size)
    return Image.composite(mean_colour, picture, mask)


def class_probability(classifier: Classifier, pictures: Sequence[Image.Image], label: int) -> np.ndarray:
    """The static ensemble's, calibrated."""
    batch = [classifier.prepare(picture) for picture in pictures]
    decisions = classifier.decide(batch, classifier.logits(batch))
    return apply_temperature(decisions.votes.static, decisions.temperatures)[:, label]


def probabilities(classifier: Classifier, picture: Image.Image, rng: np.random.Generator) -> list[float]:
    """Untouched, with the strongest evidence hidden, and with as many random cells hidden."""
    explanation = explain_picture(classifier, picture)
    picture, label, evidence = explanation.picture, explanation.label, explanation.evidence
    best = evidence > np.quantile(evidence, 1 - HIDDEN_SHARE)
    masks = [best & False, best, *(rng.permutation(best.ravel()).reshape(best.shape) for _ in range(RANDOM_DRAWS))]
    plain, guided, *random = class_probability(classifier, [hide(picture, mask) for mask in masks], label)
    return [plain, guided, np.mean(random)]


if __name__ == "__main__":
    model, generator = Classifier(Run.open(sys.argv[1])), np.random.default_rng(0)
    rows = np.array([probabilities(model, decode(Path(file)), generator) for file in sys.argv[2:]])
    print(
        "Mean probability: {:.3f} untouched, {:.3f} evidence hidden, {:.3f} random cells hidden".format(*rows.mean(0))
    )
    print(f"Hiding the evidence lowered it more in {np.sum(rows[:, 1] < rows[:, 2])} of {len(rows)} images")
