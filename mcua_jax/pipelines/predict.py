"""`mcua predict`."""

import os
from collections.abc import Iterator
from pathlib import Path

from mcua_jax.data.bags import read_bag
from mcua_jax.data.dataset import ImageSource
from mcua_jax.data.folders import find_images
from mcua_jax.data.images import UnreadableImage, decode
from mcua_jax.data.memory import ImageBatch, as_sources, name_of
from mcua_jax.data.scan import note_other_shapes
from mcua_jax.errors import UserError
from mcua_jax.evaluation.predictions import Prediction, columns
from mcua_jax.files import PathLike, write_csv
from mcua_jax.pipelines.classifier import Classifier, Prepared
from mcua_jax.progress import progress, read_ahead
from mcua_jax.run import Run


def list_inputs(inputs: ImageBatch) -> dict[Path | int, ImageSource]:
    """The named files and the images in the named folders, each once by its path, and other images by position."""
    sources = as_sources(inputs)
    if not sources:
        raise UserError("Name at least one image or folder after the flags.")
    listed: dict[Path | int, ImageSource] = {}
    for number, source in enumerate(sources):
        if not isinstance(source, Path):
            listed[number] = source
        elif not source.exists():
            raise UserError(f"{source} does not exist. Check the path.")
        else:
            files = find_images(source) if source.is_dir() else [source]
            listed |= {file: file for file in files}
    return listed


def predict(
    workdir: PathLike, inputs: ImageBatch, out: PathLike | None = None, threshold: float | None = None
) -> dict[Path | int, Prediction]:
    """Classifies or refers each image, and writes the table to `out` if given. An unreadable file gets a row too.

    `inputs` are files, folders, PIL images or uint8 arrays `[height, width, 3]`, or one array of several images.
    A run that was trained on feature files takes those.
    A file's result is under its path, and any other image's under its position in `inputs`.

    >>> import numpy as np
    >>> results = predict("runs/demo", ["images/sparse/0.png", np.full((64, 96, 3), 255, np.uint8)])
    >>> results[Path("images/sparse/0.png")].best_guess, results[1].referral
    ('sparse', 'blank')
    """
    run = Run.open(workdir)
    sources = list_inputs(inputs)
    if out is not None:
        out = Path(out).expanduser()
        _check_out(out)
    classifier = Classifier(run, threshold)
    results: dict[Path | int, Prediction] = {}
    sizes = []

    def read(source: ImageSource) -> Prepared | UnreadableImage:
        try:
            if run.config.reads_bags:
                return classifier.prepare_bag(read_bag(source, classifier.ensemble.bag_width))
            picture = decode(source)
        except UnreadableImage as error:
            return error
        sizes.append(picture.size)
        return classifier.prepare(picture)

    def readable() -> Iterator[tuple[Path | int, Prepared]]:
        loaded = read_ahead(read, sources.values(), 2 * classifier.ensemble.batch_size)
        for key, item in zip(sources, progress(loaded, "Classifying", len(sources)), strict=True):
            if isinstance(item, UnreadableImage):
                results[key] = Prediction(referral=f"unreadable: {item}")
            else:
                yield key, item

    for key, prediction in classifier.classify(readable()):
        results[key] = prediction
    note_other_shapes(sizes, run.config.branches, run.image_size)
    if out is not None:
        rows = ([name_of(key), *results[key].cells(run.classes)] for key in sources)
        write_csv(Path(out), ["path", *columns(run.classes)], rows)
    return {key: results[key] for key in sources}


def _check_out(out: Path) -> None:
    """A slip in `--out` must not cost an image or a manifest, nor show only after the work is done."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UserError(f"--out={out} must name a .csv file.")
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            if not file.read(16).startswith(b"path,prediction,"):
                raise UserError(f"--out={out} exists and is not an earlier output of predict. Choose another name.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out.parent, os.W_OK):
        raise UserError(f"--out={out} is in a folder that cannot be written to. Choose another.")
