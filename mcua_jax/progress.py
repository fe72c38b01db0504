"""What a long job tells its user, and reading ahead of it."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

log = logging.getLogger("mcua_jax")


def bar(title: str, total: int | None, done: int = 0, **options: Any) -> tqdm:
    """A bar with the time left. It stays hidden for short jobs, and updates rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    hidden = not log.isEnabledFor(logging.INFO)
    return tqdm(
        desc=title, total=total, initial=done, delay=1, mininterval=interval, maxinterval=60, disable=hidden, **options
    )


def progress[T](items: Iterable[T], title: str, total: int, done: int = 0) -> Iterable[T]:
    return bar(title, total, done, iterable=items)


def one_behind[T](started: Iterable[T]) -> Iterator[T]:
    """Hands out each item after the next has been started, so that the device works while the host does."""
    pending: list[T] = []
    for item in started:
        yield from pending
        pending = [item]
    yield from pending


def read_ahead[T, U](read: Callable[[T], U], items: Iterable[T], depth: int = 0) -> Iterator[U]:
    """Maps in threads, in order, holding only a few results that the consumer has not taken yet."""
    workers = min(os.cpu_count() or 1, 16)
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > max(depth, 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
