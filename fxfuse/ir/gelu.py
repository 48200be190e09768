"""Recognises GELU and its derivative, however they are spelt.

Models and autograd order the factors and terms in many ways, so the spellings are compared as polynomials.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import Value

Polynomial = dict[tuple[Value, ...], float]  # the coefficient of each product of values

_ARITHMETIC = ("add", "sub", "mul", "div", "cast")
_MAX_DEPTH, _MAX_TERMS = 16, 16
_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
# GELU is x/2 * (1 + f(p(x))). For each f: the op that this is, and the coefficient of each power in p.
_FORMS = {"erf": ("gelu", {1: math.sqrt(0.5)}), "tanh": ("gelu_tanh", {1: _ROOT, 3: _CUBIC * _ROOT})}


def activation(value: Value) -> tuple[str, Value] | None:
    """The op and its operand, if the value is a GELU."""
    for curve, x in _curves(value):
        if _equal(_expand(value, x), {(x,): 0.5, (x, curve): 0.5}):
            return _FORMS[curve.op][0], x
    return None


def slope(value: Value) -> tuple[str, Value, Value | None] | None:
    """The op, its operand and the incoming gradient if there is one, if the value is GELU's derivative."""
    for curve, x in _curves(value):
        found = _expand(value, x)
        factors = min(found, key=len, default=())  # the derivative has a constant term
        for wanted in _derivatives(value, curve, x) if len(factors) < 2 else ():
            if _equal(found, {term + factors: coefficient for term, coefficient in wanted.items()}):
                return f"{_FORMS[curve.op][0]}_slope", x, factors[0] if factors else None
    return None


def _derivatives(value: Value, curve: Value, x: Value) -> Iterator[Polynomial]:
    gate: Polynomial = {(): 0.5, (curve,): 0.5}
    if curve.op == "tanh":
        inner: Polynomial = {(x,): _ROOT / 2, (x, x, x): 3 * _CUBIC * _ROOT / 2}
        yield gate | inner | {(*term, curve, curve): -coefficient for term, coefficient in inner.items()}
        return
    for bell in _nearby(value):
        if bell.op == "exp" and _equal(_expand(bell.args[0], x), {(x, x): -0.5}):
            yield gate | {(x, bell): _ROOT / 2}


def _curves(value: Value) -> Iterator[tuple[Value, Value]]:
    """Each f(p(x)) that the value is arithmetic on, with its x."""
    for curve in _nearby(value):
        if curve.op in _FORMS:
            for x in (x for x in _nearby(curve.args[0]) if x.op != "constant"):
                if _equal(_expand(curve.args[0], x), {(x,) * power: c for power, c in _FORMS[curve.op][1].items()}):
                    yield curve, x
                    break


def _is_arithmetic(value: Value) -> bool:
    if value.op == "div" and not (value.args[1].op == "constant" and value.args[1].literal):
        return False
    return value.op in _ARITHMETIC and value.args[0].kind == value.kind == FLOAT


def _nearby(value: Value) -> list[Value]:
    """The value and what it is arithmetic on, nearest first."""
    found, level = {value: None}, [value]
    for _ in range(_MAX_DEPTH):
        level = [*dict.fromkeys(arg for x in level if _is_arithmetic(x) for arg in x.args if arg not in found)]
        found.update(dict.fromkeys(level))
    return list(found)


def _expand(value: Value, x: Value) -> Polynomial:
    """Multiplies out the arithmetic that involves x. Any other value, such as an incoming gradient, stays whole."""
    known: dict[Value, Polynomial | None] = {x: {(x,): 1.0}}  # None for a value that stays whole

    def visit(part: Value, depth: int) -> Polynomial | None:
        if part not in known:
            known[part] = None
            if depth and _is_arithmetic(part):
                known[part] = _combine(part, lambda arg: visit(arg, depth - 1))
            elif depth and part.op in (*_FORMS, "exp") and visit(part.args[0], depth - 1):
                known[part] = {(part,): 1.0}
        return known[part]

    return visit(value, _MAX_DEPTH) or {}


def _combine(value: Value, expand: Callable[[Value], Polynomial | None]) -> Polynomial | None:
    expanded = [expand(arg) for arg in value.args]
    if not any(expanded) or value.op == "cast":
        return expanded[0]
    a, b = (found or _whole(arg) for found, arg in zip(expanded, value.args, strict=True))
    if value.op == "div":
        return {term: coefficient / b[()] for term, coefficient in a.items()}
    if value.op == "mul":
        terms = [(i + j, a[i] * b[j]) for i in a for j in b]
    else:
        terms = [*a.items(), *((term, c if value.op == "add" else -c) for term, c in b.items())]
    result: Polynomial = defaultdict(float)
    for term, coefficient in terms:
        result[_sorted(term)] += coefficient
    return dict(result) if len(result) <= _MAX_TERMS else None


def _whole(value: Value) -> Polynomial:
    while value.op == "cast" and value.args[0].kind == FLOAT:  # autocast hands one gradient on in several dtypes
        value = value.args[0]
    return {(): float(value.literal or 0)} if value.op == "constant" else {(value,): 1.0}


def _equal(found: Polynomial, wanted: Polynomial) -> bool:
    """Models spell constants such as sqrt(2/pi) with as few digits as float32 needs."""
    wanted = {_sorted(term): coefficient for term, coefficient in wanted.items()}
    return found.keys() == wanted.keys() and all(math.isclose(found[i], wanted[i], rel_tol=1e-7) for i in found)


def _sorted(term: tuple[Value, ...]) -> tuple[Value, ...]:
    return tuple(sorted(term, key=id))
