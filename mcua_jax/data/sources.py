"""What `--data` may name."""

import os
from dataclasses import replace
from pathlib import Path

from mcua_jax.data import public
from mcua_jax.data.dataset import Dataset
from mcua_jax.data.folders import find_images, label_by_folder
from mcua_jax.data.manifest import read_manifest
from mcua_jax.data.memory import in_memory
from mcua_jax.data.synthetic import synthetic_dataset
from mcua_jax.data.tfds import read_tfds
from mcua_jax.errors import UserError
from mcua_jax.files import PathLike

Source = PathLike | Dataset | tuple  # a tuple holds the arguments of `in_memory`


def open_source(source: Source, magnification: str = "40") -> Dataset:
    """A folder of class folders, a manifest, a public set's name, `tfds:NAME` or `synthetic`. Paths come first."""
    if isinstance(source, Dataset):
        return source
    if isinstance(source, tuple) and 2 <= len(source) <= 4:
        return in_memory(*source)
    if not isinstance(source, str | os.PathLike):
        raise UserError("data must be a path, a set's name, (images, labels) or mcua_jax.in_memory(images, labels).")
    name, path = str(source), Path(source).expanduser()
    if name and path.is_dir():
        root = path.resolve()
        files = find_images(root)
        return public.recognise(root, files, magnification) or Dataset(root.name, tuple(label_by_folder(root, files)))
    if path.is_file():
        return Dataset(path.stem, tuple(read_manifest(path)))
    if name in public.ARCHIVES:
        return replace(open_source(public.download(name), magnification), name=name)
    if name.startswith("tfds:"):
        return read_tfds(name.removeprefix("tfds:"))
    if name == "synthetic":
        return synthetic_dataset()
    raise UserError(
        f"--data={name} does not exist. Give a folder of class folders, a CSV manifest, "
        f"{', '.join(public.ARCHIVES)} or tfds:NAME."
    )
