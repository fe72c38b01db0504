"""The gradient of a convolution's weights, with the input normalised and rectified again on the way."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from mcua_jax.models.hopper import strips
from mcua_jax.models.hopper.limits import GROUP
from mcua_jax.models.hopper.strips import Index, Lines, Ref, Strip, as_matrix, per_channel, shared, unravel

_INPUTS = 64


class Walk(NamedTuple):
    pixels: int
    outputs: int
    slots: int
    blocks: int
    half: bool = False
    warps: bool = True


@functools.partial(jax.jit, static_argnums=(3, 4))
def kernel_gradient(
    x: Lines, before: Float[Array, "2 inputs"] | None, gradient: Lines, side: int, walk: Walk
) -> Float[Array, "side side inputs outputs"]:
    stride, inputs, (lines, pixels, _, groups, _, outputs) = x.shape[2], x.shape[-1], gradient.shape
    padding, taps = (side - 1) // 2, side if stride == 1 else 1
    counts = side, side // taps, pl.cdiv(inputs, _INPUTS), outputs // walk.outputs
    pieces = counts[0] * counts[1] * counts[2] * counts[3]
    places = pl.cdiv(pixels, walk.pixels) * groups * (lines + 1)
    length = pl.cdiv(places, max(walk.blocks // pieces, 1))
    shares, size = pl.cdiv(places, length), (_INPUTS, walk.pixels * GROUP)

    def body(x: Ref, before: Ref, gradient: Ref, result: Ref, xs: Ref, gradients: Ref, filled: Ref) -> None:
        share, down, across, first, channel = unravel(jax.lax.axis_index("block"), *counts)
        first, channel = first * _INPUTS, channel * walk.outputs

        def locate(turn: Index) -> Strip:
            pixel, group, line = unravel(share * length + turn, groups, lines + 1)
            return Strip(line - 1, pixel * walk.pixels, 0, group, channel)

        def source(turn: Index) -> Strip:
            line, pixel, _, group, _ = locate(turn - taps // 2)
            shift, phase = unravel(down + stride * side - padding, stride)
            line = line if stride == 1 else line * stride + across - padding
            return Strip(line, pixel + shift - side, phase, group, first)

        def fetch(turn: Index, slot: Index) -> None:
            pairs = (source(turn), x, xs.at[slot]), (locate(turn), gradient, gradients.at[slot])
            strips.load(
                [(strip.of(lines, target), target) for strip, lines, target in pairs], filled.at[slot], walk.warps
            )

        refill = strips.ring(fetch, length + taps - 1, walk.slots)
        affine = None if before is None else per_channel(before, first, size, 0)
        for slot in range(taps - 1):
            plgpu.barrier_wait(filled.at[slot])

        def multiply(*totals: Ref) -> None:
            @pl.loop(taps - 1, length + taps - 1)
            def _(turn: Index) -> None:
                slot = jax.lax.rem(turn, walk.slots)
                plgpu.barrier_wait(filled.at[slot])
                z = plgpu.load(as_matrix(xs.at[slot]).T, layout=plgpu.Layout.WGMMA)
                if affine:
                    z = strips.rectified(z, *affine, source(turn).inside(x, size, 1) if padding else None, walk.half)
                for tap, total in enumerate(totals):
                    plgpu.wgmma(total, z, as_matrix(gradients.at[jax.lax.rem(turn - tap, walk.slots)]))
                plgpu.wgmma_wait(0)
                refill(turn - taps + 1)

            for tap, total in enumerate(totals):
                result[share, down, across + tap, pl.ds(first, _INPUTS), pl.ds(channel, walk.outputs)] = total[...]

        pl.run_scoped(multiply, *[plgpu.ACC((_INPUTS, walk.outputs))] * taps)

    by_share = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((shares, side, side, counts[2] * _INPUTS, outputs), jnp.float32),
        scratch_types=(
            shared(walk.slots, walk.pixels, GROUP, _INPUTS),
            shared(walk.slots, walk.pixels, GROUP, walk.outputs),
            plgpu.Barrier(num_arrivals=2, num_barriers=walk.slots),
        ),
        grid=(shares * pieces,),
        grid_names=("block",),
        compiler_params=strips.PARAMS,
        kernel_name=f"kernel_gradient{side}x{side}_{inputs}_{outputs}",
    )(x, before, gradient)
    return by_share[..., :inputs, :].sum(0)
