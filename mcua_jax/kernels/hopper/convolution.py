"""One kernel for a convolution, the elementwise work before and after it, and sums over its result.

A block takes tiles of the result in turn. A step multiplies some input channels by one row of the weights, and the
copies for later steps are already under way.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from mcua_jax.kernels.hopper import strips
from mcua_jax.kernels.hopper.strips import Index, Lines, Ref, Strip, as_matrix, per_channel, shared, unravel
from mcua_jax.kernels.hopper.tilings import GROUP, Tiling
from mcua_jax.kernels.shapes import Affine, Sums

# From a tile of products, that tile of `beside`, and the two rows of `after`: what to store, and what to sum.
Finish = Callable[..., tuple[Array | None, Sequence[Array]]]


class Operands(NamedTuple):
    """Several `place`s spread each input pixel over a square of the result. `chunks` limits the channels read."""

    x: Lines
    kernel: Float[Array, "place side side inputs outputs"]
    before: Affine | None
    after: Affine | None
    beside: Lines | None
    chunks: Int[Array, " 1"] | None


class _Scratch(NamedTuple):
    xs: Ref
    kernels: Ref
    ys: Ref
    filled: Ref
    beside_arrived: Ref


@dataclass(frozen=True)
class _Plan:
    """Which strips each tile reads and writes. `shape` is the result's."""

    shape: tuple[int, ...]
    side: int
    stride: int
    tiling: Tiling

    @property
    def counts(self) -> tuple[int, ...]:
        """Of tiles, along each axis: lines, pixels, groups, the two of a spread, and channels."""
        (lines, pixels, spread, groups, _, outputs), tiling = self.shape, self.tiling
        along = pl.cdiv(lines, spread * tiling.lines), pl.cdiv(pixels, tiling.pixels)
        return *along, groups, spread, spread, outputs // tiling.outputs

    @property
    def is_ragged(self) -> bool:
        return bool(self.shape[0] % (self.shape[2] * self.tiling.lines) or self.shape[1] % self.tiling.pixels)

    def sources(self, tile: Index, step: Index) -> list[Strip]:
        tiling, padding = self.tiling, (self.side - 1) // 2
        (line, pixel, group, *_), (chunk, tap) = unravel(tile, *self.counts[1:]), unravel(step, self.side)
        shift, phase = strips.split_offset(tap - padding, self.stride)
        line, pixel = line * tiling.lines * self.stride - padding, pixel * tiling.pixels + shift
        reach = tiling.reach(self.side, self.stride)
        return [Strip(line + n, pixel, phase, group, chunk * tiling.inputs) for n in range(reach)]

    def targets(self, tile: Index) -> list[Strip]:
        tiling, spread = self.tiling, self.shape[2]
        line, pixel, group, across, down, channel = unravel(tile, *self.counts[1:])
        line, pixel, channel = line * tiling.lines, pixel * tiling.pixels, channel * tiling.outputs
        return [Strip((line + n) * spread + across, pixel, down, group, channel) for n in range(tiling.lines)]


def _fetch(plan: _Plan, given: Operands, scratch: _Scratch, tile: Index, step: Index, slot: Index) -> None:
    sources, tiling = plan.sources(tile, step), plan.tiling
    copies = [strip.into(scratch.xs.at[slot, n], given.x) for n, strip in enumerate(sources)]
    *_, across, down, channel = unravel(tile, *plan.counts[1:])
    window = pl.ds(sources[0].channel, tiling.inputs), pl.ds(channel * tiling.outputs, tiling.outputs)
    for n in range(plan.side):
        weights = given.kernel.at[down * plan.shape[2] + across, jax.lax.rem(step, plan.side), n, *window]
        copies.append((weights, scratch.kernels.at[slot, n]))
    strips.start_copies(copies, scratch.filled.at[slot])


def _multiply(plan: _Plan, given: Operands, scratch: _Scratch, sources: list[Strip], slot: Index, *totals: Ref) -> None:
    """One step. Each strip is read once, and adds to every line of the tile that it reaches."""
    size = plan.tiling.pixels * GROUP, plan.tiling.inputs
    affine = None if given.before is None else per_channel(given.before, sources[0].channel, size)
    plgpu.barrier_wait(scratch.filled.at[slot])
    for n, strip in enumerate(sources):
        x = strips.read(as_matrix(scratch.xs.at[slot, n]))
        if affine:
            inside = strip.inside(given.x.shape, size) if plan.side > 2 else None
            # Rounding the scales and shifts of a dense block's input more than doubles a trained DenseNet's error.
            x = strips.affine_relu(x, affine, inside, exact=given.chunks is not None)
        for line, total in enumerate(totals):
            if 0 <= (tap := n - line * plan.stride) < plan.side:
                plgpu.wgmma(total, x, scratch.kernels.at[slot, tap])
    plgpu.wgmma_wait(0)


