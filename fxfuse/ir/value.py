"""Values: the nodes of a Program, and the checked constructors that make them.

Floats are computed in float32 whatever their `dtype`, which is the dtype that the graph gave them. A value is
rounded to it only by `rounded`, or where it is stored; its consumers then read the rounded value.

Equal expressions are the same object, so `is` compares them and common subexpressions are shared.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.extent import (
    COLUMN,
    DEPTH,
    LEFT,
    RIGHT,
    ROW,
    SCALAR,
    TILE,
    Extent,
    ProgramError,
    broadcast,
)
from fxfuse.ir.ops import BOOLEAN, FLOAT, INTEGER, POINTWISE, REDUCTIONS
from fxfuse.reasons import Why

KINDS = {dtype: row.kind for dtype, row in DTYPES.items() if not row.quantised}
QUANTISED = DTYPES.keys() - KINDS.keys()


class Columns(NamedTuple):
    """How an input lies along the product's columns. By default, one to one."""

    period: int = 0  # the tensor has only this many of them, and repeats; it must divide N
    half: int = 0  # it is read as through a `swap` of these halves; only lowered Programs have this


PLAIN = Columns()


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: str
    args: tuple[Value, ...]
    extent: Extent
    dtype: torch.dtype
    literal: float | None = None  # a constant's value, or the position of an input or a size
    batched: bool = False  # whether it differs between samples: an input declares this, and its consumers inherit it
    columns: Columns = PLAIN  # of an input

    @property
    def kind(self) -> str:
        return DTYPES[self.dtype].kind

    @property
    def position(self) -> int:
        """Where an `input` stands among the call's tensors, or a `size` among its sizes."""
        assert isinstance(self.literal, int)
        return self.literal

    def with_args(self, args: Iterable[Value]) -> Value:
        """The same op on other operands of the same extents."""
        return intern(self.op, tuple(args), self.extent, self.dtype) if self.args else self

    @property
    def terms(self) -> list[tuple[Value, Value]]:
        """The pairs of operands of a `dot` or a `dot_sum`."""
        return list(zip(self.args[::2], self.args[1::2], strict=False))

    def shape(self, m: int, n: int) -> tuple[int, int]:
        """Of the tensor that holds one sample of it."""
        return self.extent.shape(m, self.columns.period or n)

    @property
    def axes(self) -> str:
        """Its shape as a Program's text spells it, such as [M,1], [B,1,N] or [M,N%128]."""
        marks = (f"{sign}{number}" for sign, number in zip("%^", self.columns, strict=True) if number)
        return f"[{'B,' * self.batched}{str(self.extent)[1:-1]}{''.join(marks)}]"

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{self.axes}>"


_interned: weakref.WeakValueDictionary[tuple[object, ...], Value] = weakref.WeakValueDictionary()


def intern(
    op: str,
    args: tuple[Value, ...],
    extent: Extent,
    dtype: torch.dtype,
    literal: float | None = None,
    batched: bool = False,
    columns: Columns = PLAIN,
) -> Value:
    """The one Value with these fields. It checks only the dtype: prefer the constructors below."""
    if dtype not in (DTYPES if op == "round" or extent.span == DEPTH else KINDS):
        raise ProgramError(Why.DTYPE(dtype=dtype))
    batched = batched or any(arg.batched for arg in args)
    # repr tells -0.0 from 0.0, and equates NaNs.
    key = (op, tuple(map(id, args)), extent, dtype, repr(literal), batched, columns)
    return _interned.setdefault(key, Value(op, args, extent, dtype, literal, batched, columns))


def tensor(position: int, extent: Extent, dtype: torch.dtype, batched: bool = False, period: int = 0) -> Value:
    """An input, with any strides: a 2-D tensor of the extent's shape, or if `batched`, a 3-D one of B such.

    With a `period`, its shape is as if N were that, and it repeats along the columns.
    """
    if period and (extent.span < 1 or period % extent.span):
        raise ProgramError(Why.OPERAND_MISALIGNED())
    return intern("input", (), extent, dtype, position, batched, Columns(period))


def size(position: int) -> Value:
    """A run-time integer. Positions 0 and 1 are M and N, and in a batched Program position 2 is B."""
    return intern("size", (), SCALAR, torch.int64, position)


def constant(number: float) -> Value:
    """A bool, an int64 or a float32, by the Python type of `number`."""
    dtype = torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float32
    return intern("constant", (), SCALAR, dtype, number)


