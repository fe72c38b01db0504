"""How the kernels see feature maps, and how they stream them through shared memory.

Tensor cores read pixels in groups of eight, which cannot be shifted by one. So maps are stored with the batch inside
the pixel, and a group is one pixel of eight images. A strip is a run of such pixels along one line of the map.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from mcua_jax.kernels.hopper.tilings import GROUP

Ref = Any
Index = Array | int
Lines = Float[Array, "line pixel phase group 8 channel"]
_WARPS = 4
# The default semantics take three times as long to lower.
PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


def to_lines(x: Float[Array, "batch height width channel"], stride: int, flat: bool) -> Lines:
    """Lines are columns, and `phase` is the row modulo `stride`. `flat` maps have no neighbours, and are one line."""
    batch, _, width, channels = x.shape
    lines, groups = (1, 1) if flat else (width, batch // GROUP)
    return x.swapaxes(0, 2).reshape(lines, -1, stride, groups, GROUP, channels)


def to_maps(lines: Lines, batch: int, width: int) -> Float[Array, "batch height width channel"]:
    return lines.reshape(width, -1, batch, lines.shape[-1]).swapaxes(0, 2)


def shared(*shape: int, run: int = 64) -> Any:
    """Shared memory in the arrangement that tensor cores read."""
    run = math.gcd(shape[-1], run, 64)
    # Only tiled axes can be merged, so a strip's pixels get tiles of one.
    tile = (1, GROUP, run) if shape[-2] == GROUP else (GROUP, run)
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(2 * run)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def as_matrix(strip: Ref) -> Ref:
    return strip.reshape(strip.shape[0] * GROUP, strip.shape[-1])


def unravel(index: Index, *sizes: Index) -> list[Index]:
    """Like `jnp.unravel_index`, with the first size left out and no checks."""
    places: list[Index] = []
    for size in reversed(sizes):
        places.insert(0, jax.lax.rem(index, size))
        index = jax.lax.div(index, size)
    return [index, *places]


class Strip(NamedTuple):
    """Where a strip starts. What lies outside the map reads as zeros, and is not written."""

    line: Index
    pixel: Index
    phase: Index
    group: Index
    channel: Index

    def into(self, memory: Ref, lines: Ref) -> tuple[Ref, Ref]:
        """The part of `lines` that fills this shared `memory`, and the memory."""
        # The copy engine checks bounds along a line only, so a missing line becomes missing pixels.
        line = jnp.clip(self.line, 0, lines.shape[0] - 1)
        pixels = pl.ds(jnp.where(line == self.line, self.pixel, lines.shape[1]), memory.shape[0])
        return lines.at[line, pixels, self.phase, self.group, :, pl.ds(self.channel, memory.shape[-1])], memory

    def inside(self, lines: tuple[int, ...], shape: tuple[int, ...], axis: int = 0) -> Array:
        """1 where a matrix, with its pixels along `axis`, lies in a map of shape `lines`, and 0 elsewhere."""
        pixel = self.pixel * GROUP + plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)
        length = jnp.where((self.line >= 0) & (self.line < lines[0]), lines[1] * GROUP, 0)
        return jnp.where(pixel.astype(jnp.uint32) < length.astype(jnp.uint32), 1.0, 0.0)


def split_offset(offset: Index, stride: int) -> tuple[Index, Index]:
    """An offset of -1 or more rows, as pixels and a phase."""
    pixels, phase = unravel(offset + stride, stride)
    return pixels - 1, phase


def read(matrix: Ref, layout: Any = plgpu.Layout.WGMMA, optimized: bool = True) -> Array:
    """Into registers, in the arrangement that tensor cores read."""
    load: Any = plgpu.load  # its signature differs between releases, and the type checker may see an older one
    return load(matrix, layout=layout, optimized=optimized)


def per_channel(vectors: Ref, first: Index, shape: tuple[int, ...], axis: int = 1) -> list[Array]:
    """Each row of `vectors`, from channel `first`, spread over a matrix with its channels along `axis`."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    rows = (vectors.at[row, pl.ds(first, shape[axis])] for row in range(vectors.shape[0]))
    return [jax.lax.broadcast_in_dim(read(row, layout, optimized=False), shape, [axis]) for row in rows]


def affine_relu(x: Array, affine: list[Array], inside: Array | None, exact: bool = False) -> Array:
    """Bfloat16 takes one instruction for two values, and `exact` takes float32. `inside` zeroes the padding again."""
    wide, scale, shift = (term.astype(jnp.float32 if exact else x.dtype) for term in (x, *affine))
    x = jnp.maximum((wide * scale + shift).astype(x.dtype), 0)
    return x if inside is None else x * inside.astype(x.dtype)


def start_copies(copies: list[tuple[Ref, Ref]], barrier: Ref) -> None:
    """From each source into shared memory. The four warps share the work of addressing them."""

    def start(first: int) -> None:
        for source, target in copies[first::_WARPS]:
            plgpu.copy_gmem_to_smem(source, target, barrier)

    def share(warp: Array) -> None:
        for first in range(min(len(copies), _WARPS)):
            pl.when(warp == first)(functools.partial(start, first))

    plgpu.warp_map(share)


def ring(fetch: Callable[[Index, Index], None], turns: Index, slots: int) -> Callable[[Index], None]:
    """Starts `fetch(turn, slot)` for the first turns. The result refills a turn's slot once it has been read."""

    def start(turn: Index) -> None:
        pl.when(turn < turns)(lambda: fetch(turn, jax.lax.rem(turn, slots)))

    pl.loop(0, slots)(start)
    return lambda turn: start(turn + slots)
