"""`mcua embed`."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from jaxtyping import Float, Int

from mcua_jax import devices, kernels
from mcua_jax.config import Branch
from mcua_jax.data.bags import SEEN_LABEL
from mcua_jax.data.dataset import Example
from mcua_jax.data.images import Pixels, content_box, decode, to_frame
from mcua_jax.data.inputs import list_inputs
from mcua_jax.data.memory import ImageBatch, as_sources, name_of
from mcua_jax.data.scan import digest_of, framing, note_other_shapes, read_all, read_sizes
from mcua_jax.errors import UserError
from mcua_jax.files import PathLike, replacing
from mcua_jax.kernels.batching import inference_batch_size
from mcua_jax.models.branch import BranchModel
from mcua_jax.pipelines.classifier import require_images
from mcua_jax.pipelines.ensemble import TrainedBranch, usual_kernels
from mcua_jax.plugins import note_changed_plugins
from mcua_jax.progress import log, one_behind
from mcua_jax.run import Run
from mcua_jax.tiling import Size
from mcua_jax.training import storage
from mcua_jax.training.batches import padded, to_devices
from mcua_jax.training.job import training_images
from mcua_jax.training.storage import Backbones

_SUFFIXES = ".h5", ".hdf5"
_MARK = "mcua_jax"  # an attribute by which we know our own files


class _Embedded(NamedTuple):
    path: str
    features: Float[np.ndarray, "patch feature"]
    coords: Int[np.ndarray, "patch 2"]
    patch_size: Size
    is_seen: bool


def embed(workdir: PathLike, inputs: ImageBatch, out: PathLike, fold: int = 0, branch: str | None = None) -> list[Path]:
    """Writes the patch features of one fold's backbone as HDF5, and returns the files. `inputs` are as for `predict`.

    `out` is one `.h5` file for all the images, or a folder with a file for each, which `train` can read.

    >>> (file,) = embed("runs/demo", "images/sparse/0.png", "sparse.h5")
    >>> with h5py.File(file) as stored:
    ...     stored["features"].shape, stored["coords"][:2].tolist()
    ((6, 32), [[0, 0], [32, 0]])
    """
    run = Run.open(workdir)
    require_images(run, "embed")
    branches = {one.name: one for one in run.config.branches}
    if branch not in (None, *branches):
        raise UserError(f"--branch={branch} is not one of the run's: {', '.join(branches)}.")
    if fold not in range(run.config.model_count):
        raise UserError(f"--fold={fold} must be from 0 to {run.config.model_count - 1}.")
    chosen = branches[branch] if branch else run.config.branches[0]
    sources = as_sources(inputs)
    examples = [Example(name_of(key), source, "") for key, source in list_inputs(sources).items()]
    out = Path(out).expanduser()
    is_one_file = out.suffix.lower() in _SUFFIXES
    files = [out] if is_one_file else _files_in(out, examples, [path for path in sources if isinstance(path, Path)])
    for file in files:
        _check_replaceable(file)
    note_other_shapes(read_sizes(examples), [chosen], run.image_size)
    note_changed_plugins(run)

    attributes = {_MARK: run.package_version, "weights": chosen.weights, "branch": chosen.name, "fold": fold}
    embedded = _embedded(run, chosen, int(fold), examples)
    if is_one_file:
        _write(out, embedded, attributes)
    else:
        targets = dict(zip((example.path for example in examples), files, strict=True))
        for image in embedded:
            _write(targets[image.path], [image], attributes)
    return files


def _files_in(folder: Path, examples: Sequence[Example], named: Sequence[Path]) -> list[Path]:
    """They keep the images' places below the inputs' common folder, and so any class folders."""
    if folder.is_file():
        raise UserError(f"--out={folder} must be a folder, or end in .h5.")
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in named] or ["."])
    places = (os.path.relpath(e.source, root) if isinstance(e.source, Path) else e.path for e in examples)
    files = [folder / Path(place).with_suffix(".h5") for place in places]
    if clashes := [name for name, count in Counter(str(file).casefold() for file in files).items() if count > 1]:
        raise UserError(f"Two images would both be written to {clashes[0]}. Rename one of them.")
    return files


def _check_replaceable(file: Path) -> None:
    if not file.exists():
        return
    if h5py.is_hdf5(file):
        with h5py.File(file, "r", locking=False) as stored:
            if _MARK in stored.attrs:
                return
    raise UserError(f"{file} exists and is not an earlier output of embed. Choose another --out.")


def _embedded(run: Run, branch: Branch, fold: int, examples: Sequence[Example]) -> Iterator[_Embedded]:
    model = kernels.build_branch(run.config, branch, storage.restore_graph(run, branch))
    shared, by_fold = storage.restore_backbones(run, model).only([fold])
    trained = TrainedBranch(model, Backbones(to_devices(shared, model.dtype), devices.replicate(by_fold)), [])
    size, images = inference_batch_size(model, branch.context_stride), run.images()
    learnt_from = set() if model.backbone.module.is_frozen else set(images.digests[training_images(images, fold)])
    seen = set()

    def read(example: Example) -> tuple[str, Size, Pixels]:
        picture = decode(example.source)
        if learnt_from and digest_of(picture) in learnt_from:
            seen.add(example.path)
        return example.path, picture.size, to_frame(picture, *framing(branch))

    def started() -> Iterator[tuple[Sequence[str], Sequence[Size], Any]]:
        stream = read_all(examples, read, "Embedding")
        while batch := list(itertools.islice(stream, size)):
            paths, sizes, frames = zip(*batch, strict=True)
            with usual_kernels(model.feature_spec.patches * branch.patch**2):
                (features,) = trained.features(padded(np.stack(frames), size), 1, branch.context_stride)
            yield paths, sizes, features.pooled

    for paths, sizes, pooled in one_behind(started()):
        for path, picture_size, features in zip(paths, sizes, np.asarray(pooled, np.float32), strict=False):
            yield _Embedded(path, features, *patch_boxes(model, picture_size), path in seen)
    if seen:
        log.warning(
            f"This backbone was fine-tuned on {len(seen)} of these images, so their features have seen their labels. "
            "Scoring them counts as a leak."
        )


def patch_boxes(model: BranchModel, picture_size: Size) -> tuple[Int[np.ndarray, "patch 2"], Size]:
    """The x and y of each patch's top left corner, and a patch's width and height, in the picture's own pixels."""
    branch = model.branch
    landscape_size = max(picture_size), min(picture_size)
    left, top, *content_size = content_box(landscape_size, branch.frame, branch.keep_aspect)
    scale = np.divide(landscape_size, content_size)
    corners = (model.origins(branch.context_stride)[:, ::-1] - (left, top)) * scale
    sides = branch.patch * scale
    if picture_size != landscape_size:
        # A portrait picture was turned anticlockwise for its frame.
        corners = np.stack([picture_size[0] - corners[:, 1] - sides[1], corners[:, 0]], axis=1)
        sides = sides[::-1]
    return corners.round().astype(np.int64), (round(sides[0]), round(sides[1]))


def _write(path: Path, images: Iterable[_Embedded], attributes: dict[str, Any]) -> None:
    """Image by image, so that memory does not grow with their number."""
    with replacing(path) as scratch, h5py.File(scratch, "w", locking=False) as file:
        file.attrs.update(attributes)
        for number, image in enumerate(images):
            if image.is_seen:
                file.attrs[SEEN_LABEL] = True
            name = image.path.encode(errors="backslashreplace")
            arrays = {
                "features": image.features,
                "coords": image.coords,
                "image": np.full(len(image.coords), number),
                "paths": np.array([name], h5py.string_dtype()),
                "patch_sizes": np.array([image.patch_size]),
            }
            for key, array in arrays.items():
                if key not in file:
                    shape = array.shape[1:]
                    file.create_dataset(key, (0, *shape), array.dtype, maxshape=(None, *shape), chunks=array.shape)
                file[key].resize(len(file[key]) + len(array), axis=0)
                file[key][-len(array) :] = array
