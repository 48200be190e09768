"""The reference interpreter: a Program's meaning, in plain PyTorch on any device."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fxfuse.ir import halves
from fxfuse.ir.extent import ROW, WHOLE, Extent
from fxfuse.ir.ops import FLOAT, POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.ir.value import Value

T = TypeVar("T")


def allocate(program: Program, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    """The tensors that a call returns, uninitialised."""
    layouts = program.layouts(sizes)
    return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]


def run(
    program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], into: list[Tensor] | None = None
) -> list[Tensor]:
    """Computes as the kernels do: in float32, rounding the product and each output. It may write `into` old results."""
    tensors = into or allocate(program, sizes, inputs[0].device)
    for output, result in zip(program.outputs_in(tensors), evaluate(program, inputs, sizes), strict=True):
        if program.live == "rows":
            if not into and output.is_floating_point():  # so that a use of the undefined rows shows
                output.fill_(torch.nan)
            output = output[: len(result)]
        output.copy_(result)
    return tensors


def evaluate(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], exact: bool = False) -> list[Tensor]:
    """The outputs in their compute dtype. `exact` computes in float64 and rounds nothing. Only live rows are given."""
    program, inputs, sizes = program.live_part(inputs, sizes)
    with torch.autocast(inputs[0].device.type, enabled=False):
        known = _Evaluator(program, inputs, sizes, exact).run(program.values, {}, program.results)
    return [known[value] for value in program.results]


def dot(operands: Sequence[Tensor], ends: Tensor | None = None) -> Tensor:
    """`ends` is the last input of a routed Program."""
    if ends is None:
        return functools.reduce(torch.add, map(torch.matmul, operands[::2], operands[1::2]))
    product = operands[0].new_zeros(len(operands[0]), operands[1].shape[-1])
    borders = [0, *ends[0].clamp(0, len(product)).cummax(0).values.tolist()]
    for expert, (first, end) in enumerate(itertools.pairwise(borders)):
        product[first:end] = dot([x[expert] if x.dim() == 3 else x[first:end] for x in operands])
    return product


def dot_sum(left: Tensor, right: Tensor, weights: Tensor, to: Extent) -> Tensor:
    if to == ROW:
        return left @ (right * weights).sum(1, keepdim=True)
    return (left * weights).sum(0, keepdim=True) @ right


class Interpreter(ABC, Generic[T]):
    """Walks a Program, and lines up the operands of each op. A subclass says what the ops do to its `T`s.

    `shape` is M, N and perhaps B for the part of the product that is computed, which may be less than `sizes` says.
    """

    def __init__(self, inputs: Sequence[Tensor], sizes: Sequence[int], shape: Sequence[int]) -> None:
        self.inputs, self.sizes, self.shape = inputs, sizes, shape

    @abstractmethod
    def leaf(self, value: Value, tensor: Tensor) -> T:
        """An input as it was passed, or a number, exactly."""

    @abstractmethod
    def product(self, value: Value, *args: T) -> T:
        """A `dot` or a `dot_sum`."""

    @abstractmethod
    def pointwise(self, value: Value, args: list[T]) -> T:
        """An op of the table or a conversion, on operands of one shape."""

    @abstractmethod
    def reduce(self, value: Value, source: T, dim: int, index: list[T]) -> T:
        """Keeps the dimension."""

    @abstractmethod
    def rounded(self, value: Value, result: T) -> T:
        """What the value's consumers read."""

    @abstractmethod
    def viewed(self, held: T, view: Callable[[Tensor], Tensor]) -> T:
        """The same elements in another arrangement."""

    @abstractmethod
    def joined(self, first: T, second: T, half: int) -> T:
        """As `halves.joined_tensors`."""

    def run(self, values: Sequence[Value], known: dict[Value, T], keep: Collection[Value]) -> dict[Value, T]:
        """Adds the values to `known`. Those not to `keep` are dropped after their last use, to save memory."""
        last_use = {arg: value for value in values for arg in value.args}
        for value in values:
            args = [known[arg] for arg in value.args]
            known[value] = self.rounded(value, self._apply(value, args)) if args else self._leaf(value)
            for arg in set(value.args).difference(keep):
                if last_use[arg] is value:
                    del known[arg]
        return known

    def _leaf(self, value: Value) -> T:
        if value.op == "input":
            tensor, period = self.inputs[value.position], value.columns.period
            return self.leaf(value, tensor.tile(self.sizes[1] // period) if period else tensor)
        number = self.sizes[value.position] if value.op == "size" else value.literal
        assert number is not None
        wide = torch.float64 if value.kind == FLOAT else value.dtype  # a constant may overflow float32, to infinity
        return self.leaf(value, torch.full((1, 1), number, dtype=wide, device=self.inputs[0].device))

    def _apply(self, value: Value, args: list[T]) -> T:
        if value.op in ("dot", "dot_sum"):
            return self.product(value, *args)
        source, to = value.args[0].extent, value.extent
        extents = [source if value.op in REDUCTIONS and not i else to for i in range(len(args))]
        args = [self._spread(*each, value.batched) for each in zip(args, value.args, extents, strict=True)]
        if value.op == "swap":
            return self.viewed(args[0], lambda x: halves.swapped_tensor(x, halves.half_of(value)))
        if value.op == "join":
            return self.joined(args[0], args[1], halves.half_of(value))
        if value.op not in REDUCTIONS:
            return self.pointwise(value, args)
        if source.rows != to.rows or to.span == WHOLE:
            return self.reduce(value, args[0], -2 if source.rows != to.rows else -1, args[1:])
        groups = self.viewed(args[0], lambda x: x.unflatten(-1, (-1, to.span // source.span)))
        index = [self.viewed(each, lambda x: x[..., None]) for each in args[1:]]
        return self.viewed(self.reduce(value, groups, -1, index), lambda x: x[..., 0])

    def _spread(self, held: T, value: Value, to: Extent, batched: bool) -> T:
        if value.extent.span not in (WHOLE, to.span):
            held = self.viewed(held, lambda x: x.repeat_interleave(value.extent.span // to.span, dim=-1))
        samples = self.shape[2:3] if batched else ()
        return self.viewed(held, lambda x: x.expand(*samples, *to.shape(*self.shape[:2])))


class _Evaluator(Interpreter[Tensor]):
    def __init__(self, program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], exact: bool) -> None:
        super().__init__(inputs, sizes, sizes)
        self.results, self.exact = program.results, exact
        self.ends = inputs[-1] if program.routed else None

    def _computed(self, value: Value, tensor: Tensor) -> Tensor:
        return tensor.to(value.dtype if value.kind != FLOAT else torch.float64 if self.exact else torch.float32)

    def leaf(self, value: Value, tensor: Tensor) -> Tensor:
        return self._computed(value, tensor)

    def product(self, value: Value, *args: Tensor) -> Tensor:
        return dot(args, self.ends) if value.op == "dot" else dot_sum(args[0], args[1], args[2], value.extent)

    def pointwise(self, value: Value, args: list[Tensor]) -> Tensor:
        return POINTWISE[value.op].reference(*args) if value.op in POINTWISE else self._computed(value, args[0])

    def reduce(self, value: Value, source: Tensor, dim: int, index: list[Tensor]) -> Tensor:
        return REDUCTIONS[value.op].reference(source, dim, *index)

    def rounded(self, value: Value, result: Tensor) -> Tensor:
        rounds = not self.exact and (value.op == "round" or value in self.results)
        return result.to(value.dtype).to(result.dtype) if rounds else result

    def viewed(self, held: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
        return view(held)

    def joined(self, first: Tensor, second: Tensor, half: int) -> Tensor:
        return halves.joined_tensors(first, second, half)
