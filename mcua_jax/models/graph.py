"""Flax modules as pure functions: a module's structure is static, and its arrays are plain nested dictionaries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray

Tree = dict[Any, Any]  # nested dictionaries of arrays, keyed as the module's attributes are
Filter = nnx.filterlib.Filter


class Variables(NamedTuple):
    """`batch_stats` holds the running statistics, and any other array that no gradient moves."""

    params: Tree
    batch_stats: Tree

    @classmethod
    def of(cls, module: nnx.Module) -> "Variables":
        """Leaves out the state of random streams, because every call brings its own key."""
        params, batch_stats = nnx.state(module, nnx.Param, nnx.Not(nnx.RngState))
        return cls(nnx.to_pure_dict(params), nnx.to_pure_dict(batch_stats))

    def merged(self, other: "Variables") -> "Variables":
        return Variables(merge(self.params, other.params), merge(self.batch_stats, other.batch_stats))


def merge(tree: Tree, changes: Tree) -> Tree:
    """The arrays of both trees. Where they have the same path, `changes` wins.

    >>> merge({"head": {"kernel": 1, "bias": 2}}, {"head": {"bias": 3}})
    {'head': {'kernel': 1, 'bias': 3}}
    """
    return unflatten_dict(flatten_dict(tree) | flatten_dict(changes))


def partition(tree: Tree, is_chosen: Callable[[tuple], bool]) -> tuple[Tree, Tree]:
    """The arrays whose paths are chosen, and the others.

    >>> partition({"head": {"kernel": 1, "bias": 2}}, lambda path: "bias" in path)
    ({'head': {'bias': 2}}, {'head': {'kernel': 1}})
    """
    flat = flatten_dict(tree)
    chosen = {path: array for path, array in flat.items() if is_chosen(path)}
    others = {path: array for path, array in flat.items() if path not in chosen}
    return unflatten_dict(chosen), unflatten_dict(others)


def updated_batch_stats(module: nnx.Module, batch_stats: Tree) -> Tree:
    """What a call has left in the module, for the same paths as `batch_stats` has."""
    paths = flatten_dict(batch_stats)
    return partition(Variables.of(module).batch_stats, paths.__contains__)[0]


class _UncountedStream(nnx.RngStream):
    def __call__(self) -> PRNGKeyArray:
        return self.key[...]


def abstract_rngs() -> nnx.Rngs:
    """For building under `eval_shape`, where values do not matter. Counting its keys would take quadratic time."""
    rngs = nnx.Rngs(0)
    rngs.params = _UncountedStream(0, tag="params")  # type: ignore[attr-defined]
    return rngs


def _with_arrays_as_data[M: nnx.Module](module: M) -> M:
    """Flax takes a plain array attribute for data, but under `eval_shape` it would take the tracer for a setting."""
    for _, layer in nnx.iter_modules(module):
        for name, value in list(vars(layer).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(layer, name, nnx.data(value))
    return module


@dataclass(frozen=True, eq=False)
class Graph[M: nnx.Module]:
    """A module without its values, for use as a static argument. Equal graphs share compiled programs.

    `module` is abstract, as from `nnx.eval_shape`: it has settings and shapes, and takes no memory.

    >>> graph = Graph.of(lambda rngs: nnx.Linear(2, 3, rngs=rngs))
    >>> variables = Variables.of(graph.init(jax.random.key(0)))
    >>> graph.bind(variables)(jnp.ones(2)).shape
    (3,)
    """

    build: Callable[[nnx.Rngs], M] = field(repr=False)
    module: M = field(repr=False)

    @classmethod
    def of(cls, build: Callable[[nnx.Rngs], M]) -> "Graph[M]":
        return cls(build, nnx.eval_shape(lambda: _with_arrays_as_data(build(abstract_rngs()))))

    def init(self, key: PRNGKeyArray) -> M:
        """A module with fresh values."""
        return self.build(nnx.Rngs(key))

    def bind(self, variables: Variables) -> M:
        """A new module in evaluation mode that holds `variables`. A part that they leave out must not be called."""
        module = nnx.merge(*self._split, copy=True)
        nnx.update(module, *jax.tree.map(jnp.asarray, variables))
        module.eval()
        return module

    def edited(self, edit: Callable[[M], None]) -> "Graph[M]":
        """Another graph over the same variables. `edit` changes a copy of the module in place."""
        module = nnx.merge(*self._split, copy=True)
        edit(module)
        return Graph(self.build, module)

    def split(self, variables: Variables, chosen: Filter) -> tuple[Variables, Variables]:
        """The variables that a Flax filter picks, and the others."""
        paths = set(nnx.to_flat_state(nnx.state(self.module, chosen)).paths)
        params, other_params = partition(variables.params, paths.__contains__)
        batch_stats, other_batch_stats = partition(variables.batch_stats, paths.__contains__)
        return Variables(params, batch_stats), Variables(other_params, other_batch_stats)

    def variables_from(self, tree: Tree) -> Variables:
        """Sorts one tree of the module's arrays into parameters and the rest."""
        return Variables(*partition(tree, flatten_dict(self.shapes.params).__contains__))

    @cached_property
    def shapes(self) -> Variables:
        return Variables.of(self.module)

    def parameter_count(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.shapes.params))

    @cached_property
    def _split(self) -> tuple[nnx.GraphDef[M], Mapping]:
        return nnx.split(self.module)

    @cached_property
    def _hash(self) -> int:
        """By shapes, since a module's settings may be lists. Every jitted call asks for it, so it is kept."""
        return hash(tuple(leaf.shape for leaf in jax.tree.leaves(self.shapes)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and hash(self) == hash(other) and self._split[0] == other._split[0]
