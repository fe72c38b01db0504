"""Finding every kind of copy, also those that augmentation makes: turned by any angle, cropped, zoomed or shifted."""

import io
from collections.abc import Callable

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from mcua_jax.data.duplicates import Links, Sketches, duplicate_pairs
from mcua_jax.progress import log, progress, read_ahead

Thumbnails = Callable[[int], bytes]
MOST_IMAGES = 100_000
_SIDES = 64, 160  # the longer side is brought into this range: tiny tiles have too few keypoints, large ones are slow
_PIXELS_PER_KEYPOINT = 100
_FEWEST_KEYPOINTS, _MOST_KEYPOINTS = 48, 200
_KEYPOINTS_IN_ALL = 2_000_000


def find_copies(sketches: Sketches, digests: np.ndarray, thumbnail: Thumbnails | None) -> Int[np.ndarray, "pair 2"]:
    """Enough pairs of rows to connect every set of copies, in near linear time.

    Keypoints propose a pair and its alignment, and the pixels decide.
    `thumbnail` gives a row's JPEG, and is None for feature files, of which only exact copies count.
    """
    pairs = duplicate_pairs(sketches, digests)
    if thumbnail is None:
        return pairs
    _, first = np.unique(digests, return_index=True)
    if len(first) > MOST_IMAGES:
        log.info(f"Among over {MOST_IMAGES:,} images, copies that were cropped or turned at a slant are not sought.")
        return pairs
    links = Links(len(digests), pairs)
    _link_by_keypoints(np.sort(first).tolist(), thumbnail, links)
    return links.pairs()


def _link_by_keypoints(rows: list[int], thumbnail: Thumbnails, links: Links) -> None:
    # Imported here, so that OpenCV is loaded only by the commands that look for copies.
    from mcua_jax.data import alignment, keypoints

    def detect(row: int) -> keypoints.Keypoints:
        picture = _grey(thumbnail(row))
        if picture is None:
            return keypoints.NO_KEYPOINTS
        wanted = np.clip(picture.size // _PIXELS_PER_KEYPOINT, _FEWEST_KEYPOINTS, _MOST_KEYPOINTS)
        return keypoints.detect(picture, min(int(wanted), _KEYPOINTS_IN_ALL // len(rows)))

    found = list(progress(read_ahead(detect, rows), "Seeking copies", len(rows)))
    for proposal in keypoints.propose(found):
        pair = rows[proposal.one], rows[proposal.other]
        if not links.is_worth_testing(*pair):
            continue
        affine = alignment.align(found[proposal.one], found[proposal.other], proposal)
        if affine is None:
            links.record(*pair, are_copies=False)
            continue
        one, other = (_grey(thumbnail(row)) for row in pair)
        links.record(*pair, are_copies=one is not None and other is not None and alignment.is_copy(one, other, affine))


def _grey(thumbnail: bytes) -> UInt8[np.ndarray, "height width"] | None:
    """None for bytes that are no picture, which leaves that image to its sketch."""
    try:
        picture = Image.open(io.BytesIO(thumbnail), formats=["JPEG"]).convert("L")
    except OSError:
        return None
    side = max(picture.size)
    zoom = np.clip(side, *_SIDES) / side
    width, height = (max(round(zoom * length), 1) for length in picture.size)
    return np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))
