"""`mcua predict`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mcua_jax.data.folders import find_images
from mcua_jax.data.images import UnreadableImage, decode
from mcua_jax.data.scan import note_other_shapes
from mcua_jax.errors import UserError
from mcua_jax.evaluation.predictions import Prediction, columns
from mcua_jax.files import PathLike, write_csv
from mcua_jax.pipelines.classifier import Classifier, Prepared
from mcua_jax.progress import progress, read_ahead
from mcua_jax.run import Run


def list_inputs(inputs: PathLike | Sequence[PathLike]) -> list[Path]:
    """The named files and the images in the named folders, each once."""
    paths = [Path(name).expanduser() for name in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not paths:
        raise UserError("Name at least one image or folder after the flags.")
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(f"{missing[0]} does not exist. Check the path.")
    return list(dict.fromkeys(file for path in paths for file in (find_images(path) if path.is_dir() else [path])))


def predict(
    workdir: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    threshold: float | None = None,
) -> dict[Path, Prediction]:
    """Classifies or refers each image, and writes the table to `out` if given. An unreadable file gets a row too."""
    run, files = Run.open(workdir), list_inputs(inputs)
    header = ["path", *columns(run.classes)]
    if out is not None:
        _check_out(out := Path(out).expanduser())
    classifier = Classifier.load(run, threshold)
    results: dict[Path, Prediction] = {}
    sizes = []

    def read(file: Path) -> Prepared | UnreadableImage:
        try:
            picture = decode(file)
        except UnreadableImage as error:
            return error
        sizes.append(picture.size)
        return classifier.prepare(picture)

    def readable() -> Iterator[tuple[Path, Prepared]]:
        loaded = progress(read_ahead(read, files, 2 * classifier.ensemble.batch_size), "Classifying", len(files))
        for file, item in zip(files, loaded, strict=True):
            if isinstance(item, UnreadableImage):
                results[file] = Prediction(referral=f"unreadable: {item}")
            else:
                yield file, item

    for file, prediction in classifier.classify(readable()):
        results[file] = prediction
    note_other_shapes(sizes, run.config.branches, run.image_size)
    if out is not None:
        write_csv(Path(out), header, ([str(file), *results[file].cells(run.classes)] for file in files))
    return {file: results[file] for file in files}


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
