"""Both stages for one branch. Each finished piece is saved, and found again by a resumed run."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from mcua_jax import devices
from mcua_jax.data.folds import TEST
from mcua_jax.models.branch import BranchModel, head_of
from mcua_jax.models.context import member_count
from mcua_jax.models.net import Weights
from mcua_jax.progress import log, progress
from mcua_jax.run import Images, Logits, Run, read_arrays, write_arrays
from mcua_jax.training import checkpoints
from mcua_jax.training.batches import DeviceRows
from mcua_jax.training.features import Extractor, FeatureTable, feature_table, padded, pairs
from mcua_jax.training.finetune import plan_finetuning
from mcua_jax.training.loop import Task, optimise
from mcua_jax.training.members import TrainingSet, training_views
from mcua_jax.training.scoring import FoldWeights, head_path, network_path, score_fold
from mcua_jax.uncertainty.samplers import SAMPLERS, Trained


@dataclass(frozen=True)
class BranchTrainer:
    """`first_member` is the number of the branch's first member in the whole ensemble."""

    run: Run
    model: BranchModel
    images: Images
    frames: DeviceRows
    first_member: int
    key: PRNGKeyArray

    def train(self, initial: Weights) -> Iterator[Logits]:
        """Yields each fold's logits for its `scored_images`."""
        config, name = self.run.config, self.model.branch.name
        shared, folds = self._first_stage(initial)
        with ExitStack() as stack:
            table = None
            for fold in range(config.folds):
                file = self.run.scratch / f"{name}-fold{fold}.npz"
                if file.exists():
                    yield Logits.unflatten(read_arrays(file))
                    continue
                own = devices.replicate({key: value[fold] for key, value in folds.items()})
                table = table or self._table(stack, Extractor(self.model, shared, own, self.frames, self._key(1)), fold)
                logits = self._second_stage(fold, table, head_of(own))
                if devices.is_writer():
                    write_arrays(file, logits.flat())
                devices.wait_for_hosts()
                # A frozen backbone has the same features in every fold, so its one table serves them all.
                if not self.model.backbone.is_frozen:
                    table = None
                    stack.close()
                    self._discard(f"{name}/fold{fold}")
                yield logits
        self._discard(name)

    def _key(self, *purpose: int) -> PRNGKeyArray:
        key = self.key
        for number in purpose:
            key = jax.random.fold_in(key, number)
        return key

    def _discard(self, name: str) -> None:
        if devices.is_writer():
            shutil.rmtree(self.run.scratch / name, ignore_errors=True)

    def _first_stage(self, initial: Weights) -> tuple[Weights, Weights]:
        """The shared weights, and the folds' own along a leading axis."""
        config, name = self.run.config, self.model.branch.name
        path = self.run.checkpoint(name, "backbone")
        if not path.exists():
            shared, own = self.model.backbone.divide(initial, config.finetune.frozen_norm)
            folds = {key: np.stack([value] * config.folds) for key, value in own.items()}
            if not self.model.backbone.is_frozen:
                data = self.frames, self.images.labels, self.images.folds
                plan = plan_finetuning(config, self.model, initial, *data, self._key(0), range(config.folds))
                folds = optimise(Task(self.run, f"{name}/finetune", "finetune"), *plan).weights
            checkpoints.save(path, {"shared": shared, "folds": folds})
            self._discard(f"{name}/finetune")
        stored = checkpoints.load(path)
        return self.model.for_device(stored["shared"]), stored["folds"]

    def _training_images(self, fold: int) -> Int[np.ndarray, " image"]:
        return np.flatnonzero((self.images.folds != TEST) & (self.images.folds != fold))

    def _table(self, stack: ExitStack, extractor: Extractor, fold: int) -> FeatureTable:
        config, folder = self.run.config, self.run.scratch / self.model.branch.name
        served: Sequence[int] = range(config.folds)
        if not self.model.backbone.is_frozen:
            served, folder = [fold], folder / f"fold{fold}"
        rows = [pairs(self._training_images(fold), training_views(config.context)) for fold in served]
        rows += [pairs(scored_images(self.images, fold), np.arange(config.test_views)) for fold in served]
        # View by view, so that the plain views need no recolouring.
        by_view = np.unique(np.concatenate(rows)[:, ::-1], axis=0)[:, ::-1]
        return stack.enter_context(feature_table(extractor, by_view, folder, config.cache_gb))

    def _second_stage(self, fold: int, table: FeatureTable, head: Weights) -> Logits:
        run, name = self.run, self.model.branch.name
        log.info(f"{name}: members of fold {fold + 1} of {run.config.folds}")
        data = TrainingSet(run.config, table, self._training_images(fold), self.images.labels, len(run.classes))
        path = head_path(run, name, fold)
        if not path.exists():
            needs_probe = self.model.backbone.is_frozen or run.config.finetune.refit_head
            checkpoints.save(path, data.probe() if needs_probe else head)
        head = devices.replicate(checkpoints.load(path))
        for number in range(len(self.model.networks)):
            path = network_path(run, name, fold, number)
            if not path.exists():
                checkpoints.save(path, self._train_network(fold, number, data, head))
        return self._score(fold, table, FoldWeights.load(run, self.model, fold))

    def _train_network(self, fold: int, number: int, data: TrainingSet, head: Weights) -> checkpoints.Tree:
        config, net = self.run.config, self.model.networks[number]

        @cache
        def train(replica: int) -> Weights:
            suffix = f"-seed{replica}" if replica else ""
            task = Task(self.run, f"{self.model.branch.name}/fold{fold}/context{number}{suffix}", "context")
            return jax.device_get(optimise(task, *data.plan(net, head, self._key(2, fold, number, replica))).weights)

        first = self.first_member + sum(map(member_count, self.model.networks[:number]))
        hidden = cache(partial(data.hidden, net, train(0), head))
        trained = Trained(net, train(0), range(first, first + member_count(net)), hidden, train)
        key = jax.random.key(config.seed)
        draws = {name: SAMPLERS[name](trained, config.gate.samples, key) for name in config.gate.samplers}
        return {"weights": train(0), "draws": draws}

    def _score(self, fold: int, table: FeatureTable, weights: FoldWeights) -> Logits:
        config, branch = self.run.config, self.model.branch
        images, size = scored_images(self.images, fold), self.model.batch_size(branch.context_stride)
        parts = []

        def by_view(values: np.ndarray) -> jax.Array:
            return devices.replicate(values.reshape(config.test_views, size, *values.shape[1:]))

        for start in progress(range(0, len(images), size), f"{branch.name}/scoring", -(-len(images) // size)):
            rows = pairs(padded(images[start : start + size], size), np.arange(config.test_views))
            values = voting = by_view(table.read(rows))
            if branch.vote_stride != branch.context_stride:
                voting = by_view(table.extractor(rows, branch.vote_stride))
            parts.append(score_fold(self.model, weights, config.gate.samplers, values, voting))
        return Logits.join(parts)[: len(images)]


def scored_images(images: Images, fold: int) -> Int[np.ndarray, " image"]:
    """A fold's held-out images, and those of a given split's test side."""
    return np.flatnonzero(np.isin(images.folds, (fold, TEST)))
