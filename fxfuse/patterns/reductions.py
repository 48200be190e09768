"""Lifts reductions, pools and gathers into Values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxfuse.ir import idioms
from fxfuse.ir import value as ir
from fxfuse.ir.extent import WHOLE, Extent, ProgramError
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import EXACT_IN_FLOAT, FLOAT, INTEGER, REDUCTIONS
from fxfuse.ir.value import KINDS, Value
from fxfuse.patterns import nodes
from fxfuse.patterns.frame import COLUMNS, REPEAT, ROWS, SAMPLES, Frame, merged, outermost_first
from fxfuse.patterns.pointwise import read_outside
from fxfuse.patterns.scope import Across, Placed, Scope
from fxfuse.patterns.sizes import product, quotient, shape_of, size_of
from fxfuse.reasons import Why

aten = torch.ops.aten
_IN_REGISTERS = 64  # the kernels reduce groups that divide this many columns without storing the tile
_SHORT_SAMPLE = 16  # with no more columns than this, a sample would leave most of each tile empty


def spills(span: int) -> bool:
    """Whether the kernels store the tile in order to reduce groups of this many columns."""
    return span != WHOLE and _IN_REGISTERS % span != 0


class _Axes:
    """Some axes of a tensor in the region, as at most two reductions of its Value: along N, then along M.

    With `partial` they may cross samples. The frame then keeps those samples, and `across` lists their axes.
    """

    def __init__(self, scope: Scope, placed: Placed, axes: int | Sequence[int] | None, partial: bool = False) -> None:
        self.scope, (self.value, frame) = scope, placed
        rank = len(frame.axes)
        listed = [axes] if isinstance(axes, int) else axes or range(rank)
        chosen = {axis % rank for axis in listed} if rank else set()
        self.factors = merged(factor for axis in sorted(chosen) for factor in frame.axes[axis])
        kept = (merged(f for f in axis if i not in chosen or f.along == SAMPLES) for i, axis in enumerate(frame.axes))
        self.frame = Frame(tuple(kept))
        self.across = tuple(axis for axis in sorted(chosen) if self.frame.axes[axis])
        self.steps: list[Extent] = []

        if any(factor.along == REPEAT for factor in self.factors):
            raise ProgramError(Why.REDUCES_OTHER_AXIS())
        extent = self.value.extent
        if columns := merged(outermost_first(factor for factor in self.factors if factor.along == COLUMNS)):
            if len(columns) > 1 or columns[0].step != extent.span:
                raise ProgramError(Why.REDUCES_APART())
            span = WHOLE if columns[0].reach == scope.n else columns[0].reach
            if not isinstance(span, int) or (spills(span) and span > _SHORT_SAMPLE):
                scope.suggest_cuts([columns[0]._replace(size=span, step=1)])
            if not isinstance(span, int):
                raise ProgramError(Why.DYNAMIC_GROUPS())
            extent = Extent(extent.rows, span)
            self.steps.append(extent)
        if any(factor.along == ROWS for factor in self.factors):
            if self.frame.along(ROWS):
                if self.value.extent.span != WHOLE:  # one number for each row is cheap to leave to Inductor
                    scope.suggest_cuts(factor for factor in self.factors if factor.along == ROWS)
                raise ProgramError(Why.REDUCES_SOME_ROWS())
            self.steps.append(Extent(False, extent.span))
        if self.across and not (partial and self.steps):
            raise ProgramError(Why.REDUCES_SAMPLES())

    def floats(self) -> Value:
        return self.value if self.value.kind == FLOAT else ir.cast(self.value, torch.float32)

    def count(self) -> Value:
        count = self.scope.size(product(factor.size for factor in self.factors))
        return ir.constant(float(count.literal or 0)) if count.op == "constant" else ir.cast(count, torch.float32)

    def fold(self, name: str, value: Value) -> Value:
        """A reduction that can be taken one axis after the other."""
        for to in self.steps:
            value = idioms.reduce(name, value, to)
        return value

    def position(self, name: str) -> Value:
        """Where the "max" or "min" is, counted over all the reduced axes."""
        if not self.steps:
            return ir.expand(ir.constant(0), self.value.extent)
        if [factor.along for factor in self.factors] not in ([ROWS], [COLUMNS], [ROWS, COLUMNS]):
            raise ProgramError(Why.NUMBERING_ORDER())
        column = idioms.reduce(f"arg{name}", self.value, self.steps[0])
        if len(self.steps) == 1:
            return column
        width = self.factors[1].size
        if not isinstance(width, int) or width > EXACT_IN_FLOAT:
            raise ProgramError(Why.NUMBERING_RANGE())
        row = idioms.reduce(f"arg{name}", idioms.reduce(name, self.value, self.steps[0]), self.steps[1])
        column = idioms.reduce("pick", ir.cast(column, torch.float32), self.steps[1], row)
        return apply("add", apply("mul", row, width), ir.cast(column, torch.int64))

    def variance(self, correction: float | None) -> Value:
        x, count = self.value, self.count()
        deviation = idioms.reduce("deviation", x, self.steps[0]) if self.steps else apply("sub", x, x)
        if len(self.steps) == 2:  # the squares within each row, plus those of the rows' means
            row, to = self.steps
            between = idioms.reduce("deviation", idioms.reduce("mean", x, row), to)
            between = apply("mul", between, idioms.length(x.extent, row))
            deviation = apply("add", idioms.reduce("sum", deviation, to), between)
        correction = 1.0 if correction is None else correction
        if not isinstance(correction, int | float):
            raise ProgramError(Why.DYNAMIC_CORRECTION())
        if count.op == "constant":
            return apply("div", deviation, max((count.literal or 0) - correction, 0.0))
        return apply("div", deviation, apply("maximum", apply("sub", count, float(correction)), 0.0))


def _sum(axes: _Axes, named: dict[str, Any]) -> list[Value]:
    dtype = named.get("dtype") or (axes.value.dtype if axes.value.kind == FLOAT else torch.int64)
    if KINDS.get(dtype) not in (FLOAT, INTEGER):
        raise ProgramError(Why.SUM_DTYPE(dtype=dtype))
    return [axes.fold("sum", axes.floats() if dtype.is_floating_point else ir.cast(axes.value, dtype))]


def _plain(name: str) -> Callable[[_Axes, dict[str, Any]], list[Value]]:
    return lambda axes, _: [axes.fold(name, axes.value)]


def _extreme(name: str) -> Callable[[_Axes, dict[str, Any]], list[Value]]:
    def lift(axes: _Axes, named: dict[str, Any]) -> list[Value]:
        if "other" in named:
            raise ProgramError(Why.TWO_TENSORS(op=name))
        return [axes.fold(name, axes.value), *([axes.position(name)] if "dim" in named else [])]

    return lift


def _softmax_statistics(axes: _Axes, _: dict[str, Any]) -> list[Value]:
    top = axes.fold("max", axes.value)
    return [top, axes.fold("sum", apply("exp", apply("sub", axes.value, top)))]


# Each row gives a Value for every result of the operator.
OVER_AXES: dict[str, Callable[[_Axes, dict[str, Any]], list[Value]]] = {
    "aten.sum": _sum,
    "aten.mean": lambda axes, _: [axes.fold("mean", axes.floats())],
    **{target: _plain(op.name) for op in REDUCTIONS.values() for target in op.targets.split()},
    "aten.max": _extreme("max"),
    "aten.min": _extreme("min"),
    "aten.argmax": lambda axes, _: [axes.position("max")],
    "aten.argmin": lambda axes, _: [axes.position("min")],
    "aten.any": lambda axes, _: [axes.fold("max", ir.cast(ir.cast(axes.value, torch.bool), torch.float32))],
    "aten.var": lambda axes, named: [axes.variance(named["correction"])],
    "aten.var_mean": lambda axes, named: [axes.variance(named["correction"]), axes.fold("mean", axes.value)],
    "prims.prepare_softmax_online": _softmax_statistics,
}
# The reductions that can be taken within each sample first, each with the operator that then combines the samples.
_ACROSS_SAMPLES = {
    "aten.sum": aten.sum.dim_IntList,
    "aten.mean": aten.mean.dim,
    **dict.fromkeys(("aten.amax", "aten.max"), aten.amax.default),
    **dict.fromkeys(("aten.amin", "aten.min"), aten.amin.default),
}
_POOLS = {
    "aten.avg_pool2d": "mean",
    "aten._adaptive_avg_pool2d": "mean",
    "aten.max_pool2d_with_indices": "max",
    "prims._low_memory_max_pool_with_offsets": "max",
}
TARGETS = (*OVER_AXES, *_POOLS, "aten.gather", "aten.index")


def lift_reduction(scope: Scope, node: fx.Node) -> dict[fx.Node, Placed]:
    """The node's Value, or if it has several results, the Value of each `getitem` that reads one."""
    if nodes.source(node) not in scope.placed:
        raise ProgramError(Why.REDUCES_OUTSIDE())
    name, named, placed = nodes.name(node), nodes.arguments(node), scope.placed[nodes.source(node)]
    if name == "aten.gather":
        axes = _Axes(scope, placed, named["dim"])
        values = [_gather(scope, node, axes, named["index"])]
    elif name == "aten.index":
        axes, value = _index(scope, node, placed, named["indices"])
        values = [value]
    elif name in _POOLS:
        axes = _windows(scope, node, placed, named)
        offsets = [axes.position("max")] if name.endswith("offsets") else []
        values = [axes.fold(_POOLS[name], axes.value), *offsets]
    else:
        axes = _Axes(scope, placed, named.get("dim"), partial=name in _ACROSS_SAMPLES and nodes.is_tensor(node))
        values = _over_axes(node, axes)
        if axes.across:
            unrounded = scope.checked(values[0], axes.frame)
            scope.unfinished[node] = Across(_ACROSS_SAMPLES[name], axes.across)
            return {node: unrounded}

    results = {node: 0} if nodes.is_tensor(node) else {user: user.args[1] for user in node.users}
    lifted = {}
    for result, index in results.items():
        if not isinstance(index, int) or index >= len(values):
            raise ProgramError(Why.POOL_INDICES())
        value, dtype = values[index], nodes.dtype_of(result)
        if dtype != torch.int8:  # a pool's offsets stay int64 in the region, and are converted after it
            value = ir.cast(value, dtype)
        lifted[result] = scope.checked(value, axes.frame.reshape(shape_of(result)))
    return lifted


