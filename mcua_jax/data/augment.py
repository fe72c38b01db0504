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
    return (picture * _LUMA).sum(-1, keepdims=True)


def orient(picture: Picture, orientation: Int[Array, ""] | int) -> Picture:
    """Bit 0 mirrors, bit 1 makes a half turn, and bit 2 transposes a square picture."""
    picture = jnp.where(orientation & 1, picture[:, ::-1], picture)
    picture = jnp.where(orientation & 2, picture[::-1, ::-1], picture)
    square = picture.shape[0] == picture.shape[1]
    return jnp.where(orientation & 4, picture.swapaxes(0, 1), picture) if square else picture


def change_colour(picture: Picture, factors: Float[Array, " 3"]) -> Picture:
    """Scales saturation, contrast and brightness in that order, clipping after each."""
    picture = jnp.clip(grey(picture) + factors[0] * (picture - grey(picture)), 0, 1)
    level = grey(picture).mean()
    picture = jnp.clip(level + factors[1] * (picture - level), 0, 1)
    return jnp.clip(factors[2] * picture, 0, 1)


def jitter_colour(picture: Picture, key: PRNGKeyArray, strength: float = 0.5) -> Picture:
    return change_colour(picture, jax.random.uniform(key, (3,), minval=1 - strength, maxval=1 + strength))


def jitter_stain(picture: Picture, key: PRNGKeyArray) -> Picture:
    """Scales and shifts each stain's amount. The stain vectors are fixed, so a blank patch cannot break them."""
    scale_key, shift_key, colour_key, grey_key = jax.random.split(key, 4)
    scale = jnp.exp(jax.random.uniform(scale_key, (3, 1), minval=-0.4, maxval=0.4))
    shift = jax.random.uniform(shift_key, (3,), minval=-0.05, maxval=0.05) @ _STAINS
    mixing = np.linalg.inv(_STAINS) @ (scale * _STAINS)
    density = -jnp.log((picture * 255 + 1) / 256)
    density = sum(density[..., channel, None] * mixing[channel] for channel in range(3)) + shift
    picture = jnp.clip((jnp.exp(-density) * 256 - 1) / 255, 0, 1)
    picture = jitter_colour(picture, colour_key, 0.2)
    return jnp.where(jax.random.bernoulli(grey_key, _GREY_SHARE), grey(picture), picture)


def crop(picture: Picture, origin: Int[Array, " 2"], patch: int) -> Picture:
    return jax.lax.dynamic_slice(picture, (origin[0], origin[1], 0), (patch, patch, 3))


def rotate_and_zoom(
    picture: Picture, origin: Int[Array, " 2"], patch: int, key: PRNGKeyArray, mirrored: Int[Array, ""] | int = 0
) -> Picture:
    """A patch at any angle and a nearby scale. Mirror images fill what lies outside the picture."""
    turn, zoom = jax.random.uniform(key, (2,), minval=-1, maxval=1)
    cosine, sine = _MAX_ZOOM**zoom * jnp.cos(jnp.pi * turn), _MAX_ZOOM**zoom * jnp.sin(jnp.pi * turn)
    half = (patch - 1) / 2
    down, right = jnp.mgrid[:patch, :patch] - half
    right = jnp.where(mirrored, -right, right)
    where = [origin[0] + half + cosine * down - sine * right, origin[1] + half + sine * down + cosine * right]
    return jax.vmap(lambda plane: map_coordinates(plane, where, 1, "mirror"), -1, -1)(picture)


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
        return jitter_stain(rotate_and_zoom(picture, origin, patch, shape_key, variant & 1), stain_key)
    cropped = orient(crop(picture, origin, patch), variant)
    return jnp.where(variant >= ORIENTATIONS, jitter_colour(cropped, key), cropped)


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
    # Transposing each patch in place gives the quarter turns without changing the grid's shape.
    patches = jnp.stack([orient(picture[top : top + patch, left : left + patch], view & 4) for top, left in origins])
    if key is not None and augmentation == "stain":
        patches = jnp.where(recoloured, jax.vmap(jitter_stain)(patches, jax.random.split(key, len(origins))), patches)
    return patches
