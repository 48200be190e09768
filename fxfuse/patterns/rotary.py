"""Follows the two halves of each group of columns, from the slices that part them to the `cat` that joins them.

Rotary embeddings are made of this. A half is held as a Value of the full width, of which only that half counts. Its
frame lacks the one factor that tells the halves apart, so an outside tensor that meets it is the same in both.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable
from typing import NamedTuple

from torch import fx

from fxfuse.ir import halves
from fxfuse.ir import value as ir
from fxfuse.ir.extent import TILE, ProgramError
from fxfuse.ir.value import Value
from fxfuse.patterns import nodes, slices
from fxfuse.patterns.frame import COLUMNS, Factor, Frame, merged
from fxfuse.patterns.pointwise import compute, frame_of_view, read_outside
from fxfuse.patterns.scope import Placed, Scope
from fxfuse.patterns.sizes import product, shape_of, strides_of
from fxfuse.reasons import Why


class Half(NamedTuple):
    value: Value
    frame: Frame
    length: int  # in columns; 1 for interleaved pairs
    place: int  # 0 for the first half of each group, and 1 for the second

    @property
    def missing(self) -> Factor:
        return Factor(COLUMNS, 2, self.length)

    def at(self, place: int) -> Value:
        return self.value if place == self.place else halves.swap(self.value, self.length)


def halves_of(scope: Scope, node: fx.Node) -> dict[fx.Node, Half]:
    """The results of a node that slices halves out of a tile. Empty for any other node."""
    if nodes.name(node) in nodes.SLICES and (tensor := nodes.source(node)) in scope.placed:
        with contextlib.suppress(ProgramError):
            return {window.node: _half(scope.placed[tensor], window) for window in slices.windows_of(node, tensor)}
    return {}


def _half(whole: Placed, window: slices.Window) -> Half:
    shape, axis, count = whole.frame.shape, window.axis, window.count
    starts = (0, count) if window.step == 1 else (0, 1)
    if (
        whole.value.extent != TILE
        or shape[axis] != product((2, count))
        or window.step > 2
        or window.start not in starts
    ):
        raise ProgramError(Why.PARTS_USED_APART())
    digits = (2, count) if window.step == 1 else (count, 2)
    axes = list(whole.frame.reshape((*shape[:axis], *digits, *shape[axis + 1 :])).axes)
    (missing,) = axes.pop(axis + window.step - 1)
    if missing.along != COLUMNS or not isinstance(missing.step, int):
        raise ProgramError(Why.PARTS_USED_APART())
    frame = Frame(tuple(axes)).reshape(shape_of(window.node))
    return Half(whole.value, frame, missing.step, starts.index(window.start))


def lift(scope: Scope, node: fx.Node, known: dict[fx.Node, Half]) -> Half | Placed:
    """A node that reads some of the `known` halves. Only a `cat` of two is whole again."""
    first, *others = (known[arg] for arg in node.all_input_nodes if arg in known)
    if any(other.length != first.length for other in others):
        raise ProgramError(Why.DIFFERENT_PLACES())
    if nodes.is_view(node):
        return first._replace(frame=frame_of_view(node, first.frame))
    if nodes.is_pointwise(node):
        return _pointwise(scope, node, first, known)
    if nodes.name(node) == "aten.cat":
        return _joined(scope, node, known)
    raise ProgramError(Why.PARTS_USED_APART())


def _pointwise(scope: Scope, node: fx.Node, first: Half, known: dict[fx.Node, Half]) -> Half:
    """The result lies where the first of its halves does."""
    frame = first.frame.expand(shape_of(node))
    for arg in node.all_input_nodes:
        if inside := known.get(arg) or scope.placed.get(arg):
            frame = frame.join(inside.frame.expand(shape_of(node)))

    def read(arg: fx.Node) -> Value:
        if arg in known:
            return known[arg].at(first.place)
        return scope.placed[arg].value if arg in scope.placed else read_outside(scope, arg, frame)

    value = compute(scope, node, read)
    scope.checked(value, Frame((*frame.axes, (first.missing,))))
    return first._replace(value=value, frame=frame)


def _joined(scope: Scope, cat: fx.Node, known: dict[fx.Node, Half]) -> Placed:
    named, dtype = nodes.arguments(cat), nodes.dtype_of(cat)
    parts = named["tensors"]
    if len(parts) != 2 or not all(part in known and shape_of(part) == shape_of(parts[0]) for part in parts):
        raise ProgramError(Why.PARTS_USED_APART())
    if not dtype.is_floating_point:
        raise ProgramError(Why.OP_DTYPE(op="cat", dtypes=dtype))
    first, second = (known[part] for part in parts)
    apart = first.frame.join(second.frame)
    axes = list(apart.axes)
    axes[named["dim"]] = merged((first.missing, *axes[named["dim"]]))
    frame = Frame(tuple(axes))
    if len(merged(frame.factors)) > len(merged(apart.factors)):  # the columns are in a new order, which takes a copy
        raise ProgramError(Why.REGROUPS())
    lower, upper = (ir.cast(value, dtype) for value in (first.at(0), second.at(1)))
    return scope.checked(halves.join(lower, upper, first.length), frame)


def is_copied(scope: Scope, members: Container[fx.Node]) -> bool:
    """Whether the joined tiles are all wanted in another layout. The kernel that copies them could rotate them too."""
    leaving = [node for node in scope.placed if any(user not in members for user in node.users)]
    tiles = [node for node in leaving if scope.placed[node].value.extent == TILE]
    joined = [node for node in tiles if has_join([scope.placed[node].value])]
    return bool(joined) and not any(_is_in_order(scope, node) for node in joined)


def has_join(values: Iterable[Value]) -> bool:
    return any(value.op == "join" for value in ir.ancestry(values))


def _is_in_order(scope: Scope, node: fx.Node) -> bool:
    """Whether the tensor lies in memory as a region's output does."""
    strides, frame = [*map(scope.symbols.example, strides_of(node))], scope.placed[node].frame
    order = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -strides[axis])
    return merged(frame.permute(order).factors) == merged(frame.stored)
