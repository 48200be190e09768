"""Sums of log-probabilities that other probabilities weight."""

from __future__ import annotations

import math

from fxfuse.ir import value as ir
from fxfuse.ir.extent import ROW, TILE
from fxfuse.ir.idioms.rules import (
    apply,
    is_constant,
    needs_any,
    reduce,
    rule,
    uncast,
    widened,
)
from fxfuse.ir.idioms.softmax import less, may_be_huge, unshifted
from fxfuse.ir.ops import FLOAT, REDUCTIONS
from fxfuse.ir.value import Value

_MODERATE = 256.0  # a larger logit is taken for a mask


def _exponent(p: Value) -> tuple[Value, list[Value]] | None:
    """Of probabilities that are spelt exp(z) or exp(z) / total: z, and what to subtract from it for their logarithm."""
    p = uncast(p)
    if p.op == "div" and p.args[0].op == "exp" and ROW.covers(p.args[1].extent):
        return p.args[0].args[0], [apply("log", p.args[1])]
    return (p.args[0], []) if p.op == "exp" else None


@rule("where")
def _xlogy_of_probabilities(value: Value) -> Value | None:
    """`xlogy(p, p)`, which `kl_div` takes of its target, needs neither a logarithm nor its test for NaN."""
    test, _, guarded = value.args
    if test.op != "isnan" or guarded.op != "where" or not math.isnan(value.args[1].literal or 0):
        return None
    p, (is_zero, zero, term) = test.args[0], guarded.args
    if is_zero is not apply("eq", p, 0.0) or term is not apply("mul", p, apply("log", p)):
        return None
    found = _exponent(p)
    return found and apply("where", is_zero, zero, apply("mul", p, less(*found)))


@rule("sum", "mean")
def _weighted_log_probabilities(value: Value) -> Value | None:
    """A KL, or a cross-entropy with soft labels: sum(w * (b - (x - lse))) = sum(w * (b - x)) + lse * sum(w).

    Neither sum waits for `lse`. An infinite weight may give NaN for eager's infinity.
    """
    term = value.args[0]
    if (term.extent, value.extent) != (TILE, ROW):
        return None
    found = ((each, *unshifted(each, ROW)) for each in reversed(ir.ancestry([term])) if each.extent == TILE)
    logs, x, shifts = next((each for each in found if each[2]), (term, term, []))
    if not shifts or not _may_cancel(x) or (weights := _slope(term, logs)) is None or weights.extent != TILE:
        return None
    guess = _guess_of_lse(weights)
    (rest,) = ir.transform([term], lambda each: less(x, guess) if each is logs else each)
    if needs_any(rest, *REDUCTIONS):
        return None
    negated = weights.op == "neg"
    weights = widened(weights.args[0] if negated else weights)
    weights = apply("mul", weights, 1.0) if weights.op == "input" else weights  # so that the epilogue can sum them
    mass = reduce(value.op, weights, ROW)
    whole = total = reduce(value.op, rest, ROW)
    for shift in (less(shifts[0], guess), *shifts[1:]):
        whole = apply("add" if negated else "sub", whole, apply("mul", mass, shift))
    if needs_any(weights, "where"):  # a row that is left out may hold NaN
        return apply("where", apply("eq", mass, 0.0), total, whole)
    return whole


def _may_cancel(x: Value) -> bool:
    """Whether the logits have lost more to their rounding than two sums of their size lose to each other."""
    return needs_any(x, "round") and not may_be_huge(x, ROW)


def _slope(value: Value, x: Value) -> Value | None:
    """The factor of `x` in a value that is affine in it. None for any other."""
    one, zero = ir.constant(1.0), ir.constant(0.0)
    slopes = {x: one}
    for each in ir.ancestry([value], [x]):
        if not any(needs := [arg in slopes for arg in each.args]):
            continue
        args, first = [slopes.get(arg, zero) for arg in each.args], needs.index(True)
        if each.op == "neg" or (each.op in ("add", "sub") and all(needs)):
            slopes[each] = apply(each.op, *args)
        elif each.op in ("add", "sub") or (each.op == "cast" and each.kind == FLOAT):
            slopes[each] = apply("neg", args[1]) if (each.op, first) == ("sub", 1) else args[first]
        elif each.op == "mul" and not all(needs):
            slope, factor = args[first], each.args[1 - first]
            signed = factor if slope is one else apply("neg", factor)
            slopes[each] = signed if is_constant(slope, 1) or is_constant(slope, -1) else apply("mul", slope, factor)
        elif each.op == "div" and not needs[1]:
            slopes[each] = apply("div", args[0], each.args[1])
        elif each.op == "where":
            slopes[each] = apply("where", each.args[0], *args[1:])
        else:
            return None
    return slopes[value]


def _guess_of_lse(weights: Value) -> list[Value]:
    """If the weights are another softmax, its log-sum-exp. Where a divergence is small, the two are usually near.

    Any guess gives the same sum in real arithmetic, and a good one leaves little to cancel.
    """

    def at_zero(z: Value) -> Value:
        if ROW.covers(z.extent):
            return z
        if z.op == "where" and z.args[0].extent == ROW:  # newer Inductors choose between two spellings of it
            return at_zero(z.args[2])
        return apply(z.op, *map(at_zero, z.args)) if z.op in ("sub", "mul", "div") else ir.constant(0.0)

    for each in reversed(ir.ancestry([weights])):
        if (found := _exponent(each)) and (guess := less(at_zero(uncast(found[0])), found[1])).extent == ROW:
            return [apply("where", apply("lt", apply("abs", guess), _MODERATE), apply("neg", guess), 0.0)]
    return []
