"""Runs jobs in worker processes, in rounds: all prepare at once, then each is measured while the others wait.

Compiling takes far longer than timing, so it has to be parallel; timing has to have the GPU and the host to itself.
"""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any, Protocol

CONTEXT_GIB = 0.75  # what a process holds on the GPU before it allocates anything


class Handler(Protocol):
    """What lives in a worker."""

    def prepare(self, name: str) -> None: ...
    def measure(self) -> Any: ...
    def release(self) -> None: ...


@dataclass(frozen=True)
class Job:
    name: str
    gib: float
    timeout: float  # seconds for each request


@dataclass(frozen=True)
class Failure:
    reason: str


def rounds(jobs: Sequence[Job], workers: int, gib: float) -> list[list[Job]]:
    """Packs jobs into rounds that fit the memory. A round lasts as long as its slowest job, so those go together."""
    room = gib - workers * CONTEXT_GIB
    packed: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: -job.timeout):
        fitting = (batch for batch in packed if len(batch) < workers and sum(j.gib for j in batch) + job.gib <= room)
        batch = next(fitting, None)
        if batch is None:
            packed.append([job])
        else:
            batch.append(job)
    return packed


def run(
    batches: Sequence[Sequence[Job]], handler: Callable[[], Handler], log: Callable[[str], None]
) -> Generator[tuple[str, Any], None, None]:
    """Yields each job's name with its measurement, or with a Failure if it raised, crashed or hung."""
    workers: list[_Worker] = []
    try:
        for number, batch in enumerate(batches, 1):
            log(f"round {number} of {len(batches)}: compiling {len(batch)} cases")
            workers = [worker for worker in workers if worker.alive]
            workers += [_Worker(handler) for _ in range(len(batch) - len(workers))]
            busy = workers[: len(batch)]
            for worker, job in zip(busy, batch, strict=True):
                worker.job = job
                worker.ask("prepare", job.name)
            ready = []
            for worker, answer in _answers(busy):
                if isinstance(answer, Failure):
                    yield worker.job.name, answer
                else:
                    ready.append(worker)
                    log(f"compiled {worker.job.name}")
            # Measuring takes more memory than was planned for, so the largest goes last, when the others have left.
            for worker in sorted(ready, key=lambda worker: worker.job.gib):
                worker.ask("measure")
                ((_, answer),) = _answers([worker])
                yield worker.job.name, answer
                if worker.alive:
                    worker.ask("release")
                    list(_answers([worker]))
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()


class _Worker:
    job: Job

    def __init__(self, handler: Callable[[], Handler]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, handler))
        self.process.start()
        theirs.close()
        self.deadline = 0.0

    @property
    def alive(self) -> bool:
        return self.process.is_alive()

    def ask(self, *request: str) -> None:
        self.deadline = time.monotonic() + self.job.timeout
        with contextlib.suppress(ConnectionError):  # `answer` reports a worker that has died
            self.pipe.send(request)

    def answer(self) -> Any:
        """Any failure ends the process: a CUDA error is sticky, and a hung kernel would disturb every later timing."""
        try:
            answer = self.pipe.recv() if self.pipe.poll() else self._give_up()
        except (EOFError, ConnectionError):
            self.process.join(timeout=5)
            answer = Failure(f"the worker died with exit code {self.process.exitcode}")
        if isinstance(answer, Failure):
            self.process.kill()
            self.process.join()
        return answer

    def _give_up(self) -> Failure:
        self.process.terminate()
        self.process.join(timeout=2)
        return Failure(f"no answer in {self.job.timeout:g} s")


def _answers(workers: Sequence[_Worker]) -> Iterator[tuple[_Worker, Any]]:
    waiting = list(workers)
    while waiting:
        patience = min(worker.deadline for worker in waiting) - time.monotonic()
        ready = connection.wait([worker.pipe for worker in waiting], max(0, patience))
        for worker in [w for w in waiting if w.pipe in ready or w.deadline <= time.monotonic()]:
            waiting.remove(worker)
            yield worker, worker.answer()


def _serve(pipe: connection.Connection, make_handler: Callable[[], Handler]) -> None:
    # A worker that crashes, or is given up on, prints where it was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    handler = make_handler()
    while True:
        method, *args = pipe.recv()
        try:
            pipe.send(getattr(handler, method)(*args))
        except Exception:
            pipe.send(Failure(traceback.format_exc()))
