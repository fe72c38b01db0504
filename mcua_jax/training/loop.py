"""The one training loop: progress, logs, checkpoints and stopping, around any step function."""

import math
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float

from mcua_jax import devices
from mcua_jax.errors import UserError
from mcua_jax.progress import log, progress
from mcua_jax.run import Run
from mcua_jax.training import checkpoints

State = TypeVar("State")
_LOGGED_POINTS = 200
_HOST_SYNC_STEPS = 10
_MEMORY_SETTINGS = {"finetune": "finetune.batch_size or branches.trained_blocks", "context": "context.batch_size"}


@dataclass(frozen=True)
class Task:
    """One optimisation of a run. `name` is its path among the logs; `stage` is the config section that sets it."""

    run: Run
    name: str
    stage: str

    @property
    def folder(self) -> Path:
        return self.run.scratch / self.name

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def save(self, step: int, state: Any) -> None:
        checkpoints.save(self.folder / str(step), {f"{n:05}": leaf for n, leaf in enumerate(jax.tree.leaves(state))})
        for older in self.saved_steps()[:-1] if devices.is_writer() else ():
            shutil.rmtree(self.folder / str(older))

    def restore(self, state: State) -> tuple[int, State]:
        """The latest saved step and state, or else step 0 and `state`."""
        if not (steps := self.saved_steps()):
            return 0, state
        leaves = checkpoints.load(self.folder / str(steps[-1]), f"Delete {self.folder} to redo that part")
        log.info(f"Resuming {self.name} from step {steps[-1]}.")
        return steps[-1], jax.tree.unflatten(jax.tree.structure(state), [leaves[name] for name in sorted(leaves)])


def optimise(
    task: Task, state: State, advance: Callable[[State, int], tuple[State, Float[Array, "*fold"]]], steps: int
) -> State:
    """Runs `advance(state, step)` from the last checkpoint. Resuming is exact if it depends on nothing else."""
    start, state = task.restore(state)
    state = devices.replicate(state)
    saved_at, earlier_loss = time.monotonic(), None
    with (
        _loss_log(task, start) as record,
        _deferred_signals() as received,
        devices.out_of_memory_remedy(f"Lower --config.{_MEMORY_SETTINGS[task.stage]} and use a new --workdir"),
    ):
        for step in progress(range(start, steps), task.name, steps, start):
            state, loss = advance(state, step)
            # Reading the loss one step late lets the host prepare a batch while the device works.
            if earlier_loss is not None:
                _require_finite(task, step - 1, earlier_loss)
                if (step - 1) % math.ceil(steps / _LOGGED_POINTS) == 0:
                    record(step - 1, np.asarray(earlier_loss))
            earlier_loss = loss
            if jax.process_count() > 1 and step % _HOST_SYNC_STEPS:
                continue
            stop, due = devices.any_host(
                bool(received), time.monotonic() - saved_at > task.run.config.checkpoint_seconds
            )
            if stop or due:
                _require_finite(task, step, (loss, state))
                task.save(step + 1, state)
                saved_at = time.monotonic()
            if stop:
                raise KeyboardInterrupt
        _require_finite(task, steps, state)
    return state


def _require_finite(task: Task, step: int, tree: Any) -> None:
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree)):
        raise UserError(
            f"Training diverged at step {step} of {task.name}. "
            f"Lower --config.{task.stage}.learning_rate and use a new --workdir."
        )


@contextmanager
def _loss_log(task: Task, start: int) -> Iterator[Callable[[int, np.ndarray], None]]:
    from tensorboardX import SummaryWriter

    folder = str(task.run.folder / "tensorboard" / task.name)
    with SummaryWriter(folder, purge_step=start or None, write_to_disk=devices.is_writer()) as writer:

        def record(step: int, losses: np.ndarray) -> None:
            for fold, loss in enumerate(losses.reshape(-1)):
                writer.add_scalar(f"{task.stage}/loss" + (f"_fold{fold}" if losses.ndim else ""), loss, step)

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
