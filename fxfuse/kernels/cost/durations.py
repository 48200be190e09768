"""How long our kernels take, in microseconds. `rates.py` says what each constant stands for.

Nothing here branches on a rate, so that the fit can pass arrays of them, and try many at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fxfuse.ir.extent import ROW, SCALAR
from fxfuse.ir.ops import REDUCTIONS, STATES
from fxfuse.ir.value import Value
from fxfuse.kernels.cost.rates import CACHE_MEGABYTES, Rates
from fxfuse.kernels.plan import ceil_div
from fxfuse.kernels.schedule.budget import COSTS, Budget, instructions, is_element, uses_patches
from fxfuse.kernels.schedule.sides import Side, sides
from fxfuse.kernels.schedule.stages import Epilogue, Sweep
from fxfuse.kernels.schedule.tiling import ROW_BYTES, Matmul, Schedule
from fxfuse.kernels.target import LINE_BYTES, VECTOR_BYTES

Alignments = Mapping[Value, int]  # the bytes that a tile's rows are aligned to, where that is less than a line of L2

_FULL_TILE = 128 * 256
_DRIFTING_WAVES, _SHORT_BLOCKS, _LONG_BLOCKS = 48, 32, 128
_AT_ONCE = 256  # samples that are each reduced to a scalar
_ROWS_IN_FLIGHT = 264  # long ones, in a sweep: two CTAs on each multiprocessor
_INSTRUCTION_CACHE_KIB = 24  # what the main loop and the stores leave of 32


class Dimensions(NamedTuple):
    m: int
    n: int
    samples: int = 1

    def elements(self, value: Value) -> int:
        return math.prod(value.shape(self.m, self.n)) * (self.samples if value.batched else 1)

    def megabytes(self, values: Iterable[Value]) -> float:
        return sum(self.elements(value) * value.dtype.itemsize for value in values) / 1e6

    @staticmethod
    def of(matmul: Matmul) -> Dimensions:
        return Dimensions(*matmul.shape, matmul.samples)


def slowest(*times: float) -> float:
    """Limits that are nearly equal get in each other's way, so this is a little over the maximum."""
    return sum(time**6 for time in times) ** (1 / 6)


def _least(a: float, b: float) -> float:
    return (a + b - abs(a - b)) / 2


def _straddling(alignment: int) -> float:
    """The share of a box's rows that lie across two lines of L2, and so take two requests."""
    return 1 - alignment / LINE_BYTES


