"""One kernel for a convolution, the elementwise work before and after it, and sums over its result."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from mcua_jax.models.hopper import strips
from mcua_jax.models.hopper.limits import GROUP
from mcua_jax.models.hopper.strips import Index, Lines, Ref, Strip, as_matrix, per_channel, shared, unravel

# From a tile of products, the same tile of `beside`, and the rows of `after`: what to store, and what to sum.
Finish = Callable[..., tuple[Array | None, tuple[Array, ...]]]


class Tiling(NamedTuple):
    lines: int
    pixels: int
    inputs: int
    outputs: int
    slots: int
    blocks: int
    staged: int = 1
    lag: bool = False
    half: bool = False
    warps: bool = True


class Operands(NamedTuple):
    x: Lines
    kernel: Float[Array, "place side side inputs outputs"]
    before: Float[Array, "2 inputs"] | None = None
    after: Float[Array, "2 outputs"] | None = None
    beside: Lines | None = None
    chunks: Array | None = None


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def convolve(operands: Operands, shape: tuple[int, ...], finish: Finish, tiling: Tiling) -> tuple[Lines | None, Array]:
    (_, side, _, inputs, outputs), stride = operands.kernel.shape, operands.x.shape[2]
    lines, pixels, spread, groups = shape[:4]
    padding, reach = (side - 1) // 2, (tiling.lines - 1) * stride + side
    counts = pl.cdiv(pixels, tiling.pixels), groups, spread, spread, outputs // tiling.outputs
    tiles = pl.cdiv(lines, spread * tiling.lines) * counts[0] * groups * spread**2 * counts[-1]
    blocks, rows = min(tiles, tiling.blocks), tiling.pixels * GROUP
    ragged = lines % (spread * tiling.lines) or pixels % tiling.pixels
    staged = tiling.staged
    stored, terms = jax.eval_shape(finish, *[jax.ShapeDtypeStruct((), jnp.float32)] * 4)

    def body(given: Operands, y: Ref, sums: Ref, xs: Ref, kernels: Ref, ys: Ref, filled: Ref, arrived: Ref) -> None:
        block = jax.lax.axis_index("block")
        steps = side * (inputs // tiling.inputs if given.chunks is None else given.chunks[0])
        own_tiles = jax.lax.div(tiles - block + blocks - 1, blocks)

        def sources(tile: Index, step: Index) -> list[Strip]:
            (line, pixel, group, *_), (chunk, tap) = unravel(tile, *counts), unravel(step, side)
            shift, phase = unravel(tap + stride * side - padding, stride)
            line, pixel = line * tiling.lines * stride - padding, pixel * tiling.pixels + shift - side
            return [Strip(line + n, pixel, phase, group, chunk * tiling.inputs) for n in range(reach)]

        def fetch(turn: Index, slot: Index) -> None:
            number, step = unravel(turn, steps)
            tile = block + number * blocks
            read = sources(tile, step)
            copies = [(strip.of(given.x, xs.at[slot, n]), xs.at[slot, n]) for n, strip in enumerate(read)]
            *_, across, down, channel = unravel(tile, *counts)
            window = pl.ds(read[0].channel, tiling.inputs), pl.ds(channel * tiling.outputs, tiling.outputs)
            for n in range(side):
                source = given.kernel.at[down * spread + across, jax.lax.rem(step, side), n, *window]
                copies.append((source, kernels.at[slot, n]))
            strips.load(copies, filled.at[slot], tiling.warps)

        refill = strips.ring(fetch, own_tiles * steps, tiling.slots)

        def multiply(number: Index, *totals: Ref) -> list[Array]:
            @pl.loop(0, steps)
            def _(step: Index) -> None:
                turn, read = number * steps + step, sources(block + number * blocks, step)
                slot, size = jax.lax.rem(turn, tiling.slots), (rows, tiling.inputs)
                affine = None if given.before is None else per_channel(given.before, read[0].channel, size)
                plgpu.barrier_wait(filled.at[slot])
                for n, strip in enumerate(read):
                    x = plgpu.load(as_matrix(xs.at[slot, n]), layout=plgpu.Layout.WGMMA)
                    if affine:
                        x = strips.rectified(x, *affine, strip.inside(given.x, size) if padding else None, tiling.half)
                    for line, total in enumerate(totals):
                        if 0 <= (tap := n - line * stride) < side:
                            plgpu.wgmma(total, x, kernels.at[slot, tap])
                if tiling.lag:
                    pl.when(turn > 0)(lambda: refill(turn - 1))
                    plgpu.wgmma_wait(0)
                else:
                    plgpu.wgmma_wait(0)
                    refill(turn)

            return [total[...] for total in totals]

        @pl.loop(0, own_tiles)
        def _(number: Index) -> None:
            tile, size = block + number * blocks, (rows, tiling.outputs)
            line, pixel, group, across, down, channel = unravel(tile, *counts)
            line, pixel, channel = line * tiling.lines, pixel * tiling.pixels, channel * tiling.outputs
            targets = [Strip((line + n) * spread + across, pixel, down, group, channel) for n in range(tiling.lines)]
            if given.beside is not None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                strips.load(
                    [(strip.of(given.beside, ys.at[n]), ys.at[n]) for n, strip in enumerate(targets)],
                    arrived,
                    tiling.warps,
                )
            totals = pl.run_scoped(functools.partial(multiply, number), *[plgpu.ACC(size)] * tiling.lines)
            affine = [None, None] if given.after is None else per_channel(given.after, channel, size)
            if given.beside is not None:
                plgpu.barrier_wait(arrived)
            summed = []
            for n, (strip, total) in enumerate(zip(targets, totals, strict=True)):
                matrix = as_matrix(staging := ys.at[n % staged])
                beside = (
                    None if given.beside is None else plgpu.load(matrix, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
                )
                if terms and ragged:
                    total = total * strip.inside(jax.ShapeDtypeStruct(shape, jnp.bfloat16), size)
                result, parts = finish(total, beside, *affine)
                summed = [a + b for a, b in zip(summed, parts, strict=True)] if n else parts
                if stored is not None:
                    plgpu.wait_smem_to_gmem(staged - 1, wait_read_only=True)
                    matrix[...] = result.astype(jnp.bfloat16)
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(staging, strip.of(y, staging))
            for n, part in enumerate(summed):
                sums[n, jax.lax.div(tile, counts[-1]), pl.ds(channel, tiling.outputs)] = part.sum(0)

        plgpu.wait_smem_to_gmem(0)

    y, sums = plgpu.kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct((8,) if stored is None else shape, jnp.bfloat16),
            jax.ShapeDtypeStruct((2, tiles // counts[-1], outputs), jnp.float32),
        ),
        scratch_types=(
            shared(tiling.slots, reach, tiling.pixels, GROUP, tiling.inputs),
            shared(tiling.slots, side, tiling.inputs, tiling.outputs, run=tiling.inputs),
            shared(staged, tiling.pixels, GROUP, tiling.outputs),
            plgpu.Barrier(num_arrivals=reach + side, num_barriers=tiling.slots),
            plgpu.Barrier(num_arrivals=tiling.lines),
        ),
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=strips.PARAMS,
        kernel_name=f"convolve{side}x{side}_{inputs}_{outputs}_{pixels}{finish.__name__}",
    )(operands)
    return None if stored is None else y, sums.sum(1) if terms else None
