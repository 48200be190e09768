"""The constants of the cost model. `python -m benchmarks.fit` measures them on an H100."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace

from fxfuse.kernels.target import H100, Gpu

CACHE_MEGABYTES = 40


@dataclass(frozen=True)
class Rates:
    """Microseconds, unless it says otherwise."""

    # Launches
    launch: float = 5.52  # of the first kernel, with its first loads
    follow: float = 1.92  # of each later one
    pack: float = 2.51  # of one that copies an operand
    copy: float = 0.369  # for a MB that it moves
    scale: float = 0.67  # for a MB of an operand that is scaled
    turned: float = 0.753  # the share by which that costs more if its rows are not contiguous
    scale_row: float = 0.34  # for a thousand elements that one CTA scales
    idle: float = 1.9  # of a kernel that finds nothing to redo
    clear: float = 1.46  # of one that clears mailboxes, or lists routes

    # Device memory
    memory: float = 0.323  # for a MB
    evict: float = 0.0904  # more for each of the first MBs, which push written lines out of L2
    sharing: float = 0.0867  # more for each of the first MBs of weights, where several clusters read each one
    across: float = 0.279  # the share of the left operand that is read again, where several tiles lie side by side
    reread: float = 1.11  # times the memory's time, if K is divided and several clusters read each weight
    scatter: float = 1.03  # times the memory's time, if K is divided in a swapped tile
    overread: float = 0.747  # the share by which a tile's row costs more to read, if it lies across two lines of L2
    overwrite: float = 0.176  # the same, to write
    ragged: float = 0.962  # the share by which a tile costs more to write, if its rows are not even 16-byte aligned
    halves: float = 3.95  # the same, if its elements go straight from registers
    clash: float = 0.153  # the share of the shorter of arithmetic and memory that the longer does not hide
    tail: float = 0.444  # from 0 to 1, how far the last wave of tiles runs on its own

    # One block of K in the main loop
    multiply: float = 0.266  # for a 128 x 256 tile
    read: float = 0.00394  # more, for a KB that the tensor cores read from shared memory
    split: float = 1.88  # times `multiply`, for split float32
    turn: float = 0.103  # more for split float32, whose warpgroups wait for each other
    scaled: float = 0.632  # for a scaled product's 128 x 128 tile
    prescaled: float = 0.54  # the same, if A is scaled beforehand
    widen: float = 0.12  # more, for each slab of 8-bit weights
    widening: float = 0.34  # for such a slab at least, however narrow the tile
    promote: float = 0.3  # the share of a block's time that it takes to promote the sums, on the high side
    portable: float = 2.4  # times the tensor cores' time, through mma.sync
    unaligned: float = 0.0741  # for a KB that the portable loop loads element by element
    cache: float = 0.073  # for a MB from L2, all multiprocessors together
    crowd: float = 1.22  # times that, if relayed CTAs do not multicast
    clustered: float = 0.658  # the share by which `cache` grows in a single wave, if CTAs divide K or multicast
    swapped: float = 0.142  # the same, if the tile is swapped
    divided: float = 0.0225  # the share by which a 16-bit block is slower if K is divided, and the tile is not swapped
    together: float = 0.29  # the share that small tiles gain in a weight gradient's one wave, which reads rows in step
    apart: float = 0.4  # the share that they lose there, if K is divided
    steady: float = 0.032  # the share that 128 x 256 tiles gain without multicast, in one or two long waves
    straddle: float = 0.959  # the share by which a row of a box costs L2 more, if it lies across two lines
    sector: float = 0.3  # more still, if half the rows start in the middle of a sector
    load: float = 0.00926  # for a KB into one multiprocessor
    latency: float = 0.901  # of a block's loads
    drift: float = 0.0414  # the share by which CTAs that do not multicast slow a long kernel's main loop

    # The epilogue
    instruction: float = 0.229  # for an instruction on each element of a 128 x 256 tile, with both warpgroups at work
    alone: float = 1.7  # times that, for one warpgroup beside the other's main loop
    coupling: float = 0.0532  # the share by which multicast lengthens that
    drag: float = 0.0637  # the share of an epilogue that ping-pong does not hide
    spill: float = 1.69  # the slowdown of an epilogue that runs out of registers
    squeeze: float = 1.1  # the same, if it lacks only a few
    fetch: float = 0.0572  # an epilogue's slowdown for each 10 KiB of code past the instruction cache
    burst: float = 0.151  # for a MB that it stores while no main loop runs
    wait: float = 0.221  # the same, for a MB that it loads
    miss: float = 0.278  # for each strip that waits for direct loads
    merge: float = 0.0775  # for each reduction of a tile
    exchange: float = 0.786  # for the CTAs that share a tile's rows to hear from each other
    relay: float = 0.451  # the same, through global memory
    letter: float = 0.348  # more, for each round of letters that a thread reads
    edge: float = 0.224  # the share by which epilogues of whole rows are slower, if they wait for one that masks
    handover: float = 2.72  # for an owner to add the sums of a 128 x 256 job
    gather: float = 0.236  # for those that divide K
    partial: float = 0.0261  # more, for each KB of accumulators that a warpgroup then receives

    # What an epilogue's other work is worth in instructions, for each element
    patch: float = 138.0  # over the columns of a strip, to go through a patch
    rowwise: float = 4.73  # more, if TMA cannot store the patch
    fetched: float = 1.1  # for each byte that is loaded directly
    direct: float = 0.552  # for each byte that is stored directly
    bytewise: float = 40.0  # more for a mask, of which such a store fills a quarter of each sector
    single_load: float = 0.184  # the share by which a direct load costs more in unaligned rows
    single_store: float = 0.18  # the same, for a store
    second: float = 0.219  # for a second pass over a tile in registers

    # Sweeps
    streaming: float = 0.329  # for a MB
    scalar: float = 1.39  # the share by which that costs more in unaligned rows
    sweep: float = 0.0135  # for an instruction on each of a million elements
    sweeping: float = 0.0871  # for each pass over a tile
    row: float = 0.171  # for a thousand elements of one row, in each pass
    column: float = 17.7  # the same, of one column
    serial: float = 0.316  # for a thousand elements that one CTA reduces to a scalar
    merging: float = 0.0756  # for each reduction that is answered from partial states
    slot: float = 0.0201  # for each partial state of a column

    def memory_us(self, megabytes: float) -> float:
        return self.memory * megabytes + self.evict * min(megabytes, CACHE_MEGABYTES)


@dataclass(frozen=True)
class Speeds:
    """One multiprocessor's, over an H100's. Unless `measured`, they come from a data sheet."""

    cublas: float = 1.0  # on tensor cores
    mma: float = 1.0  # on tensor cores, through mma.sync
    float32: float = 1.0
    memory: float = 1.0
    measured: bool = False


_SPEEDS = {
    (8, 0): Speeds(0.42, 0.42, 0.47, 0.75),
    (8, 6): Speeds(0.125, 0.125, 0.85, 0.45),
    (9, 0): Speeds(),
    (10, 0): Speeds(2.2, 0.6, 1.1, 2.1),
    (10, 3): Speeds(2.2, 0.6, 1.1, 2.1),
}
_OTHER_SPEEDS = Speeds(0.19, 0.19, 1.2, 0.45)  # Ada, and Blackwell in workstations
_H20_SPEEDS = Speeds(0.25, 0.25, 1.1, 2.0)  # sm_90 too, but with its tensor cores cut down


def speeds_of(gpu: Gpu) -> Speeds:
    if gpu.capability == (9, 0) and re.search(r"\bH20\b", gpu.name):
        return _H20_SPEEDS
    if gpu.hopper and re.search("H[128]00", gpu.name):  # these have the H100's multiprocessors
        return Speeds(measured=True)
    return _SPEEDS.get(gpu.capability, _OTHER_SPEEDS)


@functools.cache
def rates_of(gpu: Gpu) -> Rates:
    fitted, speeds = Rates(), speeds_of(gpu)
    memory = fitted.memory / speeds.memory * H100.multiprocessors / gpu.multiprocessors
    if speeds.measured:
        return fitted
    if gpu.hopper:  # the fit shares the tensor cores' time between these two rates
        multiply, read = fitted.multiply / speeds.cublas, fitted.read / speeds.cublas
        scaled, prescaled = fitted.scaled / speeds.cublas, fitted.prescaled / speeds.cublas
        return replace(fitted, multiply=multiply, read=read, scaled=scaled, prescaled=prescaled, memory=memory)
    return replace(fitted, portable=fitted.portable / speeds.mma, memory=memory)