def gemm_us(schedule: Schedule, epilogue: Epilogue, budget: Budget, alignments: Alignments, rates: Rates) -> float:
    tiling, matmul = schedule.tiling, schedule.matmul
    sizes = Dimensions.of(matmul)
    area = tiling.warpgroups * tiling.slabs * 64 * tiling.width / _FULL_TILE
    both = sides(schedule)
    loop = ceil_div(schedule.blocks, tiling.k_ctas) * _block_us(schedule, *both, budget, area, rates)
    loop = loop * (1 + rates.divided * (tiling.k_ctas > 1 and not tiling.swapped and not matmul.split))
    finish = _finish_us(schedule, epilogue, budget, alignments, area, rates)

    def traffic(values: Iterable[Value], penalty: float) -> float:
        return sum(sizes.megabytes([v]) * (1 + penalty * _straddling(alignments.get(v, LINE_BYTES))) for v in values)

    read = traffic((value for value in epilogue.values if value.op == "input" and is_element(value)), rates.overread)
    written = traffic(epilogue.all_stores, rates.overwrite)
    # A thread's neighbours are two elements apart, so stores of single elements fill each sector in two halves.
    for value in (value for value in epilogue.all_stores if alignments.get(value, LINE_BYTES) < VECTOR_BYTES):
        rate = rates.ragged if tiling.swapped or uses_patches(value, tiling) else rates.halves
        written = written + rate * sizes.megabytes([value])
    states = sum(
        schedule.slots(each.axis) * STATES[each.state].bytes * max(each.to.shape(sizes.m, sizes.n)) * sizes.samples
        for each in epilogue.reductions
    )
    waves = schedule.waves
    if tiling.pingpong:
        # One warpgroup's epilogue runs beside the other's main loop, so only the last is not hidden. Two CTAs that
        # share their loads also share each other's stalls.
        alone = rates.alone * finish * (1 + rates.coupling * (tiling.multicast > 1))
        busy = loop + alone + (waves - 1) * slowest(loop + rates.drag * alone, (loop + alone) / 2)
    else:
        # All CTAs reach their epilogues together, and then wait for memory together.
        spared = loop * schedule.jobs.each * schedule.jobs.blocks / schedule.blocks
        busy = waves * loop - spared + slowest(waves * finish, rates.burst * written) + rates.wait * read
    if tiling.multicast == 1 and not tiling.swapped and tiling.warpgroups * tiling.slabs > 1:
        # Wave by wave, CTAs that read the same operands fall out of step, and find less of them in L2.
        busy = busy + rates.drift * min((waves - 1) / _DRIFTING_WAVES, 1) * waves * loop * 256 / tiling.width
    memory = _memory_us(schedule, read + written + states / 1e6, rates)

    # A last wave of few tiles leaves memory idle, and the waves before it cannot use that time.
    last = (schedule.tiles - (waves - 1) * schedule.resident_clusters) / schedule.tiles
    apart = slowest(busy * (1 - 1 / waves), memory * (1 - last)) + slowest(busy / waves, memory * last)
    running = rates.tail * apart + (1 - rates.tail) * slowest(busy, memory) + rates.clash * _least(busy, memory)
    packing = _packing_us(schedule, *both, rates) + rates.clear * (
        tiling.relayed or tiling.helped or matmul.experts > 0
    )
    gathering = rates.gather * (tiling.k_ctas > 1) + rates.partial * tiling.gathered_bytes / 1e3
    gathering = gathering + rates.handover * area * schedule.jobs.each  # it follows the last load
    # The sweep's threads merge a column's partial states a few at a time, and there is one for each row of tiles.
    gathering = gathering + sum(
        rates.slot * schedule.slots("ROWS") for each in epilogue.reductions if each.axis == "ROWS"
    )
    return rates.launch + running + packing + gathering


def _packing_us(schedule: Schedule, a: Side, b: Side, rates: Rates) -> float:
    """With the launches that follow a scaled product, and find nothing to redo."""
    passes = 8 if schedule.matmul.rights[0].dtype.itemsize == 1 else 2  # a thread moves one element at a time
    time = rates.pack * sum(a.packed + b.packed) + rates.copy * passes * a.packed_bytes / 1e6
    if not schedule.scaled:
        return time + rates.copy * (3 if b.split else passes) * b.packed_bytes / 1e6
    # A CTA scales whole rows, eight at a time unless they are contiguous, so a few long ones leave the GPU idle.
    turned = b.layouts[0].strides[1] != 1
    longest = rates.scale_row * len(b.layouts) * b.layouts[0].shape[1] * (8 if turned else 1) / 1e3
    moved = rates.scale * (1 + rates.turned * turned) * b.packed_bytes / 1e6
    time = time + schedule.prescaled * (rates.pack + rates.scale * a.layouts[0].bytes / 1e6)
    return time + slowest(moved, longest) + rates.idle * (len(b.layouts) + 1)


def _memory_us(schedule: Schedule, epilogue_megabytes: float, rates: Rates) -> float:
    weights = sum(right.bytes for right in schedule.matmul.rights) / 1e6
    left = sum(left.bytes for left in schedule.matmul.lefts) / 1e6
    operands = left * (1 + rates.across * (schedule.grid[1] > 1)) + weights
    time = rates.memory * (operands + epilogue_megabytes) + rates.evict * _least(
        operands + epilogue_megabytes, CACHE_MEGABYTES
    )
    if schedule.tiling.swapped and schedule.tiling.k_ctas > 1:
        time = time * rates.scatter
    if schedule.grid[0] == 1 and (schedule.matmul.samples == 1 or schedule.matmul.rights[0].batched):
        return time
    return time * (rates.reread if schedule.tiling.k_ctas > 1 else 1) + rates.sharing * min(weights, CACHE_MEGABYTES)


