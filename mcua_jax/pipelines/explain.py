"""`mcua explain`."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from mcua_jax.data.duplicates import connected, duplicate_pairs, sketch
from mcua_jax.data.images import content_box, decode, landscape
from mcua_jax.data.inputs import list_inputs
from mcua_jax.data.memory import ImageBatch, name_of
from mcua_jax.data.scan import digest_of, framing
from mcua_jax.errors import UnreadableImage, UserError
from mcua_jax.evaluation.explanation_figure import Explanation, draw_explanation
from mcua_jax.evaluation.predictions import predictions
from mcua_jax.evaluation.scored import ScoredSet
from mcua_jax.files import PathLike, replacing
from mcua_jax.models.backbone import patch_logits
from mcua_jax.pipelines.classifier import Classifier, Prepared, require_images
from mcua_jax.pipelines.feature_maps import feature_maps, reads_tokens
from mcua_jax.progress import progress
from mcua_jax.run import Images, Run
from mcua_jax.uncertainty.scores import entropy, to_probabilities
from mcua_jax.uncertainty.temperature import apply_temperature

_ROWS = 6
_MOST_COLUMNS = 12


def explain(workdir: PathLike, inputs: ImageBatch, out: PathLike) -> dict[Path, Explanation]:
    """Writes one picture for each image into `out`, and returns what each shows by the picture's path.

    `inputs` are as for `predict`. The evidence is a grid `[row, column]`, and the doubt is `[height, width]`.
    A training image, or a copy of one, is explained by the one fold model that held it out.

    >>> ((path, explanation),) = explain("runs/demo", "images/sparse/0.png", "pictures").items()
    >>> path.name, explanation.evidence.shape, explanation.doubt.shape
    ('0.explained.png', (6, 9), (64, 96))
    """
    run = Run.open(workdir)
    require_images(run, "explain")
    sources = list_inputs(inputs)
    sketches, digests = [], []
    for key, source in sources.items():
        try:
            picture = decode(source)
        except UnreadableImage as error:
            raise UserError(f"Cannot use {name_of(key)}: {error}.") from error
        sketches.append(sketch(picture))
        digests.append(digest_of(picture))
    out = Path(out).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    classifier = Classifier(run)
    folds = _holding_folds(ScoredSet.held_out_of(run).images, sketches, digests)
    seen = Counter[str]()
    results = {}
    for (key, source), fold in zip(sources.items(), folds, strict=True):
        file = Path(name_of(key))
        seen[file.stem.casefold()] += 1
        number = seen[file.stem.casefold()]
        target = out / f"{file.stem}.explained{number if number > 1 else ''}.png"
        results[target] = explain_picture(classifier if fold is None else Classifier(run, fold=fold), decode(source))
        with replacing(target) as scratch:
            draw_explanation(results[target], file.name, run).savefig(scratch, dpi=110)
    return results


def _holding_folds(training: Images, sketches: Sequence[np.ndarray], digests: Sequence[str]) -> list[int | None]:
    """The fold that held each picture out, or None for a picture that is new."""
    count = len(training.folds)
    copies = duplicate_pairs(np.concatenate([training.sketches, sketches]), np.concatenate([training.digests, digests]))
    pictures = connected(count + len(digests), copies).tolist()
    fold_of = dict(zip(pictures[:count], training.folds.tolist(), strict=True))
    return [fold_of.get(picture) for picture in pictures[count:]]


def explain_picture(classifier: Classifier, picture: Image.Image) -> Explanation:
    prepared = classifier.prepare(picture)
    picture = landscape(picture)
    first_branch = classifier.ensemble.branches[0]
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
        member_classes=decisions.votes.means[0].argmax(axis=-1).T,
        member_uncertainty=decisions.votes.member_uncertainty[0].T,
        voting=decisions.voting[0].T,
        threshold=classifier.policy.threshold,
        feature_maps=feature_maps(first_branch, classifier.folds[0], _frame(classifier, prepared)),
        shows_tokens=reads_tokens(first_branch.model),
        folds=classifier.folds,
    )


def hide(picture: Image.Image, cells: Bool[np.ndarray, "row column"]) -> Image.Image:
    """Paints these cells of a grid over with the picture's mean colour."""
    mask = Image.fromarray(cells).resize(picture.size, Image.Resampling.NEAREST)
    mean_colour = picture.resize((1, 1), Image.Resampling.BOX).resize(picture.size)
    return Image.composite(mean_colour, picture, mask)


def class_probability(
    classifier: Classifier, pictures: Sequence[Image.Image], label: int
) -> Float[np.ndarray, " picture"]:
    """The static ensemble's, calibrated."""
    batch = [classifier.prepare(picture) for picture in pictures]
    decisions = classifier.decide(batch, classifier.logits(batch))
    return apply_temperature(decisions.votes.static, decisions.temperatures)[:, label]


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
    by_fold = trained.features(_frame(classifier, prepared)[None], views=1, stride=stride)
    heads_and_features = ((trained.folds[fold].head, by_fold[fold].pooled[0]) for fold in classifier.folds)
    logits = np.stack([patch_logits(head, pooled) for head, pooled in heads_and_features], axis=1)
    # A patch speaks most for its middle, and so its edges leave no seams.
    taper = np.hanning(branch.patch + 2)[1:-1] ** 2
    weights = np.outer(taper, taper)
    totals = np.zeros(branch.frame[::-1])
    counts = np.zeros(branch.frame[::-1])
    for (top, left), doubt in zip(trained.model.origins(stride), entropy(to_probabilities(logits)), strict=True):
        window = np.s_[top : top + branch.patch, left : left + branch.patch]
        totals[window] += weights * doubt
        counts[window] += weights
    mean_doubt = totals / np.maximum(counts, 1e-300) / np.log(logits.shape[-1])
    left, top, width, height = content_box(picture_size, branch.frame, branch.keep_aspect)
    return mean_doubt[top : top + height, left : left + width]


def _frame(classifier: Classifier, prepared: Prepared) -> np.ndarray:
    """The first branch's."""
    return np.asarray(prepared.frames[framing(classifier.run.config.branches[0])])
