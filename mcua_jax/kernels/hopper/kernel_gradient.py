"""The gradient of a convolution's weights, with the input put through its norm and ReLU again on the way.

A block owns one piece of the weights and a share of the map. It walks across the lines, with an empty line between
runs. At stride 1 it keeps the last three strips of the result's gradient, so that each input strip serves three taps.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mcua_jax.kernels.hopper import strips
from mcua_jax.kernels.hopper.strips import Index, Lines, Ref, Strip, as_matrix, per_channel, shared, unravel
from mcua_jax.kernels.hopper.tilings import GROUP, Walk
from mcua_jax.kernels.shapes import Affine, Kernel


@functools.partial(jax.jit, static_argnames=("side", "walk"))
def kernel_gradient(x: Lines, before: Affine | None, gradient: Lines, side: int, walk: Walk) -> Kernel:
    stride, inputs, (lines, pixels, _, groups, _, outputs) = x.shape[2], x.shape[-1], gradient.shape
    padding, taps = (side - 1) // 2, side if stride == 1 else 1
    counts = side, side // taps, pl.cdiv(inputs, walk.inputs), outputs // walk.outputs
    pieces = math.prod(counts)
    places = pl.cdiv(pixels, walk.pixels) * groups * (lines + 1)
    length = pl.cdiv(places, max(walk.blocks // pieces, 1))
    shares, size = pl.cdiv(places, length), (walk.inputs, walk.pixels * GROUP)

    def body(x: Ref, before: Ref, gradient: Ref, result: Ref, xs: Ref, gradients: Ref, filled: Ref) -> None:
        share, down, across, first, channel = unravel(jax.lax.axis_index("block"), *counts)
        first, channel = first * walk.inputs, channel * walk.outputs

        def locate(turn: Index) -> Strip:
            pixel, group, line = unravel(share * length + turn, groups, lines + 1)
            return Strip(line - 1, pixel * walk.pixels, 0, group, channel)

        def source(turn: Index) -> Strip:
            line, pixel, _, group, _ = locate(turn - taps // 2)
            shift, phase = strips.split_offset(down - padding, stride)
            line = line if stride == 1 else line * stride + across - padding
            return Strip(line, pixel + shift, phase, group, first)

        def fetch(turn: Index, slot: Index) -> None:
            copies = [source(turn).into(xs.at[slot], x), locate(turn).into(gradients.at[slot], gradient)]
            strips.start_copies(copies, filled.at[slot])

        refill = strips.ring(fetch, length + taps - 1, walk.slots)
        affine = None if before is None else per_channel(before, first, size, 0)
        for slot in range(taps - 1):
            plgpu.barrier_wait(filled.at[slot])

        def multiply(*totals: Ref) -> None:
            @pl.loop(taps - 1, length + taps - 1)
            def _(turn: Index) -> None:
                slot = jax.lax.rem(turn, walk.slots)
                plgpu.barrier_wait(filled.at[slot])
                z = strips.read(as_matrix(xs.at[slot]).T)
                if affine:
                    z = strips.affine_relu(z, affine, source(turn).inside(x.shape, size, 1) if padding else None)
                for tap, total in enumerate(totals):
                    plgpu.wgmma(total, z, as_matrix(gradients.at[jax.lax.rem(turn - tap, walk.slots)]))
                plgpu.wgmma_wait(0)
                refill(turn - taps + 1)

            for tap, total in enumerate(totals):
                result[share, down, across + tap, pl.ds(first, walk.inputs), pl.ds(channel, walk.outputs)] = total[...]

        pl.run_scoped(multiply, *[plgpu.ACC((walk.inputs, walk.outputs))] * taps)

    by_share = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((shares, side, side, counts[2] * walk.inputs, outputs), jnp.float32),
        scratch_types=(
            shared(walk.slots, walk.pixels, GROUP, walk.inputs),
            shared(walk.slots, walk.pixels, GROUP, walk.outputs),
            plgpu.Barrier(num_arrivals=2, num_barriers=walk.slots),
        ),
        grid=(shares * pieces,),
        grid_names=("block",),
        compiler_params=strips.PARAMS,
        kernel_name=f"kernel_gradient{side}x{side}_{inputs}_{outputs}",
    )(x, before, gradient)
    return by_share[..., :inputs, :].sum(0)
