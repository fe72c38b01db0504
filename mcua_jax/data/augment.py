"""Cropping and augmentation on the device. Each function takes one picture with values from 0 to 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, Int, PRNGKeyArray

Picture = Float[Array, "height width 3"]
PATCH_VARIANTS = 16  # 4 quarter turns x mirror x colour change
ORIENTATIONS = 8  # views below this number keep their colours
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Optical densities of haematoxylin, eosin and a residual (Ruifrok and Johnston's vectors).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
_STAINS /= np.linalg.norm(_STAINS, axis=1, keepdims=True)
_MAX_ZOOM = 1.25
_GREY_SHARE = 0.2


def grey(picture: Picture) -> Float[Array, "height width 1"]:
    return (picture * _LUMA).sum(axis=-1, keepdims=True)


def orient(picture: Picture, orientation: Int[Array, ""] | int) -> Picture:
    """Bit 0 mirrors, bit 1 makes a half turn, and bit 2 transposes a square picture."""
    picture = jnp.where(orientation & 1, picture[:, ::-1], picture)
    picture = jnp.where(orientation & 2, picture[::-1, ::-1], picture)
    square = picture.shape[0] == picture.shape[1]
    return jnp.where(orientation & 4, picture.swapaxes(0, 1), picture) if square else picture


def change_colour(picture: Picture, factors: Float[Array, " 3"]) -> Picture:
    """Scales saturation, contrast and brightness in that order, clipping after each."""
    saturation, contrast, brightness = factors
    luma = grey(picture)
    picture = jnp.clip(luma + saturation * (picture - luma), 0, 1)
    mean_luma = grey(picture).mean()
    picture = jnp.clip(mean_luma + contrast * (picture - mean_luma), 0, 1)
    return jnp.clip(brightness * picture, 0, 1)


def jitter_colour(picture: Picture, key: PRNGKeyArray, strength: float = 0.5) -> Picture:
    factors = jax.random.uniform(key, (3,), minval=1 - strength, maxval=1 + strength)
    return change_colour(picture, factors)


def jitter_stain(picture: Picture, key: PRNGKeyArray) -> Picture:
    """Scales and shifts each stain's amount. The stain vectors are fixed, so a blank patch cannot break them."""
    scale_key, shift_key, colour_key, grey_key = jax.random.split(key, 4)
    scale = jnp.exp(jax.random.uniform(scale_key, (3, 1), minval=-0.4, maxval=0.4))
    shift = jax.random.uniform(shift_key, (3,), minval=-0.05, maxval=0.05) @ _STAINS
    mixing = np.linalg.inv(_STAINS) @ (scale * _STAINS)
    density = -jnp.log((picture * 255 + 1) / 256)
    density = sum(density[..., channel, None] * mixing[channel] for channel in range(3)) + shift
    picture = jnp.clip((jnp.exp(-density) * 256 - 1) / 255, 0, 1)
    picture = jitter_colour(picture, colour_key, strength=0.2)
    make_grey = jax.random.bernoulli(grey_key, _GREY_SHARE)
    return jnp.where(make_grey, grey(picture), picture)


def crop(picture: Picture, origin: Int[Array, " 2"], patch: int) -> Picture:
    return jax.lax.dynamic_slice(picture, (origin[0], origin[1], 0), (patch, patch, 3))


def rotate_and_zoom(
    picture: Picture, origin: Int[Array, " 2"], patch: int, key: PRNGKeyArray, mirrored: Int[Array, ""] | int = 0
) -> Picture:
    """A patch at any angle and a nearby scale. Mirror images fill what lies outside the picture."""
    turn, zoom = jax.random.uniform(key, (2,), minval=-1, maxval=1)
    scale = _MAX_ZOOM**zoom
    angle = jnp.pi * turn
    cosine = scale * jnp.cos(angle)
    sine = scale * jnp.sin(angle)
    half = (patch - 1) / 2
    down, right = jnp.mgrid[:patch, :patch] - half
    right = jnp.where(mirrored, -right, right)
    rows = origin[0] + half + cosine * down - sine * right
    columns = origin[1] + half + sine * down + cosine * right

    def resample(channel: Float[Array, "height width"]) -> Float[Array, "side side"]:
        return map_coordinates(channel, [rows, columns], order=1, mode="mirror")

    return jax.vmap(resample, in_axes=-1, out_axes=-1)(picture)


def training_patch(
    picture: Picture,
    origin: Int[Array, " 2"],
    variant: Int[Array, ""],
    key: PRNGKeyArray,
    patch: int,
    augmentation: str,
) -> Picture:
    """One of a patch's `PATCH_VARIANTS`. `colour` recolours the upper eight; `stain` redraws all of them."""
    if augmentation == "stain":
        shape_key, stain_key = jax.random.split(key)
        rotated = rotate_and_zoom(picture, origin, patch, shape_key, mirrored=variant & 1)
        return jitter_stain(rotated, stain_key)
    cropped = crop(picture, origin, patch)
    oriented = orient(cropped, variant)
    return jnp.where(variant >= ORIENTATIONS, jitter_colour(oriented, key), oriented)


def view_patches(
    picture: Picture,
    origins: Int[np.ndarray, "patch 2"],
    patch: int,
    view: Int[Array, ""] | int,
    key: PRNGKeyArray | None = None,
    augmentation: str = "",
) -> Float[Array, "patch side side 3"]:
    """The grid of patches in one view of an image. With a key, views from `ORIENTATIONS` up are recoloured."""
    picture = orient(picture, view & 3)
    recoloured = view >= ORIENTATIONS
    if key is not None and augmentation == "colour":
        picture = jnp.where(recoloured, jitter_colour(picture, key), picture)
    crops = [picture[top : top + patch, left : left + patch] for top, left in origins]
    # Transposing each patch in place gives the quarter turns without changing the grid's shape.
    patches = jnp.stack([orient(cropped, view & 4) for cropped in crops])
    if key is not None and augmentation == "stain":
        patch_keys = jax.random.split(key, len(origins))
        restained = jax.vmap(jitter_stain)(patches, patch_keys)
        patches = jnp.where(recoloured, restained, patches)
    return patches
