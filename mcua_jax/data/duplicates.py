"""The quick test for copies, by sketches: the same whole picture, even re-saved, rescaled, mirrored or on its side."""

from collections import defaultdict

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image
from scipy import fft, sparse, spatial
from scipy.cluster.hierarchy import DisjointSet

SIDE = 32
Sketches = UInt8[np.ndarray, "image 32 32"]
_MIN_CORRELATION = 0.98
_NEIGHBOURS = 6
_CHUNK = 2048
_MOST_FAILURES = 2
_WINDOW = 5
_SQUARE, _MIN_FILLING = 13, 0.7
_MIN_ALIKE_SHARE = 0.85
_FREQUENCY = np.add.outer(np.arange(16), np.arange(16))
# Lighting fills the lowest frequencies of unrelated pictures alike, so they are left out.
_BAND = _FREQUENCY >= 4
_PARITY = (-1.0) ** np.arange(16)


class Links:
    """The copies found so far. Pairs are offered likeliest first, and each image has only a few tests to fail."""

    def __init__(self, count: int, pairs: Int[np.ndarray, "pair 2"]) -> None:
        self._failures = [0] * count
        self._sets = DisjointSet()
        self._pairs: list[tuple[int, int]] = []
        for one, other in pairs.tolist():
            self.record(one, other, are_copies=True)

    def is_worth_testing(self, one: int, other: int) -> bool:
        if min(self._failures[one], self._failures[other]) >= _MOST_FAILURES:
            return False
        return not (one in self._sets and other in self._sets and self._sets.connected(one, other))

    def record(self, one: int, other: int, are_copies: bool) -> None:
        if are_copies:
            self._sets.add(one)
            self._sets.add(other)
            self._sets.merge(one, other)
            self._pairs.append((min(one, other), max(one, other)))
        else:
            self._failures[one] += 1
            self._failures[other] += 1

    def pairs(self) -> Int[np.ndarray, "pair 2"]:
        return np.array(sorted(self._pairs), np.intp).reshape(-1, 2)


def sketch(picture: Image.Image) -> UInt8[np.ndarray, "32 32"]:
    thumbnail = picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BOX)
    return np.asarray(thumbnail)


def sketch_of_digest(digest: str) -> UInt8[np.ndarray, "32 32"]:
    """For what has no picture: noise, which only an exact copy shares."""
    return np.random.default_rng(int(digest, 16)).integers(256, size=(SIDE, SIDE), dtype=np.uint8)


def duplicate_pairs(sketches: Sketches, digests: np.ndarray) -> Int[np.ndarray, "pair 2"]:
    """Enough pairs of rows to connect every set of copies. `digests` identify exact pixels."""
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    exact_pairs = np.stack([first[inverse], np.arange(len(digests))], axis=1)
    # Pure white or black tiles are equal without being copies, and would chain their patients together.
    exact_pairs = exact_pairs[np.ptp(sketches, axis=(1, 2)) > 0]
    links = Links(len(digests), exact_pairs[exact_pairs[:, 0] != exact_pairs[:, 1]])

    chunks = [first[start : start + _CHUNK] for start in range(0, len(first), _CHUNK)]
    spectra = np.concatenate([_spectra(sketches[rows]) for rows in chunks])
    textured = spectra.any(axis=(1, 2))
    textured_rows = first[textured]
    for one, other in textured_rows[_similar(spectra[textured])].tolist():
        if links.is_worth_testing(one, other):
            links.record(one, other, _have_same_detail(sketches[one], sketches[other]))
    return links.pairs()


def _have_same_detail(one: UInt8[np.ndarray, "32 32"], other: UInt8[np.ndarray, "32 32"]) -> bool:
    """Spectra agree also where distinct pictures share a dark frame or the edge of a section."""
    from mcua_jax.data.likeness import likeness  # loads OpenCV, which most sets never need here

    sides = [other, other[::-1], other[:, ::-1], other[::-1, ::-1]]
    poses = np.stack([*sides, *(side.T for side in sides)])
    # A symmetric frame adds the same to every pose's product, so the detail chooses among them.
    pose = poses[np.argmax(poses.reshape(8, -1) @ one.ravel().astype(np.float64))]
    found = likeness(one, pose, _WINDOW)
    return found.share >= _MIN_ALIKE_SHARE and found.fullest_square(_SQUARE) >= _MIN_FILLING


def _spectra(sketches: Sketches) -> Float[np.ndarray, "image 16 16"]:
    """Cosine spectra of unit length, or zero for a picture too flat to compare."""
    spectra = fft.dctn(sketches.astype(np.float32), axes=(1, 2), norm="ortho")
    spectra = spectra[:, :16, :16] * _BAND
    length = np.linalg.norm(spectra, axis=(1, 2), keepdims=True)
    return spectra * (length > SIDE) / np.maximum(length, 1)


def _similar(spectra: Float[np.ndarray, "image 16 16"]) -> Int[np.ndarray, "pair 2"]:
    """The most similar first."""
    # A mirror changes only signs in the spectrum and a turn also transposes it, so these keys ignore both.
    # A tree over them proposes a few candidates for each picture, where all pairs would take quadratic time.
    magnitudes = np.abs(spectra)
    symmetric = magnitudes + magnitudes.swapaxes(1, 2)
    key_frequencies = np.triu(_BAND & (_FREQUENCY < 9))
    keys = symmetric[:, key_frequencies] / 2
    _, neighbours = spatial.KDTree(keys).query(keys, k=_NEIGHBOURS, eps=1, distance_upper_bound=0.12)
    found = neighbours < len(keys)
    itself = neighbours == np.arange(len(keys))[:, None]
    rows, ranks = np.nonzero(found & ~itself)
    candidates = np.stack([rows, neighbours[rows, ranks]], axis=1)
    candidates = np.unique(np.sort(candidates, axis=1), axis=0)
    chunks = np.array_split(candidates, len(candidates) // _CHUNK + 1)
    correlations = np.concatenate([_correlation(*spectra[chunk.T]) for chunk in chunks])
    order = np.argsort(-correlations, kind="stable")
    return candidates[order[correlations[order] > _MIN_CORRELATION]]


def _correlation(one: np.ndarray, other: np.ndarray) -> Float[np.ndarray, " pair"]:
    """The best over the eight turns and mirrors."""
    signs = np.stack([np.ones(16), _PARITY])
    best = []
    for turned in (other, other.swapaxes(1, 2)):
        correlations = signs @ (one * turned) @ signs.T
        best.append(correlations.max(axis=(1, 2)))
    return np.max(best, axis=0)


def connected(count: int, pairs: Int[np.ndarray, "pair 2"]) -> Int[np.ndarray, " image"]:
    """Numbers the groups that `pairs` join."""
    edges = np.ones(len(pairs))
    graph = sparse.coo_array((edges, tuple(pairs.T)), shape=(count, count))
    _, groups = sparse.csgraph.connected_components(graph, directed=False)
    return groups


def sets_of_copies(count: int, pairs: Int[np.ndarray, "pair 2"]) -> list[list[int]]:
    """The rows of each group of two or more."""
    pictures = connected(count, pairs)
    rows_by_picture = defaultdict(list)
    for row in np.unique(pairs).tolist():
        rows_by_picture[pictures[row]].append(row)
    return list(rows_by_picture.values())
