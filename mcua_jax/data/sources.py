"""What `--data` may name."""

from dataclasses import replace
from pathlib import Path

from mcua_jax.data import public
from mcua_jax.data.dataset import Dataset
from mcua_jax.data.folders import find_images, label_by_folder
from mcua_jax.data.manifest import read_manifest
from mcua_jax.data.synthetic import synthetic_dataset
from mcua_jax.data.tfds import read_tfds
from mcua_jax.errors import UserError
from mcua_jax.files import PathLike

Source = PathLike | Dataset


def open_source(source: Source, magnification: str = "40") -> Dataset:
    """A folder of class folders, a manifest, a public set's name, `tfds:NAME` or `synthetic`. Paths come first."""
    if isinstance(source, Dataset):
        return source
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
