"""Finding the same picture twice, even re-saved, rescaled, turned or mirrored."""

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image
from scipy import fft, sparse, spatial

SIDE = 32
Sketches = UInt8[np.ndarray, "image 32 32"]
_MIN_CORRELATION = 0.98
_NEIGHBOURS = 6
_CHUNK = 2048
_FREQUENCY = np.add.outer(np.arange(16), np.arange(16))
# Lighting fills the lowest frequencies of unrelated pictures alike, so they are left out.
_BAND = _FREQUENCY >= 4
_PARITY = (-1.0) ** np.arange(16)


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

    chunks = [first[start : start + _CHUNK] for start in range(0, len(first), _CHUNK)]
    spectra = np.concatenate([_spectra(sketches[rows]) for rows in chunks])
    textured = spectra.any(axis=(1, 2))
    textured_rows = first[textured]
    similar_pairs = textured_rows[_similar(spectra[textured])]

    pairs = np.concatenate([exact_pairs, similar_pairs])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return np.unique(np.sort(pairs, axis=1), axis=0)


def _spectra(sketches: Sketches) -> Float[np.ndarray, "image 16 16"]:
    """Cosine spectra of unit length, or zero for a picture too flat to compare."""
    spectra = fft.dctn(sketches.astype(np.float32), axes=(1, 2), norm="ortho")
    spectra = spectra[:, :16, :16] * _BAND
    length = np.linalg.norm(spectra, axis=(1, 2), keepdims=True)
    return spectra * (length > SIDE) / np.maximum(length, 1)


def _similar(spectra: Float[np.ndarray, "image 16 16"]) -> Int[np.ndarray, "pair 2"]:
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
    chunks = np.array_split(candidates, len(candidates) // _CHUNK + 1)
    correlations = np.concatenate([_correlation(*spectra[chunk.T]) for chunk in chunks])
    return candidates[correlations > _MIN_CORRELATION]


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
