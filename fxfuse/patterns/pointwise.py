"""Lifts views and pointwise nodes into Values, along with the outside tensors that they read."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx

from fxfuse.host import dispatch
from fxfuse.ir import algebra, idioms
from fxfuse.ir import value as ir
from fxfuse.ir.extent import LEFT, TILE, ProgramError
from fxfuse.ir.ops import FLOAT, INTEGER, POINTWISE
from fxfuse.ir.value import KINDS, QUANTISED, Value
from fxfuse.patterns import nodes
from fxfuse.patterns.frame import COLUMNS, REPEAT, Frame
from fxfuse.patterns.operand import Operand, flatten, is_table, unexpanded
from fxfuse.patterns.scope import Placed, Scope
from fxfuse.patterns.sizes import Size, quotient, shape_of, size_of
from fxfuse.reasons import Why

MAX_PRODUCER_DEPTH = 24
_WIDEST_HEAD = 256  # a table of up to this many columns is worth a copy that has a row for each of the product's
_FAST_PERIOD = 32  # a vector whose period is no multiple of this is read faster from a copy of full width
_E4M3_LARGEST, _E4M3_OVERFLOW = 448.0, 464.0  # up to the second, a number rounds to the first
_ON_BOOLS = {"mul": "and", "minimum": "and", "add": "or", "maximum": "or"}


class Sizes(Protocol):
    def size(self, size: Size) -> Value:
        """The Value of an integer that may change between calls."""


def lift_view(scope: Scope, node: fx.Node) -> Placed:
    value, frame = scope.placed[nodes.source(node)]
    return Placed(value, frame_of_view(node, frame))


def frame_of_view(view: fx.Node, source: Frame) -> Frame:
    if nodes.name(view) == "aten.permute":
        return source.permute(nodes.arguments(view)["dims"])
    return source.expand(shape_of(view)) if nodes.name(view) == "aten.expand" else source.reshape(shape_of(view))


def lift_pointwise(scope: Scope, node: fx.Node) -> Placed:
    inside = [scope.placed[arg] for arg in node.all_input_nodes if arg in scope.placed]
    frame = functools.reduce(Frame.join, (placed.frame.expand(shape_of(node)) for placed in inside))

    outside = [arg for arg in node.all_input_nodes if arg not in scope.placed and nodes.is_tensor(arg)]
    if any(factor.along == REPEAT for arg in outside for factor in frame.narrow(shape_of(arg)).factors):
        # A reduced value meets a wider tensor. That belongs here if the region reads the tensor anyway, as in the
        # backward of a norm, or a residual around a sum. Any other is a tail that merely has the product's size.
        frame = frame.spread(scope.m, scope.n)
        leaves = ir.ancestry(_Producers(scope).read(arg, frame.narrow(shape_of(arg))) for arg in outside)
        new = {leaf for leaf in leaves if leaf.op == "input" and leaf.extent == TILE and leaf not in scope.loaded}
        if new and not _are_summed(scope, new, inside):
            raise ProgramError(Why.OPERAND_AXIS())

    def read(arg: fx.Node) -> Value:
        return scope.placed[arg].value if arg in scope.placed else read_outside(scope, arg, frame)

    value = compute(scope, node, read)
    return scope.checked(value if value.extent.covers(frame.extent()) else ir.expand(value, frame.extent()), frame)


def _are_summed(scope: Scope, tiles: set[Value], inside: list[Placed]) -> bool:
    """Whether the tiles are the left operand, and algebra would leave a sweep over that in place of the matmul."""
    bases = {value: nodes.under_views(operand.node) for value, operand in scope.operands().items()}
    lefts = {base for value, base in bases.items() if value.extent == LEFT}
    values = scope.unrolled(each.value for each in inside)
    return {bases[tile] for tile in tiles} <= lefts and bool(algebra.without_matmul(values))


def read_outside(scope: Scope, node: fx.Node, frame: Frame) -> Value:
    """The value of an outside tensor that broadcasts to `frame`.

    Its pointwise producers are computed in the region too, unless that would read more bytes than the tensor has.
    """
    value = _Producers(scope).read(node, frame.narrow(shape_of(node)))
    scope.loaded.update(leaf for leaf in ir.ancestry([value]) if leaf.op == "input")
    return value


class _Producers:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.known: dict[tuple[fx.Node, Frame, bool], Value] = {}
        self.bytes: dict[Value, int] = {}  # of each input that the region does not read yet

    def read(self, node: fx.Node, frame: Frame, depth: int = MAX_PRODUCER_DEPTH, thrifty: bool = True) -> Value:
        """Without `thrifty`, computes all the producers that it can, whatever their inputs cost."""
        if (node, frame, thrifty) not in self.known:
            # All of them may be cheap where some are not: where(label != -100, label, 0) reads only the labels.
            attempts = (self._look_into(node, frame, depth, careful) for careful in dict.fromkeys((False, thrifty)))
            affordable = (value for value in attempts if value and (not thrifty or self._is_cheap(value, node)))
            self.known[node, frame, thrifty] = next(affordable, None) or self._load(node, frame)
        return self.known[node, frame, thrifty]

    def _is_cheap(self, value: Value, node: fx.Node) -> bool:
        return sum(self.bytes.get(leaf, 0) for leaf in ir.ancestry([value])) <= self.scope.symbols.bytes(node)

    def _look_into(self, node: fx.Node, frame: Frame, depth: int, thrifty: bool) -> Value | None:
        scope, name = self.scope, nodes.name(node)
        with contextlib.suppress(ProgramError):
            if name in nodes.FILLS:
                return _number(scope, nodes.arguments(node)[nodes.FILLS[name]], nodes.dtype_of(node), stored=True)
            if (
                depth == 0
                or node in scope.tied
                or nodes.is_stepped(node)
                or not scope.order.undisturbed(node, scope.seed)
            ):
                return None
            if nodes.is_view(node):
                return self.read(nodes.source(node), _frame_of_source(node, frame), depth - 1, thrifty)
            if node in scope.order.stored:
                return None
            if not nodes.is_pointwise(node) or node in scope.later:
                return None  # a later matmul's own region is the better place for its consumers
            if frame.extent() == TILE and not all(map(nodes.fuses_producers, nodes.readers(node))):
                return None  # it is in memory anyway
            if scope.rotary and is_table(frame.extent()) and not _widens(node):
                return None  # every head of every layer would compute the same sines
            return compute(scope, node, lambda arg: self.read(arg, frame.narrow(shape_of(arg)), depth - 1, thrifty))
        return None

    def _load(self, node: fx.Node, frame: Frame) -> Value:
        scope = self.scope
        operand, narrowed = unexpanded(Operand.of(node), frame)
        period = _period(scope, narrowed)
        operand, extent = flatten(operand, narrowed, scope.m, period or scope.n, scope.b)
        may_copy = scope.rotary and scope.symbols.example(period or scope.n) <= _WIDEST_HEAD
        if extent == TILE and not may_copy and operand.example(scope.symbols)[1]:
            scope.suggest_cuts(frame.factors)
            raise ProgramError(Why.OPERAND_COPIED())
        value = scope.input(operand, extent, period)
        if value not in scope.loaded:
            self.bytes[value] = scope.symbols.bytes(node)
        return value


def _period(scope: Scope, frame: Frame) -> int:
    """The columns after which an input starts again, or 0 to read it at the product's full width."""
    columns, extent = frame.along(COLUMNS), frame.extent()
    if not columns or not isinstance(period := columns[0].reach, int) or quotient(scope.n, period) in (None, 1):
        return 0
    repeats = scope.rotary if extent.rows else extent.span == 1 and period % _FAST_PERIOD == 0
    return period if repeats else 0