def _block_us(schedule: Schedule, a: Side, b: Side, budget: Budget, area: float, rates: Rates) -> float:
    """One block of K: the slowest of the tensor cores, L2, the CTA's own loads, and their latency."""
    tiling, split, b_rows = schedule.tiling, schedule.split, schedule.b_rows
    slabs = tiling.warpgroups * tiling.slabs
    multiply = rates.multiply * area * (rates.split if split else 1) + rates.turn * split
    multiply = multiply + rates.read * slabs * (64 + b_rows) * ROW_BYTES / 1e3
    if schedule.matmul.promote_every:
        multiply = multiply * (1 + rates.promote / schedule.matmul.promote_every)
    if schedule.matmul.widened:
        multiply = slowest(multiply + rates.widen * tiling.slabs, rates.widening * tiling.slabs)
    if schedule.scaled:
        multiply = rates.prescaled if schedule.prescaled else rates.scaled
    if tiling.portable:
        slow_rows = slabs * 64 * (not a.aligned) + b_rows * (not b.aligned)
        slow = rates.unaligned * slow_rows * ROW_BYTES / 1e3 + rates.latency * bool(slow_rows)
        multiply = multiply * rates.portable + slow
    plain = 1 + _contention(schedule, rates) * (a.k_major or b.k_major)  # a weight's gradient has its own rates, below
    a_cost, b_cost = (
        plain + rates.straddle * _straddling(side.row_alignment) + rates.sector * (side.row_alignment == VECTOR_BYTES)
        for side in (a, b)
    )
    requested = (slabs * 64 * a_cost + b_rows * b_cost / tiling.multicast) * ROW_BYTES / 1e3
    cache = rates.cache * schedule.clusters * tiling.cluster * requested / 1e3
    cache = cache * (rates.crowd if tiling.relayed and tiling.multicast == 1 else 1)
    load = rates.load * schedule.bay_bytes / 1e3
    time = slowest(multiply, cache, load, rates.latency / (budget.bays - 1))
    steady = area == 1 and tiling.cluster == 1 and schedule.blocks >= _LONG_BLOCKS and schedule.waves <= 2
    time = time * (1 - rates.steady * steady)
    if schedule.tiles > schedule.clusters or a.k_major or b.k_major:
        return time
    divided = tiling.k_ctas > 1 and tiling.width >= 128 and not (tiling.swapped or schedule.matmul.split)
    return time * (1 + (rates.apart * divided - rates.together * (tiling.cluster == 1)) * (1 - area))


def _contention(schedule: Schedule, rates: Rates) -> float:
    """The share by which a row costs L2 more, in a single wave of 16-bit tiles that share their weights.

    The plainest tiling does best there, however small its tiles. Multicast gains only in a tall, shallow product.
    """
    tiling, matmul = schedule.tiling, schedule.matmul
    measured = matmul.rights[0].dtype.itemsize == 2 and matmul.samples == 1 and not matmul.experts
    if not measured or schedule.waves > 1 or schedule.grid[0] == 1:
        return 0.0
    tall = matmul.shape[0] >= matmul.shape[1] and schedule.blocks <= _SHORT_BLOCKS
    return rates.clustered * (tiling.k_ctas > 1 or (tiling.multicast > 1 and not tall)) + rates.swapped * tiling.swapped


def _finish_us(
    schedule: Schedule, epilogue: Epilogue, budget: Budget, alignments: Alignments, area: float, rates: Rates
) -> float:
    """One tile's epilogue, with both warpgroups at work."""
    tiling, work = schedule.tiling, _epilogue_work(schedule, epilogue, budget, alignments, rates)
    code_kib = work * tiling.j / 2 * 16 / 1024
    overflow = _least(code_kib - _least(code_kib, _INSTRUCTION_CACHE_KIB), 32)
    time = rates.instruction * work * area / tiling.products * (1 + rates.fetch / 10 * overflow)
    tiles = [value for value in epilogue.values if value.op == "input" and is_element(value)]
    # A divergence holds the other head's probabilities beside its logits.
    weighs = bool(tiles) and {"MaxSumExp", "Sum"} <= {each.state for each in epilogue.reductions}
    held = max(len(budget.streams) + 2 * bool(epilogue.kept), 2 * weighs)
    loaded = [value for value in tiles if value not in budget.streams]
    if held * tiling.strip_j > 64 and tiling.crowded:
        # Unrolled, a kept tile and one state fit beside a 16-bit stream. A mask beside one spills a little.
        streamed = sum(value.dtype.itemsize for value in budget.streams)
        if not budget.unrolled or streamed + len(epilogue.accumulators) > 3:
            time = time * rates.spill
        elif streamed > 2:
            time = time * rates.squeeze
    time = time + rates.miss * bool(loaded) * tiling.slabs * tiling.j / tiling.strip_j
    rounds = ceil_div(tiling.row_ctas * tiling.slabs, 2 * tiling.letters_at_once)  # a lone slab's row has two lanes
    exchange = rates.relay + rates.letter * rounds if tiling.relayed else rates.exchange
    time = time * (1 + rates.edge * schedule.masks_rows)
    return time + exchange * (tiling.row_ctas > 1) + rates.merge * len(epilogue.accumulators)


