"""Rules that turn decomposed idioms back into their stable, one-pass forms.

A rule takes a value whose operands are already simplified, and returns an equal value or None. Equal includes NaNs
and infinities, so every node of the graph keeps its meaning, and any of them may still become an output.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import torch

from fxfuse.ir import gelu
from fxfuse.ir import value as ir
from fxfuse.ir.extent import DEPTH, ROW, TILE, WHOLE, Extent
from fxfuse.ir.ops import FLOAT, POINTWISE, REDUCTIONS
from fxfuse.ir.value import Value

Rule = Callable[[Value], "Value | None"]
_RULES: dict[str, list[Rule]] = {}
_MODERATE = 256.0  # a larger logit is taken for a mask


def simplify(value: Value) -> Value:
    for rule in _RULES.get(value.op, ()):
        if (result := rule(value)) is not None:
            return ir.expand(ir.cast(result, value.dtype), value.extent)
    return value


def apply(name: str, *operands: Value | float, dtype: torch.dtype = torch.float32) -> Value:
    """A pointwise op, simplified."""
    args = (widened(arg) if isinstance(arg, Value) else ir.constant(arg) for arg in operands)
    return simplify(ir.pointwise(name, *args, dtype=dtype))


def reduce(name: str, value: Value, to: Extent, *index: Value) -> Value:
    """A reduction along one axis, simplified. A float result is float32."""
    return simplify(ir.reduce(name, widened(value), to, *index))


def widened(value: Value) -> Value:
    """Looks through the casts that change nothing for a consumer, since all floats are computed in float32.

    A narrowing cast stays, because its consumers read the rounded value if it is stored. That of a reduction goes:
    a maximum that was rounded alone would no longer belong with its `sumexp`.
    """
    while value.op == "cast" and value.kind == value.args[0].kind == FLOAT:
        if value.dtype != torch.float32 and value.args[0].op not in REDUCTIONS:
            break
        value = value.args[0]
    return value


def length(source: Extent, to: Extent) -> Value:
    """How many elements a reduction along one axis combines, as a float."""
    if source.rows != to.rows:
        return ir.cast(ir.size(0), torch.float32)
    if to.span != WHOLE:
        return ir.constant(float(to.span // source.span))
    columns = ir.cast(ir.size(1), torch.float32)
    return columns if source.span == 1 else apply("div", columns, float(source.span))


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(rule)
        return rule

    return register


def _is(value: Value, number: float) -> bool:
    return value.op == "constant" and value.literal == number


def _either_way(value: Value, op: str) -> Iterator[tuple[Value, ...]]:
    if value.op == op:
        yield value.args
        yield value.args[::-1]


def uncast(value: Value) -> Value:
    """Looks through narrowing casts too, which round nothing unless they are stored."""
    while value.op == "cast" and value.kind == value.args[0].kind == FLOAT:
        value = value.args[0]
    return value


def _centered(value: Value, reduction: str) -> tuple[Value, Value] | None:
    """Matches x - reduction(x), and returns both terms."""
    if value.op == "sub" and value.args[1].op == reduction and value.args[1].args[0] is value.args[0]:
        return value.args[0], value.args[1]
    return None


def _needs(value: Value, *ops: str) -> bool:
    return any(ancestor.op in ops for ancestor in ir.ancestry([value]))


# Activations


@_rule("pow")
def _small_power(value: Value) -> Value | None:
    x, exponent = value.args
    powers: dict[float | None, Callable[[], Value]] = {
        1: lambda: x,
        2: lambda: apply("mul", x, x),
        3: lambda: apply("mul", apply("mul", x, x), x),
        4: lambda: apply("pow", apply("mul", x, x), 2.0),
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: apply("rsqrt", x),
        -1: lambda: apply("reciprocal", x),
        -2: lambda: apply("reciprocal", apply("mul", x, x)),
    }
    return powers[exponent.literal]() if exponent.op == "constant" and exponent.literal in powers else None


@_rule("reciprocal", "div")
def _sigmoid(value: Value) -> Value | None:
    """Also x / (1 + exp(-x)), which is SiLU."""
    numerator = value.args[0] if value.op == "div" else ir.constant(1.0)
    for one, term in _either_way(value.args[-1], "add"):
        if _is(one, 1) and term.op == "exp" and term.args[0].op == "neg":
            (x,) = term.args[0].args
            if numerator is x or _is(numerator, 1):
                return apply("silu" if numerator is x else "sigmoid", x, dtype=value.dtype)
    return None


@_rule("mul")
def _silu(value: Value) -> Value | None:
    for x, gate in _either_way(value, "mul"):
        if gate.op == "sigmoid" and gate.args[0] is x:
            return apply("silu", x, dtype=value.dtype)
    return None


@_rule("mul")
def _gelu(value: Value) -> Value | None:
    found = gelu.activation(value)
    return found and apply(*found, dtype=value.dtype)


@_rule("add")
def _gelu_slope(value: Value) -> Value | None:
    """Where the incoming gradient is infinite, autograd's sum of terms may give NaN, and this an infinity."""
    if (found := gelu.slope(value)) is None:
        return None
    name, x, gradient = found
    return apply(name, x) if gradient is None else apply("mul", gradient, apply(name, x), dtype=value.dtype)


