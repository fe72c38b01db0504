"""What the stages store in a run's `checkpoints/`, and how it is read back, from either format.

BRANCH/backbone                the variables that folds share, and each fold's own
BRANCH/foldN/head              the patch head that the fold's members read
BRANCH/foldN/inner_heads       a cross-validated probe's heads, each fitted without one inner fold
BRANCH/foldN/contextM          a context network's variables
BRANCH/foldN/contextM.SAMPLER  its draws
BRANCH/foldN/optimiserM        the last state of a user's optimiser, which a sampler may read
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mcua_jax import devices, ledger
from mcua_jax.config import Branch
from mcua_jax.errors import UserError, reading
from mcua_jax.files import write_json
from mcua_jax.models.architecture import Spec
from mcua_jax.models.backbone import Backbone, build_backbone
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import Draws
from mcua_jax.models.graph import Graph, Tree, Variables
from mcua_jax.run import Run
from mcua_jax.training import checkpoints, format_1
from mcua_jax.training.checkpoints import by_name, names_in


class Backbones(NamedTuple):
    """A branch's backbone in every fold. The arrays of `by_fold` have a leading fold axis."""

    shared: Variables
    by_fold: Variables

    def of_fold(self, fold: int) -> Variables:
        return self.shared.merged(jax.tree.map(lambda x: x[fold], self.by_fold))

    def only(self, folds: Sequence[int]) -> "Backbones":
        return self._replace(by_fold=jax.tree.map(lambda x: x[np.array(folds)], self.by_fold))

    def head(self, fold: int) -> Tree:
        return jax.tree.map(lambda x: x[fold], self.by_fold.params["head"])


class FoldMembers(NamedTuple):
    """One fold's patch head and, for each context network, its variables and its draws by sampler."""

    head: Tree
    variables: list[Variables]
    draws: list[dict[str, Draws]]


def backbone_path(run: Run, branch: str) -> Path:
    return run.checkpoint(branch, "backbone")


def head_path(run: Run, branch: str, fold: int) -> Path:
    return run.checkpoint(branch, f"fold{fold}/head")


def network_path(run: Run, branch: str, fold: int, number: int) -> Path:
    return run.checkpoint(branch, f"fold{fold}/context{number}")


def draws_path(run: Run, branch: str, fold: int, number: int, sampler: str) -> Path:
    return run.checkpoint(branch, f"fold{fold}/context{number}.{sampler}")


def optimiser_path(run: Run, branch: str, fold: int, number: int) -> Path:
    return run.checkpoint(branch, f"fold{fold}/optimiser{number}")


def remove_draws(run: Run, sampler: str, branch: str = "*", fold: int | str = "*") -> None:
    for path in run.draws_paths(sampler, branch, fold) if devices.is_writer() else ():
        shutil.rmtree(path)


def save_spec(run: Run, branch: str, spec: Spec) -> None:
    write_json(run.checkpoint(branch, "backbone.json"), spec)


def restore_graph(run: Run, branch: Branch) -> Graph[Backbone]:
    """The backbone's structure, from its stored spec."""
    file = run.checkpoint(branch.name, "backbone.json")
    with reading(file):
        spec = json.loads(file.read_bytes())
        spec["sizes"], spec["statistics"]
    return build_backbone(branch, spec, len(run.classes))


def save_backbones(run: Run, branch: str, backbones: Backbones) -> None:
    stored = {"shared": by_name(backbones.shared), "folds": by_name(backbones.by_fold)}
    checkpoints.save(backbone_path(run, branch), stored)


def restore_backbones(run: Run, model: BranchModel) -> Backbones:
    ledger.require_own(run.folder, f"checkpoints/{model.branch.name}/")
    path = backbone_path(run, model.branch.name)
    stored = checkpoints.load(path)
    graph, architecture = model.backbone, model.branch.architecture
    shared = _variables(path, stored["shared"], graph, architecture)
    by_fold = _variables(path, stored["folds"], graph, architecture)
    _require_whole(path, shared.merged(by_fold), graph)
    return Backbones(shared, by_fold)


