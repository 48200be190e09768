"""Variances, and reductions of reductions."""

from __future__ import annotations

from fxfuse.ir.idioms.rules import (
    apply,
    centered_by,
    length,
    reduce,
    rule,
    uncast,
    widened,
)
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.value import Value


@rule("sum", "mean")
def _variance(value: Value) -> Value | None:
    square, to = uncast(value.args[0]), value.extent
    if square.op != "mul" or square.args[0] is not square.args[1]:
        return None
    if (centered := centered_by(square.args[0], "mean")) is None or centered[1].extent != to:
        return None
    deviation = reduce("deviation", centered[0], to)
    return deviation if value.op == "sum" else apply("div", deviation, length(square.extent, to))


@rule("sum", "mean", "max", "min")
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
