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
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BOX))


def duplicate_pairs(sketches: Sketches, digests: np.ndarray) -> Int[np.ndarray, "pair 2"]:
    """Enough pairs of rows to connect every set of copies. `digests` identify exact pixels."""
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    # Pure white or black tiles are equal without being copies, and would chain their patients together.
    exact = np.stack([first[inverse], np.arange(len(digests))], 1)[np.ptp(sketches, axis=(1, 2)) > 0]
    spectra = np.concatenate([_spectra(sketches[first[at : at + _CHUNK]]) for at in range(0, len(first), _CHUNK)])
    textured = spectra.any((1, 2))
    pairs = np.concatenate([exact, first[textured][_similar(spectra[textured])]])
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], 1), axis=0)


def _spectra(sketches: Sketches) -> Float[np.ndarray, "image 16 16"]:
    """Cosine spectra of unit length, or zero for a picture too flat to compare."""
    spectra = fft.dctn(sketches.astype(np.float32), axes=(1, 2), norm="ortho")[:, :16, :16] * _BAND
    length = np.linalg.norm(spectra, axis=(1, 2), keepdims=True)
    return spectra * (length > SIDE) / np.maximum(length, 1)


def _similar(spectra: Float[np.ndarray, "image 16 16"]) -> Int[np.ndarray, "pair 2"]:
    # A mirror changes only signs in the spectrum and a turn also transposes it, so these keys ignore both.
    # A tree over them proposes a few candidates for each picture, where all pairs would take quadratic time.
    sizes = np.abs(spectra)
    keys = (sizes + sizes.swapaxes(1, 2))[:, np.triu(_BAND & (_FREQUENCY < 9))] / 2
    _, near = spatial.KDTree(keys).query(keys, _NEIGHBOURS, eps=1, distance_upper_bound=0.12)
    rows, ranks = np.nonzero((near < len(keys)) & (near != np.arange(len(keys))[:, None]))
    candidates = np.stack([rows, near[rows, ranks]], 1)
    chunks = np.array_split(candidates, len(candidates) // _CHUNK + 1)
    return candidates[np.concatenate([_correlation(*spectra[chunk.T]) for chunk in chunks]) > _MIN_CORRELATION]


def _correlation(one: np.ndarray, other: np.ndarray) -> Float[np.ndarray, " pair"]:
    """The best over the eight turns and mirrors."""
    signs = np.stack([np.ones(16), _PARITY])
    return np.max([(signs @ (one * turned) @ signs.T).max((1, 2)) for turned in (other, other.swapaxes(1, 2))], 0)


def connected(count: int, pairs: Int[np.ndarray, "pair 2"]) -> Int[np.ndarray, " image"]:
    """Numbers the groups that `pairs` join."""
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]
