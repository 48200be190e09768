"""Whether a region pays: our time beside that of cuBLAS and of the kernels that Inductor would write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxfuse.ir.baseline import Baseline
from fxfuse.ir.extent import LEFT, RIGHT, ROW, TILE
from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import Output, Program
from fxfuse.ir.value import Value, dot, rounded, tensor
from fxfuse.kernels.budget import is_element
from fxfuse.kernels.choice import check_limits, choose
from fxfuse.kernels.durations import instructions, megabytes, slowest, sweep_us
from fxfuse.kernels.lowering import lower, with_sums
from fxfuse.kernels.plan import round_up
from fxfuse.kernels.rates import Rates, rates_of, speeds_of
from fxfuse.kernels.stages import cut
from fxfuse.kernels.target import Gpu, Layout, is_empty

# A region must win by more than the model can be wrong: these shares of our time, or of that of Inductor's kernels.
_MARGIN, _UNMEASURED_MARGIN, _TRITON_MARGIN = 0.01, 0.25, 0.15
# cuBLAS on an H100, in FLOP for each microsecond and multiprocessor.
_HALF_RATE, _TF32_RATE, _FLOAT_RATE = 6.14e6, 3.14e6, 0.386e6
_MISALIGNED_SLOWDOWN = 1.25  # Inductor pads the operands, or cuBLAS takes an older kernel
# cuBLAS's float32 call is quicker on the host than ours, which a tiny layer's gain on the device does not make up.
_FLOAT_HOST_US = 5.0
_HOST_BOUND_US = 100.0  # a longer kernel hides the host's time
_TRITON_LAUNCH = 4.0  # microseconds: it overlaps nothing
_TRITON_INSTRUCTION = 0.036  # microseconds, for a million elements
_SERIAL_ROWS = 132  # that take as long as one
_LIBRARY_MATH = 2  # instructions for each of ours
_TRITON_REDUCTIONS = {"sumexp": 36, "argmax": 24, "argmin": 24, "deviation": 10, "pick": 0}  # instructions
_CACHED_MEGABYTES = 20  # of a product, which Inductor's next kernel may still find in L2
_PLAIN = Baseline()


@dataclass(frozen=True)
class Estimate:
    ours_us: float
    inductor_us: float
    pays: bool


def estimate(
    program: Program, layouts: Sequence[Layout], sizes: Sequence[int], gpu: Gpu, baseline: Baseline = _PLAIN
) -> Estimate:
    """Raises ProgramError where the kernels cannot run the Program at all."""
    check_limits(program, layouts, sizes)
    if is_empty(layouts, sizes):
        return Estimate(0, 0, pays=False)
    (m, n), rates = sizes[:2], rates_of(gpu)
    ours, sweeps = _our_us(program, layouts, m, n, gpu)
    ours += sum(_TRITON_LAUNCH + 2 * rates.memory * layouts[position].bytes / 1e6 for position in baseline.demanded)
    pairs = dict.fromkeys(value.args[:2] for value in program.values if value.op in ("dot", "dot_sum"))
    operands = [(layouts[left.position], layouts[right.position]) for left, right in pairs]
    cublas = sum(_cublas_us(left, right, program.precision, gpu) for left, right in operands)
    triton = _triton_us(program, sum(left.dtype.itemsize for left, _ in operands) * m * n / 1e6, m, n, rates)
    if baseline.absorbed:  # it saves a launch, a write and a read
        tiles = megabytes([value for value in program.results if value.extent == TILE], m, n)
        triton = max(0.0, triton - _TRITON_LAUNCH - 2 * rates.memory * tiles)

    margin = max((_MARGIN if speeds_of(gpu).measured else _UNMEASURED_MARGIN) * ours, _TRITON_MARGIN * triton)
    host = _FLOAT_HOST_US if any(left.dtype == torch.float32 for left, _ in operands) else 0
    host *= cublas + triton < _HOST_BOUND_US
    # A gain in the matmul must not hide sweeps that lose to Inductor's: a smaller region would have the gain alone.
    pays = ours + margin + host < cublas + triton and sweeps < 1.2 * triton + 2 * rates.follow
    return Estimate(ours, cublas + triton, pays)


def _our_us(program: Program, layouts: Sequence[Layout], m: int, n: int, gpu: Gpu) -> tuple[float, float]:
    """In all, and for the sweeps that follow a matmul."""
    (lowered, sums), rates = lower(program, len(layouts)), rates_of(gpu)
    read = sum(layouts[operand.position].bytes for value in sums for operand in value.args[:2])
    time = 3 * rates.follow * len(sums) + rates.memory * read / 1e6
    if not lowered.products:
        return time + rates.launch + sum(sweep_us(sweep, m, n, rates) for sweep in cut(lowered, 1).sweeps), 0.0
    choice = choose(*with_sums(program, layouts, (m, n)), gpu)
    return time + choice.microseconds(), sum(sweep_us(sweep, m, n, rates) for sweep in choice.stages.sweeps)


def _cublas_us(left: Layout, right: Layout, precision: str, gpu: Gpu) -> float:
    (m, k), n, dtype = left.shape, right.shape[1], left.dtype
    rates, speeds, work = rates_of(gpu), speeds_of(gpu), 2 * m * n * k / gpu.multiprocessors
    memory = rates.memory_us((left.bytes + right.bytes + m * n * dtype.itemsize) / 1e6)
    if dtype == torch.float32 and precision != "tf32":
        return rates.launch + max(work / _FLOAT_RATE / speeds.float32, memory)
    floor = rates.launch + max(work / (_HALF_RATE if dtype.itemsize == 2 else _TF32_RATE) / speeds.cublas, memory)
    if not gpu.hopper:
        return floor
    # Our bare product ties cuBLAS where one of our tiles fits the shape, and cuBLAS has more tiles to choose from.
    bare = Program((Output(rounded(dot(tensor(0, LEFT, dtype), tensor(1, RIGHT, dtype)), dtype), True),), precision)
    depth = round_up(k, 8)
    ideal = (Layout((m, k), (depth, 1), dtype), Layout((k, n), (1, depth), dtype))
    time = min(choose(bare, ideal, gpu).microseconds(), 1.15 * floor)
    return time * (_MISALIGNED_SLOWDOWN if m > 64 and (n % 8 or k % 8 or (m % 8 and left.strides[0] == 1)) else 1)


def _triton_us(program: Program, product_megabytes: float, m: int, n: int, rates: Rates) -> float:
    """Inductor reads the products back once for each direction in which it reduces them, and once to apply those."""
    if is_bare(program):
        return 0.0
    reduced = {v.extent for v in program.values if v.op in REDUCTIONS and is_element(v.args[0])}
    applied = any(map(is_element, program.results)) and not any(extent.rows for extent in reduced)
    only_sums = all(v.op in ("sum", "mean") for v in program.values if v.op in REDUCTIONS)
    passes = 1 if only_sums and ROW in reduced else max(1, len(reduced) + applied)  # it can sum both ways at once
    inputs = [value for value in program.values if value.op == "input" and is_element(value)]
    written = [value for value in program.results if not _in_cublas(value)]
    read = product_megabytes * (0.5 if product_megabytes < _CACHED_MEGABYTES else 1)
    moved = rates.memory * (passes * read + megabytes([*inputs, *written], m, n))
    # Its math is the library's, and it computes a value again where it applies a reduction of it.
    pointwise = instructions(v for v in program.values if is_element(v) and v.op in POINTWISE) * _LIBRARY_MATH
    work = pointwise * (2 if reduced and any(map(is_element, program.results)) else 1)
    work += sum(_TRITON_REDUCTIONS.get(v.op, 2) for v in program.values if v.op in REDUCTIONS and is_element(v.args[0]))
    # It gives each row of these reductions to one CTA, however few the rows are.
    serial = any(v.op in ("argmax", "argmin", "sumexp") and v.extent == ROW for v in program.values)
    rows = max(m, _SERIAL_ROWS) if serial else m
    # A reduction of the reduced values, the other way or over what is left, is one more kernel.
    later = {v.extent for v in program.values if v.op in REDUCTIONS and v.args[0].extent in reduced} - reduced
    return (passes + len(later)) * _TRITON_LAUNCH + slowest(moved, _TRITON_INSTRUCTION * work * rows * n / 1e6)


def is_bare(program: Program) -> bool:
    """Whether cuBLAS alone would compute all of it."""
    return all(map(_in_cublas, program.results))


def _in_cublas(value: Value) -> bool:
    """Whether this is a product with no more than the scales and the bias that cuBLAS applies."""
    if value.op in ("round", "cast"):
        return value.args[0].dtype == torch.float32 and _in_cublas(value.args[0])
    if value.op in ("add", "mul") and value.dtype == torch.float32:
        return any(_in_cublas(a) and not b.extent.rows and a.op != "round" for a, b in (value.args, value.args[::-1]))
    return value.op == "dot"
