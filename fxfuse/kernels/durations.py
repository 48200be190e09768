"""How long our kernels take, in microseconds."""

from __future__ import annotations

from collections.abc import Iterable

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.value import Value
from fxfuse.kernels.budget import Budget, is_element, uses_patches
from fxfuse.kernels.operands import sides
from fxfuse.kernels.plan import ceil_div
from fxfuse.kernels.rates import CACHE_MEGABYTES, Rates
from fxfuse.kernels.stages import STATE_BYTES, Epilogue, Sweep
from fxfuse.kernels.tiling import ROW_BYTES, Schedule

_COSTS = {op.name: op.cost for table in (POINTWISE, REDUCTIONS) for op in table.values()} | {"round": 1, "input": 1}
_STATE_COSTS = {"ArgMax": 5, "ArgMin": 5, "MaxSumExp": 7, "Moments": 4, "IntegerSum": 3, "Pick": 0.5}
_FULL_TILE = 128 * 256
_DRIFTING_WAVES = 48
_INSTRUCTION_CACHE_KIB = 24  # what the main loop and the stores leave of 32


def instructions(values: Iterable[Value]) -> float:
    return sum(_COSTS.get(value.op, 0) for value in values)


def megabytes(values: Iterable[Value], m: int, n: int) -> float:
    shapes = ((value.extent.shape(m, n), value.dtype) for value in values)
    return sum(rows * columns * dtype.itemsize for (rows, columns), dtype in shapes) / 1e6


def slowest(*times: float) -> float:
    """Limits that are nearly equal get in each other's way, so this is a little over the maximum."""
    return sum(time**6 for time in times) ** (1 / 6)


def gemm_us(schedule: Schedule, epilogue: Epilogue, budget: Budget, rates: Rates) -> float:
    tiling, matmul = schedule.tiling, schedule.matmul
    m, n, _ = matmul.shape
    area = tiling.groups * tiling.slabs * 64 * tiling.width / _FULL_TILE
    loop = ceil_div(matmul.blocks, tiling.splits) * _stage_us(schedule, budget, area, rates)
    work = _epilogue_work(schedule, epilogue, budget, rates)
    overflow = max(0, work * tiling.j / 2 * 16 / 1024 - _INSTRUCTION_CACHE_KIB)
    finish = rates.instruction * work * area / tiling.products * (1 + rates.fetch / 10 * min(overflow, 32))
    held = len(budget.streams) + 2 * bool(epilogue.kept)
    if held * tiling.chunk_j > 64 and tiling.slabs * tiling.width > 256:  # that leaves an epilogue 48 registers
        finish *= rates.spill
    finish += rates.exchange * (tiling.row_ctas > 1)
    waves = ceil_div(schedule.tiles, schedule.resident_clusters)
    inputs = [value for value in epilogue.values if value.op == "input" and is_element(value)]
    read, written = megabytes(inputs, m, n), megabytes(epilogue.all_stores, m, n)
    if tiling.pingpong:
        # Two CTAs that share their loads also share each other's stalls.
        alone = rates.tile + rates.alone * finish * (1 + rates.coupling * (tiling.multicast > 1))
        busy = loop + alone + (waves - 1) * slowest(loop + rates.drag * alone, (loop + alone) / 2)
    else:
        # All CTAs reach their epilogues together, and then wait for memory together.
        busy = waves * (loop + rates.tile) + slowest(waves * finish, rates.burst * written) + rates.wait * read
    if tiling.multicast == 1 and not tiling.swapped and tiling.groups * tiling.slabs > 1:
        # Wave by wave, CTAs that read the same operands fall out of step, and find less of them in L2.
        busy += rates.drift * min((waves - 1) / _DRIFTING_WAVES, 1) * waves * loop * 256 / tiling.width
    memory = _memory_us(schedule, read + written, rates)
    packing = sum(rates.follow * sum(s.packed) + rates.memory * s.packing_bytes / 1e6 for s in sides(matmul, tiling))
    gathering = rates.gather * (tiling.splits > 1) + rates.partial * tiling.gathered_bytes / 1e3
    launch = rates.launch + rates.pairing * (tiling.multicast > 1)
    return launch + slowest(busy, memory) + rates.clash * min(busy, memory) + packing + gathering


def _memory_us(schedule: Schedule, epilogue_megabytes: float, rates: Rates) -> float:
    weights = sum(right.bytes for right in schedule.matmul.rights) / 1e6
    time = rates.memory_us(schedule.matmul.left.bytes / 1e6 + weights + epilogue_megabytes)
    if schedule.grid[0] == 1:
        return time
    return time * (rates.reread if schedule.tiling.splits > 1 else 1) + rates.sharing * min(weights, CACHE_MEGABYTES)


def _stage_us(schedule: Schedule, budget: Budget, area: float, rates: Rates) -> float:
    tiling, split = schedule.tiling, schedule.matmul.split
    slabs, b_rows = tiling.groups * tiling.slabs, tiling.width * (2 if split else 1)
    multiply = rates.multiply * area * (rates.split if split else 1) + rates.turn * split
    multiply += rates.read * slabs * (64 + b_rows) * ROW_BYTES / 1e3
    if tiling.portable:
        a, b = sides(schedule.matmul, tiling)
        slow_rows = slabs * 64 * (not a.aligned) + b_rows * (not b.aligned)
        multiply = (
            multiply * rates.portable + rates.unaligned * slow_rows * ROW_BYTES / 1e3 + rates.latency * bool(slow_rows)
        )
    ctas = schedule.clusters * tiling.cluster
    a, b = sides(schedule.matmul, tiling)
    rows = slabs * 64 * (2 - a.row_alignment / 128) + b_rows * (2 - b.row_alignment / 128) / tiling.multicast
    cache = rates.cache * ctas * rows * ROW_BYTES / 1e6
    return slowest(multiply, cache, 0.0016 * rows, rates.latency / (budget.stages - 1))


def _epilogue_work(schedule: Schedule, epilogue: Epilogue, budget: Budget, rates: Rates) -> float:
    """Instructions for each element."""
    tiling, elements = schedule.tiling, [value for value in epilogue.values if is_element(value)]
    work = instructions(elements) + rates.second * bool(epilogue.kept)
    for accumulator in epilogue.accumulators:
        across_lanes = (accumulator.axis == "ROWS") != tiling.swapped and accumulator.state != "Pick"
        work += _STATE_COSTS.get(accumulator.state, 1) + across_lanes * STATE_BYTES[accumulator.state] * 0.75
    for value in (*filter(is_element, epilogue.all_stores), *(value for value in elements if value.op == "input")):
        if value in budget.streams or (value.op != "input" and uses_patches(value, tiling)):
            work += rates.store + rates.patch / tiling.chunk_j
        else:
            work += rates.direct * max(4, value.dtype.itemsize) / value.extent.span**0.5
    return work


def sweep_us(sweep: Sweep, m: int, n: int, rates: Rates) -> float:
    computed = [value for value in sweep.values if value not in sweep.merges]
    work = 0.0
    for value in computed:
        rows, columns = (value.args[0] if value in sweep.reductions else value).extent.shape(m, n)
        work += rows * columns / 1e6 * _COSTS.get(value.op, 0)
    moved = megabytes([*sweep.loads, *sweep.stores], m, n)
    return rates.follow + slowest(rates.memory * moved, rates.sweep * work)
