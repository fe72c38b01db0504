"""What `--data` may name."""

import os
from dataclasses import replace
from pathlib import Path

from mcua_jax.data import public
from mcua_jax.data.dataset import Dataset
from mcua_jax.data.folders import find_images
from mcua_jax.data.layout import label_by_folder
from mcua_jax.data.manifest import read_manifest
from mcua_jax.data.memory import in_memory
from mcua_jax.data.reading import NONE, DataSource
from mcua_jax.data.synthetic import synthetic_dataset
from mcua_jax.data.tfds import read_tfds
from mcua_jax.errors import UserError
from mcua_jax.files import PathLike

Source = PathLike | DataSource | Dataset | tuple  # a tuple holds the arguments of `in_memory`


def open_source(source: Source, magnification: str = "40") -> Dataset:
    """A folder of class folders, a manifest, a public set's name, `tfds:NAME` or `synthetic`. Paths come first."""
    if isinstance(source, Dataset):
        return source
    if isinstance(source, tuple) and 2 <= len(source) <= 4:
        return in_memory(*source)
    if isinstance(source, str | os.PathLike):
        source = DataSource(source)
    if not isinstance(source, DataSource):
        raise UserError("data must be a path, a set's name, (images, labels) or mcua_jax.in_memory(images, labels).")
    dataset = _open_path(source, magnification)
    return replace(dataset, examples=tuple(source.with_patients(dataset.examples)))


def _open_path(source: DataSource, magnification: str) -> Dataset:
    name, path = str(source.path), Path(source.path).expanduser()
    if path.is_file():
        if source.layout:
            raise UserError(f"--layout is for folders, and {name} is a manifest. Leave the flag out.")
        stated = ({"patient": NONE} if source.patient_pattern else {}) | source.columns
        return Dataset(path.stem, tuple(read_manifest(path, stated)))
    if source.columns and (path.exists() or name in public.ARCHIVES):
        raise UserError(f"--{next(iter(source.columns))}_column is for a manifest, and {name} is not one.")
    if name and path.is_dir():
        root = path.resolve()
        files = find_images(root)
        known = None if source.layout else public.recognise(root, files, magnification)
        return known or Dataset(root.name, tuple(label_by_folder(root, files, source.layout)))
    if name in public.ARCHIVES:
        return replace(_open_path(replace(source, path=public.download(name)), magnification), name=name)
    if name.startswith("tfds:"):
        return read_tfds(name.removeprefix("tfds:"))
    if name == "synthetic":
        return synthetic_dataset()
    raise UserError(
        f"--data={name} does not exist. Give a folder of class folders, a manifest, "
        f"{', '.join(public.ARCHIVES)} or tfds:NAME."
    )
