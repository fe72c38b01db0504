"""What `predict`, `explain` and `embed` take: files, folders, manifests and images in memory."""

from pathlib import Path

from mcua_jax.data.dataset import Example, ImageSource
from mcua_jax.data.folders import find_images
from mcua_jax.data.manifest import MANIFEST_SUFFIXES, read_manifest
from mcua_jax.data.memory import ImageBatch, as_sources, name_of
from mcua_jax.errors import UserError

Key = Path | int  # a file's path, or the position of an image in memory


def list_examples(inputs: ImageBatch) -> list[tuple[Key, Example]]:
    """Every row of each manifest, and each other image once. They need have no label."""
    sources = as_sources(inputs)
    if not sources:
        raise UserError("Name at least one image or folder after the flags.")
    listed: list[tuple[Key, Example]] = []
    seen: set[Path] = set()
    for number, source in enumerate(sources):
        if not isinstance(source, Path):
            listed.append((number, Example(name_of(number), source, "")))
        elif not source.exists():
            raise UserError(f"{source} does not exist. Check the path.")
        elif source.is_file() and source.suffix.lower() in MANIFEST_SUFFIXES:
            listed += [(source.parent / row.path, row) for row in read_manifest(source, labelled=False)]
        else:
            files = [file for file in (find_images(source) if source.is_dir() else [source]) if file not in seen]
            listed += [(file, Example(name_of(file), file, "")) for file in files]
            seen.update(files)
    return listed


def list_inputs(inputs: ImageBatch) -> dict[Key, ImageSource]:
    """Each image once."""
    return {key: example.source for key, example in list_examples(inputs)}
