"""Rewrites a Program into the form that kernels are written from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxfuse.ir import halves
from fxfuse.ir.extent import COLUMN, ROW, SCALAR, TILE
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.program import Program
from fxfuse.ir.value import Value, constant, expand, pointwise, reduce, tensor, transform
from fxfuse.kernels.target import Layout

ONE = constant(1.0)


@functools.lru_cache(maxsize=1024)
def lower(program: Program, inputs: int) -> tuple[Program, tuple[Value, ...]]:
    """The Program with its `dot_sum`s as further inputs, numbered from `inputs`, and those sums in that order.

    Only products and inputs are swapped in it.
    """
    sums: dict[Value, Value] = {}

    def extract(value: Value) -> Value:
        if value.op == "pick":  # the epilogue reads its indices as a vector
            return value.with_args((value.args[0], expand(value.args[1], value.extent)))
        if value.op == "swap":
            return halves.swap_leaves(value.args[0], halves.half_of(value))
        if value.op != "dot_sum":
            return value
        left, right, weights = value.args
        uniform = weights.extent == SCALAR
        key = value.with_args((left, right, ONE)) if uniform else value
        total = sums.setdefault(key, tensor(inputs + len(sums), value.extent, torch.float32))
        return pointwise("mul", total, weights) if uniform else total

    extracted = _with_results(program, transform(program.results, extract))
    return _contract(_share_maxima(extracted)), tuple(sums)


def with_sums(program: Program, layouts: Sequence[Layout], sizes: Sequence[int]) -> tuple[Program, tuple[Layout, ...]]:
    """The lowered Program, and layouts for all its inputs."""
    lowered, sums = lower(program, len(layouts))
    return lowered, (*layouts, *(Layout(value.extent.shape(*sizes[:2]), (1, 1), torch.float32) for value in sums))


def layout_of(value: Value, layout: Layout) -> Layout:
    """An input's, as a kernel reads it: not in vectors, if it repeats or is swapped within one."""
    in_runs = value.columns.half % halves.RUN == 0 and (not value.columns.period or layout.shape[1] % halves.RUN == 0)
    return layout if in_runs else replace(layout, aligned=False)


def row_sums(matrix: int, dtype: torch.dtype, weights: int | None) -> Value:
    """Of the input at position `matrix`, with each column weighted by the float32 input at `weights`, if any."""
    terms = tensor(matrix, TILE, dtype)
    if weights is not None:
        terms = pointwise("mul", terms, tensor(weights, COLUMN, torch.float32))
    return reduce("sum", terms, ROW)


def summing_rows(program: Program, position: int, left: Value) -> Program:
    """For K = N: input `position` is now the summed right operand, and the Program itself multiplies `left` by it."""
    given, computed = tensor(position, ROW, torch.float32), row_sums(left.position, left.dtype, position)
    return _with_results(program, transform(program.results, lambda value: computed if value is given else value))


def _share_maxima(program: Program) -> Program:
    """A softmax at a temperature saves max(x * 1) for Inductor's backward, and has max(x / T) in its own state.

    If T is a small power of two and x has 16 bits, the second times T is exactly the first.
    """
    shared: dict[Value, Value] = {}
    for value in program.values:
        if value.op == "sumexp" and (scaled := value.args[0]).op == "div" and scaled.args[0].op == "round":
            x, temperature = scaled.args
            if temperature.op == "constant" and temperature.literal in (1, 2, 4, 8, 16):
                unscaled = reduce("max", pointwise("mul", x, ONE), value.extent)
                shared[unscaled] = pointwise("mul", reduce("max", scaled, value.extent), temperature)
    return _with_results(program, transform(program.results, lambda value: shared.get(value, value)))


def _contract(program: Program) -> Program:
    """Fuses multiplies into adds.

    The compiler is not allowed to: it could decide differently in two kernels that compute the same value, and a
    logit would then exceed its row's maximum.
    """

    def is_fusable(term: Value, total: Value) -> bool:
        single = program.consumed[term] == 1 and term not in program.results
        return term.op == "mul" and single and term.extent == total.extent and term.dtype == total.dtype

    changed: dict[Value, Value] = {}
    for value in program.values:
        changed[value] = value.with_args(changed[arg] for arg in value.args)
        if value.op == "add" and value.kind == FLOAT:
            for term, other in (value.args, value.args[::-1]):
                if is_fusable(term, value):
                    changed[value] = pointwise("fma", *changed[term].args, changed[other], dtype=value.dtype)
    return _with_results(program, [changed[value] for value in program.results])


def _with_results(program: Program, results: Sequence[Value]) -> Program:
    outputs = tuple(replace(output, value=value) for output, value in zip(program.outputs, results, strict=True))
    return replace(program, outputs=outputs, optional=False)
