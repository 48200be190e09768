"""Moves slices of the product onto its operands.

One slice of samples, rows or columns makes the product smaller: that covers the sequence slices of language-model
heads, and the slices by which Inductor undoes its own padding. Two slices of columns become two products: that covers
gating on halves.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Collection
from typing import NamedTuple

from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import RIGHT, TILE, ProgramError
from fxfuse.ir.halves import OPS as HALF_OPS
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.value import Value
from fxfuse.patterns import nodes
from fxfuse.patterns.frame import COLUMNS, REPEAT, ROWS, SAMPLES, Factor, Frame, merged
from fxfuse.patterns.operand import Operand, varies
from fxfuse.patterns.scope import Placed, Scope
from fxfuse.patterns.sizes import Size, Symbols, normal, product, quotient, shape_of, size_of
from fxfuse.reasons import Why

TARGETS = (*nodes.SLICES, "aten.glu")


class Window(NamedTuple):
    node: fx.Node
    axis: int
    start: Size
    count: Size
    step: int = 1


def lift_slices(scope: Scope, tensor: fx.Node, halves: bool) -> dict[fx.Node, Placed]:
    """Narrows the region to the slices that are all the users of `tensor`. Its earlier values no longer apply."""
    (value,), frame = scope.unrolled([scope.placed[tensor].value]), scope.placed[tensor].frame
    values = ir.ancestry([value])
    if value.extent != TILE or any(map(_needs_its_place, values)):
        raise ProgramError(Why.SLICE_OF_REDUCED())
    windows = [window for user in tensor.users for window in windows_of(user, tensor)]
    if not windows or len({(window.axis, window.count) for window in windows}) > 1 or windows[0].count == 0:
        raise ProgramError(Why.SEVERAL_SLICINGS())
    axis, count = windows[0].axis, windows[0].count
    if len(frame.axes[axis]) != 1 or frame.axes[axis][0].along == REPEAT:
        raise ProgramError(Why.SLICE_ACROSS_AXES())
    (cut,) = frame.axes[axis]
    if scope.ends and cut.along == ROWS:
        raise ProgramError(Why.SLICE_OF_EXPERTS())
    products = sum(v.op == "dot" for v in values) * len(windows)
    if len(windows) > 1 and (not halves or cut.along != COLUMNS or products > 2):
        raise ProgramError(Why.PARTS_USED_APART())
    if _overlap(windows, scope.symbols):  # as in `torch.diff`: two products would do the work of one twice
        raise ProgramError(Why.SLICES_OVERLAP())
    if any(nodes.name(reader) == "aten.as_strided" for window in windows for reader in nodes.readers(window.node)):
        raise ProgramError(Why.SLICE_SURROUNDINGS())

    side = (ROWS, COLUMNS, SAMPLES).index(cut.along)
    outer = quotient(scope.sizes[side], cut.reach)
    operands = scope.operands()

    def narrowed(old: Value, window: Window) -> Value:
        if old.op != "input" or not (old.batched if cut.along == SAMPLES else varies(old.extent, cut.along)):
            return old
        dim = 0 if cut.along == SAMPLES else len(operands[old].shape) - 2 + side
        operand = _narrow(operands[old], dim, (outer, cut.size, cut.step), window)
        if old.extent in (RIGHT, TILE) and operand.example(scope.symbols)[1]:
            raise ProgramError(Why.SLICE_COPIES())
        return scope.input(operand, old.extent)

    def shrunk(factor: Factor) -> Factor:
        if factor == cut:
            return factor._replace(size=count)
        steps = quotient(factor.step, cut.reach) if factor.along == cut.along else None
        return factor if steps is None else factor._replace(step=product((steps, count, cut.step)))

    smaller = Frame(tuple(merged(map(shrunk, factors)) for factors in frame.axes))
    parts: dict[fx.Node, Value] = {}
    for window in windows:
        (part,) = ir.transform([value], functools.partial(narrowed, window=window))
        if window.node in parts:  # the second half of a GLU
            part = apply("mul", parts[window.node], apply("sigmoid", part), dtype=nodes.dtype_of(window.node))
        parts[window.node] = part
    lifted = {node: Placed(part, smaller.reshape(shape_of(node))) for node, part in parts.items()}
    scope.sizes[side] = product((outer, count, cut.step))
    return lifted


def _overlap(windows: Collection[Window], symbols: Symbols) -> bool:
    """Whether different windows share an element, at the example sizes."""

    def covered(x: Window) -> set[int]:
        return set(range(symbols.example(x.start), symbols.example(normal(x.start + x.count * x.step)), x.step))

    pairs = itertools.combinations(windows, 2)
    return any((a.start, a.step) != (b.start, b.step) and covered(a) & covered(b) for a, b in pairs)


def _needs_its_place(value: Value) -> bool:
    """Whether it would mean something else in a smaller product."""
    return value.op in (*REDUCTIONS, *HALF_OPS, "size") or value.extent.span > 1 or value.columns.period > 0


def _narrow(operand: Operand, side: int, digits: tuple[Size, Size, Size], window: Window) -> Operand:
    outer, _, inner = digits
    if (outer, inner) == (1, 1):
        return operand.slice(side, window.start, window.count, window.step)
    before, after = operand.shape[:side], operand.shape[side + 1 :]
    operand = operand.reshape((*before, *digits, *after)).slice(side + 1, window.start, window.count, window.step)
    return operand.reshape((*before, product((outer, window.count, inner)), *after))


def windows_of(node: fx.Node, tensor: fx.Node) -> list[Window]:
    name = nodes.name(node)
    if name not in TARGETS or nodes.is_view(node):
        raise ProgramError(Why.WHOLE_AND_SLICE())
    named, shape = nodes.arguments(node), shape_of(tensor)
    axis = named["dim"] % len(shape)
    if name == "aten.glu":
        half = shape_of(node)[axis]
        return [Window(node, axis, 0, half), Window(node, axis, half, half)]
    if name == "aten.select":
        return [Window(node, axis, _from_start(named["index"], shape[axis]), 1)]
    if name == "aten.slice":
        count, step = shape_of(node)[axis], named["step"]
        if not isinstance(step, int):
            raise ProgramError(Why.SLICE_STEP())
        return [Window(node, axis, start_of(node, count), count, step)]
    counts = [1 if name == "aten.unbind" else size_of(part.shape[axis]) for part in node.meta["val"]]
    parts = [(user, index) for user in node.users if isinstance(index := user.args[1], int)]
    return [Window(user, axis, normal(sum(counts[:index])), counts[index]) for user, index in parts]


def side_by_side(pair: Collection[fx.Node]) -> list[fx.Node]:
    """Two slices, or two `slice_scatter`s, in the order of the last axis if they are its halves. Otherwise empty."""
    places = {_half(node): node for node in pair}
    return [places[0], places[1]] if len(pair) == 2 and places.keys() == {0, 1} else []


def _half(node: fx.Node) -> int | None:
    if nodes.name(node) not in ("aten.slice", "aten.slice_scatter"):
        return None
    named, whole = nodes.arguments(node), shape_of(nodes.source(node))
    *outer, count = shape_of(named.get("src", node))
    if (*outer, product((2, count))) != whole or named["step"] != 1:
        return None
    with contextlib.suppress(ProgramError):
        return {0: 0, count: 1}.get(start_of(node, count))
    return None


def start_of(node: fx.Node, count: Size) -> Size:
    """The first of the `count` elements that a `slice` reads, or a `slice_scatter` writes."""
    named = nodes.arguments(node)
    size = shape_of(nodes.source(node))[named["dim"]]
    if named["step"] == 1 and named["end"] in (None, sys.maxsize):
        return normal(size - count)  # which holds even if the start was clamped
    return _from_start(named["start"] or 0, size)


def _from_start(index: object, size: Size) -> Size:
    if not isinstance(start := size_of(index), int):
        if not start.is_nonnegative:
            raise ProgramError(Why.SLICE_NEGATIVE())
        return start
    if start >= 0:
        return start
    # A symbolic size is at least 2. Further back than that, the start might be clamped in some calls.
    if not isinstance(size, int) and start < -2:
        raise ProgramError(Why.SLICE_CLAMPED())
    return max(size + start, 0) if isinstance(size, int) else normal(size + start)
