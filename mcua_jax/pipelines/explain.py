"""`mcua explain`."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8
from PIL import Image

from mcua_jax import devices
from mcua_jax.data.images import UnreadableImage, content_box, decode, landscape
from mcua_jax.data.memory import ImageBatch, name_of
from mcua_jax.data.scan import framing
from mcua_jax.errors import UserError
from mcua_jax.evaluation.explanation_figure import Explanation, draw_explanation
from mcua_jax.evaluation.predictions import predictions
from mcua_jax.files import PathLike, replacing
from mcua_jax.models.backbone import patch_logits
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.layers import call_with_key
from mcua_jax.pipelines.classifier import Classifier, Prepared, require_images
from mcua_jax.pipelines.predict import list_inputs
from mcua_jax.progress import progress
from mcua_jax.run import Run
from mcua_jax.training.storage import Backbones
from mcua_jax.uncertainty.scores import entropy, to_probabilities

_ROWS = 6
_MOST_COLUMNS = 12
_SHOWN_CHANNELS = 8


def explain(workdir: PathLike, inputs: ImageBatch, out: PathLike) -> dict[Path, Explanation]:
    """Writes one picture for each image into `out`, and returns what each shows by the picture's path.

    `inputs` are as for `predict`. The evidence is a grid `[row, column]`, and the doubt is `[height, width]`.

    >>> ((path, explanation),) = explain("runs/demo", "images/sparse/0.png", "pictures").items()
    >>> path.name, explanation.evidence.shape, explanation.doubt.shape
    ('0.explained.png', (6, 9), (64, 96))
    """
    run = Run.open(workdir)
    require_images(run, "explain")
    sources = list_inputs(inputs)
    for key, source in sources.items():
        try:
            decode(source)
        except UnreadableImage as error:
            raise UserError(f"Cannot use {name_of(key)}: {error}.") from error
    out = Path(out).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    classifier = Classifier(run)
    seen = Counter[str]()
    results = {}
    for key, source in sources.items():
        file = Path(name_of(key))
        seen[file.stem.casefold()] += 1
        number = seen[file.stem.casefold()]
        target = out / f"{file.stem}.explained{number if number > 1 else ''}.png"
        results[target] = explain_picture(classifier, decode(source))
        with replacing(target) as scratch:
            draw_explanation(results[target], file.name, run).savefig(scratch, dpi=110)
    return results


def explain_picture(classifier: Classifier, picture: Image.Image) -> Explanation:
    picture = landscape(picture)
    prepared = classifier.prepare(picture)
    decisions = classifier.decide([prepared], classifier.logits([prepared]))
    label = int(decisions.classes[0])
    # No branch sees more than its frame, so a larger picture would only slow the occlusions down.
    longest_side = 2 * max(max(branch.frame) for branch in classifier.run.config.branches)
    small = picture.copy()
    small.thumbnail((longest_side, longest_side))
    return Explanation(
        picture=small,
        prediction=next(predictions(decisions, classifier.run.classes)),
        label=label,
        evidence=occlusion_evidence(classifier, small, label),
        doubt=patch_doubt(classifier, prepared, picture.size),
        member_classes=decisions.votes.means[0].mean(axis=0).argmax(axis=1),
        member_uncertainty=decisions.votes.member_uncertainty[0].T,
        voting=decisions.voting[0].T,
        threshold=classifier.threshold,
        feature_maps=feature_maps(classifier, prepared),
    )


def hide(picture: Image.Image, cells: Bool[np.ndarray, "row column"]) -> Image.Image:
    """Paints these cells of a grid over with the picture's mean colour."""
    mask = Image.fromarray(cells).resize(picture.size, Image.Resampling.NEAREST)
    mean_colour = picture.resize((1, 1), Image.Resampling.BOX).resize(picture.size)
    return Image.composite(mean_colour, picture, mask)


