"""A sum or mean of an affine function of the product needs no matmul: the sum moves onto one operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, ROW, TILE, Extent
from fxfuse.ir.idioms import apply, length
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import Value

_ONE = ir.constant(1.0)


class _Affine(NamedTuple):
    """product * along * across + offset. `along` varies only along the summed axis, `across` only across it."""

    product: Value
    along: Value
    across: Value
    offset: Value | None


def without_matmul(results: Sequence[Value]) -> list[Value] | None:
    """The same results with no product among their ancestors, or None if any of them needs one."""
    if any(value.batched or value.columns.period for value in ir.ancestry(results)):  # no dot_sum of these is written
        return None
    if any(value.dtype in ir.QUANTISED for value in ir.ancestry(results)):  # and rounding to eight bits is not affine
        return None
    changed = ir.transform(results, _collapse)
    if any(value.op == "dot" for value in ir.ancestry(changed)) or len(set(changed)) < len(changed):
        return None
    return changed


def _collapse(value: Value) -> Value:
    to = value.extent
    if value.op not in ("sum", "mean") or value.args[0].extent != TILE or to not in (ROW, COLUMN):
        return value
    forms: dict[Value, _Affine | None] = {}  # for every value that needs the product; None if it is not affine
    for x in ir.ancestry(value.args):
        if x.op == "dot":
            forms[x] = _Affine(x, _ONE, _ONE, None) if len(x.terms) == 1 else None
        elif any(arg in forms for arg in x.args):
            forms[x] = _step(x, forms, to) if all(forms.get(arg, True) for arg in x.args) else None
    if (form := forms.get(value.args[0])) is None:
        return value

    count = length(TILE, to)
    total = _scaled("mul", ir.dot_sum(form.product, form.along, to), form.across)
    if form.offset is not None:
        total = apply("add", total, _sum(form.offset, to, count))
    return ir.cast(total if value.op == "sum" else apply("div", total, count), value.dtype)


def _step(value: Value, forms: dict[Value, _Affine | None], to: Extent) -> _Affine | None:
    first, last = value.args[0], value.args[-1]
    a, b = forms.get(first), forms.get(last)
    if value.kind != FLOAT:
        return None
    if value.op in ("cast", "round"):
        return a
    if value.op == "neg" and a:
        return _scale(a, "mul", ir.constant(-1.0), to)
    if value.op in ("mul", "div") and a and not b:
        return _scale(a, value.op, last, to)
    if value.op == "mul" and b and not a:
        return _scale(b, "mul", first, to)
    if value.op not in ("add", "sub"):
        return None
    if a and b:
        if a.product is not b.product or a.across is not b.across:
            return None
        return a._replace(along=apply(value.op, a.along, b.along), offset=_combine(value.op, a.offset, b.offset))
    if a:
        return a._replace(offset=_combine(value.op, a.offset, last))
    assert b
    along = b.along if value.op == "add" else apply("neg", b.along)
    return b._replace(along=along, offset=_combine(value.op, first, b.offset))


def _scale(form: _Affine, op: str, factor: Value, to: Extent) -> _Affine | None:
    offset = None if form.offset is None else apply(op, form.offset, factor)
    if (COLUMN if to == ROW else ROW).covers(factor.extent):
        return form._replace(along=_scaled(op, form.along, factor), offset=offset)
    if to.covers(factor.extent):
        return form._replace(across=_scaled(op, form.across, factor), offset=offset)
    return None


def _scaled(op: str, value: Value, factor: Value) -> Value:
    if factor is _ONE:
        return value
    return factor if value is _ONE and op == "mul" else apply(op, value, factor)


def _combine(op: str, a: Value | None, b: Value | None) -> Value | None:
    if b is None:
        return a
    if a is None:
        return b if op == "add" else apply("neg", b)
    return apply(op, a, b)


def _sum(offset: Value, to: Extent, count: Value) -> Value:
    """Sums an offset as if it were spread over the tile, without spreading it."""
    if to.covers(offset.extent):
        return apply("mul", offset, count)
    if offset.extent == TILE and offset.op in ("add", "sub"):
        return apply(offset.op, *(_sum(term, to, count) for term in offset.args))
    if to == ROW:
        rows = offset.extent.rows
        return ir.reduce("sum", ir.expand(offset, Extent(rows, 1)), Extent(rows, to.span))
    return ir.reduce("sum", offset, Extent(False, offset.extent.span))
