"""Operands: a tensor of the graph and the views that make it a region's input.

Matching only writes these recipes down. The graph stays untouched until a region has been accepted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse.host import dispatch, symbolic
from fxfuse.ir.extent import DEPTH, Extent, ProgramError
from fxfuse.patterns import nodes
from fxfuse.patterns.frame import COLUMNS, REPEAT, ROWS, SAMPLES, Factor, Frame
from fxfuse.patterns.sizes import Shape, Size, Symbols, product, quotient, shape_of, strides_of
from fxfuse.reasons import Why

aten = torch.ops.aten


@dataclass(frozen=True)
class Operand:
    node: fx.Node
    shape: Shape
    steps: tuple[tuple[Any, ...], ...] = ()  # each is an ATen view, or a scaling, and its arguments after the first
    moves_to: torch.device | None = None  # for a scalar that is on another device

    @staticmethod
    def of(node: fx.Node) -> Operand:
        return Operand(node, shape_of(node))

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.node.meta["val"].dtype
        return dtype

    def _then(self, shape: Sequence[Size], *step: Any) -> Operand:
        return Operand(self.node, tuple(shape), (*self.steps, step))

    def reshape(self, shape: Sequence[Size]) -> Operand:
        if tuple(shape) == self.shape:
            return self
        steps = self.steps[:-1] if self.steps and self.steps[-1][0] is aten.reshape.default else self.steps
        if not steps and tuple(shape) == shape_of(self.node):
            return Operand.of(self.node)
        return Operand(self.node, tuple(shape), (*steps, (aten.reshape.default, tuple(shape))))

    def permute(self, order: Sequence[int]) -> Operand:
        if list(order) == sorted(order):
            return self
        return self._then([self.shape[axis] for axis in order], aten.permute.default, tuple(order))

    def expand(self, shape: Sequence[Size]) -> Operand:
        return self if tuple(shape) == self.shape else self._then(shape, aten.expand.default, tuple(shape))

    def slice(self, axis: int, start: Size, count: Size, step: int = 1) -> Operand:
        if count == self.shape[axis]:
            return self
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self._then(shape, aten.slice.Tensor, axis, start, product([start + (count - 1) * step + 1]), step)

    def scaled(self, factor: Any) -> Operand:
        """A copy. It is made before a transpose, so that it has the original's layout."""
        if not self.steps and nodes.name(self.node) == "aten.permute":
            return Operand.of(nodes.source(self.node)).scaled(factor).permute(nodes.arguments(self.node)["dims"])
        return self._then(self.shape, aten.mul.Tensor, float(factor))

    @property
    def is_scaled(self) -> bool:
        return any(step[0] is aten.mul.Tensor for step in self.steps)

    def example(self, symbols: Symbols) -> tuple[Tensor, bool]:
        """The operand as a meta tensor at the example sizes, and whether making it takes a copy."""

        def concrete(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return tuple(map(symbols.example, arg))
            return arg if isinstance(arg, float) else symbols.example(arg)

        shape, strides = concrete(shape_of(self.node)), concrete(strides_of(self.node))
        offset = symbolic.example_offset(self.node.meta["val"])
        with dispatch.real_tensors():
            reach = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
            storage = torch.empty(reach, dtype=self.dtype, device="meta")
            tensor = storage.as_strided(shape, strides, offset)
            for view, *args in self.steps:
                tensor = view(tensor, *map(concrete, args))
            return tensor, tensor.untyped_storage() is not storage.untyped_storage()


def extent_shape(extent: Extent, m: Size, n: Size) -> Shape:
    return (m if extent.rows else 1, quotient(n, extent.span) if extent.span else 1)


def varies(extent: Extent, along: str) -> bool:
    """Whether an input has one element for each of the product's ROWS, or COLUMNS."""
    return extent.rows if along == ROWS else extent.span == 1 or (extent.span == DEPTH and not extent.rows)


def is_table(extent: Extent) -> bool:
    """Whether a side input varies along both the rows and the columns."""
    return extent.rows and extent.span > 0


def unexpanded(operand: Operand, frame: Frame) -> tuple[Operand, Frame]:
    """Without the axes along which the tensor only repeats."""
    for axis, stride in enumerate(strides_of(operand.node) if not operand.steps else ()):
        if stride == 0 and frame.axes[axis]:
            operand = operand.slice(axis, 0, 1)
            frame = frame.narrow(operand.shape)
    return operand, frame


def flatten(operand: Operand, frame: Frame, m: Size, n: Size, b: Size) -> tuple[Operand, Extent]:
    """Lays a tensor out as the input of the smallest extent that can hold it: 3-D if it differs between samples."""
    operand, frame = unexpanded(operand, frame)
    factors, extent = frame.factors, frame.extent()
    if any(factor.along == REPEAT for factor in factors):
        raise ProgramError(Why.OPERAND_AXIS())
    samples = _with_gaps(frame.along(SAMPLES), 1, b) if frame.along(SAMPLES) else []
    rows = _with_gaps(frame.along(ROWS), 1, m) if extent.rows else []
    columns = _with_gaps(frame.along(COLUMNS), extent.span, n) if extent.span else []
    wanted = samples + rows + columns
    if wanted != factors:
        operand = operand.reshape([factor.size for factor in factors])
        operand = operand.permute([factors.index(factor) for factor in wanted if factor.along != REPEAT])
        operand = _repeat(operand, wanted)
    return operand.reshape((b,) * bool(samples) + extent_shape(extent, m, n)), extent


def unflatten(operand: Operand, frame: Frame, shape: Shape) -> Operand:
    """The inverse of `flatten`: a region's output as the tensor that the graph expects."""
    stored = frame.stored
    if stored != frame.factors:
        operand = operand.reshape([factor.size for factor in stored])
        operand = operand.permute([stored.index(factor) for factor in frame.factors if factor.along != REPEAT])
        operand = _repeat(operand, frame.factors)
    return operand.reshape(shape)


def _repeat(operand: Operand, factors: Sequence[Factor]) -> Operand:
    operand = operand.reshape([1 if factor.along == REPEAT else factor.size for factor in factors])
    return operand.expand([factor.size for factor in factors])


def _with_gaps(factors: Sequence[Factor], step: Size, total: Size) -> list[Factor]:
    """The factors, with repeats wherever they leave out a part of the axis."""
    result = []
    for factor in (*factors, Factor(REPEAT, 1, step)):
        if (gap := quotient(total, factor.reach)) is None:
            raise ProgramError(Why.OPERAND_MISALIGNED())
        result += [Factor(REPEAT, gap, 0), factor]
        total = factor.step
    return [factor for factor in result if factor.size != 1]
