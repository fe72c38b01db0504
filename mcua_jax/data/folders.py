"""Finding images in folders."""

import os
from pathlib import Path

from mcua_jax.data.images import BAG_SUFFIXES, SLIDE_SUFFIXES
from mcua_jax.errors import UserError, first_few
from mcua_jax.progress import log

_READABLE = {".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".jp2", ".ppm", ".avif"}
# Formats that we cannot read are listed too, so that they are refused by name and not passed over.
_IMAGE_SUFFIXES = _READABLE | SLIDE_SUFFIXES | {".heic", ".czi", ".nd2", ".lif", ".dcm", ".jxl", ".vsi"}
LISTED_SUFFIXES = _IMAGE_SUFFIXES | BAG_SUFFIXES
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