def _widens(node: fx.Node) -> bool:
    return nodes.name(node) == nodes.CAST and nodes.dtype_of(node) == torch.float32


def _frame_of_source(view: fx.Node, frame: Frame) -> Frame:
    if nodes.name(view) == "aten.permute":
        order = [axis % len(frame.axes) for axis in nodes.arguments(view)["dims"]]
        return frame.permute(order.index(axis) for axis in range(len(order)))
    shape = shape_of(nodes.source(view))
    return frame.narrow(shape) if nodes.name(view) == "aten.expand" else frame.reshape(shape)


def compute(scope: Sizes, node: fx.Node, read: Callable[[fx.Node], Value]) -> Value:
    """The Value of a pointwise node. `read` gives those of its tensors."""
    result = nodes.dtype_of(node)
    if result in QUANTISED and nodes.name(node) == nodes.CAST:
        return _quantise(read(nodes.source(node)), result)
    if result not in KINDS:
        raise ProgramError(Why.DTYPE(dtype=result))
    if nodes.name(node) == nodes.CAST:
        return ir.cast(idioms.widened(read(nodes.source(node))), result)
    op, named = nodes.TABLE[nodes.name(node)], nodes.arguments(node)
    if result == torch.bool:
        op = POINTWISE[_ON_BOOLS.get(op.name, op.name)]
    alpha = named.pop("alpha", 1)
    if named.pop("rounding_mode", None) is not None:
        raise ProgramError(Why.ROUNDING_MODE())
    args = list(named.values())
    if len(args) != op.arity:
        raise ProgramError(Why.OVERLOAD(op=node.target))

    dtype = result
    if op.predicate:
        dtype = _common_dtype(args)

    def operand(arg: Any, dtype: torch.dtype) -> Value:
        if not nodes.is_tensor(arg):
            return _number(scope, arg, dtype, stored=op.predicate)
        value = read(arg)
        if value.kind != KINDS.get(dtype):
            value = ir.cast(value, dtype)
        # A comparison must see what eager sees: y == y.amax() would be false everywhere with only one side rounded.
        return _rounded(value, dtype) if op.predicate and op.arity == 2 and value.kind == FLOAT else value

    values = [operand(arg, torch.bool if (op.name, i) == ("where", 0) else dtype) for i, arg in enumerate(args)]
    if isinstance(alpha, fx.Node) or alpha != 1:
        values[1] = idioms.apply("mul", values[1], _number(scope, alpha, dtype))
    return ir.cast(idioms.apply(op.name, *values, dtype=result), result)


