"""Divides a CTA's shared memory between the ring of operands and what the epilogue needs."""

from __future__ import annotations

from dataclasses import dataclass

from fxfuse.ir.extent import SCALAR, TILE, WHOLE
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import Value, ancestry
from fxfuse.kernels.plan import round_up
from fxfuse.kernels.stages import STATE_BYTES, Epilogue
from fxfuse.kernels.target import Layout
from fxfuse.kernels.tiling import Schedule, Tiling

_BARRIER_BYTES = 16
_STREAMED_COLUMNS = 128  # of a chunk, over all the streams
_MIN_STAGES, _ENOUGH_STAGES, _MAX_STAGES = 2, 4, 12


@dataclass(frozen=True)
class Budget:
    stages: int
    store_patches: int
    streams: tuple[Value, ...]  # the inputs that are read ahead through shared memory
    stream_depth: int
    bytes: int


def is_vector(value: Value) -> bool:
    """Whether a value varies along exactly one axis."""
    return value.extent != SCALAR and (value.extent.span == WHOLE or not value.extent.rows)


def is_element(value: Value) -> bool:
    return value.extent.rows and value.extent.span > 0


def shared_vectors(epilogue: Epilogue) -> list[Value]:
    """The vectors that the elements of a tile read."""
    read = [arg for value in epilogue.values if is_element(value) and value.op != "dot" for arg in value.args]
    read += [index for accumulator in epilogue.partials for index in accumulator.operands[1:]]
    return [value for value in dict.fromkeys(read) if is_vector(value)]


def uses_patches(value: Value, tiling: Tiling) -> bool:
    return tiling.has_patches and value.extent == TILE and value.dtype.itemsize <= 2


def budget(schedule: Schedule, epilogue: Epilogue, layouts: tuple[Layout, ...]) -> Budget | None:
    """None if the epilogue leaves the main loop too little."""
    tiling = schedule.tiling
    stage = tiling.stage_bytes(schedule.matmul.split) + _BARRIER_BYTES
    scratch = 2 * (_scratch_bytes(epilogue, tiling) + _BARRIER_BYTES)
    stores = any(uses_patches(value, tiling) for value in epilogue.all_stores)
    reduced = [each.operands[0] for each in epilogue.accumulators]
    first_pass = ancestry([*epilogue.stores, *filter(None, [epilogue.kept]), *reduced])
    inputs = [value for value in first_pass if _may_stream(value, tiling, layouts)]
    streams = tuple(inputs[: _STREAMED_COLUMNS // tiling.chunk_columns])
    patch = 8 * 16 * tiling.chunk_columns * 2  # one for each consumer warp
    for store_patches, depth in ((4, 2), (2, 2), (1, 2), (1, 1))[tiling.chunk_columns == 64 :]:
        fixed = scratch + store_patches * stores * patch + len(streams) * depth * (patch + 8 * 8)
        stages = min((schedule.gpu.shared_memory - fixed) // stage, _ENOUGH_STAGES if tiling.portable else _MAX_STAGES)
        if stages >= _ENOUGH_STAGES:
            break
    if stages < _MIN_STAGES or stages * (stage - _BARRIER_BYTES) < tiling.gathered_bytes:  # they land in the ring
        return None
    return Budget(stages, store_patches * stores, streams, depth, fixed + stages * stage)


def _may_stream(value: Value, tiling: Tiling, layouts: tuple[Layout, ...]) -> bool:
    # Of the CTAs that split K not all finish the tile, and the rest could not leave with loads in flight.
    if value.op != "input" or not tiling.has_patches or tiling.splits > 1:
        return False
    return value.extent == TILE and value.dtype.itemsize <= 2 and layouts[value.position].fits_tma


def _scratch_bytes(epilogue: Epilogue, tiling: Tiling) -> int:
    rows, columns = tiling.group_shape
    sizes = [
        (rows if value.extent.rows else columns) * (4 if value.kind == FLOAT else value.dtype.itemsize)
        for value in shared_vectors(epilogue)
    ]
    sizes += [(rows if each.to.rows else columns) * 4 * STATE_BYTES[each.state] for each in epilogue.reductions]
    if epilogue.finish:
        sizes += [2 * tiling.row_ctas * rows * STATE_BYTES[each.state] for each in epilogue.finish.reductions]
    return max(16, sum(round_up(size, 16) for size in sizes))