def class_probability(
    classifier: Classifier, pictures: Sequence[Image.Image], label: int
) -> Float[np.ndarray, " picture"]:
    """The static ensemble's."""
    batch = [classifier.prepare(picture) for picture in pictures]
    return classifier.decide(batch, classifier.logits(batch)).votes.static[:, label]


def occlusion_evidence(classifier: Classifier, picture: Image.Image, label: int) -> Float[np.ndarray, "row column"]:
    """How far the class's log odds fall when each cell of a grid is hidden. It works for any backbone."""
    shape = _ROWS, min(round(_ROWS * picture.width / picture.height), _MOST_COLUMNS)
    cells = math.prod(shape)
    # The first mask hides nothing, and each of the others hides one cell.
    masks = np.eye(cells + 1, cells, -1, bool).reshape(-1, *shape)
    batches = np.array_split(masks, math.ceil(len(masks) / classifier.ensemble.batch_size))
    parts = [
        class_probability(classifier, [hide(picture, mask) for mask in batch], label)
        for batch in progress(batches, "Hiding regions", len(batches))
    ]
    probability = np.concatenate(parts).clip(1e-15, 1 - 1e-15)
    log_odds = np.log(probability) - np.log1p(-probability)
    return (log_odds[0] - log_odds[1:]).reshape(shape)


def patch_doubt(
    classifier: Classifier, prepared: Prepared, picture_size: tuple[int, int]
) -> Float[np.ndarray, "height width"]:
    """The mean entropy of the first branch's patches over each pixel, as a share of the largest possible."""
    trained = classifier.ensemble.branches[0]
    branch = trained.model.branch
    stride = max(branch.patch // 4, 1)
    by_fold = trained.features(_frames(prepared, trained.model), views=1, stride=stride)
    folds = zip(trained.folds, by_fold, strict=True)
    logits = np.stack([patch_logits(members.head, features.pooled[0]) for members, features in folds], axis=1)
    totals = np.zeros(branch.frame[::-1])
    counts = np.zeros(branch.frame[::-1])
    for (top, left), doubt in zip(trained.model.origins(stride), entropy(to_probabilities(logits)), strict=True):
        window = np.s_[top : top + branch.patch, left : left + branch.patch]
        totals[window] += doubt
        counts[window] += 1
    mean_doubt = totals / np.maximum(counts, 1) / np.log(logits.shape[-1])
    left, top, width, height = content_box(picture_size, branch.frame, branch.keep_aspect)
    return mean_doubt[top : top + height, left : left + width]


def _frames(prepared: Prepared, model: BranchModel) -> np.ndarray:
    return np.array([prepared.frames[framing(model.branch)]])


def _first_and_last_maps(
    model: BranchModel, backbones: Backbones, frames: UInt8[Array, "1 height width 3"]
) -> list[Array]:
    patch = model.cut(frames / 255, model.branch.context_stride, views=jnp.zeros(1, int))[0, 0]
    backbone = model.backbone.bind(backbones.of_fold(0))
    x = backbone.normalise(patch[None]).maps
    maps = []
    for block in backbone.blocks:
        x = call_with_key(block, x, None)
        maps.append(block.as_maps(x)[0].astype(np.float32))
    last_with_channels = next(layer for layer in reversed(maps) if layer.shape[-1] > 1)
    return [patch, maps[0], last_with_channels]


def feature_maps(classifier: Classifier, prepared: Prepared) -> list[np.ndarray]:
    """The first patch, then the liveliest channels of the first and of the last layer, in the first fold's backbone."""
    trained = classifier.ensemble.branches[0]
    run_blocks = jax.jit(_first_and_last_maps, static_argnames="model", out_shardings=devices.replicated())
    patch, *layers = jax.device_get(run_blocks(trained.model, trained.backbones, _frames(prepared, trained.model)))
    shown = []
    for maps in layers:
        liveliest = np.argsort(-maps.std(axis=(0, 1)))[:_SHOWN_CHANNELS]
        shown.append(maps[..., liveliest])
    return [patch, *shown]
