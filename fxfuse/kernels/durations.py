"""How long our kernels take, in microseconds. `python -m benchmarks.fit` measures the constants."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.value import Value
from fxfuse.kernels.budget import Budget, is_element
from fxfuse.kernels.operands import sides
from fxfuse.kernels.plan import ceil_div
from fxfuse.kernels.stages import STATE_BYTES, Epilogue, Sweep
from fxfuse.kernels.tiling import ROW_BYTES, Schedule

_COSTS = {op.name: op.cost for table in (POINTWISE, REDUCTIONS) for op in table.values()} | {"round": 1, "input": 1}
_STATE_COSTS = {"ArgMax": 5, "ArgMin": 5, "MaxSumExp": 7, "Moments": 4, "IntegerSum": 3, "Pick": 0.5}
_FULL_TILE = 128 * 256


@dataclass(frozen=True)
class Rates:
    """Microseconds, on an H100."""

    launch: float = 5.91  # of the first kernel, with its first loads
    follow: float = 2.1  # of each later one
    memory: float = 0.385  # for a MB of device memory
    cache: float = 0.0325  # for a MB from L2, all multiprocessors together
    load: float = 0.00926  # for a KB into one multiprocessor
    latency: float = 0.495  # of a stage's loads
    multiply: float = 0.404  # one stage of a 128 x 256 tile
    split: float = 1.47  # times that, for split float32
    read: float = 0.00301  # for a KB that the tensor cores read from shared memory
    turn: float = 0.169  # for each stage of split float32, which the warpgroups wait for
    tile: float = 0.16  # between two tiles' main loops
    instruction: float = 0.222  # for each element of a 128 x 256 tile, with both warpgroups at work
    alone: float = 2.24  # times that, beside the other warpgroup's main loop
    drag: float = 0.0689  # the share of an epilogue that ping-pong does not hide
    store: float = 1.22  # instructions, in effect, for each byte of an element that is stored or streamed
    gather: float = 2.53  # for a split K
    partial: float = 2.56  # for each 128 x 256 of its accumulators
    sweep: float = 0.0403  # for an instruction on each of a million elements


RATES = Rates()


def instructions(values: Iterable[Value]) -> float:
    return sum(_COSTS.get(value.op, 0) for value in values)


def megabytes(values: Iterable[Value], m: int, n: int) -> float:
    shapes = ((value.extent.shape(m, n), value.dtype) for value in values)
    return sum(rows * columns * dtype.itemsize for (rows, columns), dtype in shapes) / 1e6


def slowest(*times: float) -> float:
    """Limits that are nearly equal get in each other's way, so this is a little over the maximum."""
    return sum(time**6 for time in times) ** (1 / 6)


def gemm_us(schedule: Schedule, epilogue: Epilogue, budget: Budget, rates: Rates = RATES) -> float:
    tiling, matmul = schedule.tiling, schedule.matmul
    m, n, _ = matmul.shape
    area = tiling.groups * tiling.slabs * 64 * tiling.width / _FULL_TILE
    loop = ceil_div(matmul.blocks, tiling.splits) * _stage_us(schedule, budget, area, rates)
    finish = rates.instruction * _epilogue_work(schedule, epilogue, rates) * area / tiling.products
    waves = ceil_div(schedule.tiles, schedule.clusters)
    if tiling.pingpong:
        alone = rates.tile + rates.alone * finish
        busy = loop + alone + (waves - 1) * slowest(loop + rates.drag * alone, (loop + alone) / 2)
    else:
        busy = waves * (loop + rates.tile + finish)
    if tiling.splits > 1:
        # Large clusters leave some multiprocessors of each processing cluster idle.
        crowded = schedule.tiles * tiling.splits > schedule.gpu.multiprocessors * (1 if tiling.splits == 2 else 0.85)
        busy = (busy + rates.gather + rates.partial * tiling.splits * area) * (2 if crowded else 1)
    moved = (matmul.left.bytes + sum(right.bytes for right in matmul.rights)) / 1e6
    moved += megabytes([*epilogue.stores, *(v for v in epilogue.values if v.op == "input" and is_element(v))], m, n)
    packing = sum(rates.follow * sum(s.packed) + rates.memory * s.packing_bytes / 1e6 for s in sides(matmul, tiling))
    return rates.launch + slowest(busy, rates.memory * moved) + packing


def _stage_us(schedule: Schedule, budget: Budget, area: float, rates: Rates) -> float:
    tiling, split = schedule.tiling, schedule.matmul.split
    slabs, b_rows = tiling.groups * tiling.slabs, tiling.width * (2 if split else 1)
    multiply = rates.multiply * area * (rates.split if split else 1) + rates.turn * split
    multiply += rates.read * slabs * (64 + b_rows) * ROW_BYTES / 1e3
    ctas = schedule.clusters * tiling.multicast * tiling.splits
    cache = rates.cache * ctas * (slabs * 64 + b_rows / tiling.multicast) * ROW_BYTES / 1e6
    return slowest(multiply, cache, rates.load * tiling.stage_bytes(split) / 1e3, rates.latency / (budget.stages - 1))


def _epilogue_work(schedule: Schedule, epilogue: Epilogue, rates: Rates) -> float:
    """Instructions for each element."""
    tiling, elements = schedule.tiling, [value for value in epilogue.values if is_element(value)]
    work = instructions(elements)
    for accumulator in epilogue.partials:
        across_lanes = (accumulator.axis == "ROWS") != tiling.swapped and accumulator.state != "Pick"
        work += _STATE_COSTS.get(accumulator.state, 1) + across_lanes * STATE_BYTES[accumulator.state] * 0.75
    for value in (*epilogue.stores, *(value for value in elements if value.op == "input")):
        direct = value.dtype.itemsize < 4 and not (value.dtype.itemsize == 2 and tiling.has_patches)
        work += rates.store * (4 if direct else value.dtype.itemsize) / value.extent.span**0.5
    return work


def sweep_us(sweep: Sweep, m: int, n: int, rates: Rates = RATES) -> float:
    computed = [value for value in sweep.values if value not in sweep.merges]
    work = 0.0
    for value in computed:
        rows, columns = (value.args[0] if value in sweep.reductions else value).extent.shape(m, n)
        work += rows * columns / 1e6 * _COSTS.get(value.op, 0)
    moved = megabytes([*sweep.loads, *sweep.stores], m, n)
    return rates.follow + slowest(rates.memory * moved, rates.sweep * work)
