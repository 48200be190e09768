"""How long our kernels take, in microseconds. The constants are fitted to an H100."""

from __future__ import annotations

from collections.abc import Iterable

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.value import Value
from fxfuse.kernels.budget import Budget, is_element
from fxfuse.kernels.operands import sides
from fxfuse.kernels.plan import ceil_div
from fxfuse.kernels.stages import Epilogue, Sweep
from fxfuse.kernels.target import Gpu
from fxfuse.kernels.tiling import Schedule

BYTES_PER_US = 2.8e6
LAUNCH_US = 2.0


def instructions(values: Iterable[Value]) -> float:
    costs = {**{name: op.cost for name, op in POINTWISE.items()}, **{name: op.cost for name, op in REDUCTIONS.items()}}
    return sum(costs.get(value.op, value.op in ("round", "input")) for value in values)


def traffic(values: Iterable[Value], m: int, n: int) -> int:
    """The bytes of these values, in their own dtypes."""
    shapes = ((value.extent.shape(m, n), value.dtype) for value in values)
    return sum(rows * columns * dtype.itemsize for (rows, columns), dtype in shapes)


def gemm_us(schedule: Schedule, epilogue: Epilogue, budget: Budget) -> float:
    tiling, matmul = schedule.tiling, schedule.matmul
    m, n, _ = matmul.shape
    area = tiling.groups * tiling.slabs * 64 * tiling.width / (128 * 256)
    loaded = tiling.groups * tiling.slabs * 64 + tiling.width * (1 + matmul.split) / tiling.multicast
    block = max(0.655 * area * (2.1 if matmul.split else 1), loaded * 0.0019)
    loop = ceil_div(matmul.blocks, tiling.splits) * block
    work = instructions(value for value in epilogue.values if is_element(value)) + 7 * len(epilogue.partials) + 2
    finish = 0.5 + work * area / tiling.products * 0.2
    waves = ceil_div(schedule.tiles, schedule.clusters)
    if tiling.pingpong:
        busy = waves * max(loop, (loop + 1.5 * finish) / 2) + finish
    else:
        busy = waves * (loop + finish) + (tiling.splits > 1) * (3 + 6 * tiling.splits * area)
    moved = matmul.left.bytes + sum(right.bytes for right in matmul.rights)
    moved += traffic([*epilogue.stores, *(value for value in epilogue.values if value.op == "input")], m, n)
    packing = sum(LAUNCH_US * sum(side.packed) + side.packing_bytes / BYTES_PER_US for side in sides(matmul, tiling))
    return 2 * LAUNCH_US + max(busy, moved / BYTES_PER_US) + packing


def sweep_us(sweep: Sweep, m: int, n: int, gpu: Gpu) -> float:
    return LAUNCH_US + traffic([*sweep.loads, *sweep.stores], m, n) / BYTES_PER_US
