"""The one training loop: progress, logs, checkpoints and stopping, around any step function."""

import math
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.errors import UserError
from mcua_jax.progress import log, progress
from mcua_jax.run import Run
from mcua_jax.training import checkpoints, format_1
from mcua_jax.training.optimiser import TrainState

_LOGGED_POINTS = 200
_FLUSH_SECONDS = 30
_HOST_SYNC_STEPS = 10
_MEMORY_SETTINGS = {"finetune": "finetune.batch_size or branches.trained_blocks", "context": "context.batch_size"}


class Plan(NamedTuple):
    """The first state, and `advance(state, step)`. Resuming is exact if that depends on nothing else.

    `program` gives the text of the lowered step.
    """

    state: TrainState
    advance: Callable[[TrainState, int], tuple[TrainState, Float[Array, "*fold"]]]
    steps: int
    program: Callable[[], str] = str


@dataclass(frozen=True)
class Task:
    """One optimisation of a run. `name` is its path among the logs, and `section` the part of the config for it.

    `folds` are those that train side by side in it, if any do.
    """

    run: Run
    name: str
    section: str
    architecture: str
    folds: Sequence[int] = ()

    @property
    def folder(self) -> Path:
        return self.run.scratch / self.name

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def save(self, step: int, state: TrainState) -> None:
        checkpoints.save(self.folder / str(step), checkpoints.by_name(state))
        if devices.is_writer():
            for older in self.saved_steps()[:-1]:
                shutil.rmtree(self.folder / str(older))

    def is_of_format_1(self) -> bool:
        return any(format_1.is_numbered(self._load(step)) for step in self.saved_steps()[-1:])

    def restore(self, state: TrainState) -> tuple[int, TrainState]:
        """The latest saved step and state, or else step 0 and `state`."""
        if not self.saved_steps():
            return 0, state
        step = self.saved_steps()[-1]
        arrays = self._load(step)
        if format_1.is_numbered(arrays):
            arrays = format_1.upgrade_training_state(arrays, state, self.architecture)
        if jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, checkpoints.by_name(state)):
            raise UserError(f"{self.folder} was saved from another network. Delete it to redo that part.")
        log.info(f"Resuming {self.name} from step {step}.")
        return step, jax.tree.map(arrays.get, checkpoints.names_in(state))

    def _load(self, step: int) -> checkpoints.Tree:
        return checkpoints.load(self.folder / str(step), f"Delete {self.folder} to redo that part")


def optimise(task: Task, plan: Plan) -> TrainState:
    """Runs the plan's steps, from the last checkpoint if there is one."""
    start, state = task.restore(plan.state)
    state = devices.replicate(state)
    saved_at = time.monotonic()
    earlier_loss = None
    with (
        _loss_log(task, start) as record,
        _deferred_signals() as received,
        devices.out_of_memory_remedy(f"Lower --config.{_MEMORY_SETTINGS[task.section]} and use a new --workdir"),
    ):
        for step in progress(range(start, plan.steps), task.name, plan.steps, start):
            state, loss = plan.advance(state, step)
            # Reading the loss one step late lets the host prepare a batch while the device works.
            if earlier_loss is not None:
                _require_finite(task, step - 1, earlier_loss)
                if (step - 1) % math.ceil(plan.steps / _LOGGED_POINTS) == 0:
                    record(step - 1, np.asarray(earlier_loss))
            earlier_loss = loss
            if jax.process_count() > 1 and step % _HOST_SYNC_STEPS:
                continue
            is_due = time.monotonic() - saved_at > task.run.config.checkpoint_seconds
            must_stop, is_due = devices.any_host(bool(received), is_due)
            if must_stop or is_due:
                _require_finite(task, step, (loss, state))
                task.save(step + 1, state)
                saved_at = time.monotonic()
            if must_stop:
                raise KeyboardInterrupt
        _require_finite(task, plan.steps, state)
    return state


def _require_finite(task: Task, step: int, tree: Any) -> None:
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree)):
        raise UserError(
            f"Training diverged at step {step} of {task.name}. "
            f"Lower --config.{task.section}.learning_rate and use a new --workdir."
        )


@contextmanager
def _loss_log(task: Task, start: int) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Not a `SummaryWriter`: a full disk kills its thread, and the process then waits for that thread forever."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    if not devices.is_writer():
        yield lambda step, losses: None
        return
    folder = task.run.folder / "tensorboard" / task.name
    folder.mkdir(parents=True, exist_ok=True)
    flushed_at = time.monotonic()
    with closing(EventsWriter(str(folder / "events"))) as writer:
        if start:
            # TensorBoard then drops the points that the stopped run logged after its last checkpoint.
            writer.write_event(
                Event(wall_time=time.time(), step=start, session_log=SessionLog(status=SessionLog.START))
            )

        def record(step: int, losses: np.ndarray) -> None:
            nonlocal flushed_at
            endings = [f"_fold{fold}" for fold in task.folds] or [""]
            for ending, loss in zip(endings, losses.reshape(-1), strict=True):
                summary = scalar(f"{task.section}/loss{ending}", loss)
                writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
            if time.monotonic() - flushed_at > _FLUSH_SECONDS:
                writer.flush()
                flushed_at = time.monotonic()

        yield record


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM, so that the loop can stop between two steps and save."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, frame: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt
