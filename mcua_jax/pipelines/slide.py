"""`mcua slide`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from mcua_jax.data.slides import Slide, has_tissue
from mcua_jax.errors import UserError
from mcua_jax.evaluation.predictions import Prediction, columns
from mcua_jax.evaluation.slide_outputs import Field, draw_heatmaps, to_geojson
from mcua_jax.files import PathLike, replacing, write_csv, write_json
from mcua_jax.pipelines.classifier import Classifier, Prepared, require_images
from mcua_jax.progress import progress, read_ahead
from mcua_jax.run import Run

_OVERVIEW_SIDE = 1600
_PREVIEW_SIDE = 32


@dataclass(frozen=True)
class SlideResult:
    """The fields with tissue, and the files written."""

    fields: dict[Field, Prediction]
    files: list[Path]


def classify_slide(
    workdir: PathLike,
    slide: PathLike,
    out: PathLike,
    slide_mpp: float | None = None,
    model_mpp: float | None = None,
    threshold: float | None = None,
) -> SlideResult:
    """Classifies each field with tissue. A field covers as many microns as a training image.

    `slide_mpp` and `model_mpp` are the microns per pixel of the slide and of the training files, where not stored.

    >>> result = classify_slide("runs/demo", "slide.tif", "maps", slide_mpp=0.5, model_mpp=0.5)
    >>> list(result.fields)[0], result.files[0].name
    (Field(x=0, y=0, width=96, height=64), 'slide.fields.csv')
    """
    run = Run.open(workdir)
    require_images(run, "slide")
    source = Slide.open(Path(slide).expanduser())
    stored_mpp = run.config.microns_per_pixel or run.data.microns_per_pixel
    model_mpp = _known(model_mpp, stored_mpp, "model_mpp", "the training images")
    slide_mpp = _known(slide_mpp, source.microns_per_pixel, "slide_mpp", str(slide))
    width, height = (round(side * model_mpp / slide_mpp) for side in run.image_size)
    whole = source.reader.dimensions
    if width > whole[0] or height > whole[1] or 8 * width < run.image_size[0]:
        raise UserError(
            f"A training image covers {width}x{height} pixels of this slide, which has {whole[0]}x{whole[1]}. "
            "Check --model_mpp and --slide_mpp."
        )
    out = Path(out).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    classifier = Classifier(run, threshold)
    lefts, tops = source.field_starts((width, height))
    fields = [Field(left, top, width, height) for top in tops for left in lefts]
    scale = min(_OVERVIEW_SIDE / max(whole), 1)
    overview = Image.new("RGB", (max(round(whole[0] * scale), 1), max(round(whole[1] * scale), 1)), "white")
    cell = int(width * scale) + 1, int(height * scale) + 1
    # No branch sees more than its frame, and twice that leaves the frame's own filter something to do.
    detail = min(2 * max(max(branch.frame) for branch in run.config.branches) / run.image_size[0], 1)
    picture_size = round(run.image_size[0] * detail), round(run.image_size[1] * detail)

    def read(field: Field) -> tuple[Image.Image, Prepared | None]:
        preview = source.read(
            field.x, field.y, (width, height), (max(cell[0], _PREVIEW_SIDE), max(cell[1], _PREVIEW_SIDE))
        )
        if not has_tissue(preview):
            return preview, None
        return preview, classifier.prepare(source.read(field.x, field.y, (width, height), picture_size))

    def with_tissue() -> Iterator[tuple[Field, Prepared]]:
        loaded = progress(read_ahead(read, fields, 2 * classifier.ensemble.batch_size), "Fields", len(fields))
        for field, (preview, prepared) in zip(fields, loaded, strict=True):
            overview.paste(preview.resize(cell), (int(field.x * scale), int(field.y * scale)))
            if prepared is not None:
                yield field, prepared

    results = dict(classifier.classify(with_tissue()))
    names = ("fields.csv", "geojson", "classes.png", "uncertainty.png")
    table, geojson, *pictures = files = [Path(out, f"{source.path.stem}.{name}") for name in names]
    write_csv(table, [*Field._fields, *columns(run.classes)], ([*f, *p.cells(run.classes)] for f, p in results.items()))
    write_json(geojson, to_geojson(results, run.classes, source.scan_origin))
    for file, figure in zip(pictures, draw_heatmaps(results, overview, whole, slide_mpp, run), strict=True):
        with replacing(file) as scratch:
            figure.savefig(scratch, dpi=150, bbox_inches="tight")
    return SlideResult(results, files)


def _known(given: float | None, stored: float | None, flag: str, whose: str) -> float:
    value = stored if given is None else given
    if value is None:
        raise UserError(f"The microns per pixel of {whose} are unknown. State them with --{flag}.")
    if not 0 < value < 1000:
        raise UserError(f"--{flag}={value} must be a positive number of microns.")
    return value
