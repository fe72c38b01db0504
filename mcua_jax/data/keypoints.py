"""SIFT keypoints, and the pairs of pictures that have several of them in the same arrangement.

A point is the complex number x + iy, so that turning and zooming is a product, and mirroring is the conjugate.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Complex, Float, Int, UInt8

from mcua_jax.data.likeness import Grey
from mcua_jax.progress import read_ahead

Descriptors = UInt8[np.ndarray, "point 128"]
# A descriptor is 4 x 4 cells of 8 directions. A mirror reverses its rows and negates its directions.
_MIRROR = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
_KEY_LENGTH = 32
_SORTED_COMPONENTS = 16
_NEIGHBOURS = 4
_MIN_SIMILARITY = 0.9
_TOLERANCE = 0.35  # in radians, and in the logarithm of the zoom
_MIN_SPAN = 5
_COMPARED = 8
_CHUNK = 16384


class Keypoints(NamedTuple):
    """An axis has its keypoint's direction and size."""

    points: Complex[np.ndarray, " point"]
    axes: Complex[np.ndarray, " point"]
    descriptors: Descriptors

    def take(self, rows: np.ndarray) -> "Keypoints":
        return Keypoints(self.points[rows], self.axes[rows], self.descriptors[rows])

    def mirrored(self) -> "Keypoints":
        return Keypoints(self.points.conj(), self.axes.conj(), self.descriptors[:, _MIRROR])


NO_KEYPOINTS = Keypoints(np.empty(0, np.complex64), np.empty(0, np.complex64), np.empty((0, 128), np.uint8))


class Proposal(NamedTuple):
    """A point z of picture `one`, conjugated if `mirrored`, may lie near `factor * z + shift` in picture `other`."""

    one: int
    other: int
    mirrored: bool
    factor: complex
    shift: complex


def detect(picture: Grey, most: int) -> Keypoints:
    # Less blur and a lower threshold than the defaults leave enough keypoints in small and pale tiles.
    sift = cv2.SIFT.create(nfeatures=round(1.3 * most), contrastThreshold=0.01, sigma=1.2)
    found, histograms = sift.detectAndCompute(picture, None)
    if not found:
        return NO_KEYPOINTS
    x, y, size, angle, response = np.array([(*point.pt, point.size, point.angle, point.response) for point in found]).T
    points = (x + 1j * y).astype(np.complex64)
    axes = (size * np.exp(1j * np.radians(angle))).astype(np.complex64)
    # Square roots of the shares match better than the histograms do (RootSIFT).
    shares = histograms / np.maximum(histograms.sum(axis=1, keepdims=True), 1)
    descriptors = np.round(255 * np.sqrt(shares)).astype(np.uint8)
    # Large keypoints come first, because a copy at another zoom has those too.
    order = np.lexsort((angle, y, x, -response * size))
    return Keypoints(points, axes, descriptors).take(order[:most])


def unit(descriptors: Descriptors) -> Float[np.ndarray, "point 128"]:
    return descriptors / np.float32(255)


def propose(pictures: Sequence[Keypoints]) -> Iterator[Proposal]:
    """The likeliest first."""
    owners = np.repeat(np.arange(len(pictures)), [len(picture.points) for picture in pictures])
    if len(owners) <= _NEIGHBOURS:
        return
    keypoints = Keypoints(*map(np.concatenate, zip(*pictures, strict=True)))
    first, second, mirrored = _matches(keypoints.descriptors, owners)
    sources = np.where(mirrored, keypoints.points[first].conj(), keypoints.points[first])
    source_axes = np.where(mirrored, keypoints.axes[first].conj(), keypoints.axes[first])
    targets = keypoints.points[second]
    factors = keypoints.axes[second] / source_axes
    groups = 2 * (owners[first] * len(pictures) + owners[second]) + mirrored
    support, partners = _support(groups, sources, targets, factors)
    ranked = np.argsort(-support, kind="stable")[: np.count_nonzero(support)]
    _, best_of_groups = np.unique(groups[ranked], return_index=True)
    for match in ranked[np.sort(best_of_groups)]:
        partner = partners[match]
        factor = (targets[partner] - targets[match]) / (sources[partner] - sources[match])
        shift = targets[match] - factor * sources[match]
        yield Proposal(int(owners[first[match]]), int(owners[second[match]]), bool(mirrored[match]), factor, shift)


