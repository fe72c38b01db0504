"""Feature files in place of images: reading a bag of patch features, and finding each patch's neighbours."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from scipy import spatial

from mcua_jax.data.images import BAG_SUFFIXES
from mcua_jax.errors import UnreadableImage
from mcua_jax.patterns import WINDOW_CENTRE

SEEN_LABEL = "backbone_saw_label"  # an attribute of a file whose image the backbone was fine-tuned on
_MAP_SIDE = 128
_WINDOW = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])


@dataclass(frozen=True, eq=False)
class Bag:
    """`coords` are each patch's x and y, in any unit.

    >>> Bag(np.zeros((3, 8)), coords=np.array([[0, 0], [256, 0], [0, 256]])).windows[0].tolist()
    [-1, -1, -1, -1, 0, 1, -1, 2, -1]
    """

    features: Float[np.ndarray, "patch feature"]
    coords: Float[np.ndarray, "patch 2"] | None = None

    @cached_property
    def cells(self) -> Float[np.ndarray, "patch 2"] | None:
        """The coords in steps of the grid. They need not be whole, as each piece of tissue may have its own grid."""
        return None if self.coords is None else (self.coords - self.coords.min(axis=0)) / _grid_steps(self.coords)

    @cached_property
    def windows(self) -> Int[np.ndarray, "patch 9"]:
        """The numbers of the 3x3 patches around each one, row by row, with -1 where there is none."""
        count = len(self.features)
        windows = np.full((count, len(_WINDOW)), -1, np.int32)
        if self.cells is not None:
            wanted = self.cells[:, None] + _WINDOW
            _, nearest = spatial.KDTree(self.cells).query(wanted, p=np.inf, distance_upper_bound=0.499)
            windows[nearest < count] = nearest[nearest < count]
        windows[:, WINDOW_CENTRE] = np.arange(count)
        return windows

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.features.shape).encode())
        for array in (self.features, self.coords):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def thumbnail(self) -> bytes:
        """A map of the patches, for the report. The darker a patch, the further it lies from the bag's mean."""
        count = len(self.features)
        in_rows = np.stack(np.divmod(np.arange(count), int(count**0.5) + 1)[::-1], axis=1)
        cells = in_rows if self.cells is None else self.cells
        x, y = np.round(cells * min(1, _MAP_SIDE / max(cells.max(), 1))).astype(int).T
        distances = np.linalg.norm(self.features - self.features.mean(axis=0), axis=1)
        pixels = np.full((max(x.max(), y.max()) + 1,) * 2, 255, np.uint8)
        pixels[y, x] = 220 - 180 * distances / max(distances.max(), 1e-12)
        file = io.BytesIO()
        Image.fromarray(pixels).resize((_MAP_SIDE, _MAP_SIDE), Image.Resampling.NEAREST).save(file, "JPEG", quality=90)
        return file.getvalue()


def _grid_steps(coords: Float[np.ndarray, "patch 2"]) -> Float[np.ndarray, " 2"]:
    """The usual gap along a row and along a column, or else that between nearest patches."""
    places = np.unique(coords, axis=0)
    if len(places) == 1:
        return np.ones(2)
    distances, _ = spatial.KDTree(places).query(places, k=2, p=np.inf)
    steps = np.full(2, np.median(distances[:, 1]))
    for axis in range(2):
        in_lines = places[np.lexsort((places[:, axis], places[:, 1 - axis]))]
        moves = np.diff(in_lines, axis=0)
        gaps = moves[moves[:, 1 - axis] == 0, axis]
        # A few patches that line up by chance say nothing of the grid.
        if len(gaps) >= len(places) / 3:
            values, counts = np.unique(gaps, return_counts=True)
            steps[axis] = values[counts.argmax()]
    return steps


def is_bag(source: object) -> bool:
    return isinstance(source, Path) and source.suffix.lower() in BAG_SUFFIXES


def read_bag(source: object, width: int | None = None) -> Bag:
    """HDF5 with `features` and perhaps `coords`, or a `.npy` array of features. `width` is the number it must have."""
    if not isinstance(source, Path) or source.suffix.lower() not in (".h5", ".hdf5", ".npy"):
        raise UnreadableImage("it is not a feature file that can be read. Give .h5 or .npy files")
    try:
        features, coords = (np.load(source), None) if source.suffix.lower() == ".npy" else _read_hdf5(source)
    except FileNotFoundError as error:
        raise UnreadableImage("No such file or directory") from error
    except (OSError, ValueError, EOFError, TypeError) as error:
        raise UnreadableImage("it is damaged, or not a plain array in HDF5 or .npy form") from error
    bag = _checked(np.asarray(features), coords)
    if width not in (None, bag.features.shape[1]):
        raise UnreadableImage(f"it has {bag.features.shape[1]} features for each patch, and the others have {width}")
    return bag


def has_seen_label(source: object) -> bool:
    """Whether `embed` made this file with a backbone that had been fine-tuned on its image."""
    if not isinstance(source, Path) or source.suffix.lower() not in (".h5", ".hdf5"):
        return False
    import h5py

    with h5py.File(source, "r", locking=False) as file:
        return bool(file.attrs.get(SEEN_LABEL))


def _read_hdf5(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    import h5py

    # Network file systems often lack the locks that HDF5 asks for, and a reader needs none.
    with h5py.File(path, "r", locking=False) as file:
        if not isinstance(file.get("features"), h5py.Dataset):
            raise UnreadableImage(f"it has no array called features, only: {', '.join(file) or 'nothing'}")
        if "image" in file and len(file.get("paths", ())) > 1:
            raise UnreadableImage("it holds several images. Give `mcua embed` a folder as --out, for one file each")
        return file["features"][()], file["coords"][()] if "coords" in file else None


def _checked(features: np.ndarray, coords: np.ndarray | None) -> Bag:
    if features.ndim == 1:
        # One vector for a whole slide. Any coords are those of the patches that it was made from.
        features, coords = features[None], None
    if features.ndim == 3 and len(features) == 1:
        features = features[0]
        coords = coords[0] if coords is not None and coords.ndim == 3 else coords
    if features.ndim != 2 or not features.size or features.dtype.kind not in "fiu":
        raise UnreadableImage(f"its features are {features.dtype} of shape {features.shape}, not [patch, feature]")
    if coords is not None and (coords.shape != (len(features), 2) or coords.dtype.kind not in "fiu"):
        raise UnreadableImage(f"its coords have shape {coords.shape}, and its {len(features)} patches need x and y")
    with np.errstate(over="ignore"):
        bag = Bag(features.astype(np.float32, copy=False), None if coords is None else coords.astype(np.float64))
    if not all(np.isfinite(array).all() for array in (bag.features, bag.coords) if array is not None):
        raise UnreadableImage("it holds values that are not finite")
    return bag
