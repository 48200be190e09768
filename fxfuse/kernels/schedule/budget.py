"""Divides a CTA's shared memory between the ring of operands and what the epilogue needs.

    bays       the ring: blocks of K on their way to the tensor cores, as many as the rest leaves room for
    patches    where each warp's strips of outputs and of streamed inputs meet TMA; see `patches.cuh`
    scratch    each warpgroup's vectors, such as a bias, and its partial states
    barriers

This mirrors SharedMemory in `gemm.cuh`. Each kernel asserts that it fits in the bytes that are counted here.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fxfuse.ir.extent import SCALAR, TILE, WHOLE
from fxfuse.ir.ops import FLOAT, POINTWISE, REDUCTIONS, STATES
from fxfuse.ir.value import Value, ancestry
from fxfuse.kernels.plan import round_up
from fxfuse.kernels.schedule.stages import Epilogue
from fxfuse.kernels.schedule.tiling import Schedule, Tiling
from fxfuse.kernels.target import Layout

COSTS = {op.name: op.cost for table in (POINTWISE, REDUCTIONS) for op in table.values()} | {"round": 1, "input": 1}
_BARRIER_BYTES = 16  # a pair: each bay has one, and so has each warpgroup
_WARPS, _PATCH_ROWS = 8, 16  # consumer warps, and the height of each one's strip
_STREAMED_COLUMNS = 128  # the widths of all streams' strips together; further inputs are loaded directly
_UNROLLED_INSTRUCTIONS = 6144  # 96 KiB; an epilogue that overflows the 128 KiB cache slows its kernel by a quarter
_MIN_BAYS, _ENOUGH_BAYS, _MAX_BAYS = 2, 4, 12
# Each warp's patches for its outputs, and for each stream, from the most generous to the least.
_PATCH_COUNTS = ((4, 2), (2, 2), (1, 2), (1, 1))


@dataclass(frozen=True)
class Budget:
    bays: int
    patches: int  # of each warp
    store_patches: int
    streams: tuple[Value, ...]  # the inputs that are read ahead through shared memory
    stream_depth: int  # strips that each stream has in flight
    bytes: int
    unrolled: bool  # whether each slab has its own copy of the epilogue
    redo: Budget | None = None  # that of the kernel which follows a scaled product


def instructions(values: Iterable[Value]) -> float:
    return sum(COSTS.get(value.op, 0) for value in values)


def is_vector(value: Value) -> bool:
    """Whether a value varies along exactly one axis."""
    return value.extent != SCALAR and (value.extent.span == WHOLE or not value.extent.rows)


def is_element(value: Value) -> bool:
    """Whether a value varies along both axes: a tile, or groups of its columns."""
    return value.extent.rows and value.extent.span > 0


def shared_vectors(epilogue: Epilogue) -> list[Value]:
    """The vectors that the elements of a tile read."""
    read = [arg for value in epilogue.values if is_element(value) and value.op != "dot" for arg in value.args]
    read += [index for accumulator in epilogue.partials for index in accumulator.operands[1:]]
    return [value for value in dict.fromkeys(read) if is_vector(value)]


def uses_patches(value: Value, tiling: Tiling) -> bool:
    """Whether a value is stored through shared memory. Wider elements fill whole sectors straight from registers."""
    return tiling.has_patches and value.extent == TILE and value.dtype.itemsize <= 2


def budget(schedule: Schedule, epilogue: Epilogue, layouts: tuple[Layout, ...]) -> Budget | None:
    """None if the epilogue leaves the main loop too little."""
    tiling = schedule.tiling
    bay = schedule.bay_bytes + _BARRIER_BYTES
    scratch = 2 * (_scratch_bytes(epilogue, tiling) + _BARRIER_BYTES)
    stored = sum(uses_patches(value, tiling) for value in epilogue.all_stores)
    stores_late = stored and not any(uses_patches(value, tiling) for value in epilogue.stores)  # in the second pass
    # A stream is read once, so it serves only the first pass over the tile.
    reduced = [each.operands[0] for each in epilogue.accumulators]
    first_pass = ancestry([*epilogue.stores, *filter(None, [epilogue.kept]), *reduced])
    inputs = [value for value in first_pass if _may_stream(value, tiling, layouts)]
    streams = tuple(inputs[: _STREAMED_COLUMNS // tiling.strip_columns])
    patch = _WARPS * _PATCH_ROWS * tiling.strip_columns * 2  # one for each warp
    unrolled = _unrolls(schedule, epilogue, streams)

    def dividing(store_patches: int, depth: int) -> Budget:
        patches = store_patches + len(streams) * depth
        if streams and stores_late:
            store_patches, depth = patches, patches // len(streams)
        fixed = scratch + patches * patch + len(streams) * depth * _WARPS * _BARRIER_BYTES // 2  # one barrier each
        bays = min((schedule.gpu.shared_memory - fixed) // bay, _ENOUGH_BAYS if tiling.portable else _MAX_BAYS)
        return Budget(bays, patches, store_patches, streams, depth, fixed + bays * bay, unrolled)

    # Only narrow patches are small enough to be worth having four.
    counts = _PATCH_COUNTS[1:] if tiling.strip_columns == 64 else _PATCH_COUNTS
    budgets = [dividing(store_patches * bool(stored), depth) for store_patches, depth in counts]
    # A patch is given up only for a bay that counts. A fifth does where the epilogue has time to wait for its stores.
    light = stored == 1 and not any(map(_is_costly, epilogue.values))
    best = max(budgets, key=lambda each: min(each.bays, _ENOUGH_BAYS + (light and each.stream_depth > 1)))
    # Where K is divided, the other CTAs' sums are received in the ring, once it is drained.
    if best.bays < _MIN_BAYS * (2 if schedule.scaled else 1) or best.bays * schedule.bay_bytes < tiling.gathered_bytes:
        return None
    if not schedule.scaled:
        return best
    redo = budget(replace(schedule, redoes=True), epilogue, layouts)
    return redo and replace(best, redo=redo)


def _unrolls(schedule: Schedule, epilogue: Epilogue, streams: tuple[Value, ...]) -> bool:
    """That saves moving a slab. With masks, direct loads, partial states or a second tile to store, it spills."""
    loads = any(value.op == "input" and is_element(value) and value not in streams for value in epilogue.values)
    if loads or schedule.masks_rows or epilogue.partials or sum(map(is_element, epilogue.all_stores)) > 1:
        return False
    each = instructions(filter(is_element, epilogue.values)) + sum(STATES[x.state].cost for x in epilogue.accumulators)
    return (each + 2) * schedule.tiling.i * schedule.tiling.j / 128 <= _UNROLLED_INSTRUCTIONS


def _is_costly(value: Value) -> bool:
    return is_element(value) and value.op in POINTWISE and POINTWISE[value.op].cost > 1


def _may_stream(value: Value, tiling: Tiling, layouts: tuple[Layout, ...]) -> bool:
    # Where K is divided, most CTAs skip the epilogue, and a CTA may not exit while a stream's loads are in flight.
    if value.op != "input" or not tiling.has_patches or tiling.k_ctas > 1:
        return False
    in_strips = value.columns.period % tiling.strip_columns == 0 and not value.columns.half
    return value.extent == TILE and value.dtype.itemsize <= 2 and in_strips and layouts[value.position].fits_tma


def _scratch_bytes(epilogue: Epilogue, tiling: Tiling) -> int:
    """The size of one warpgroup's Scratch: its SharedVectors, and the Shared of each reduction."""
    rows, columns = tiling.warpgroup_shape
    sizes = [
        (rows if value.extent.rows else columns) * (4 if value.kind == FLOAT else value.dtype.itemsize)
        for value in shared_vectors(epilogue)
    ]
    # A TileReduction has four states for each result. A ClusterReduction has two inboxes, with a state from each CTA.
    sizes += [(rows if each.to.rows else columns) * 4 * STATES[each.state].bytes for each in epilogue.reductions]
    if epilogue.finish and not tiling.relayed:
        sizes += [2 * tiling.row_ctas * rows * STATES[each.state].bytes for each in epilogue.finish.reductions]
    return max(16, sum(round_up(size, 16) for size in sizes))