def _epilogue_work(
    schedule: Schedule, epilogue: Epilogue, budget: Budget, alignments: Alignments, rates: Rates
) -> float:
    """Instructions for each element. A load or a store counts as the instructions that would take as long."""
    tiling, elements = schedule.tiling, [value for value in epilogue.values if is_element(value)]
    # What a group of several strips shares is computed once for all its elements.
    each = (value for value in elements if value.extent.span <= tiling.strip_columns or value.op in REDUCTIONS)
    work = instructions(each) + rates.second * bool(epilogue.kept)
    for accumulator in epilogue.accumulators:
        across_lanes = (accumulator.axis == "ROWS") != tiling.swapped and accumulator.state != "Pick"
        work = work + STATES[accumulator.state].cost + across_lanes * STATES[accumulator.state].bytes * 0.75
    for value in (*filter(is_element, epilogue.all_stores), *(value for value in elements if value.op == "input")):
        unaligned, size = alignments.get(value, LINE_BYTES) < VECTOR_BYTES, max(4, value.dtype.itemsize)
        if value in budget.streams or (value.op != "input" and uses_patches(value, tiling)):
            work = work + rates.patch / tiling.strip_j + rates.rowwise * unaligned
        elif value.op == "input":
            work = work + rates.fetched * size * (1 + rates.single_load * unaligned) / value.extent.span**0.5
        else:
            work = work + rates.direct * size * (1 + rates.single_store * unaligned) / value.extent.span**0.5
            work = work + rates.bytewise * (value.dtype.itemsize == value.extent.span == 1 and not tiling.swapped)
    return work


def _share_evicted(sweep: Sweep, sizes: Dimensions) -> float:
    """Of a row, between a sweep's two passes. A vocabulary's rows are so long that those in flight overflow L2."""
    row = sizes.n * sum(value.dtype.itemsize for value in sweep.loads if is_element(value)) * (sweep.segment == ROW)
    return min(max(row * min(sizes.m * sizes.samples, _ROWS_IN_FLIGHT) / (CACHE_MEGABYTES * 1e6) - 0.5, 0), 1)


def sweep_us(sweep: Sweep, sizes: Dimensions, alignments: Alignments, rates: Rates) -> float:
    work, longest = 0.0, 0
    for value in (value for value in sweep.values if value not in sweep.merges):
        elements = sizes.elements(value.args[0] if value in sweep.reductions else value)
        work += elements / 1e6 * COSTS.get(value.op, 0)
        longest = max(longest, elements // min(sizes.samples, _AT_ONCE))
    tiles = [value for value in (*sweep.loads, *sweep.stores) if is_element(value)]
    one_by_one = any(alignments.get(value, LINE_BYTES) < VECTOR_BYTES for value in tiles)
    # Each pass over a row reads it again, though mostly from a cache.
    passes = bool(tiles) * (bool(sweep.reductions) + any(map(is_element, sweep.stores)))
    again = (passes > 1) * _share_evicted(sweep, sizes) * sizes.megabytes(filter(is_element, sweep.loads))
    moved = rates.streaming * (sizes.megabytes([*sweep.loads, *sweep.stores]) + again) * (1 + rates.scalar * one_by_one)
    # No segment is shared by CTAs, so a few long ones leave most of the GPU idle.
    serial = rates.serial * longest / 1e3 * (sweep.segment == SCALAR)
    row = rates.row * passes * sizes.n / 1e3 * (1 + rates.scalar * one_by_one) * (sweep.segment == ROW)
    column = rates.column * passes * sizes.m / 1e3 * (not sweep.segment.rows and sweep.segment != SCALAR)
    waits = rates.follow + rates.merging * len(sweep.merges) + rates.sweeping * passes
    return waits + serial + slowest(row, column, moved, rates.sweep * work)