def _matches(
    descriptors: Descriptors, owners: Int[np.ndarray, " point"]
) -> tuple[Int[np.ndarray, " match"], Int[np.ndarray, " match"], Bool[np.ndarray, " match"]]:
    """Like keypoints of different pictures, and whether one is the other's mirror image."""
    keys = _keys(descriptors)
    cv2.setRNGSeed(0)  # the trees are random
    index = cv2.flann.Index(keys, {"algorithm": 1, "trees": 4})

    def search(rows: Int[np.ndarray, " query"]) -> Int[np.ndarray, " match"]:
        neighbours, _ = index.knnSearch(keys[rows], _NEIGHBOURS + 1, params={"checks": 32})
        queries = unit(descriptors[rows])
        mirrored_queries = queries[:, _MIRROR]
        codes = []
        for column in neighbours.T:
            answers = unit(descriptors[column])
            direct = np.einsum("pd,pd->p", queries, answers)
            mirrored = np.einsum("pd,pd->p", mirrored_queries, answers)
            kept = (owners[rows] != owners[column]) & (np.maximum(direct, mirrored) > _MIN_SIMILARITY)
            code = 2 * (np.minimum(rows, column) * len(keys) + np.maximum(rows, column)) + (mirrored > direct)
            codes.append(code[kept])
        return np.concatenate(codes)

    # Like queries walk the same branches, and in this order they find them in the processor's cache.
    leading = keys[:, -_SORTED_COMPONENTS:]
    order = np.lexsort((leading > leading.mean(axis=0)).T)
    codes = list(read_ahead(search, np.array_split(order, len(order) // _CHUNK + 1)))
    pairs, is_mirrored = np.divmod(np.unique(np.concatenate(codes)), 2)
    return pairs // len(keys), pairs % len(keys), is_mirrored.astype(bool)


def _keys(descriptors: Descriptors) -> Float[np.ndarray, "point key"]:
    """Short forms that a mirror does not change, so that one search finds both kinds of match."""

    def unsided(part: Descriptors) -> Float[np.ndarray, "point 128"]:
        upper = unit(part[:, :64])
        lower = unit(part[:, _MIRROR[:64]])
        return np.hstack([upper + lower, np.abs(upper - lower)])

    sample = unsided(descriptors[:: len(descriptors) // _CHUNK + 1])
    _, components = np.linalg.eigh(np.cov(sample.T))
    projection = components[:, -_KEY_LENGTH:].astype(np.float32)
    parts = np.array_split(descriptors, len(descriptors) // _CHUNK + 1)
    return np.concatenate([unsided(part) @ projection for part in parts])


def _support(
    groups: Int[np.ndarray, " match"],
    sources: Complex[np.ndarray, " match"],
    targets: Complex[np.ndarray, " match"],
    factors: Complex[np.ndarray, " match"],
) -> tuple[Int[np.ndarray, " match"], Int[np.ndarray, " match"]]:
    """How many others of its group move as each match does, and the farthest of them, which best fixes the motion."""
    support = np.zeros(len(groups), np.int32)
    partners = np.arange(len(groups))
    # In order of angle, the matches that agree lie close together, so a few comparisons for each are enough.
    order = np.lexsort((np.angle(factors), groups))
    sorted_groups = groups[order]
    for offset in range(1, _COMPARED + 1):
        places = np.flatnonzero(sorted_groups[:-offset] == sorted_groups[offset:])
        one, other = order[places], order[places + offset]
        before = sources[other] - sources[one]
        after = targets[other] - targets[one]
        agree = np.minimum(np.abs(before), np.abs(after)) > _MIN_SPAN
        for factor in (factors[one], factors[other]):
            agree &= np.abs(factor * before - after) < _TOLERANCE * np.abs(after)
        one, other = one[agree], other[agree]
        support[one] += 1
        farther = np.abs(before[agree]) > np.abs(sources[partners[one]] - sources[one])
        partners[one[farther]] = other[farther]
    return support, partners
