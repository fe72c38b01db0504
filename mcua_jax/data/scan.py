"""The one pass that decodes every image and keeps what later steps need of it."""

import hashlib
import io
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float
from PIL import Image

from mcua_jax.config import Branch
from mcua_jax.data import duplicates, quality
from mcua_jax.data.bag_rows import BagRows
from mcua_jax.data.bags import Bag, is_bag, read_bag
from mcua_jax.data.dataset import Example
from mcua_jax.data.images import Pixels, decode, read_size, to_frame
from mcua_jax.data.rows import DiskRows
from mcua_jax.errors import UnreadableImage, UserError, WholeSlide, first_few
from mcua_jax.progress import log, progress, read_ahead
from mcua_jax.tiling import Size

Framing = tuple[Size, bool]
_Facts = tuple[str, np.ndarray, np.ndarray, bytes]  # a digest, a sketch, measures and a thumbnail
_THUMBNAIL = (256, 256)
_SHAPE_TOLERANCE = 1.1
_MOST_NAMED = 5


@dataclass(frozen=True)
class Scan:
    """What is known of each image without a model. `digests` identify its exact pixels."""

    digests: np.ndarray
    sketches: duplicates.Sketches
    measures: Float[np.ndarray, "image measure"]
    thumbnails: list[bytes]
    frames: dict[Framing, DiskRows | BagRows]


def framing(branch: Branch) -> Framing:
    """Branches with the same framing share their frames."""
    return branch.frame, branch.keep_aspect


def to_frames(picture: Image.Image, branches: Sequence[Branch]) -> dict[Framing, Pixels]:
    return {key: to_frame(picture, *key) for key in {framing(branch) for branch in branches}}


def holds_bags(examples: Sequence[Example]) -> bool:
    """Whether these are feature files and not images."""
    bags = [example.path for example in examples if is_bag(example.source)]
    if 0 < len(bags) < len(examples):
        raise UserError(f"The data mixes images with feature files ({first_few(bags, 2)}). List one kind only.")
    return bool(bags)


def read_sizes(examples: Sequence[Example]) -> list[Size]:
    """Reads headers only, so that a whole slide is refused at once. Feature files have no size."""
    if holds_bags(examples):
        return []
    try:
        return list(read_all(examples, lambda example: read_size(example.source), "Listing"))
    except UserError as error:
        if not isinstance(error, WholeSlide):
            # Truncation shows only in decoding, and the user should get one list of everything to mend.
            list(read_all(examples, lambda example: decode(example.source).size, "Checking"))
        raise


def note_other_shapes(sizes: Sequence[Size], branches: Sequence[Branch], typical: Size) -> None:
    """Says when scaling to the frame will distort tissue or change its magnification."""
    shapes = np.sort(np.reshape(sizes, (-1, 2)), axis=1)[:, ::-1]
    stretched = np.zeros(len(shapes), bool)
    for width, height in {branch.frame for branch in branches if not branch.keep_aspect}:
        stretched |= _differs(shapes[:, 0] / shapes[:, 1], width / height)
    if stretched.any():
        log.warning(f"{stretched.sum()} images are stretched by over 10% to the config's size; keep_aspect avoids it.")
    if resized := _differs(shapes, np.array(typical)).any(1).sum():
        log.warning(
            f"{resized} images are not near the usual training size of {typical[0]}x{typical[1]}. "
            "Each is scaled whole to the same frame, so it should show about as much tissue."
        )


def _differs(values: np.ndarray, reference: np.ndarray | float) -> np.ndarray:
    return np.abs(np.log(values / reference)) > np.log(_SHAPE_TOLERANCE)


def digest_of(picture: Image.Image) -> str:
    return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()[:32]


def bag_width(examples: Sequence[Example]) -> int:
    """How many features the first bag has for each patch."""
    (width,) = read_all(examples[:1], lambda example: read_bag(example.source).features.shape[1], "Listing")
    return width


@contextmanager
def scanned(examples: Sequence[Example], branches: Sequence[Branch] = (), folder: Path | None = None) -> Iterator[Scan]:
    """Frames go to nameless files in `folder`, which vanish with the process and so cannot go stale."""
    with ExitStack() as stack:
        keys = {framing(branch) for branch in branches}
        files: dict[Framing, IO[bytes]] = {key: stack.enter_context(tempfile.TemporaryFile(dir=folder)) for key in keys}
        found, frames = _scan_bags(examples, files) if holds_bags(examples) else _scan_images(examples, files)
        digests, sketches, measures, thumbnails = zip(*found, strict=True)
        yield Scan(np.array(digests), np.stack(sketches), np.stack(measures), list(thumbnails), dict(frames))


def _scan_images(
    examples: Sequence[Example], files: dict[Framing, IO[bytes]]
) -> tuple[list[_Facts], dict[Framing, DiskRows]]:
    def read(example: Example) -> tuple[_Facts, dict[Framing, Pixels]]:
        picture = decode(example.source)
        facts = digest_of(picture), duplicates.sketch(picture), quality.measure(picture), thumbnail_of(picture)
        return facts, {key: to_frame(picture, *key) for key in files}

    frames = {key: DiskRows(file, (*key[0][::-1], 3), np.uint8) for key, file in files.items()}
    found = []
    for index, (facts, pixels) in enumerate(read_all(examples, read, "Decoding")):
        found.append(facts)
        for key, rows in frames.items():
            rows.write(index, pixels[key])
    return found, frames


def _scan_bags(
    examples: Sequence[Example], files: dict[Framing, IO[bytes]]
) -> tuple[list[_Facts], dict[Framing, BagRows]]:
    width = bag_width(examples)

    def read(example: Example) -> tuple[_Facts, Bag]:
        bag = read_bag(example.source, width)
        digest = bag.digest()
        return (digest, duplicates.sketch_of_digest(digest), quality.UNMEASURED, bag.thumbnail()), bag

    tables = {key: BagRows(file, width) for key, file in files.items()}
    found = []
    for facts, bag in read_all(examples, read, "Reading"):
        found.append(facts)
        for table in tables.values():
            table.append(bag)
    return found, tables


def thumbnail_of(picture: Image.Image) -> bytes:
    small, file = picture.copy(), io.BytesIO()
    small.thumbnail(_THUMBNAIL)
    if 0 in small.size:  # Pillow rounds a thin strip down to nothing
        small = picture.resize((max(small.width, 1), max(small.height, 1)))
    small.save(file, "JPEG", quality=80)
    return file.getvalue()


def read_all[T](examples: Sequence[Example], read: Callable[[Example], T], title: str) -> Iterator[T]:
    """Yields each result, and ends with one error that names every unreadable file."""

    def attempt(example: Example) -> T | UnreadableImage:
        try:
            return read(example)
        except UnreadableImage as error:
            return error

    failures, kind = defaultdict(list), UserError
    for example, result in zip(examples, progress(read_ahead(attempt, examples), title, len(examples)), strict=True):
        if isinstance(result, UnreadableImage):
            failures[str(result)].append(example.path)
            kind = WholeSlide if isinstance(result, WholeSlide) else kind
        else:
            yield result
    if len(examples) > _MOST_NAMED and sum(map(len, failures.values())) == len(examples):
        reason, paths = next(iter(failures.items()))
        raise kind(
            f"None of the {len(examples)} files can be used. For {first_few(paths, 3)}: {reason}.\n"
            "A manifest's paths are relative to the manifest itself."
        )
    if failures:
        lines = [f"Cannot use {', '.join(paths)}: {reason}." for reason, paths in failures.items()]
        raise kind("\n".join([*lines, "Mend or remove these files."]))