def _quantise(value: Value, dtype: torch.dtype) -> Value:
    """Past its largest number e4m3 is NaN in some releases of PyTorch, and that number in others."""
    if value.kind != FLOAT:
        raise ProgramError(Why.DTYPE(dtype=dtype))
    value, apply = idioms.widened(value), idioms.apply
    if dtype == torch.float8_e4m3fn:
        if math.isnan(dispatch.rounded(2 * _E4M3_LARGEST, dtype)):
            value = apply("where", apply("gt", apply("abs", value), _E4M3_OVERFLOW), math.nan, value)
        else:
            value = apply("minimum", apply("maximum", value, -_E4M3_LARGEST), _E4M3_LARGEST)
    return ir.rounded(value, dtype)


def _common_dtype(args: list[Any]) -> torch.dtype:
    examples = [arg.meta["val"] if nodes.is_tensor(arg) else 0 if isinstance(arg, fx.Node) else arg for arg in args]
    return torch.result_type(examples[0], examples[-1])


def _rounded(value: Value, dtype: torch.dtype) -> Value:
    value = idioms.widened(value)
    if value.op == "constant":
        return constant(value.literal or 0.0, dtype, stored=True)
    if dtype == torch.float32 or (value.op in ("input", "round") and value.dtype == dtype):
        return value
    return ir.rounded(value, dtype)


def _number(scope: Sizes, number: Any, dtype: torch.dtype, stored: bool = False) -> Value:
    if isinstance(number, fx.Node):
        if not isinstance(number.meta.get("val"), int | torch.SymInt):
            raise ProgramError(Why.DYNAMIC_FLOAT())
        return ir.cast(scope.size(size_of(number)), dtype if KINDS.get(dtype) != FLOAT else torch.float32)
    if not isinstance(number, int | float):
        raise ProgramError(Why.OPERAND_TYPE(operand=number))
    return constant(number, dtype, stored)


def constant(number: float, dtype: torch.dtype, stored: bool) -> Value:
    """A number in `dtype`'s kind. PyTorch rounds it to `dtype` only if it is stored or compared."""
    if dtype.is_floating_point and dtype not in QUANTISED:
        narrow = stored and dtype.itemsize == 2
        return ir.constant(dispatch.rounded(number, dtype) if narrow else float(number))
    if dtype not in KINDS:
        raise ProgramError(Why.DTYPE(dtype=dtype))
    return ir.constant(int(number) if KINDS[dtype] == INTEGER else bool(number))
