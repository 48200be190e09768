"""The range in which a right kernel's results lie, by interval arithmetic on the reference in float64.

No single tolerance would do. A softmax of large logits magnifies one rounding many times, and a comparison or an
argmax may go either way at a near tie. A range for each element is wide exactly there and narrow elsewhere, so one
wrong element among millions still shows.

Bounds of every kind of value are float64. NaN stands for "anything, NaN included".
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.ir import halves
from fxfuse.ir.dtypes import PRECISIONS
from fxfuse.ir.extent import ROW
from fxfuse.ir.ops import FLOAT, POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.ir.reference import Interpreter, dot, dot_sum
from fxfuse.ir.value import Value

_PORTION = 1 << 24  # elements of the product that are bounded at a time
_ROUNDING = 2.0**-22  # a few float32 ulps
_APPROXIMATION = 2.0**-17  # the kernels' own exp, erf, tanh and the like are good to about 1e-6
_TINY = 2.0**-125  # some instructions flush subnormal numbers to zero
_CUBE_OVERFLOWS = 1e12  # past this, a polynomial inside an op may give NaN in float32, as it does in eager
_SUM = 2.0**-18  # of the sum of the terms' magnitudes
_EXACT = {"cast", "round", "expand", "neg", "abs", "sign", "floor", "ceil", "rint"}
_EXACT |= {"relu", "maximum", "minimum", "where"}
_ARITHMETIC = {"add", "sub", "mul", "div", "fma"}
_SCALING = {"exp", "exp2", "sqrt", "rsqrt", "reciprocal", "pow"}  # their error shrinks with their result
_MONOTONE = {"add", "sub", "mul", "fma", "neg", "expand", "round", "where", "maximum", "minimum"}  # in each operand


class Range(NamedTuple):
    low: Tensor
    high: Tensor

    @property
    def ends(self) -> tuple[Tensor, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def magnitude(self) -> Tensor:
        return torch.maximum(self.low.abs(), self.high.abs())

    def widened(self, relative: float, absolute: Tensor | float = _TINY) -> Range:
        low, high = (end.abs().nan_to_num(posinf=0) * relative + absolute for end in self)
        return Range(self.low - low, self.high + high)

    def excludes(self, got: Tensor) -> Tensor:
        got = got.double()
        return ~((got >= self.low) & (got <= self.high) | self.low.isnan() | self.high.isnan())


def output_ranges(
    program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]
) -> Iterator[tuple[int, tuple[slice, ...], Range]]:
    """Yields an output's number, the index of a part of it, and that part's range. The parts bound the memory used."""
    if not program.batched:
        for number, rows, bounds in _by_rows(program, inputs, sizes, ()):
            yield number, (rows,), bounds
        return
    for samples in _portions(sizes[2], sizes[0] * sizes[1]):
        some = [tensor[samples] if tensor.dim() == 3 else tensor for tensor in inputs]
        for number, rows, bounds in _by_rows(program, some, sizes, (samples.stop - samples.start,)):
            yield number, (samples, rows), bounds


def _portions(count: int, elements_each: int) -> Iterator[slice]:
    step = max(1, _PORTION // elements_each)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _by_rows(
    program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], samples: tuple[int, ...]
) -> Iterator[tuple[int, slice, Range]]:
    """Rows go in portions, except for the `late` values, which need a reduction over all of them."""
    late: set[Value] = set()
    for value in program.values:
        if late.intersection(value.args) or (not value.extent.rows and any(arg.extent.rows for arg in value.args)):
            late.add(value)
    early = [value for value in program.values if value not in late]
    parts: dict[Value, list[Range]] = {arg: [] for value in late for arg in value.args if arg not in late}
    for rows in _portions(sizes[0], sizes[1]):
        known = _Bounder(program, inputs, sizes, rows, samples).run(early, {}, {*parts, *program.results})
        for value, found in parts.items():
            if value.extent.rows or not found:
                found.append(known[value])
        for number, value in enumerate(program.results):
            if value not in late and (value.extent.rows or not rows.start):
                yield number, rows, known[value]
    known = {x: Range(*(torch.cat(ends, -2) for ends in zip(*parts.pop(x), strict=True))) for x in list(parts)}
    rest, rows = [value for value in program.values if value in late], slice(0, sizes[0])
    known = _Bounder(program, inputs, sizes, rows, samples).run(rest, known, program.results)
    yield from ((number, rows, known[value]) for number, value in enumerate(program.results) if value in late)


class _Bounder(Interpreter[Range]):
    def __init__(
        self, program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], rows: slice, samples: tuple[int, ...]
    ) -> None:
        super().__init__(inputs, sizes, (rows.stop - rows.start, sizes[1], *samples))
        self.precision, self.rows = program.precision, rows
        self.ends = inputs[-1].long() - rows.start if program.routed else None

    def leaf(self, value: Value, tensor: Tensor) -> Range:
        exact = (tensor[..., self.rows, :] if value.extent.rows else tensor).to(value.dtype).double()
        return Range(exact, exact)

    def product(self, value: Value, *args: Range) -> Range:
        if value.op == "dot":
            operands = [arg.low for arg in args]
            depth = sum(left.shape[-1] for left in operands[::2])
            error = PRECISIONS[self.precision].error + PRECISIONS[self.precision].error_for_each_term * depth
            # Below 1e-34 a split product keeps fewer bits.
            return _around(dot(operands, self.ends), dot([x.abs() + 1e-32 for x in operands], self.ends), error)
        left, right = args[0].low, args[1].low
        weights, terms = args[2], left.shape[-1] + self.sizes[1 if value.extent == ROW else 0]
        doubt = (weights.high - weights.low) / 2 + weights.magnitude * _sum_error(terms)
        middle = dot_sum(left, right, (weights.low + weights.high) / 2, value.extent)
        return _around(middle, dot_sum(left.abs(), right.abs(), doubt, value.extent), 1)

    def pointwise(self, value: Value, args: list[Range]) -> Range:
        return _pointwise(value, args)

    def reduce(self, value: Value, source: Range, dim: int, index: list[Range]) -> Range:
        return _reduction(value, source, dim, index)

    def rounded(self, value: Value, result: Range) -> Range:
        """A kernel rounds a value to its dtype if it stores it, as it may to pass it to the next stage."""
        if value.kind != FLOAT:
            return result
        low, high = (end.to(value.dtype).double() for end in result)
        if value.dtype == torch.int8:  # it wraps round, and has no NaN
            low, high = (end.where((result.low > -129) & (result.high < 128), math.nan) for end in (low, high))
        if value.op == "round":
            return Range(low, high)
        return Range(torch.minimum(low, result.low), torch.maximum(high, result.high))

    def viewed(self, held: Range, view: Callable[[Tensor], Tensor]) -> Range:
        ends = [view(end) for end in held.ends]
        return Range(ends[0], ends[-1])

    def joined(self, first: Range, second: Range, half: int) -> Range:
        return Range(*(halves.joined_tensors(*ends, half) for ends in zip(first, second, strict=True)))


def _around(middle: Tensor, magnitude: Tensor, error: float) -> Range:
    radius = (magnitude * error + _TINY).where(magnitude < torch.finfo(torch.float32).max, math.nan)
    return Range(middle - radius, middle + radius)


def _sum_error(terms: int) -> float:
    return _SUM + terms * 2.0**-30  # each thread adds its share of the terms one by one


@functools.cache
def _turning_points(name: str) -> list[float]:
    """Where an op of one operand turns between rising and falling, as GELU does at -0.75.

    They are found on a grid, so that a new row of the table needs no more. An op is flat where it turns, so the
    nearest point of the grid is off by far less than _APPROXIMATION.
    """
    grid = torch.arange(-16, 16, 2.0**-12, dtype=torch.float64, device="cpu")
    rise = POINTWISE[name].reference(grid).diff()
    moving = rise.isfinite() & (rise.abs() > 1e-12)  # less is the rounding noise of a flat tail
    starts, rising = grid[:-1][moving], rise[moving] > 0
    return starts[1:][rising[1:] != rising[:-1]].tolist()


def _pointwise(value: Value, args: list[Range]) -> Range:
    """Probes the op at the corners of its operands' ranges, and where it may turn or jump inside them."""
    op = POINTWISE.get(value.op)

    def at(*points: Tensor) -> Tensor:
        typed = [x if arg.kind == FLOAT else x.to(arg.dtype) for x, arg in zip(points, value.args, strict=True)]
        return (op.reference(*typed) if op else typed[0] if value.kind == FLOAT else typed[0].to(value.dtype)).double()

    corners = (at(*corner) for corner in itertools.product(*(arg.ends for arg in args)))
    low = high = next(corners)
    for probe in corners:
        low, high = torch.minimum(low, probe), torch.maximum(high, probe)
    if value.op not in _MONOTONE:
        if op and op.predicate and len(args) == 2:
            inside = args[1].low.clamp(*args[0])
            probe = at(inside, inside.clamp(*args[1]))
        else:
            probe = at(*(torch.zeros_like(arg.low).clamp(*arg) for arg in args))
            probe = probe.where(~probe.isinf() | (probe == low) | (probe == high), math.nan)  # a pole
        low, high = torch.minimum(low, probe), torch.maximum(high, probe)
    if value.op in ("sin", "cos"):  # they turn everywhere, and no faster than their operand
        low, high = low - (args[0].high - args[0].low), high + (args[0].high - args[0].low)
    elif op and op.arity == 1 and value.kind == FLOAT:
        for point in _turning_points(op.name):
            probe = at(torch.full_like(low, point).clamp(*args[0]))
            low, high = torch.minimum(low, probe), torch.maximum(high, probe)
    for bounds, arg in zip(args, value.args, strict=True):
        if arg.kind != FLOAT or value.kind != FLOAT or value.op == "sign":  # these would lose the NaN
            unknown = bounds.low.isnan() | bounds.high.isnan()
            low, high = low.masked_fill(unknown, math.nan), high.masked_fill(unknown, math.nan)

    result = Range(low, high)
    if value.kind != FLOAT or value.op in _EXACT:
        return result
    if value.op == "fma":  # the reference rounds nothing, but a kernel may round the product
        return result.widened(_ROUNDING, args[2].magnitude.nan_to_num(posinf=0) * _ROUNDING + _TINY)
    if value.op in _ARITHMETIC:
        return result.widened(_ROUNDING)
    if value.op in _SCALING:
        return result.widened(_APPROXIMATION)
    overflows = args[0].magnitude > _CUBE_OVERFLOWS
    return result.widened(_APPROXIMATION, torch.full_like(low, _APPROXIMATION).masked_fill(overflows, math.nan))