def reduce_rows(scope: Scope, node: fx.Node, tile: Value) -> Value:
    """What an operator of OVER_AXES gives for each row of a tile, whichever axes the node itself names."""
    return _over_axes(node, _Axes(scope, Placed(tile, Frame.of_product(scope.m, scope.n)), 1))[0]


def _over_axes(node: fx.Node, axes: _Axes) -> list[Value]:
    name, named = nodes.name(node), nodes.arguments(node)
    if name.startswith("aten.var") and "correction" not in named:
        raise ProgramError(Why.OVERLOAD(op=node.target))
    if name == "aten.any" and named.get("dim") in ([], ()):
        raise ProgramError(Why.REDUCES_NO_AXIS())
    return OVER_AXES[name](axes, named)


def _gather(scope: Scope, node: fx.Node, axes: _Axes, index: fx.Node) -> Value:
    if len(axes.factors) != 1 or shape_of(node) != axes.frame.shape:
        raise ProgramError(Why.GATHER_SHAPE())
    return idioms.reduce("pick", axes.value, axes.steps[0], _positions(scope, index, axes.frame))


def _index(scope: Scope, node: fx.Node, placed: Placed, indices: Sequence[fx.Node | None]) -> tuple[_Axes, Value]:
    """logits[torch.arange(len(logits)), labels], which is a gather whose negative indices count from the end."""
    shape = shape_of(nodes.source(node))
    if len(shape) != 2 or len(indices) != 2 or shape_of(node) != shape[:1]:
        raise ProgramError(Why.INDEX_SHAPE())
    rows, labels = indices
    if rows is None or labels is None or nodes.name(rows) != "prims.iota" or shape_of(rows) != shape[:1]:
        raise ProgramError(Why.INDEX_SHAPE())
    axes, counting = _Axes(scope, placed, 1), nodes.arguments(rows)
    if (counting["start"], counting["step"]) != (0, 1) or len(axes.factors) != 1:
        raise ProgramError(Why.INDEX_SHAPE())
    position = _positions(scope, labels, axes.frame.reshape(shape[:1]))
    position = apply("where", apply("lt", position, 0), apply("add", position, scope.size(shape[1])), position)
    return axes, idioms.reduce("pick", axes.value, axes.steps[0], position)


