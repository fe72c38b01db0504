"""The papers' data sets: downloading them, and recognising a copy that is already unpacked."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from mcua_jax.data.dataset import Dataset, Example, side_named
from mcua_jax.data.layout import label_by_folder
from mcua_jax.errors import UserError, first_few
from mcua_jax.files import cache_folder
from mcua_jax.progress import log


@dataclass(frozen=True)
class Archive:
    """`checksum` is `algorithm:digest`, or the address of a Zenodo record that states it."""

    url: str
    checksum: str
    licence: str
    members: tuple[str, ...] | None = None


ARCHIVES = {
    "bach": Archive(
        "https://zenodo.org/records/3632035/files/ICIAR2018_BACH_Challenge.zip",
        "md5:8ae1801334aa943c44627c1eef3631b2",
        "BACH (Aresta et al., 2019) is licensed CC BY-NC-ND 4.0.",
        members=("ICIAR2018_BACH_Challenge/Photos",),
    ),
    "breakhis": Archive(
        "https://www.inf.ufpr.br/vri/databases/BreaKHis_v1.tar.gz",
        "sha256:d118014cf8a58f6d1fc4571e55efb523c932c85cfba2fb05627e455fc40bd640",
        "BreakHis (Spanhol et al., 2016): sources disagree on its licence; ask its publisher, UFPR, before any use "
        "beyond non-commercial research.",
    ),
    "grading": Archive(
        "https://zenodo.org/records/834910/files/Dataset.zip",
        "https://zenodo.org/api/records/834910",
        "The breast carcinoma grading set (Zioga et al., 2017) is licensed CC BY 4.0.",
    ),
}

BACH_MICRONS_PER_PIXEL = 0.42
_BACH_CLASSES = {"n": "Normal", "b": "Benign", "is": "InSitu", "iv": "Invasive"}
# For each file prefix: the first image number with a known patient, then runs of (patient, images).
_BACH_PATIENTS = {
    "n": (46, ((16, 6), (17, 4), (18, 5), (22, 2), (20, 1), (21, 5))),
    "b": (32, ((11, 4), (12, 3), (13, 2), (15, 1), (16, 3), (17, 14), (18, 1), (19, 1), (20, 3), (21, 6), (14, 21))),
    "is": (40, ((23, 14), (25, 1), (26, 1), (22, 1), (24, 1), (14, 12))),
    "iv": (41, ((27, 2), (28, 2), (29, 1), (25, 1), (26, 1), (30, 2), (31, 4), (32, 2), (33, 2), (22, 1), (19, 2),
                (34, 2), (35, 1), (36, 1), (37, 2), (38, 2), (39, 2), (14, 3))),
}  # fmt: skip
_BACH_NAME = re.compile(r"(n|b|is|iv)(\d{3})\.tif")
_BREAKHIS_NAME = re.compile(r"SOB_(?P<subtype>[BM]_[A-Z]+)-(?P<case>\d+-\d+)[A-Z]*-(?P<magnification>\d+)-\d+")


def download(name: str) -> Path:
    """Fetches, verifies and unpacks a set the first time, and returns its folder."""
    from mcua_jax.data.download import fetch, unpack

    archive, folder = ARCHIVES[name], cache_folder() / "data" / name
    log.info(archive.licence)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.is_dir():
            return folder
        scratch = folder.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)
        file = folder.parent / archive.url.rpartition("/")[2]
        fetch(archive.url, _checksum(archive, file.name), file)
        unpack(file, scratch, archive.members)
        scratch.rename(folder)
        file.unlink()
    return folder


def _checksum(archive: Archive, file: str) -> str:
    from mcua_jax.data.download import fetch_json

    if "://" not in archive.checksum:
        return archive.checksum
    record = fetch_json(archive.checksum)
    try:
        return {entry["key"]: entry["checksum"] for entry in record["files"]}[file]
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{archive.checksum} gives no checksum for {file}.\nDownload {archive.url} and pass it unpacked as --data."
        ) from error


def recognise(root: Path, files: list[Path], magnification: str) -> Dataset | None:
    """BACH or BreakHis as its archive unpacks, with the patients that the file names give."""
    if all(_BREAKHIS_NAME.fullmatch(file.stem) for file in files):
        return Dataset(root.name, tuple(_breakhis_examples(root, files, magnification)))
    photos = [file for file in files if file.parent.parent.name == "Photos" and _BACH_NAME.fullmatch(file.name)]
    others = {file for file in files if "WSI" not in file.relative_to(root).parts} - set(photos)
    if photos and others:
        raise UserError(
            f"{root} is BACH with other images added: {first_few(sorted(others))}. List them in a manifest."
        )
    if photos:
        return Dataset(root.name, tuple(_bach_example(root, file) for file in photos), BACH_MICRONS_PER_PIXEL)
    return None


def _bach_example(root: Path, file: Path) -> Example:
    prefix, number = _BACH_NAME.findall(file.name)[0]
    first, runs = _BACH_PATIENTS[prefix]
    patients = dict(enumerate((str(patient) for patient, count in runs for _ in range(count)), first))
    return Example(file.relative_to(root).as_posix(), file, _BACH_CLASSES[prefix], patients.get(int(number), ""))


def _breakhis_examples(root: Path, files: list[Path], magnification: str) -> list[Example]:
    """The patient is the case number without its letters, since one case recurs under several suffixes."""
    names, examples = [_BREAKHIS_NAME.findall(file.stem)[0] for file in files], []
    magnification = _magnification(root, magnification, {power for _, _, power in names})
    own_labels = _folder_labels(root, files, [subtype for subtype, _, _ in names])
    for row, (file, (subtype, case, power)) in enumerate(zip(files, names, strict=True)):
        path = file.relative_to(root)
        if magnification in (power, "all"):
            label = own_labels[row] if own_labels else {"B": "benign", "M": "malignant"}[subtype[0]]
            side = next(filter(None, map(side_named, path.parts[:-1])), "")
            examples.append(Example(path.as_posix(), file, label, case, side))
    if len(examples) < len(files):
        log.warning(f"Using the {len(examples)} of {len(files)} BreakHis images at {magnification}X (magnification).")
    return examples


def _magnification(root: Path, wanted: str, present: set[str]) -> str:
    """The default, 40X, gives way to a folder's only magnification. Any other was asked for, and must be there."""
    if wanted in (*present, "all"):
        return wanted
    powers = sorted(present, key=int)
    if wanted == "40" and len(powers) == 1:
        log.warning(f"Using the BreakHis images at {powers[0]}X, the only magnification in {root}.")
        return powers[0]
    raise UserError(
        f"{root} has no BreakHis image at {wanted}X. Set --config.magnification to {', '.join(powers)} or all."
    )


def _folder_labels(root: Path, files: list[Path], subtypes: list[str]) -> list[str] | None:
    """The folders' names if they sort the images by diagnosis, and not by case or magnification."""
    try:
        labels = [example.label for example in label_by_folder(root, files, layout="class")]
    except UserError:
        return None
    by_subtype = len(set(zip(subtypes, labels, strict=True))) == len(set(subtypes))
    return labels if by_subtype and len(set(labels)) > 1 else None