def save_head(run: Run, branch: str, fold: int, head: Tree) -> None:
    checkpoints.save(head_path(run, branch, fold), by_name(Variables({"head": head}, {})))


def restore_head(run: Run, model: BranchModel, fold: int) -> Tree:
    path = head_path(run, model.branch.name, fold)
    return _variables(path, checkpoints.load(path), model.backbone, model.branch.architecture).params["head"]


def save_inner_heads(run: Run, branch: str, fold: int, heads: Tree) -> None:
    path = run.checkpoint(branch, f"fold{fold}/inner_heads")
    if not path.exists():
        checkpoints.save(path, heads)


def restore_inner_heads(run: Run, branch: str, fold: int) -> Tree | None:
    """None unless the branch has a cross-validated probe."""
    path = run.checkpoint(branch, f"fold{fold}/inner_heads")
    return checkpoints.load(path) if path.exists() else None


def restore_network(run: Run, model: BranchModel, fold: int, number: int) -> tuple[Variables, dict[str, Draws]]:
    """A context network's variables. Format 1 kept the draws in the same checkpoint, and then they come too."""
    path = network_path(run, model.branch.name, fold, number)
    stored = checkpoints.load(path)
    graph, architecture = model.networks[number], run.config.context.network
    variables = _variables(path, stored.get("weights", stored), graph, architecture)
    _require_whole(path, variables, graph)
    draws = {name: _draws(path, arrays, graph, architecture) for name, arrays in stored.get("draws", {}).items()}
    return variables, draws


def restore_draws(run: Run, model: BranchModel, fold: int, number: int, sampler: str) -> Draws:
    path = draws_path(run, model.branch.name, fold, number, sampler)
    return _draws(path, checkpoints.load(path), model.networks[number], run.config.context.network)


def restore_members(run: Run, model: BranchModel, fold: int, samplers: Sequence[str]) -> FoldMembers:
    members = FoldMembers(restore_head(run, model, fold), [], [])
    for number in range(len(model.networks)):
        variables, draws = restore_network(run, model, fold, number)
        for sampler in samplers:
            if sampler not in draws or draws_path(run, model.branch.name, fold, number, sampler).exists():
                draws[sampler] = restore_draws(run, model, fold, number, sampler)
        members.variables.append(variables)
        members.draws.append({sampler: draws[sampler] for sampler in samplers})
    return members


def _draws(path: Path, arrays: Mapping[str, np.ndarray], graph: Graph, architecture: str) -> Draws:
    replacements = {name: array for name, array in arrays.items() if name != "dropout_keys"}
    return Draws(*_variables(path, replacements, graph, architecture), arrays.get("dropout_keys"))


def _variables(path: Path, arrays: Mapping[str, np.ndarray], graph: Graph, architecture: str) -> Variables:
    """Some of a graph's variables, from arrays by name. They may have a leading axis of folds or samples."""
    arrays = format_1.upgrade_names(arrays, graph, architecture)
    shapes = by_name(graph.shapes)
    for name, array in arrays.items():
        if name not in shapes or shapes[name].shape not in (array.shape, array.shape[1:]):
            raise _misfit(path, f"has no {name} of shape {array.shape}")
    stored = jax.tree.map(arrays.get, names_in(graph.shapes))
    return Variables(*(_without_gaps(tree) for tree in stored))


def _without_gaps(tree: Tree) -> Tree:
    return unflatten_dict({path: array for path, array in flatten_dict(tree).items() if array is not None})


def _require_whole(path: Path, variables: Variables, graph: Graph) -> None:
    if missing := sorted(by_name(graph.shapes).keys() - by_name(variables).keys()):
        raise _misfit(path, f"also needs {missing[0]}")


def _misfit(path: Path, problem: str) -> UserError:
    return UserError(
        f"The checkpoint {path} does not fit its network, which {problem}. "
        "If the network is your own, pass the file that it was trained with."
    )
