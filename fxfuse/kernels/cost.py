"""Whether a region pays: our time beside that of cuBLAS and of the kernels that Inductor would write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fxfuse.ir.baseline import Baseline
from fxfuse.ir.extent import LEFT, RIGHT, ROW, TILE
from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import Output, Program
from fxfuse.ir.unfused import Unfused, unfuse
from fxfuse.ir.value import Value, dot, rounded, tensor
from fxfuse.kernels.budget import is_element
from fxfuse.kernels.choice import alignments_of, check_limits, choose
from fxfuse.kernels.durations import instructions, megabytes, slowest, sweep_us
from fxfuse.kernels.lowering import lower, with_sums
from fxfuse.kernels.plan import round_up
from fxfuse.kernels.rates import Rates, rates_of, speeds_of
from fxfuse.kernels.stages import cut
from fxfuse.kernels.target import LINE_BYTES, VECTOR_BYTES, Gpu, Layout, is_empty

# A region must win by more than the model can be wrong. These are shares of our time: where all rows start on lines of
# L2 and all tiles are streamed; more if not the first; more if not the second; and on a GPU that has not been measured.
_MARGIN, _STRADDLING_MARGIN, _DIRECT_MARGIN, _UNMEASURED_MARGIN = 0.01, 0.08, 0.12, 0.25
_TRITON_MARGIN = 0.15  # the share of the time of Inductor's own kernels
# A loss within either of these is within the noise of timing.
_NOISE, _NOISE_US = 0.03, 1.5
# cuBLAS on an H100, in FLOP for each microsecond and multiprocessor.
_HALF_RATE, _TF32_RATE, _FLOAT_RATE = 6.14e6, 3.14e6, 0.386e6
_FLOAT_ROWS, _FLOAT_CLASH = 32, 0.5  # its lowest float32 tile, which hides only this much of memory behind arithmetic
_SKINNY, _SKINNY_SLOWDOWN = 32, 1.1  # with so few rows, it reads the weight more slowly than a swapped tile does
_UNALIGNED_SLOWDOWN = (1.2, 2.0)  # at least, for a skinny product and for any other: it takes an older kernel
# cuBLAS's float32 call is quicker on the host than ours, which a tiny layer's gain on the device does not make up.
_FLOAT_HOST_US = 5.0
_HOST_BOUND_US = 100.0  # a longer kernel hides the host's time
_TRITON_LAUNCH = 4.0  # microseconds: it overlaps nothing
_TRITON_INSTRUCTION = 0.036  # microseconds, for a million elements
_SERIAL_ROWS = 132  # that take as long as one
_LIBRARY_MATH = 2  # instructions for each of ours
# Instructions for each element. Triton holds a short row in registers, and loops over a longer one.
_HELD_COLUMNS = 1024
_HELD_REDUCTIONS = {"sumexp": 4, "argmax": 12, "argmin": 12, "deviation": 4, "pick": 0}
_LOOPED_REDUCTIONS = {"sumexp": 36, "argmax": 24, "argmin": 24, "deviation": 10, "pick": 0}
_CACHED_MEGABYTES = 20  # of a product, which Inductor's next kernel may still find in L2
_PLAIN = Baseline()


@dataclass(frozen=True)
class Estimate:
    ours_us: float
    inductor_us: float
    pays: bool
    may_lose: bool = False  # by more than noise; a region may neither pay nor lose
    unfused: bool = (
        False  # whether an optional Program should leave its products to cuBLAS; `may_lose` is then for that
    )


def estimate(
    program: Program, layouts: Sequence[Layout], sizes: Sequence[int], gpu: Gpu, baseline: Baseline = _PLAIN
) -> Estimate:
    """Raises ProgramError where the kernels cannot run the Program at all."""
    check_limits(program, layouts, sizes)
    if is_empty(layouts, sizes):
        return Estimate(0, 0, pays=False)
    (m, n), rates = sizes[:2], rates_of(gpu)
    ours, sweeps, margin = _our_us(program, layouts, m, n, gpu)
    demanded = sum(_copy_us(layouts[position], 2, rates) for position in baseline.demanded)
    ours += demanded
    pairs = dict.fromkeys(value.args[:2] for value in program.values if value.op in ("dot", "dot_sum"))
    operands = [(layouts[left.position], layouts[right.position]) for left, right in pairs]
    cublas = sum(_cublas_us(left, right, program.precision, gpu, baseline.aligned) for left, right in operands)
    triton = _triton_us(program, sum(left.dtype.itemsize for left, _ in operands) * m * n / 1e6, m, n, rates)
    if baseline.absorbed:  # it saves a launch, a write and a read
        tiles = megabytes([value for value in program.results if value.extent == TILE], m, n)
        triton = max(0.0, triton - _TRITON_LAUNCH - 2 * rates.memory * tiles)
    padding = sum(_copy_us(*pair, rates) for pair in zip(layouts, baseline.padding, strict=False) if pair[1])

    theirs = cublas + triton + padding
    at_worst = ours + max(margin * ours, _TRITON_MARGIN * (triton + padding))
    host = _FLOAT_HOST_US * (theirs < _HOST_BOUND_US and any(left.dtype == torch.float32 for left, _ in operands))
    # A gain in the matmul must not hide sweeps that lose to Inductor's: a smaller region would have the gain alone.
    pays = at_worst + host < theirs and sweeps < 1.2 * triton + 2 * rates.follow
    tolerable = theirs + max(_NOISE * theirs, _NOISE_US)
    if at_worst > tolerable and program.optional and (parts := unfuse(program, len(layouts))):
        # Inductor's padded copies are gone, so cuBLAS gets the operands as they are.
        in_place = all(each.vectorizable or each.transposed.vectorizable for pair in operands for each in pair)
        in_place &= n * operands[0][0].dtype.itemsize % VECTOR_BYTES == 0
        apart = demanded + _sweeps_us(parts, layouts, m, n, rates)
        apart += sum(_cublas_us(left, right, program.precision, gpu, in_place) for left, right in operands)
        if apart < at_worst and (in_place or not baseline.aligned):
            return Estimate(apart, theirs, pays=False, may_lose=apart > tolerable, unfused=True)
    return Estimate(ours, theirs, pays, may_lose=at_worst > tolerable)


def _sweeps_us(parts: Unfused, layouts: Sequence[Layout], m: int, n: int, rates: Rates) -> float:
    if parts.rest is None:
        return 0.0
    products = (Layout(*product.output.layout((m, n))) for product in parts.products)
    alignments = alignments_of(parts.rest, [*layouts, *products], (m, n))
    return sum(sweep_us(sweep, m, n, alignments, rates) for sweep in cut(parts.rest, 1).sweeps)


def _copy_us(layout: Layout, passes: int, rates: Rates) -> float:
    return _TRITON_LAUNCH + passes * rates.memory * layout.bytes / 1e6


def _our_us(program: Program, layouts: Sequence[Layout], m: int, n: int, gpu: Gpu) -> tuple[float, float, float]:
    """In all; for the sweeps that follow a matmul; and the share by which the first may be too low."""
    (lowered, sums), rates = lower(program, len(layouts)), rates_of(gpu)
    read = sum(layouts[operand.position].bytes for value in sums for operand in value.args[:2])
    time = 3 * rates.follow * len(sums) + rates.memory * read / 1e6
    margin = _MARGIN if speeds_of(gpu).measured else _UNMEASURED_MARGIN
    if not lowered.products:
        alignments = alignments_of(*with_sums(program, layouts, (m, n)), (m, n))
        sweeps = sum(sweep_us(sweep, m, n, alignments, rates) for sweep in cut(lowered, 1).sweeps)
        return time + rates.launch + sweeps, 0.0, margin
    choice = choose(*with_sums(program, layouts, (m, n)), gpu)
    margin += _STRADDLING_MARGIN * choice.straddles + _DIRECT_MARGIN * choice.loads_directly
    return time + choice.microseconds(), choice.sweeps_us(rates), margin


def _cublas_us(left: Layout, right: Layout, precision: str, gpu: Gpu, aligned: bool) -> float:
    (m, k), n, dtype = left.shape, right.shape[1], left.dtype
    rates, speeds, work = rates_of(gpu), speeds_of(gpu), 2 * m * n * k / gpu.multiprocessors
    memory = rates.memory_us((left.bytes + right.bytes + m * n * dtype.itemsize) / 1e6)
    if dtype == torch.float32 and precision != "tf32":
        arithmetic = work / _FLOAT_RATE / speeds.float32 * (round_up(m, _FLOAT_ROWS) / m if m > 8 else 1)
        return rates.launch + max(arithmetic, memory) + _FLOAT_CLASH * min(arithmetic, memory) * (m <= _FLOAT_ROWS)
    floor = max(work / (_HALF_RATE if dtype.itemsize == 2 else _TF32_RATE) / speeds.cublas, memory)
    if not gpu.hopper:
        return rates.launch + floor
    # Our bare product ties cuBLAS where one of our tiles fits the shape, and cuBLAS has more tiles to choose from.
    bare = Program((Output(rounded(dot(tensor(0, LEFT, dtype), tensor(1, RIGHT, dtype)), dtype), True),), precision)
    depth = round_up(k, LINE_BYTES // dtype.itemsize)
    ideal = (replace(left, strides=(depth, 1), aligned=True), replace(right, strides=(1, depth), aligned=True))
    time = min(choose(bare, ideal, gpu).microseconds(), 1.15 * (rates.launch + floor))
    slowdown = (_SKINNY_SLOWDOWN if m <= _SKINNY else 1) if aligned else _UNALIGNED_SLOWDOWN[min(m, n, k) > _SKINNY]
    return rates.launch + (time - rates.launch) * slowdown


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
    looped = n > _HELD_COLUMNS or any(not extent.rows for extent in reduced)
    work = pointwise * (2 if looped and reduced and any(map(is_element, program.results)) else 1)
    costs = _LOOPED_REDUCTIONS if looped else _HELD_REDUCTIONS
    work += sum(costs.get(v.op, 2) for v in program.values if v.op in REDUCTIONS and is_element(v.args[0]))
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