def _positions(scope: Scope, index: fx.Node, frame: Frame) -> Value:
    if nodes.dtype_of(index) != torch.int64:
        raise ProgramError(Why.INDEX_DTYPE())
    if index not in scope.placed:
        return read_outside(scope, index, frame)
    if frame.join(scope.placed[index].frame.expand(frame.shape)) != frame:
        raise ProgramError(Why.INDEX_MISALIGNED())
    return scope.placed[index].value


def _windows(scope: Scope, node: fx.Node, placed: Placed, named: dict[str, Any]) -> _Axes:
    """A pool whose windows tile the last two axes exactly, as a reduction over the axes of a window."""
    *batch, height, width = shape_of(nodes.source(node))

    def pair(key: str, default: Sequence[int]) -> list[Any]:
        given = named.get(key) or default
        return [size_of(size) for size in ([given] if isinstance(given, int) else given)] * 2

    if "output_size" in named:
        window = [quotient(*sizes) for sizes in zip((height, width), pair("output_size", ()), strict=False)]
    else:
        window = pair("kernel_size", ())[:2]
        plain = pair("padding", [0])[:2] == [0, 0] and pair("dilation", [1])[:2] == [1, 1]
        strides = [
            1 if size == 1 else step for size, step in zip((height, width), pair("stride", window), strict=False)
        ]
        if not plain or strides != window or named.get("divisor_override"):
            raise ProgramError(Why.POOL_GAPS())
    counts = [step and quotient(size, step) for size, step in zip((height, width), window, strict=True)]
    if None in counts:
        raise ProgramError(Why.POOL_UNEVEN())
    frame = placed.frame.reshape((*batch, counts[0], window[0], counts[1], window[1]))
    return _Axes(scope, Placed(placed.value, frame), (-3, -1))
