"""Device time, host time and peak memory of calls on the current CUDA device. Times are in microseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from fxfuse.host.cuda import keep_busy

Call = Callable[[], object]

_FLUSH_BYTES = 256 << 20  # several times any L2
_FLUSH_SECONDS = 150e-6
_CYCLES_PER_SECOND = 2e9  # no lower than the clock, so that a sleep is never too short
_ROUNDS = 5  # at least
_MAX_REPEATS = 8  # a round's launches have to fit the driver's queue, or the host would wait for the sleep
_MAX_WALL_REPEATS = 400


@dataclass(frozen=True)
class WallTime:
    wall: float  # a call in a long run of them: the slower of host and device sets the pace
    host: float  # until the call returns, with the device's queue not full


def device_times(calls: Mapping[str, Call], seconds: float = 0.5, pause: float = 0.003) -> dict[str, float]:
    """The median device time of each call, taking about `seconds` in all, or six calls of each if that is longer.

    The calls take turns, because the card's clock moves with its power draw. Each turn is queued behind a sleeping
    kernel, so that no gap left by a slow host is counted. L2 is cold for every call. `pause` is the seconds for
    which the host may stall, beyond the time that it takes for the calls.
    """
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    trials = {name: _run(call, 1) for name, call in calls.items()}
    # Every call gets the same number of repeats: a longer turn would run at a lower clock.
    one_of_each = sum(trial.wall + 2 * trial.host for trial in trials.values()) / 1e6 + _FLUSH_SECONDS * len(calls)
    repeats = max(1, min(_MAX_REPEATS, int(seconds / _ROUNDS / one_of_each)))
    readings: dict[str, list[float]] = {name: [] for name in calls}
    for names in _turns(calls, seconds):
        for name in names:
            readings[name] += _queued(calls[name], repeats, trials[name].host / 1e6, pause, flush)
    return {name: statistics.median(times) for name, times in readings.items()}


def wall_times(calls: Mapping[str, Call], seconds: float = 0.3) -> dict[str, WallTime]:
    """The median wall and host time of each call, run back to back as a program would, with L2 left warm."""
    one_of_each = sum(_run(call, 2).wall for call in calls.values()) / 1e6
    repeats = max(1, min(_MAX_WALL_REPEATS, int(seconds / _ROUNDS / one_of_each)))
    walls: dict[str, list[float]] = {name: [] for name in calls}
    hosts: dict[str, list[float]] = {name: [] for name in calls}
    for names in _turns(calls, seconds):
        for name in names:
            walls[name].append(_run(calls[name], repeats).wall)
            hosts[name].append(_run(calls[name], min(repeats, _MAX_REPEATS)).host)
    return {name: WallTime(statistics.median(walls[name]), statistics.median(hosts[name])) for name in calls}


def peak_memory(call: Call) -> int:
    """The most bytes that a warmed-up call holds at once, its result included, beyond what was allocated before."""
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def _turns(calls: Mapping[str, Call], seconds: float) -> Iterator[list[str]]:
    """The order of each round, until the time is spent. It alternates, so that no call always follows the same one."""
    deadline, turn = time.perf_counter() + seconds, 0
    while turn < _ROUNDS or time.perf_counter() < deadline:
        yield list(calls)[:: -1 if turn % 2 else 1]
        turn += 1


def _run(call: Call, repeats: int) -> WallTime:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    returned = time.perf_counter()
    torch.cuda.synchronize()
    finished = time.perf_counter()
    return WallTime((finished - began) / repeats * 1e6, (returned - began) / repeats * 1e6)


def _queued(call: Call, repeats: int, host_seconds: float, pause: float, flush: torch.Tensor) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    # The first call after a pause can be far slower on the host than the rest, hence the cap.
    head_start = pause + min(1.5 * host_seconds * repeats, 0.1)
    keep_busy(int(head_start * _CYCLES_PER_SECOND))
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]
