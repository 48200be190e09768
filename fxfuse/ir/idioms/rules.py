"""The table of rules, and the constructors that apply them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from fxfuse.ir import value as ir
from fxfuse.ir.extent import WHOLE, Extent
from fxfuse.ir.ops import FLOAT, REDUCTIONS
from fxfuse.ir.value import Value

Rule = Callable[[Value], "Value | None"]
_RULES: dict[str, list[Rule]] = {}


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


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(rule)
        return rule

    return register


def is_constant(value: Value, number: float) -> bool:
    return value.op == "constant" and value.literal == number


def either_way(value: Value, op: str) -> Iterator[tuple[Value, ...]]:
    if value.op == op:
        yield value.args
        yield value.args[::-1]


def uncast(value: Value) -> Value:
    """Looks through narrowing casts too, which round nothing unless they are stored."""
    while value.op == "cast" and value.kind == value.args[0].kind == FLOAT:
        value = value.args[0]
    return value


def centered_by(value: Value, reduction: str) -> tuple[Value, Value] | None:
    """Matches x - reduction(x), and returns both terms."""
    if value.op == "sub" and value.args[1].op == reduction and value.args[1].args[0] is value.args[0]:
        return value.args[0], value.args[1]
    return None


def needs_any(value: Value, *ops: str) -> bool:
    return any(ancestor.op in ops for ancestor in ir.ancestry([value]))
