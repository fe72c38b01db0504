"""Names for the arrays that the kernels exchange."""

from jaxtyping import Array, Float

from mcua_jax.models.layers import Maps as Maps

Kernel = Float[Array, "side side inputs outputs"]
Vector = Float[Array, " channel"]
Affine = Float[Array, "2 channel"]  # a scale, then a shift
Sums = Float[Array, "2 channel"]  # of the values, then of their squares
