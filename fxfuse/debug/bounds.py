"""The range in which a right kernel's results lie, by interval arithmetic on the reference in float64.

No single tolerance would do. A softmax of large logits magnifies one rounding many times, and a comparison or an
argmax may go either way at a near tie. A range for each element is wide exactly there and narrow elsewhere, so one
wrong element among millions still shows.

Bounds of every kind of value are float64. NaN stands for "anything, NaN included".
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.ir.extent import ROW, WHOLE, Extent
from fxfuse.ir.ops import FLOAT, POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.ir.value import Value

_CHUNK = 1 << 24  # elements of the product that are bounded at a time
_ROUNDING = 2.0**-22  # a few float32 ulps
_APPROXIMATION = 2.0**-17  # the kernels' own exp, erf, tanh and the like are good to about 1e-6
_TINY = 2.0**-125  # some instructions flush subnormal numbers to zero
_CUBE_OVERFLOWS = 1e12  # past this, a polynomial inside an op may give NaN in float32, as it does in eager
_SUM = 2.0**-18  # of the sum of the terms' magnitudes
# For each precision: the same for a product, and what each step along K adds, as tensor cores truncate their sums.
_PRODUCT = {"native": (2.0**-20, 2.0**-26), "tf32": (2.0**-9, 2.0**-25), "split": (2.0**-17, 2.0**-30)}
_EXACT = {"cast", "round", "expand", "neg", "abs", "sign", "floor", "ceil", "relu", "maximum", "minimum", "where"}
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
) -> Iterator[tuple[int, slice, Range]]:
    """Yields an output's number, some of its rows, and their range. Rows go in chunks unless they need each other."""
    late: set[Value] = set()
    for value in program.values:
        if late.intersection(value.args) or (not value.extent.rows and any(arg.extent.rows for arg in value.args)):
            late.add(value)
    early = [value for value in program.values if value not in late]
    parts: dict[Value, list[Range]] = {arg: [] for value in late for arg in value.args if arg not in late}
    step = max(1, _CHUNK // sizes[1])
    for start in range(0, sizes[0], step):
        rows = slice(start, min(start + step, sizes[0]))
        known = _Bounder(program, inputs, sizes, rows).run(early, {}, {*parts, *program.results})
        for value, found in parts.items():
            if value.extent.rows or not found:
                found.append(known[value])
        for number, value in enumerate(program.results):
            if value not in late and (value.extent.rows or not start):
                yield number, rows, known[value]
    known = {value: Range(*map(torch.cat, zip(*parts.pop(value), strict=True))) for value in list(parts)}
    rest = [value for value in program.values if value in late]
    known = _Bounder(program, inputs, sizes, slice(0, sizes[0])).run(rest, known, set(program.results))
    yield from ((number, slice(0, None), known[value]) for number, value in enumerate(program.results) if value in late)


class _Bounder:
    def __init__(self, program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], rows: slice) -> None:
        self.precision, self.inputs, self.sizes, self.rows = program.precision, inputs, sizes, rows

    def run(self, values: Sequence[Value], known: dict[Value, Range], keep: set[Value]) -> dict[Value, Range]:
        last_use = {arg: value for value in values for arg in value.args}
        for value in values:
            args = [known[arg] for arg in value.args]
            known[value] = _maybe_rounded(value, self._apply(value, args)) if args else self._leaf(value)
            for arg in set(value.args) - keep:
                if last_use[arg] is value:
                    del known[arg]
        return known

    def _leaf(self, value: Value) -> Range:
        if value.op == "input":
            exact = self.inputs[value.position][self.rows if value.extent.rows else slice(None)].double()
            return Range(exact, exact)
        number = self.sizes[value.position] if value.op == "size" else value.literal
        exact = torch.tensor([[number]], dtype=torch.float64, device=self.inputs[0].device)
        exact = exact.float().double() if value.kind == FLOAT else exact
        return Range(exact, exact)

    def _apply(self, value: Value, args: list[Range]) -> Range:
        if value.op == "dot":
            left, right = args[0].low, args[1].low
            base, growth = _PRODUCT[self.precision]
            # Below 1e-34 a split product keeps fewer bits.
            return _around(left @ right, (left.abs() + 1e-32) @ (right.abs() + 1e-32), base + growth * len(right))
        if value.op == "dot_sum":
            return self._dot_sum(value, *args)
        if value.op in REDUCTIONS:
            return self._reduce(value, args)
        pairs = zip(args, value.args, strict=True)
        return _pointwise(value, [self._spread(each, arg.extent, value.extent) for each, arg in pairs])

    def _dot_sum(self, value: Value, left: Range, right: Range, weights: Range) -> Range:
        def total(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
            if value.extent == ROW:
                return a @ (b * scale).sum(1, keepdim=True)
            return (a * scale).sum(0, keepdim=True) @ b

        terms = len(right.low) + self.sizes[1 if value.extent == ROW else 0]
        doubt = (weights.high - weights.low) / 2 + weights.magnitude * _sum_error(terms)
        middle = total(left.low, right.low, (weights.low + weights.high) / 2)
        return _around(middle, total(left.low.abs(), right.low.abs(), doubt), 1)

    def _spread(self, bounds: Range, source: Extent, to: Extent) -> Range:
        ends = bounds.ends
        if source.span not in (WHOLE, to.span):
            ends = tuple(end.repeat_interleave(source.span // to.span, dim=1) for end in ends)
        ends = tuple(end.expand(to.shape(self.rows.stop - self.rows.start, self.sizes[1])) for end in ends)
        return Range(ends[0], ends[-1])

    def _reduce(self, value: Value, args: list[Range]) -> Range:
        source, to = value.args[0].extent, value.extent
        index = [self._spread(each, arg.extent, to) for each, arg in zip(args[1:], value.args[1:], strict=True)]
        if source.rows != to.rows or to.span == WHOLE:
            return _reduction(value, args[0], 0 if source.rows != to.rows else 1, index)
        groups = Range(*(end.unflatten(1, (-1, to.span // source.span)) for end in args[0]))
        index = [Range(low[..., None], high[..., None]) for low, high in index]
        return Range(*(end[..., 0] for end in _reduction(value, groups, 2, index)))


def _around(middle: Tensor, magnitude: Tensor, error: float) -> Range:
    radius = (magnitude * error + _TINY).where(magnitude < torch.finfo(torch.float32).max, math.nan)
    return Range(middle - radius, middle + radius)


def _sum_error(terms: int) -> float:
    return _SUM + terms * 2.0**-30  # each thread adds its share of the terms one by one


def _maybe_rounded(value: Value, bounds: Range) -> Range:
    """A kernel rounds a value to its dtype if it stores it, as it may to pass it to the next stage."""
    if value.kind != FLOAT:
        return bounds
    low, high = (end.to(value.dtype).double() for end in bounds)
    if value.op == "round":
        return Range(low, high)
    return Range(torch.minimum(low, bounds.low), torch.maximum(high, bounds.high))


def _pointwise(value: Value, args: list[Range]) -> Range:
    """Samples the op at the corners of its operands' ranges, and where it may turn or jump inside them."""
    op = POINTWISE.get(value.op)

    def at(*points: Tensor) -> Tensor:
        typed = [x if arg.kind == FLOAT else x.to(arg.dtype) for x, arg in zip(points, value.args, strict=True)]
        return (op.reference(*typed) if op else typed[0] if value.kind == FLOAT else typed[0].to(value.dtype)).double()

    corners = (at(*corner) for corner in itertools.product(*(arg.ends for arg in args)))
    low = high = next(corners)
    for sample in corners:
        low, high = torch.minimum(low, sample), torch.maximum(high, sample)
    if value.op not in _MONOTONE:
        if op and op.predicate and len(args) == 2:
            inside = args[1].low.clamp(*args[0])
            sample = at(inside, inside.clamp(*args[1]))
        else:
            sample = at(*(torch.zeros_like(arg.low).clamp(*arg) for arg in args))
            sample = sample.where(~sample.isinf() | (sample == low) | (sample == high), math.nan)  # a pole
        low, high = torch.minimum(low, sample), torch.maximum(high, sample)
    if value.op in ("sin", "cos"):  # they turn everywhere, and no faster than their operand
        low, high = low - (args[0].high - args[0].low), high + (args[0].high - args[0].low)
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
    if value.op == "sumexp":
        x = x.widened(_ROUNDING)
        least, most = (end.amax(dim, keepdim=True) for end in x)
        terms = (x.low - most, (x.high - least).clamp(max=0))
        return Range(*(each.exp().sum(dim, keepdim=True) for each in terms)).widened(error + _APPROXIMATION)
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
