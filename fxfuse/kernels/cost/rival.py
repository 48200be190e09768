"""How long a region would take if it stayed with Inductor: cuBLAS's products, then Triton's kernels."""

from __future__ import annotations

import torch

from fxfuse.ir.extent import LEFT, RIGHT, ROW
from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import Output, Program
from fxfuse.ir.value import QUANTISED, Value, ancestry, dot, rounded, tensor
from fxfuse.kernels.cost.choice import choose
from fxfuse.kernels.cost.durations import Dimensions, slowest
from fxfuse.kernels.cost.rates import Rates, rates_of, speeds_of
from fxfuse.kernels.plan import round_up
from fxfuse.kernels.schedule.budget import instructions, is_element
from fxfuse.kernels.target import LINE_BYTES, Gpu, Layout

# cuBLAS on an H100, in FLOP for each microsecond and multiprocessor.
_HALF_RATE, _TF32_RATE, _FLOAT_RATE = 6.14e6, 3.14e6, 0.386e6
_FLOAT_ROWS, _FLOAT_CLASH = 32, 0.5  # its lowest float32 tile, which hides only this much of memory behind arithmetic
_SKINNY, _SKINNY_SLOWDOWN = 32, 1.1  # with so few rows, it reads the weight more slowly than a swapped tile does
_LOW, _HUGE_SLOWDOWN = 128, 1.03  # the same, for a tile of rows and a huge K-major weight
_HUGE_BYTES = 256 << 20
_UNALIGNED_SLOWDOWN = (1.2, 2.0)  # at least, for a thin or spaced product and for any other: it takes an older kernel
_THIN = 64  # a product is thin if one of its dimensions is under this
TRITON_LAUNCH = 4.0  # microseconds: it overlaps nothing
_SHORTEST_KERNEL = 2.3  # microseconds that it adds to a run of others
_TRITON_INSTRUCTION = 0.036  # microseconds, for a million elements
_SERIAL_ROWS = 132  # that take as long as one
_LIBRARY_MATH = 2  # instructions for each of ours
# Instructions for each element. Triton holds a short row in registers, and loops over a longer one.
_HELD_COLUMNS = 1024
_HELD_REDUCTIONS = {"sumexp": 4, "argmax": 12, "argmin": 12, "deviation": 4, "pick": 0}
_LOOPED_REDUCTIONS = {"sumexp": 36, "argmax": 24, "argmin": 24, "deviation": 10, "pick": 0}
_CACHED_MEGABYTES = 20  # of a product, which Inductor's next kernel may still find in L2


def cublas_us(left: Layout, right: Layout, precision: str, gpu: Gpu, aligned: bool, spaced: bool = False) -> float:
    """`aligned` and `spaced` are as in a Baseline."""
    (m, k), n, dtype = left.shape, right.shape[1], left.dtype
    samples = left.copies if left.batched and right.batched else 1
    if samples == 1:  # where an operand is shared, cuBLAS gets one product
        m, n = m * left.copies, n * right.copies
    rates, speeds, work = rates_of(gpu), speeds_of(gpu), 2 * samples * m * n * k / gpu.multiprocessors
    memory = rates.memory_us((left.bytes + right.bytes + samples * m * n * result_dtype(dtype).itemsize) / 1e6)
    if dtype == torch.float32 and precision != "tf32":
        arithmetic = work / _FLOAT_RATE / speeds.float32 * (round_up(m, _FLOAT_ROWS) / m if m > 8 else 1)
        return rates.launch + max(arithmetic, memory) + _FLOAT_CLASH * min(arithmetic, memory) * (m <= _FLOAT_ROWS)
    floor = max(work / (_TF32_RATE if dtype.itemsize == 4 else _HALF_RATE * 2 / dtype.itemsize) / speeds.cublas, memory)
    if not gpu.hopper:
        return rates.launch + floor
    # Our bare product ties cuBLAS where one of our tiles fits the shape, and cuBLAS has more tiles to choose from.
    product = dot(tensor(0, LEFT, dtype, samples > 1), tensor(1, RIGHT, dtype, samples > 1))
    bare = Program((Output(rounded(product, result_dtype(dtype)), padded=True),), precision)
    ideal = (_in_lines(samples, m, k, dtype), _in_lines(samples, n, k, dtype).transposed)
    if dtype.itemsize == 2 and left.strides[0] == 1 and right.strides[1] == 1 and min(m, n) >= 64:
        # A weight's gradient, which can be faster as it is.
        ideal = (_in_lines(samples, k, m, dtype).transposed, _in_lines(samples, k, n, dtype))
    time = min(choose(bare, ideal, gpu).microseconds(), 1.15 * (rates.launch + floor))
    slowest_kernel = min(m, n, k) >= _THIN and not spaced
    huge = m <= _LOW and right.bytes >= _HUGE_BYTES and right.strides[0] == 1 and samples == 1 and dtype.itemsize == 2
    reading = _SKINNY_SLOWDOWN if m <= _SKINNY else _HUGE_SLOWDOWN if huge else 1
    slowdown = reading if aligned else _UNALIGNED_SLOWDOWN[slowest_kernel]
    return rates.launch + (time - rates.launch) * slowdown


