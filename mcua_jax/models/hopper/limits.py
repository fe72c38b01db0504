"""The shapes that the kernels take. Unlike them, this imports no GPU library."""

from mcua_jax.models.shapes import Affine, Kernel, Maps

GROUP = 8  # images
FEWEST_CHANNELS = 16


def fits(x: Maps, kernel: Kernel, stride: int) -> bool:
    batch, height, _, channels = x.shape
    channels_fit = max(channels, FEWEST_CHANNELS) % FEWEST_CHANNELS == kernel.shape[-1] % FEWEST_CHANNELS == 0
    return batch % GROUP == 0 and height % stride == 0 and len(kernel) <= 3 and channels_fit


def has_gradient(x: Maps, before: Affine | None, kernel: Kernel, stride: int) -> bool:
    side, _, inputs, _ = kernel.shape
    whole_tiles = inputs % 64 == 0 or (before is None and inputs <= FEWEST_CHANNELS)
    return whole_tiles and inputs == x.shape[-1] and (side, stride) in ((3, 1), (2, 2))