# Softmax and its relatives


@_rule("sum")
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
    if shift.op == "where" and _is(shift.args[1], 0) and shift.args[2] is top and _tests_infinity(shift.args[0], top):
        return total
    return apply("mul", total, apply("exp", apply("sub", top, shift)))  # such as the maximum over both axes


def _tests_infinity(test: Value, x: Value) -> bool:
    return test in (apply("isinf", x), apply("eq", apply("abs", x), math.inf))


@_rule("mul", "div")
def _scaled_softmax(value: Value) -> Value | None:
    """Inductor rewrites x*c - max(x*c) as (x*s - max(x*s)) * (s*c), where s is the sign of c. This undoes it."""
    if (centered := _centered(value.args[0], "max")) is None or centered[0].op != "mul":
        return None
    (x, sign), to, magnitude = centered[0].args, centered[1].extent, value.args[1]
    if (_is(sign, 1) or _is(sign, -1)) and magnitude.op == "constant" and (magnitude.literal or 0) > 0:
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


@_rule("neg")
def _negative_constant(value: Value) -> Value | None:
    (x,) = value.args
    return ir.constant(-x.literal) if x.op == "constant" and x.literal is not None else None


@_rule("where")
def _scaled_softmax_if_finite(value: Value) -> Value | None:
    """Newer Inductors choose between their rewrite and the original, which the rule above has made the same."""
    stable, original = _centered(value.args[1], "max"), _centered(value.args[2], "max")
    if stable is None or original is None or stable[1].extent != original[1].extent:
        return None
    ours, theirs = stable[0], original[0]
    return value.args[2] if ours.op == theirs.op and ours.op in ("mul", "div") and ours.args == theirs.args else None


def _unshifted(x: Value, to: Extent) -> tuple[Value, list[Value]]:
    """Takes a log-softmax apart: its logits, and what is subtracted from them in turn."""
    inner = uncast(x)
    if inner.op == "sub" and inner.args[0].extent == x.extent:
        rest, shift = inner.args
        if to.covers(shift.extent) and _needs(shift, "max"):
            logits, shifts = _unshifted(rest, to)
            return logits, [*shifts, shift]
    return x, []


def _less(value: Value, shifts: list[Value]) -> Value:
    return functools.reduce(lambda a, b: apply("sub", a, b), shifts, value)


@_rule("sum", "mean")
def _sum_of_log_probabilities(value: Value) -> Value | None:
    """Label smoothing sums a log-softmax. Taking the shifts out of the sum saves a second pass over the logits."""
    to = value.extent
    x, shifts = _unshifted(value.args[0], to)
    if not shifts:
        return None
    mean = _less(reduce("mean", x, to), shifts)
    return mean if value.op == "mean" else apply("mul", mean, length(x.extent, to))


@_rule("sum")
def _entropy(value: Value) -> Value | None:
    """The sum of a softmax times its own logits, shifted or not. Either factor may be negated."""
    to = value.extent
    for factors in _either_way(uncast(value.args[0]), "mul"):
        weights, scores = (x.args[0] if x.op == "neg" else x for x in map(uncast, factors))
        sign = (-1.0) ** sum(uncast(x).op == "neg" for x in factors)
        weights, total = uncast(weights), ir.constant(1.0)
        if weights.op == "div" and to.covers(weights.args[1].extent):
            weights, total = weights.args
        if weights.op != "exp":
            continue
        (x, shifts), (same, offsets) = _unshifted(weights.args[0], to), _unshifted(scores, to)
        if uncast(same) is not uncast(x) or x.extent != value.args[0].extent:
            continue
        if (top := reduce("max", x, to)) in ir.ancestry(shifts):
            sums = reduce("sumexp", x, to), reduce("sumxexp", x, to)
            peak, divisor = apply("exp", _less(top, shifts)), apply("mul", total, sign)
            if not offsets:  # in a row that is all finfo.min, the maximum times a sum that is not yet divided overflows
                return apply("fma", top, *(apply("div", apply("mul", each, peak), divisor) for each in sums))
            return apply("div", apply("mul", apply("fma", _less(top, offsets), *sums), peak), divisor)
    return None