def grouped_us(left: Layout, right: Layout, ends: Layout, gpu: Gpu) -> float:
    """`torch._grouped_mm` is taken to tie with our bare product. That has not been measured."""
    product = rounded(dot(tensor(0, LEFT, left.dtype), tensor(1, RIGHT, left.dtype)), left.dtype)
    (m, k), n = left.shape, right.shape[1]
    ideal = _in_lines(1, m, k, left.dtype), _in_lines(right.copies, n, k, left.dtype).transposed, ends
    return choose(Program((Output(product, padded=True),), routed=True), ideal, gpu).microseconds()


def result_dtype(operands: torch.dtype) -> torch.dtype:
    """One as wide as that in which cuBLAS stores a product."""
    return operands if operands not in QUANTISED else torch.bfloat16 if operands.is_floating_point else torch.float32


def _in_lines(samples: int, rows: int, columns: int, dtype: torch.dtype) -> Layout:
    """Row-major, with rows that start on lines of L2."""
    pitch = round_up(columns, LINE_BYTES // dtype.itemsize)
    return Layout.strided((samples, rows, columns), (rows * pitch, pitch, 1), dtype)


def triton_us(program: Program, product_megabytes: float, sizes: Dimensions, rates: Rates) -> float:
    """Inductor reads the products back once for each direction in which it reduces them, and once to apply those."""
    if is_bare(program):
        return 0.0
    m, n = sizes.m * sizes.samples, sizes.n
    reduced = {v.extent for v in program.values if v.op in REDUCTIONS and is_element(v.args[0])}
    applied = any(map(is_element, program.results)) and not any(extent.rows for extent in reduced)
    only_sums = all(v.op in ("sum", "mean") for v in program.values if v.op in REDUCTIONS)
    passes = 1 if only_sums and ROW in reduced else max(1, len(reduced) + applied)  # it can sum both ways at once
    inputs = [value for value in program.values if value.op == "input" and is_element(value)]
    written = [value for value in program.results if not _in_cublas(value)]
    read = product_megabytes * (0.5 if product_megabytes < _CACHED_MEGABYTES else 1)
    moved = rates.memory * (passes * read + sizes.megabytes([*inputs, *written]))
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
    return (passes + len(later)) * TRITON_LAUNCH + slowest(moved, _TRITON_INSTRUCTION * work * rows * n / 1e6)


def copy_us(layout: Layout, passes: int, rates: Rates) -> float:
    """A kernel of Inductor's that goes over a tensor's memory so many times."""
    return TRITON_LAUNCH + passes * rates.memory * layout.bytes / 1e6


def padding_us(layout: Layout, passes: int, rates: Rates) -> float:
    """Two passes are a copy. One is only a further store, in a kernel that runs in any case."""
    return _SHORTEST_KERNEL * (passes > 1) + passes * rates.memory * layout.bytes / 1e6


def is_bare(program: Program) -> bool:
    """Whether cuBLAS alone would compute all of it."""
    return all(map(_in_cublas, program.results))


def _in_cublas(value: Value) -> bool:
    """Whether this is a product with no more than the scales and the bias that cuBLAS applies."""
    if value.op in ("round", "cast"):
        return value.args[0].dtype == torch.float32 and _in_cublas(value.args[0])
    if value.op in ("add", "mul") and value.dtype == torch.float32:
        pairs = (value.args, value.args[::-1])
        return any(a.op != "round" and _in_cublas(a) and _applies(value.op, b, a) for a, b in pairs)
    return value.op == "dot" and len(value.terms) == 1


def _applies(op: str, term: Value, product: Value) -> bool:
    """Only a product of 8-bit floats has scales for its rows, and one of integers has nothing."""
    dtype = next(value.dtype for value in ancestry([product]) if value.extent == LEFT)
    scales_rows = op == "mul" and term.extent == ROW and dtype in QUANTISED
    return dtype.is_floating_point and (scales_rows or not term.extent.rows)
