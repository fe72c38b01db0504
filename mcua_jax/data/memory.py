"""Images that a caller hands over in Python: paths, PIL images or uint8 arrays."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from mcua_jax.data.dataset import Dataset
from mcua_jax.data.manifest import example_from
from mcua_jax.errors import UserError
from mcua_jax.files import PathLike

ImageLike = PathLike | Image.Image | np.ndarray
ImageBatch = ImageLike | Iterable[ImageLike]
_EXPECTED = "Give a path, a PIL image, or a uint8 array [height, width, 3] with values from 0 to 255"


def as_sources(images: ImageBatch) -> list[Path | Image.Image | np.ndarray]:
    """One image or many, as a checked list. No pixels are copied.

    >>> [source.shape for source in as_sources(np.zeros((2, 64, 96, 3), np.uint8))]
    [(64, 96, 3), (64, 96, 3)]
    """
    is_one = isinstance(images, str | os.PathLike | Image.Image) or not isinstance(images, Iterable)
    is_one = is_one or (getattr(images, "ndim", 1) in (2, 3))
    listed: Any = [images] if is_one else images
    return [_as_source(image, number) for number, image in enumerate(listed)]


def name_of(key: Path | int) -> str:
    """What stands for a file, or for the image at this position, in messages and in the `path` column."""
    return str(key) if isinstance(key, Path) else f"image {key}"


def _as_source(image: Any, number: int) -> Path | Image.Image | np.ndarray:
    name = name_of(number)
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, Image.Image):
        if _is_misread(image):
            raise UserError(f"Cannot use {name}: Pillow misreads this kind of TIFF. Pass the file's path.")
        # Pillow reads a file's pixels on first use, which is not safe from the threads that prepare images.
        try:
            image.load()
        except (OSError, ValueError, AssertionError) as error:
            raise UserError(f"Cannot use {name}: its file is closed or damaged. Pass the file's path.") from error
        return image
    if not hasattr(image, "__array__"):
        raise UserError(f"Cannot use {name}: it is of type {type(image).__name__}. {_EXPECTED}.")
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise UserError(f"Cannot use {name}: it is a {pixels.dtype} array of shape {pixels.shape}. {_EXPECTED}.")
    return pixels


def _is_misread(image: Image.Image) -> bool:
    """Pillow drops channels that are stored as grey planes, and scrambles or inverts some of 16 bits."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags = image.tag_v2
    is_planar = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 1
    if 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ()):
        is_inverted = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        return is_inverted or (is_planar and image.info.get("compression") == "raw")
    return is_planar and image.mode == "L"


def in_memory(
    images: ImageBatch,
    labels: Sequence[object],
    patients: Sequence[object] | None = None,
    split: Sequence[str] | None = None,
) -> Dataset:
    """A labelled set for `train`, `evaluate`, `audit` or `calibrate`, with one value for each image in every argument.

    `images` are paths, PIL images or uint8 arrays `[height, width, 3]`, or one array `[image, height, width, 3]`.
    The other arguments mean what a manifest's columns do.

    >>> pixels = np.zeros((3, 64, 96, 3), np.uint8)
    >>> in_memory(pixels, labels=["benign", "invasive", "benign"], patients=[7, 8, None]).classes
    ('benign', 'invasive')
    """
    sources = as_sources(images)
    if not sources:
        raise UserError("There are no images. Give at least one.")
    given = {"label": labels, "patient": patients, "split": split}
    columns = {name: _cells(name, column, len(sources)) for name, column in given.items() if column is not None}
    examples = []
    for number, source in enumerate(sources):
        name = name_of(source if isinstance(source, Path) else number)
        cells = {"path": name} | {column: cells[number] for column, cells in columns.items()}
        examples.append(example_from(cells, source, where=name))
    return Dataset("memory", tuple(examples))


def _cells(name: str, column: Sequence[object], count: int) -> list[str]:
    cells = np.asarray(column) if hasattr(column, "__array__") else np.array(column, object)
    if cells.shape != (count,):
        raise UserError(f"There are {count} images, but the {name} values have shape {cells.shape}. Give one for each.")
    return ["" if cell is None else str(cell).strip() for cell in cells]
