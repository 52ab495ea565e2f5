"""The threads that share the work of a fit, and the progress bar that shows it."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
import numpy as np
from tqdm import tqdm

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Workers:
    """Runs compiled programs on several threads, while the caller's thread waits for Ctrl-C.

    JAX releases Python's lock while a program compiles or runs, so threads can use several cores.
    NumPyro's handlers are global, so a model must only ever be traced on the caller's thread.
    """

    def __init__(self, pool: ThreadPoolExecutor, bar: tqdm) -> None:
        self._pool, self._bar = pool, bar
        self._caller = threading.current_thread()
        self.is_stopped = False

    def announce(self, stage: str, unit: str = "", total: int | None = None) -> None:
        """Show on the progress bar that a new stage has begun, and what it will count."""
        if not self._bar.disable:
            counter = "{n_fmt} {unit}, " if unit else ""
            self._bar.bar_format = None if total else "{desc}: " + counter + "{elapsed}"
            self._bar.desc, self._bar.unit, self._bar.total = stage, unit, total
            self._bar.reset()

    def advance(self, count: int = 1) -> None:
        """Count some work on the progress bar, or end this task if the fit was interrupted."""
        if self.is_stopped:
            raise InterruptedError
        with self._bar.get_lock():
            self._bar.update(count)

    def map(self, task: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Return ``task(item)`` for each item, in order. A task may call this too."""
        if threading.current_thread() is not self._caller:
            return [task(item) for item in items]  # The other threads have tasks of their own.

        def in_thread(item: _Item) -> _Result:
            with jax.enable_x64(True), np.errstate(all="ignore"):  # Both belong to a thread.
                self.advance(0)
                return task(item)

        futures = [self._pool.submit(in_thread, item) for item in items]
        while wait(futures, timeout=0.5).not_done:
            self._bar.refresh()  # which keeps its clock running through a long task
        return [future.result() for future in futures]

    def compile(self, function: Any, *example: Any) -> Callable[..., Any]:
        """Return a jitted function, compiled for arguments like these while the bar keeps time."""
        self.announce("Compiling")
        return self.map(jax.stages.Lowered.compile, [function.lower(*example)])[0]


@contextlib.contextmanager
def start_workers(most_threads: int, progress_bar: bool) -> Iterator[Workers]:
    """Provide the workers for one fit, with a thread for each core that the process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(min(most_threads, cores or 1))
    bar = tqdm(disable=not progress_bar, leave=False, mininterval=0.5, bar_format="{desc}")
    workers = Workers(pool, bar)
    # SciPy changes the warning filters from the threads, so the filters are put back afterwards.
    with bar, warnings.catch_warnings():
        try:
            yield workers
        finally:
            # After Ctrl-C the caller goes on at once. XLA cannot be interrupted, so each thread
            # ends when its current program does, and Python waits for that before it exits.
            workers.is_stopped = True
            pool.shutdown(wait=False, cancel_futures=True)
