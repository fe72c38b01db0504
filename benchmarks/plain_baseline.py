"""What a preset must beat: logistic regression on a frozen DenseNet-121's features of the whole image."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mcua_jax
from mcua_jax.config import Branch, Config, Member
from mcua_jax.data.folds import TEST
from mcua_jax.evaluation.rule import Rule
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.run import Logits
from mcua_jax.tiling import Size

WEIGHTS = "timm/densenet121.tv_in1k"
RULE = Rule("plain", "top_probability", "static_mean")
_BATCH = 4


def whole_image_features(sources: Sequence, image_size: Size) -> np.ndarray:
    """The last layer's mean, from one pass over each image at a short side of 224 or 336 pixels."""
    branch = Branch("plain", "densenet121", WEIGHTS, (Member("whole"),), trained_blocks=0)
    model = mcua_jax.init(Config("plain", (branch,)), classes=2, image_size=image_size, kernels="fast")

    @jax.jit
    def pooled(params: dict, frames: jax.Array) -> jax.Array:
        backbone = model.backbone(params, "plain")
        return backbone.run_frozen(backbone.normalise(frames)).pooled[0]

    batches = (model.prepare(sources[start : start + _BATCH]) for start in range(0, len(sources), _BATCH))
    return np.concatenate([pooled(model.params, inputs["plain"]) for inputs in batches])


def score_plainly(scored: ScoredSet, features: np.ndarray) -> ScoredSet:
    """The set with the baseline's logits, from a model for each of the run's. `features` are of its images."""
    images = scored.run.images()
    by_fold = []
    for fold in range(scored.run.config.model_count):
        training = ~np.isin(images.folds, (fold, TEST))
        classifier = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
        classifier.fit(features[training].astype(np.float64), images.labels[training])
        scores = classifier.decision_function(features)
        # With two classes scikit-learn gives only the log odds.
        by_fold.append(np.stack([np.zeros_like(scores), scores], axis=1) if scores.ndim == 1 else scores)
    logits = np.stack(by_fold, axis=1)[:, :, None, None]

    held_out_rows = np.flatnonzero(images.folds != TEST)
    held_out_logits = logits[held_out_rows, images.folds[held_out_rows], None]
    held_out = replace(scored.held_out or scored, logits=Logits({RULE.sampler: held_out_logits}, {}))
    if scored.held_out is None:
        return held_out
    test_logits = logits[images.folds == TEST][:, scored.run.config.deciding_models]
    return replace(scored, logits=Logits({RULE.sampler: test_logits}, {}), held_out=held_out)
