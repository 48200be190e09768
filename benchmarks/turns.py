"""Runs many short jobs in worker processes, which compile side by side and take turns at all that is timed."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

Job = TypeVar("Job")
Answer = TypeVar("Answer")


def side_by_side(
    work: Callable[[Job, Path], Answer], jobs: Iterable[Job], workers: int
) -> Iterator[tuple[Job, Future[Answer]]]:
    """Yields each job as it ends. `work` also gets the lock that `inductor.turn` takes."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")  # the workers inherit them
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with tempfile.NamedTemporaryFile() as lock, ProcessPoolExecutor(workers, spawn) as pool:
        futures = {pool.submit(work, job, Path(lock.name)): job for job in jobs}
        yield from ((futures[future], future) for future in as_completed(futures))
