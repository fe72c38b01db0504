"""Finding images in folders, and reading labels off the folder names."""

import itertools
import os
from pathlib import Path

from mcua_jax.data.dataset import Example, side_named
from mcua_jax.data.images import BAG_SUFFIXES, SLIDE_SUFFIXES
from mcua_jax.errors import UserError, first_few
from mcua_jax.progress import log

_READABLE = {".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".jp2", ".ppm", ".avif"}
# Formats that we cannot read are listed too, so that they are refused by name and not passed over.
_IMAGE_SUFFIXES = _READABLE | SLIDE_SUFFIXES | {".heic", ".czi", ".nd2", ".lif", ".dcm", ".jxl", ".vsi"}
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", ".ds_store", "__macosx", "@eadir", "$recycle.bin"}


def find_images(root: Path) -> list[Path]:
    """Every image below `root` in name order or, if there is none, every feature file.

    Anything else is named in the log, unless a system left it.
    """
    images: list[Path] = []
    others: list[Path] = []
    for folder, subfolders, files in os.walk(root, onerror=_refuse, followlinks=True):
        here = Path(folder)
        others += [here / name for name in subfolders if name.startswith(".") and not _is_stray(name)]
        subfolders[:] = [
            name
            for name in subfolders
            if not (name.startswith(".") or _is_stray(name) or here.resolve().is_relative_to((here / name).resolve()))
        ]
        for path in (here / name for name in files if not _is_stray(name)):
            (images if path.suffix.lower() in _IMAGE_SUFFIXES else others).append(path)
    if not images:
        images = [path for path in others if path.suffix.lower() in BAG_SUFFIXES]
        others = [path for path in others if path.suffix.lower() not in BAG_SUFFIXES]
    if others:
        names = first_few(sorted(path.relative_to(root).as_posix() for path in others))
        log.warning(f"Passed over in {root}, as hidden folders or files with no image extension: {names}.")
    if not images:
        raise UserError(f"{root} holds no images. TIFF, PNG, JPEG and BMP files are read.")
    return sorted(images)


def _is_stray(name: str) -> bool:
    return name.startswith("._") or name.lower() in _SYSTEM_FILES


def _refuse(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}.")


def label_by_folder(root: Path, files: list[Path]) -> list[Example]:
    """The class is the first folder at which the images part, below any `train` and `test` folders."""
    folders = _unwrapped([file.relative_to(root).parts[:-1] for file in files])
    sides = [side_named(parts[0]) if parts else None for parts in folders]
    if any(sides):
        if outside := [file.relative_to(root) for file, side in zip(files, sides, strict=True) if not side]:
            raise UserError(f"{root} has split folders, and images outside them: {first_few(outside)}. Move those.")
        # An archive of one side often repeats its name, as in train/train.
        folders = _unwrapped([tuple(itertools.dropwhile(side_named, parts)) for parts in folders])
    if loose := [file.relative_to(root) for file, parts in zip(files, folders, strict=True) if not parts]:
        raise UserError(
            f"{root} has images in no class folder: {first_few(loose)}. Move them into one, or use a manifest."
        )
    _note_repeated_subfolders(root, folders)
    return [
        Example(file.relative_to(root).as_posix(), file, parts[0].strip(), side=side or "")
        for file, parts, side in zip(files, folders, sides, strict=True)
    ]


def _unwrapped(folders: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Archives often wrap everything in a folder or two."""
    while all(len(parts) > 1 for parts in folders) and len({parts[0] for parts in folders}) == 1:
        folders = [parts[1:] for parts in folders]
    return folders


def _note_repeated_subfolders(root: Path, folders: list[tuple[str, ...]]) -> None:
    """`benign/40X` and `40X/benign` have one shape, so only the user can tell which level is the class."""
    below: dict[str, set[tuple[str, ...]]] = {}
    for parts in folders:
        below.setdefault(parts[0], set()).add(parts[1:2])
    first, *others = below.values()
    if others and len(first) > 1 and all(names == first for names in others):
        log.warning(
            f"The classes of {root} are taken to be {first_few(below)}. "
            f"If they are the subfolders ({first_few(sorted(map(''.join, first)))}), use a manifest instead."
        )