def dot(left: Value, right: Value, *more: Value) -> Value:
    """The product as it stands in the accumulators: float32, not yet rounded.

    `more` are further pairs of operands, each with a K of its own. Their products are terms of the same sum. Without
    them, the right operand may have eight bits, and the left one sixteen or eight.
    """
    operands = (left, right, *more)
    paired = [operand.extent for operand in operands] == [LEFT, RIGHT] * (len(operands) // 2)
    alike = all(operand.dtype == left.dtype for operand in operands) and left.dtype in KINDS
    quantised = right.dtype in QUANTISED and left.dtype.itemsize <= 2 and not more
    if not paired or left.kind != FLOAT or not (alike or quantised):
        raise ProgramError("a product needs an [M,K] and a [K,N] input of one floating-point dtype")
    return intern("dot", operands, TILE, torch.float32)


def dot_sum(product: Value, weights: Value, to: Extent) -> Value:
    """sum(product * weights) to a row or a column, with the weights applied to an operand first: no matmul."""
    if not {ROW: COLUMN, COLUMN: ROW}[to].covers(weights.extent):
        raise ProgramError("the weights of a sum may vary only along the summed axis")
    return intern("dot_sum", (*product.args, weights), to, torch.float32)


def cast(value: Value, dtype: torch.dtype) -> Value:
    """Converts between kinds. Between two floats it changes only the dtype that the value would be stored in."""
    return value if value.dtype == dtype else intern("cast", (value,), value.extent, dtype)


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """A float rounded to `dtype`, stored or not."""
    return cast(value, dtype) if dtype == torch.float32 else intern("round", (value,), value.extent, dtype)


def expand(value: Value, to: Extent) -> Value:
    """Repeats a value. Pointwise ops broadcast by themselves; this is for outputs and for reductions."""
    if not to.covers(value.extent):
        raise ProgramError(Why.NO_BROADCAST(extent=value.extent, to=to))
    return value if value.extent == to else intern("expand", (value,), to, value.dtype)


def pointwise(name: str, *args: Value, dtype: torch.dtype = torch.float32) -> Value:
    """Applies a row of the table. `dtype` counts only where the result is a float."""
    op = POINTWISE[name]
    operands = args[1:] if name == "where" else args
    kind = operands[0].kind
    if len(args) != op.arity or (name == "where" and args[0].kind != BOOLEAN):
        raise ProgramError(Why.WRONG_OPERANDS(op=name))
    if kind not in op.kinds or any(operand.kind != kind for operand in operands):
        raise ProgramError(Why.OP_DTYPE(op=name, dtypes=" and ".join(str(arg.dtype) for arg in operands)))
    dtype = torch.bool if op.predicate else dtype if kind == FLOAT else operands[0].dtype
    return intern(name, args, broadcast(arg.extent for arg in args), dtype)


def reduce(name: str, value: Value, to: Extent, *index: Value, dtype: torch.dtype = torch.float32) -> Value:
    """Reduces along one axis: all of M, all of N, or groups of columns. Only `pick` takes an `index`."""
    op, source = REDUCTIONS[name], value.extent
    if source.span == DEPTH or not source.covers(to) or (source.rows != to.rows) == (source.span != to.span):
        raise ProgramError(Why.NOT_ONE_AXIS(op=name, extent=source, to=to))
    if value.kind not in op.kinds:
        raise ProgramError(Why.OP_DTYPE(op=name, dtypes=value.dtype))
    if len(index) != (name == "pick") or any(i.kind != INTEGER or not to.covers(i.extent) for i in index):
        raise ProgramError(Why.WRONG_INDEX(op=name))
    return intern(name, (value, *index), to, torch.int64 if op.index or value.kind == INTEGER else dtype)


def ancestry(roots: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """The roots and all that they need, operands first. Values in `stop` are listed but not entered."""
    done: dict[Value, None] = {}
    stack = list(roots)[::-1]
    while stack:
        value = stack[-1]
        waiting = [] if value in stop else [arg for arg in value.args if arg not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def transform(roots: Iterable[Value], change: Callable[[Value], Value]) -> list[Value]:
    """Rebuilds the roots bottom-up. `change` sees each value with its operands already changed."""
    roots = list(roots)
    changed: dict[Value, Value] = {}
    for value in ancestry(roots):
        changed[value] = change(value.with_args(changed[arg] for arg in value.args))
    return [changed[root] for root in roots]


def renumber_inputs(roots: list[Value]) -> tuple[list[Value], list[Value]]:
    """Numbers the inputs in the order that the roots meet them. Returns the new roots, and the old inputs in order."""
    used = [value for value in ancestry(roots) if value.op == "input"]
    renumbered = {x: tensor(i, x.extent, x.dtype, x.batched, x.columns.period) for i, x in enumerate(used)}
    return transform(roots, lambda value: renumbered.get(value, value)), used
