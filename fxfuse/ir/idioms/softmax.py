"""Softmax and its relatives."""

from __future__ import annotations

import functools
import math

from fxfuse.ir import value as ir
from fxfuse.ir.extent import DEPTH, ROW, SCALAR, Extent
from fxfuse.ir.idioms.rules import (
    apply,
    centered_by,
    either_way,
    is_constant,
    length,
    needs_any,
    reduce,
    rule,
    uncast,
    widened,
)
from fxfuse.ir.ops import FLOAT, POINTWISE, REDUCTIONS
from fxfuse.ir.value import Value


@rule("sum")
def _sum_of_exponentials(value: Value) -> Value | None:
    term, to = value.args[0], value.extent
    if term.op != "exp" or term.args[0].op != "sub":
        return None
    x, shift = term.args[0].args
    if (
        x.extent != term.extent
        or not to.covers(shift.extent)
        or (top := reduce("max", x, to)) not in ir.ancestry([shift])
    ):
        return None
    total = reduce("sumexp", x, to)
    if shift is top:  # with nothing to guard it, an infinite maximum makes the sum NaN
        return apply("add", total, apply("sub", top, top))
    if (
        shift.op == "where"
        and is_constant(shift.args[1], 0)
        and shift.args[2] is top
        and _tests_infinity(shift.args[0], top)
    ):
        return total
    return apply("mul", total, apply("exp", apply("sub", top, shift)))  # such as the maximum over both axes


def _tests_infinity(test: Value, x: Value) -> bool:
    return test in (apply("isinf", x), apply("eq", apply("abs", x), math.inf))


@rule("mul", "div")
def _scaled_softmax(value: Value) -> Value | None:
    """Inductor rewrites x*c - max(x*c) as (x*s - max(x*s)) * (s*c), where s is the sign of c. This undoes it."""
    if (centered := centered_by(value.args[0], "max")) is None or centered[0].op != "mul":
        return None
    (x, sign), to, magnitude = centered[0].args, centered[1].extent, value.args[1]
    if (is_constant(sign, 1) or is_constant(sign, -1)) and magnitude.op == "constant" and (magnitude.literal or 0) > 0:
        scale = ir.constant((sign.literal or 0) * (magnitude.literal or 0))
    elif magnitude.op == "mul" and magnitude.args[0] is sign and _is_sign(sign, magnitude.args[1]):
        scale = magnitude.args[1]
    else:
        return None
    if not to.covers(scale.extent):
        return None
    scaled = apply(value.op, x, scale)
    return apply("sub", scaled, reduce("max", scaled, to))


def _is_sign(sign: Value, x: Value) -> bool:
    return sign.op == "where" and sign.args == (apply("ge", x, 0.0), ir.constant(1.0), ir.constant(-1.0))


@rule("neg")
def _negative_constant(value: Value) -> Value | None:
    (x,) = value.args
    return ir.constant(-x.literal) if x.op == "constant" and x.literal is not None else None


@rule("where")
def _scaled_softmax_if_finite(value: Value) -> Value | None:
    """Newer Inductors choose between their rewrite and the original, which the rule above has made the same."""
    stable, original = centered_by(value.args[1], "max"), centered_by(value.args[2], "max")
    if stable is None or original is None or stable[1].extent != original[1].extent:
        return None
    ours, theirs = stable[0], original[0]
    return value.args[2] if ours.op == theirs.op and ours.op in ("mul", "div") and ours.args == theirs.args else None


def unshifted(x: Value, to: Extent) -> tuple[Value, list[Value]]:
    """Takes a log-softmax apart: its logits, and what is subtracted from them in turn."""
    inner = uncast(x)
    if inner.op == "sub" and inner.args[0].extent == x.extent:
        rest, shift = inner.args
        if to.covers(shift.extent) and needs_any(shift, "max"):
            logits, shifts = unshifted(rest, to)
            return logits, [*shifts, shift]
    return x, []


def less(value: Value, shifts: list[Value]) -> Value:
    return functools.reduce(lambda a, b: apply("sub", a, b), shifts, value)


def may_be_huge(x: Value, to: Extent) -> bool:
    """Whether a mask that differs between softmaxes may hide all of one's logits.

    Their sum would then be all rounding error, unless their maximum is subtracted first.
    """
    sides = (each for each in ir.ancestry([x]) if each.op == "input" and each.extent.span != DEPTH)
    return any(each.batched or (each.extent.rows if to == ROW else each.extent != SCALAR) for each in sides)


@rule("sum", "mean")
def _sum_of_log_probabilities(value: Value) -> Value | None:
    """Label smoothing sums a log-softmax. Taking the shifts out of the sum saves a second pass over the logits."""
    to = value.extent
    x, shifts = unshifted(value.args[0], to)
    if not shifts or may_be_huge(x, to):
        return None
    mean = less(reduce("mean", x, to), shifts)
    return mean if value.op == "mean" else apply("mul", mean, length(x.extent, to))


@rule("sum")
def _entropy(value: Value) -> Value | None:
    """The sum of a softmax times its own logits, shifted or not. Either factor may be negated."""
    to = value.extent
    for factors in either_way(uncast(value.args[0]), "mul"):
        weights, scores = (x.args[0] if x.op == "neg" else x for x in map(uncast, factors))
        sign = (-1.0) ** sum(uncast(x).op == "neg" for x in factors)
        weights, total = uncast(weights), ir.constant(1.0)
        if weights.op == "div" and to.covers(weights.args[1].extent):
            weights, total = weights.args
        if weights.op != "exp":
            continue
        (x, shifts), (same, offsets) = unshifted(weights.args[0], to), unshifted(scores, to)
        if uncast(same) is not uncast(x) or x.extent != value.args[0].extent:
            continue
        if (top := reduce("max", x, to)) in ir.ancestry(shifts):
            sums = reduce("sumexp", x, to), reduce("sumxexp", x, to)
            peak, divisor = apply("exp", less(top, shifts)), apply("mul", total, sign)
            if not offsets:  # in a row that is all finfo.min, the maximum times a sum that is not yet divided overflows
                return apply("fma", top, *(apply("div", apply("mul", each, peak), divisor) for each in sums))
            return apply("div", apply("mul", apply("fma", less(top, offsets), *sums), peak), divisor)
    return None


@rule("pick")
def _pick_before_normalising(value: Value) -> Value | None:
    """pick(f(tile, row)) = f(pick(tile), row), so a loss needs no second pass over its logits."""
    (source, index), to = value.args, value.extent
    late: set[Value] = set()  # the values along the axis that wait for a reduction along it
    picked: dict[Value, Value] = {}

    def pick(x: Value) -> Value:
        if to.covers(x.extent):
            return x
        return picked.get(x) or ir.reduce("pick", ir.expand(widened(x), source.extent), to, index)

    for x in ir.ancestry([source]):
        if to.covers(x.extent) and (x.op in REDUCTIONS or late.intersection(x.args)):
            late.add(x)
        elif late.intersection(x.args):
            if x.op not in (*POINTWISE, "cast") or not all(to.covers(a.extent) or a.kind == FLOAT for a in x.args):
                return None
            late.add(x)
            args = [pick(arg) for arg in x.args]
            picked[x] = ir.cast(args[0], x.dtype) if x.op == "cast" else apply(x.op, *args)
    return picked.get(source)
