"""The one pass that decodes every image and keeps what later steps need of it."""

import hashlib
import io
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Float
from PIL import Image

from mcua_jax.config import Branch
from mcua_jax.data import duplicates, quality
from mcua_jax.data.dataset import Example
from mcua_jax.data.images import Pixels, UnreadableImage, WholeSlide, decode, read_size, to_frame
from mcua_jax.data.rows import DiskRows
from mcua_jax.errors import UserError
from mcua_jax.progress import log, progress, read_ahead
from mcua_jax.tiling import Size

T = TypeVar("T")
Framing = tuple[Size, bool]
_THUMBNAIL = (256, 256)
_SHAPE_TOLERANCE = 1.1


@dataclass(frozen=True)
class Scan:
    """What is known of each image without a model. `digests` identify its exact pixels."""

    digests: np.ndarray
    sketches: duplicates.Sketches
    measures: Float[np.ndarray, "image measure"]
    thumbnails: list[bytes]
    frames: dict[Framing, DiskRows]


def framing(branch: Branch) -> Framing:
    """Branches with the same framing share their frames."""
    return branch.frame, branch.keep_aspect


def to_frames(picture: Image.Image, branches: Sequence[Branch]) -> dict[Framing, Pixels]:
    return {key: to_frame(picture, *key) for key in {framing(branch) for branch in branches}}


def read_sizes(examples: Sequence[Example]) -> list[Size]:
    """Reads headers only, so that a whole slide is refused at once."""
    try:
        return list(_read_all(examples, lambda example: read_size(example.source), "Listing"))
    except UserError as error:
        if not isinstance(error, WholeSlide):
            # Truncation shows only in decoding, and the user should get one list of everything to mend.
            list(_read_all(examples, lambda example: decode(example.source).size, "Checking"))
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


@contextmanager
def scanned(examples: Sequence[Example], branches: Sequence[Branch] = (), folder: Path | None = None) -> Iterator[Scan]:
    """Frames go to nameless files in `folder`, which vanish with the process and so cannot go stale."""

    def read(example: Example) -> tuple[tuple[str, np.ndarray, np.ndarray, bytes], dict[Framing, Pixels]]:
        picture = decode(example.source)
        digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()[:32]
        facts = digest, duplicates.sketch(picture), quality.measure(picture), _thumbnail(picture)
        return facts, to_frames(picture, branches)

    with ExitStack() as stack:
        frames = {
            key: DiskRows(stack.enter_context(tempfile.TemporaryFile(dir=folder)), (*key[0][::-1], 3), np.uint8)
            for key in {framing(branch) for branch in branches}
        }
        found = []
        for index, (facts, pixels) in enumerate(_read_all(examples, read, "Decoding")):
            found.append(facts)
            for key, rows in frames.items():
                rows.write(index, pixels[key])
        digests, sketches, measures, thumbnails = zip(*found, strict=True)
        yield Scan(np.array(digests), np.stack(sketches), np.stack(measures), list(thumbnails), frames)


def _thumbnail(picture: Image.Image) -> bytes:
    small, file = picture.copy(), io.BytesIO()
    small.thumbnail(_THUMBNAIL)
    small.save(file, "JPEG", quality=80)
    return file.getvalue()


def _read_all(examples: Sequence[Example], read: Callable[[Example], T], title: str) -> Iterator[T]:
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
    if failures:
        lines = [f"Cannot use {', '.join(paths)}: {reason}." for reason, paths in failures.items()]
        raise kind("\n".join([*lines, "Mend or remove these files."]))