def _reduction(value: Value, x: Range, dim: int, index: list[Range]) -> Range:
    error, reference = _sum_error(x.low.shape[dim]), REDUCTIONS[value.op].reference
    if value.op == "pick":
        (place,) = index
        sure = place.low == place.high
        return Range(*(reference(end, dim, place.low.where(sure, 0).long()).where(sure, math.nan) for end in x))
    if value.op in ("argmax", "argmin"):
        low, high = x if value.op == "argmax" else (-x.high, -x.low)
        best = low.amax(dim, keepdim=True)
        may_win = (high >= best).byte()
        first, last = may_win.argmax(dim, keepdim=True), low.shape[dim] - 1 - may_win.flip(dim).argmax(dim, True)
        unknown = best.isnan() | high.isnan().any(dim, keepdim=True)
        return Range(*(end.double().masked_fill(unknown, math.nan) for end in (first, last)))
    if value.op in ("sumexp", "sumxexp"):
        x = x.widened(_ROUNDING)
        least, most = (end.amax(dim, keepdim=True) for end in x)
        low, high = x.low - most, (x.high - least).clamp(max=0)
        terms = low.exp(), high.exp()
        if value.op == "sumxexp":  # d * exp(d) is least at -1
            turn = low.clamp(min=-1).minimum(high)
            terms = turn * turn.exp(), torch.maximum(low * terms[0], high * terms[1])
        return Range(*(each.sum(dim, keepdim=True) for each in terms)).widened(error + _APPROXIMATION)
    if value.op == "deviation":  # its root is a norm, which moves no further than the elements do
        root = reference((x.low + x.high) / 2, dim).sqrt()
        moved = ((x.high - x.low) / 2 + x.magnitude * _SUM).norm(dim=dim, keepdim=True)
        return Range((root - moved).clamp(min=0).square(), (root + moved).square()).widened(error)
    result = Range(reference(x.low, dim), reference(x.high, dim))  # the others never fall when an element rises
    if value.op in ("max", "min") or value.kind != FLOAT:
        return result
    magnitude = x.magnitude.nan_to_num(posinf=0)
    overflows = magnitude.sum(dim, keepdim=True) > torch.finfo(torch.float32).max
    return result.widened(0, (reference(magnitude, dim) * error + _TINY).masked_fill(overflows, math.nan))
