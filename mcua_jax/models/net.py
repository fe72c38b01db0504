"""The bridge between Flax modules and flat dictionaries of arrays.

Our modules are blueprints: they hold shapes and initialisers, never values, so building one costs nothing.
Values live in `Weights`, which any JAX transformation accepts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

M = TypeVar("M", bound=nnx.Module)
Weights = dict[str, Any]


class Initial(NamedTuple):
    """`value` plus normal noise of deviation `normal` plus uniform noise within +-`uniform`."""

    value: float = 0
    normal: float = 0
    uniform: float = 0

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        drawn = np.full(shape, self.value, np.float32)
        if self.normal:
            drawn += self.normal * rng.standard_normal(shape, np.float32)
        if self.uniform:
            drawn += self.uniform * (2 * rng.random(shape, np.float32) - 1)
        return drawn


def parameter(*shape: int, **initial: float) -> Any:
    return nnx.Param(jax.ShapeDtypeStruct(shape, np.float32), initial=Initial(**initial))


def statistic(*shape: int, **initial: float) -> Any:
    return nnx.BatchStat(jax.ShapeDtypeStruct(shape, np.float32), initial=Initial(**initial))


def _variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def weights_of(module: nnx.Module) -> Weights:
    """The present values of a bound module, such as batch statistics that a call has moved."""
    return {name: variable.get_value() for name, variable in _variables(module).items()}


@dataclass(frozen=True)
class Net(Generic[M]):
    """A module's structure. Equal structures compare equal, so they share compiled programs."""

    # Every jitted call hashes its static arguments, and these three would take milliseconds.
    graph: nnx.GraphDef = field(hash=False)
    structure: Any = field(hash=False)
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(hash=False)
    trainable: frozenset[str]
    blueprint: M = field(compare=False, repr=False)

    @classmethod
    def of(cls, blueprint: M) -> "Net[M]":
        graph, state = nnx.split(blueprint)
        names = _variables(blueprint)
        shapes = tuple((name, variable.get_value().shape) for name, variable in names.items())
        trainable = frozenset(name for name, variable in names.items() if isinstance(variable, nnx.Param))
        return cls(graph, jax.tree.structure(state), shapes, trainable, blueprint)

    def initialise(self, key: PRNGKeyArray, wanted: Callable[[str], bool] = lambda name: True) -> Weights:
        """Fresh weights. A variable that was built with a value, as Flax's own layers are, keeps it."""
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return {
            name: variable.initial.draw(value.shape, rng)
            if isinstance(value, jax.ShapeDtypeStruct)
            else np.array(value)
            for name, variable in _variables(self.blueprint).items()
            if wanted(name) and (value := variable.get_value()) is not None
        }

    def bind(self, weights: Weights) -> M:
        """A module that holds `weights`. Parts whose weights are left out must not be called."""
        leaves = [weights.get(name, jax.ShapeDtypeStruct(shape, np.float32)) for name, shape in self.shapes]
        return nnx.merge(self.graph, self.structure.unflatten(leaves), copy=True)

    def parameter_count(self) -> int:
        return sum(int(np.prod(shape)) for name, shape in self.shapes if name in self.trainable)

    def partition(self, weights: Weights) -> tuple[Weights, Weights]:
        """The parameters, and the state that no gradient moves."""
        parameters = {name: value for name, value in weights.items() if name in self.trainable}
        return parameters, {name: value for name, value in weights.items() if name not in parameters}
