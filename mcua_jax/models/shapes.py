"""Names for the arrays that layers and kernels exchange."""

from jaxtyping import Array, Float

Maps = Float[Array, "batch height width channel"]
Kernel = Float[Array, "side side inputs outputs"]
Vector = Float[Array, " channel"]
Affine = Float[Array, "2 channel"]  # a scale, then a shift
Sums = Float[Array, "2 channel"]  # of the values, then of their squares
