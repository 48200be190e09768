"""The constants of the cost model. `python -m benchmarks.fit` measures them on an H100."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from fxfuse.kernels.target import H100, Gpu

_CACHE_MEGABYTES = 40


@dataclass(frozen=True)
class Rates:
    """Microseconds, unless it says otherwise."""

    launch: float = 4.96  # of the first kernel, with its first loads
    pairing: float = 0.3  # more, for one whose CTAs multicast
    follow: float = 2.18  # of each later one
    memory: float = 0.341  # for a MB of device memory
    evict: float = 0.092  # more for each of the first MBs, which push written lines out of L2
    cache: float = 0.0167  # for a MB from L2, all multiprocessors together
    load: float = 0.00819  # for a KB into one multiprocessor
    latency: float = 0.87  # of a stage's loads
    multiply: float = 0.191  # one stage of a 128 x 256 tile
    split: float = 1.11  # times that, for split float32
    read: float = 0.00506  # for a KB that the tensor cores read from shared memory
    turn: float = 0.148  # for each stage of split float32, which the warpgroups wait for
    tile: float = 0.106  # between two tiles' main loops
    instruction: float = 0.232  # for each element of a 128 x 256 tile, with both warpgroups at work
    alone: float = 2.09  # times that, beside the other warpgroup's main loop
    coupling: float = 0.05  # the share by which multicast lengthens that
    drag: float = 0.0543  # the share of an epilogue that ping-pong does not hide
    store: float = 1.0  # instructions, in effect, for an element that goes through a patch
    patch: float = 25.0  # the same, for each row of a patch
    direct: float = 0.706  # the same, for each byte of an element that is loaded or stored directly
    burst: float = 0.108  # for a MB that an epilogue stores while no main loop runs
    wait: float = 0.197  # the same, for a MB that it loads
    second: float = 4.87  # instructions, in effect, for a second pass over a tile in registers
    clash: float = 0.13  # the share of the shorter of arithmetic and memory that the longer does not hide
    gather: float = 0.9  # for a split K
    partial: float = 0.018  # for each KB of accumulators that a warpgroup then receives
    reread: float = 1.2  # times the memory's time, where K is split and several clusters read each weight
    exchange: float = 0.0803  # for the CTAs that share a tile's rows to hear from each other
    spill: float = 1.45  # the slowdown of an epilogue that runs out of registers
    fetch: float = 0.0332  # the slowdown of an epilogue for each KiB of its code past the instruction cache, in tenths
    portable: float = 2.05  # times the tensor cores' time, through mma.sync
    unaligned: float = 0.0578  # for a KB of a stage that is loaded element by element
    sweep: float = 0.0171  # for an instruction on each of a million elements

    def memory_us(self, megabytes: float) -> float:
        return self.memory * megabytes + self.evict * min(megabytes, _CACHE_MEGABYTES)


@dataclass(frozen=True)
class Speeds:
    """One multiprocessor's, over an H100's. They come from data sheets: none of these GPUs has been measured."""

    cublas: float = 1.0  # on tensor cores
    mma: float = 1.0  # on tensor cores, through mma.sync
    float32: float = 1.0
    memory: float = 1.0


_SPEEDS = {
    (8, 0): Speeds(0.42, 0.42, 0.47, 0.75),
    (8, 6): Speeds(0.125, 0.125, 0.85, 0.45),
    (9, 0): Speeds(),
    (10, 0): Speeds(2.2, 0.6, 1.1, 2.1),
    (10, 3): Speeds(2.2, 0.6, 1.1, 2.1),
}
_OTHER_SPEEDS = Speeds(0.19, 0.19, 1.2, 0.45)  # Ada, and Blackwell in workstations


def speeds_of(gpu: Gpu) -> Speeds:
    return _SPEEDS.get(gpu.capability, _OTHER_SPEEDS)


@functools.cache
def rates_of(gpu: Gpu) -> Rates:
    fitted, speeds = Rates(), speeds_of(gpu)
    memory = fitted.memory / speeds.memory * H100.multiprocessors / gpu.multiprocessors
    return fitted if gpu.hopper else replace(fitted, portable=fitted.portable / speeds.mma, memory=memory)
