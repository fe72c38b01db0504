"""`mcua explain`."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from mcua_jax import devices
from mcua_jax.data.augment import view_patches
from mcua_jax.data.images import UnreadableImage, content_box, decode, landscape
from mcua_jax.data.scan import framing
from mcua_jax.errors import UserError
from mcua_jax.evaluation.explanation_figure import Explanation, draw_explanation
from mcua_jax.evaluation.predictions import predictions
from mcua_jax.files import PathLike, replacing
from mcua_jax.models.branch import BranchModel, Frames, to_features
from mcua_jax.models.layers import Mode
from mcua_jax.models.net import Weights
from mcua_jax.pipelines.classifier import Classifier, Prepared
from mcua_jax.pipelines.predict import list_inputs
from mcua_jax.progress import progress
from mcua_jax.run import Run
from mcua_jax.uncertainty.scores import entropy, to_probabilities

_ROWS = 6
_MOST_COLUMNS = 12
_SHOWN_CHANNELS = 8


def explain(workdir: PathLike, inputs: PathLike | Sequence[PathLike], out: PathLike) -> dict[Path, Explanation]:
    """Writes one picture for each image into `out`, and returns what each shows by the picture's path."""
    run, files = Run.open(workdir), list_inputs(inputs)
    for file in files:
        try:
            decode(file)
        except UnreadableImage as error:
            raise UserError(f"Cannot use {file}: {error}.") from error
    out = Path(out).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    classifier, seen, results = Classifier.load(run), Counter[str](), {}
    for file in files:
        seen[file.stem.casefold()] += 1
        number = seen[file.stem.casefold()]
        target = Path(out, f"{file.stem}.explained{number if number > 1 else ''}.png")
        results[target] = explanation = explain_picture(classifier, decode(file))
        with replacing(target) as scratch:
            draw_explanation(explanation, file.name, run).savefig(scratch, dpi=110)
    return results


def explain_picture(classifier: Classifier, picture: Image.Image) -> Explanation:
    picture = landscape(picture)
    prepared = classifier.prepare(picture)
    verdicts = classifier.verdicts([prepared], classifier.logits([prepared]))
    label = int(verdicts.decisions.classes[0])
    # No branch sees more than its frame, so a larger picture would only slow the occlusions down.
    small = picture.copy()
    small.thumbnail((2 * max(max(branch.frame) for branch in classifier.run.config.branches),) * 2)
    threshold = float(verdicts.thresholds)
    return Explanation(
        picture=small,
        prediction=next(predictions(verdicts, classifier.run.classes)),
        label=label,
        evidence=occlusion_evidence(classifier, small, label),
        doubt=patch_doubt(classifier, prepared, picture.size),
        member_classes=verdicts.votes.means[0].mean(0).argmax(1),
        member_uncertainty=verdicts.votes.member_uncertainty[0].T,
        voting=verdicts.decisions.voting[0].T,
        threshold=threshold,
        feature_maps=feature_maps(classifier, prepared),
    )


def hide(picture: Image.Image, cells: Bool[np.ndarray, "row column"]) -> Image.Image:
    """Paints these cells of a grid over with the picture's mean colour."""
    mask = Image.fromarray(cells).resize(picture.size, Image.Resampling.NEAREST)
    return Image.composite(picture.resize((1, 1), Image.Resampling.BOX).resize(picture.size), picture, mask)


def class_probability(
    classifier: Classifier, pictures: Sequence[Image.Image], label: int
) -> Float[np.ndarray, " picture"]:
    """The static ensemble's."""
    logits = classifier.logits([classifier.prepare(picture) for picture in pictures]).members[classifier.rule.sampler]
    return to_probabilities(logits).mean((1, 2, 3))[:, label]


def occlusion_evidence(classifier: Classifier, picture: Image.Image, label: int) -> Float[np.ndarray, "row column"]:
    """How far the class's log odds fall when each cell of a grid is hidden. It works for any backbone."""
    shape = _ROWS, min(round(_ROWS * picture.width / picture.height), _MOST_COLUMNS)
    masks = np.eye(math.prod(shape) + 1, math.prod(shape), -1, bool).reshape(-1, *shape)
    batches = np.array_split(masks, -(-len(masks) // classifier.ensemble.batch_size))
    probability = np.concatenate(
        [
            class_probability(classifier, [hide(picture, mask) for mask in batch], label)
            for batch in progress(batches, "Hiding regions", len(batches))
        ]
    ).clip(1e-15, 1 - 1e-15)
    log_odds = np.log(probability) - np.log1p(-probability)
    return (log_odds[0] - log_odds[1:]).reshape(shape)


def patch_doubt(
    classifier: Classifier, prepared: Prepared, picture_size: tuple[int, int]
) -> Float[np.ndarray, "height width"]:
    """The mean entropy of the first branch's patches over each pixel, as a share of the largest possible."""
    trained = classifier.ensemble.branches[0]
    branch = trained.model.branch
    stride = max(branch.patch // 4, 1)
    values = trained.values(_frames(prepared, trained.model), 1, stride)
    logits = np.stack(
        [to_features(fold.head, own[0, 0]).logits for fold, own in zip(trained.folds, values, strict=True)], 1
    )
    totals = np.zeros((2, *branch.frame[::-1]))
    for (top, left), doubt in zip(trained.model.origins(stride), entropy(to_probabilities(logits)), strict=True):
        totals[:, top : top + branch.patch, left : left + branch.patch] += np.reshape([doubt, 1], (2, 1, 1))
    left, top, width, height = content_box(picture_size, branch.frame, branch.keep_aspect)
    return (totals[0] / np.maximum(totals[1], 1))[top : top + height, left : left + width] / np.log(logits.shape[-1])


def _frames(prepared: Prepared, model: BranchModel) -> np.ndarray:
    return prepared.frames[framing(model.branch)][None]


def _first_and_last_maps(model: BranchModel, weights: Weights, frames: Frames) -> list[jax.Array]:
    origins = model.origins(model.branch.context_stride)
    patches = view_patches(frames[0] / 255, origins[:1], model.branch.patch, 0)
    x, maps = model.backbone.prepare(patches, model.dtype).maps, []
    for block in model.backbone.net.bind(weights).blocks:
        x = block(x, Mode())
        maps.append(block.as_maps(x)[0].astype(np.float32))
    return [patches[0], maps[0], next(m for m in reversed(maps) if m.shape[-1] > 1)]


def feature_maps(classifier: Classifier, prepared: Prepared) -> list[np.ndarray]:
    """The first patch, then the liveliest channels of the first and of the last layer, in the first fold's backbone."""
    trained = classifier.ensemble.branches[0]
    weights = trained.shared | {name: np.asarray(value)[0] for name, value in trained.own.items()}
    patch, *layers = map(
        np.asarray, devices.jit(_first_and_last_maps, 1)(trained.model, weights, _frames(prepared, trained.model))
    )
    return [patch, *(maps[..., np.argsort(-maps.std((0, 1)))[:_SHOWN_CHANNELS]] for maps in layers)]