def _exponent(p: Value) -> tuple[Value, list[Value]] | None:
    """Of probabilities that are spelt exp(z) or exp(z) / total: z, and what to subtract from it for their logarithm."""
    p = uncast(p)
    if p.op == "div" and p.args[0].op == "exp" and ROW.covers(p.args[1].extent):
        return p.args[0].args[0], [apply("log", p.args[1])]
    return (p.args[0], []) if p.op == "exp" else None


@_rule("where")
def _xlogy_of_probabilities(value: Value) -> Value | None:
    """`xlogy(p, p)`, which `kl_div` takes of its target, needs neither a logarithm nor its test for NaN."""
    test, _, guarded = value.args
    if test.op != "isnan" or guarded.op != "where" or not math.isnan(value.args[1].literal or 0):
        return None
    p, (is_zero, zero, term) = test.args[0], guarded.args
    if is_zero is not apply("eq", p, 0.0) or term is not apply("mul", p, apply("log", p)):
        return None
    found = _exponent(p)
    return found and apply("where", is_zero, zero, apply("mul", p, _less(*found)))


@_rule("sum", "mean")
def _weighted_log_probabilities(value: Value) -> Value | None:
    """A KL, or a cross-entropy with soft labels: sum(w * (b - (x - lse))) = sum(w * (b - x)) + lse * sum(w).

    Neither sum waits for `lse`. An infinite weight may give NaN for eager's infinity.
    """
    term = value.args[0]
    if (term.extent, value.extent) != (TILE, ROW):
        return None
    found = ((each, *_unshifted(each, ROW)) for each in reversed(ir.ancestry([term])) if each.extent == TILE)
    logs, x, shifts = next((each for each in found if each[2]), (term, term, []))
    if not shifts or not _may_cancel(x) or (weights := _slope(term, logs)) is None or weights.extent != TILE:
        return None
    guess = _guess_of_lse(weights)
    (rest,) = ir.transform([term], lambda each: _less(x, guess) if each is logs else each)
    if _needs(rest, *REDUCTIONS):
        return None
    negated = weights.op == "neg"
    weights = widened(weights.args[0] if negated else weights)
    weights = apply("mul", weights, 1.0) if weights.op == "input" else weights  # so that the epilogue can sum them
    mass = reduce(value.op, weights, ROW)
    whole = total = reduce(value.op, rest, ROW)
    for shift in (_less(shifts[0], guess), *shifts[1:]):
        whole = apply("add" if negated else "sub", whole, apply("mul", mass, shift))
    if _needs(weights, "where"):  # a row that is left out may hold NaN
        return apply("where", apply("eq", mass, 0.0), total, whole)
    return whole


def _may_cancel(x: Value) -> bool:
    """Whether the logits have lost more to their rounding than two sums of their size lose to each other.

    A mask that differs between rows may make a whole row huge, and only subtracting its maximum cures that.
    """
    sides = (each for each in ir.ancestry([x]) if each.op == "input" and each.extent.span != DEPTH)
    return _needs(x, "round") and not any(each.extent.rows or each.batched for each in sides)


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
            slopes[each] = signed if _is(slope, 1) or _is(slope, -1) else apply("mul", slope, factor)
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
        if (found := _exponent(each)) and (guess := _less(at_zero(uncast(found[0])), found[1])).extent == ROW:
            return [apply("where", apply("lt", apply("abs", guess), _MODERATE), apply("neg", guess), 0.0)]
    return []


@_rule("pick")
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


# Moments


@_rule("sum", "mean")
def _variance(value: Value) -> Value | None:
    square, to = uncast(value.args[0]), value.extent
    if square.op != "mul" or square.args[0] is not square.args[1]:
        return None
    if (centered := _centered(square.args[0], "mean")) is None or centered[1].extent != to:
        return None
    deviation = reduce("deviation", centered[0], to)
    return deviation if value.op == "sum" else apply("div", deviation, length(square.extent, to))


@_rule("sum", "mean", "max", "min")
def _merge_groups(value: Value) -> Value | None:
    """A reduction of pooled groups is one reduction of the row."""
    pooled, to = widened(value.args[0]), value.extent
    if pooled.op not in REDUCTIONS or not (pooled.args[0].extent.rows == pooled.extent.rows == to.rows):
        return None
    x = pooled.args[0]
    if pooled.op == value.op:
        return reduce(value.op, x, to)
    if (value.op, pooled.op) == ("sum", "mean"):
        return apply("div", reduce("sum", x, to), length(x.extent, pooled.extent))
    return None
