"""What `predict`, `explain` and `embed` take: files, folders, manifests and images in memory."""

from pathlib import Path
from typing import Any

from mcua_jax.data.dataset import Example, ImageSource
from mcua_jax.data.folders import find_images
from mcua_jax.data.manifest import read_manifest
from mcua_jax.data.memory import ImageBatch, ImageLike, as_sources, name_of
from mcua_jax.data.reading import DataSource
from mcua_jax.data.sheets import SHEET_SUFFIXES
from mcua_jax.errors import UserError

Key = Path | int  # a file's path, or the position of an image in memory
Inputs = ImageBatch | DataSource | list[ImageLike | DataSource]


def list_examples(inputs: Inputs) -> list[tuple[Key, Example]]:
    """Every row of each manifest, and each other image once. They need have no label."""
    given: Any = [inputs] if isinstance(inputs, DataSource) else inputs
    items = given if isinstance(given, list) else as_sources(given)
    sources = as_sources([item.path if isinstance(item, DataSource) else item for item in items])
    if not sources:
        raise UserError("Name at least one image or folder after the flags.")
    listed: list[tuple[Key, Example]] = []
    seen: set[Path] = set()
    for number, (item, source) in enumerate(zip(items, sources, strict=True)):
        if not isinstance(source, Path):
            listed.append((number, Example(name_of(number), source, "")))
            continue
        if not source.exists():
            raise UserError(f"{source} does not exist. Check the path.")
        reading = item if isinstance(item, DataSource) else DataSource(source)
        if source.is_file() and source.suffix.lower() in SHEET_SUFFIXES:
            rows = reading.with_patients(read_manifest(source, reading.columns, labelled=False))
            listed += [(source.parent / row.path, row) for row in rows]
        else:
            files = [file for file in (find_images(source) if source.is_dir() else [source]) if file not in seen]
            listed += zip(
                files, reading.with_patients([Example(name_of(file), file, "") for file in files]), strict=True
            )
            seen.update(files)
    return listed


def list_inputs(inputs: ImageBatch) -> dict[Key, ImageSource]:
    """Each image once."""
    return {key: example.source for key, example in list_examples(inputs)}
