"""Two ways to keep a kernel from giving a wrong derivative: borrow a right one, or raise."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jaxtyping import Array


def unless_differentiated(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except that `plain` runs in its place wherever a derivative is taken."""
    function = jax.custom_jvp(lambda *operands: fast(*operands))
    function.defjvp(functools.partial(jax.jvp, plain))
    return function


def without_derivative(fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, which raises where a derivative is taken."""
    function = jax.custom_jvp(lambda *operands: fast(*operands))
    function.defjvp(_refuse)
    return function


def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError("The fast kernels have only first derivatives here. Set kernels to 'reference'.")


@without_derivative
def as_bits(x: Array) -> Array:
    """XLA would widen bfloat16 to float32 and back just to move it. Unguarded, a bitcast's derivative is zero."""
    return x.view(f"uint{8 * x.dtype.itemsize}")