def _store(
    plan: _Plan, given: Operands, scratch: _Scratch, finish: Finish, y: Ref, results: list[tuple[Strip, Array]]
) -> Sequence[Array]:
    """Finishes and writes a tile. Returns the terms to sum, with its lines already added."""
    size, staged = results[0][1].shape, plan.tiling.staged
    affine = [None, None] if given.after is None else per_channel(given.after, results[0][0].channel, size)
    if given.beside is not None:
        plgpu.barrier_wait(scratch.beside_arrived)
    summed: Sequence[Array] = ()
    for n, (strip, total) in enumerate(results):
        staging = scratch.ys.at[n % staged]
        beside = None if given.beside is None else strips.read(as_matrix(staging)).astype(jnp.float32)
        if plan.is_ragged and _outputs_of(finish)[1]:
            total *= strip.inside(plan.shape, size)
        result, terms = finish(total, beside, *affine)
        summed = [earlier + term for earlier, term in zip(summed, terms, strict=True)] if n else terms
        if result is not None:
            plgpu.wait_smem_to_gmem(staged - 1, wait_read_only=True)
            as_matrix(staging)[...] = result.astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, strip.into(staging, y)[0])
    return summed


def _run_block(plan: _Plan, finish: Finish, blocks: int, given: Operands, y: Ref, sums: Ref, *memory: Ref) -> None:
    block, scratch, tiling = jax.lax.axis_index("block"), _Scratch(*memory), plan.tiling
    steps = plan.side * (given.x.shape[-1] // tiling.inputs if given.chunks is None else given.chunks[0])
    own_tiles = jax.lax.div(math.prod(plan.counts) - block + blocks - 1, blocks)

    def fetch(turn: Index, slot: Index) -> None:
        number, step = unravel(turn, steps)
        _fetch(plan, given, scratch, block + number * blocks, step, slot)

    refill = strips.ring(fetch, own_tiles * steps, tiling.slots)

    @pl.loop(0, own_tiles)
    def _(number: Index) -> None:
        def accumulate(*totals: Ref) -> list[Array]:
            @pl.loop(0, steps)
            def _(step: Index) -> None:
                turn = number * steps + step
                _multiply(plan, given, scratch, plan.sources(tile, step), jax.lax.rem(turn, tiling.slots), *totals)
                refill(turn)

            return [total[...] for total in totals]

        tile = block + number * blocks
        targets = plan.targets(tile)
        if given.beside is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            copies = [strip.into(scratch.ys.at[n], given.beside) for n, strip in enumerate(targets)]
            strips.start_copies(copies, scratch.beside_arrived)
        totals = pl.run_scoped(accumulate, *[plgpu.ACC((tiling.pixels * GROUP, tiling.outputs))] * tiling.lines)
        for n, term in enumerate(_store(plan, given, scratch, finish, y, list(zip(targets, totals, strict=True)))):
            sums[n, jax.lax.div(tile, plan.counts[-1]), pl.ds(targets[0].channel, tiling.outputs)] = term.sum(0)

    plgpu.wait_smem_to_gmem(0)


def _outputs_of(finish: Finish) -> tuple[bool, bool]:
    """Whether it stores, and whether it sums."""
    stored, terms = jax.eval_shape(finish, *[jax.ShapeDtypeStruct((), jnp.float32)] * 4)
    return stored is not None, bool(terms)


@functools.partial(jax.jit, static_argnames=("shape", "finish", "tiling"))
def convolve(
    given: Operands, shape: tuple[int, ...], finish: Finish, tiling: Tiling
) -> tuple[Lines | None, Sums | None]:
    """The result of this `shape`, and the sums. Each is None if `finish` gives none."""
    (_, side, _, inputs, outputs), (stores, sums) = given.kernel.shape, _outputs_of(finish)
    plan = _Plan(shape, side, given.x.shape[2], tiling)
    blocks, reach = min(math.prod(plan.counts), tiling.blocks), tiling.reach(side, plan.stride)
    y, sums_by_tile = plgpu.kernel(
        functools.partial(_run_block, plan, finish, blocks),
        out_type=(
            jax.ShapeDtypeStruct(shape if stores else (GROUP,), jnp.bfloat16),
            jax.ShapeDtypeStruct((2, math.prod(plan.counts[:-1]), outputs), jnp.float32),
        ),
        scratch_types=(
            shared(tiling.slots, reach, tiling.pixels, GROUP, tiling.inputs),
            shared(tiling.slots, side, tiling.inputs, tiling.outputs, run=tiling.inputs),
            shared(tiling.staged, tiling.pixels, GROUP, tiling.outputs),
            plgpu.Barrier(num_arrivals=reach + side, num_barriers=tiling.slots),
            plgpu.Barrier(num_arrivals=tiling.lines),
        ),
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=strips.PARAMS,
        kernel_name=f"convolve{side}x{side}_{inputs}_{outputs}{finish.__name__}",
    )(given)
    return y if stores else None, sums_by_tile.sum(1) if sums else None
