"""Laying one picture over another by their keypoints, to judge whether it is a copy."""

import cv2
import numpy as np
from jaxtyping import Complex, Float

from mcua_jax.data.keypoints import Keypoints, Proposal, unit
from mcua_jax.data.likeness import Grey, likeness

Affine = Float[np.ndarray, "2 3"]
_MIN_MATCHES = 3
_MIN_MATCHES_TO_STRETCH = 6
_REACH = 0.2  # how far a match may lie from its proposed place, as a share of the keypoints' extent
_MOST_ZOOM = 3
_MOST_STRETCH = 1.8
_WINDOW = 9
# The next two are shares of the smaller field. Tiles cut at half their side apart are neighbours, not copies.
_MIN_OVERLAP = 0.55
_MIN_ALIKE_AREA = 0.25
_MIN_ALIKE_PIXELS = 400
_SQUARE, _MIN_FILLING = 0.45, 0.75  # its side is a share of the field's
_MIN_ALIKE_SHARE = 0.65  # of the texture; corners filled by reflection differ even in a copy


def align(one: Keypoints, other: Keypoints, proposal: Proposal) -> Affine | None:
    """The map from the first picture's pixels to the second's, fitted to all the matches that suit the proposal."""
    one = one.mirrored() if proposal.mirrored else one
    nearest = np.argmax(unit(one.descriptors) @ unit(other.descriptors).T, axis=1)
    targets = other.points[nearest]
    misses = np.abs(proposal.factor * one.points + proposal.shift - targets)
    turns = np.angle(other.axes[nearest] / (proposal.factor * one.axes))
    suits = (misses < _REACH * np.ptp(other.points.real)) & (np.abs(turns) < 0.6)
    count = len(np.unique(targets[suits]))
    if count < _MIN_MATCHES:
        return None
    fit = cv2.estimateAffine2D if count >= _MIN_MATCHES_TO_STRETCH else cv2.estimateAffinePartial2D
    affine, _ = fit(_xy(one.points[suits]), _xy(targets[suits]), ransacReprojThreshold=2, maxIters=200)
    if affine is None or not np.isfinite(affine).all():
        return None
    most, least = np.linalg.svd(affine[:, :2], compute_uv=False)
    if not 1 / _MOST_ZOOM < least <= most < min(_MOST_ZOOM, _MOST_STRETCH * least):
        return None
    return affine * np.array([1, -1 if proposal.mirrored else 1, 1])


def is_copy(one: Grey, other: Grey, affine: Affine) -> bool:
    """Whether most of the smaller field lies in the other, and shows the same detail there."""
    zoom = np.sqrt(abs(np.linalg.det(affine[:, :2])))
    if zoom > 1:
        # Only the coarser picture's detail is in both.
        one, other = other, one
        affine = cv2.invertAffineTransform(affine)
        zoom = 1 / zoom
    size = other.shape[::-1]
    field = min(other.size, one.size * zoom**2)
    overlap = cv2.warpAffine(np.ones_like(one), affine, size, flags=cv2.INTER_NEAREST) > 0
    if overlap.sum() < _MIN_OVERLAP * field:
        return False
    smooth = cv2.GaussianBlur(one, (5, 5), 0.01 + 0.5 * np.sqrt(1 / zoom**2 - 1))
    laid_over = cv2.warpAffine(smooth, affine, size, borderMode=cv2.BORDER_REPLICATE)
    found = likeness(laid_over, other, _WINDOW, overlap)
    is_large = found.alike.sum() >= max(_MIN_ALIKE_PIXELS, _MIN_ALIKE_AREA * field)
    is_solid = found.fullest_square(round(_SQUARE * np.sqrt(field))) >= _MIN_FILLING
    return bool(found.share >= _MIN_ALIKE_SHARE and is_large and is_solid)


def _xy(points: Complex[np.ndarray, " point"]) -> Float[np.ndarray, "point 2"]:
    return np.stack([points.real, points.imag], axis=1)
