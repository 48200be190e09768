"""The state of one growing region: its inputs, and the value and frame of each node that it has taken in."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import Extent, ProgramError
from fxfuse.ir.value import Value
from fxfuse.patterns.frame import COLUMNS, REPEAT, ROWS, SAMPLES, Cut, Factor, Frame
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.order import Order
from fxfuse.patterns.sizes import Size, Symbols, quotient
from fxfuse.reasons import Why


class Placed(NamedTuple):
    value: Value
    frame: Frame


class Across(NamedTuple):
    """The part of a reduction that crosses samples. Inductor does it, on the small result that the region leaves."""

    op: Callable[..., Any]
    axes: tuple[int, ...]


@dataclass
class Scope:
    order: Order
    symbols: Symbols
    tied: Container[fx.Node]
    seed: fx.Node  # the first matmul
    sizes: list[Size]  # M, N, B if `batched`, and any other integers that the Program reads
    batched: bool = False
    rotary: bool = False  # whether it follows halves (see rotary.py), and so reads tables
    ends: fx.Node | None = None  # as in a Matmul
    inputs: dict[tuple[Operand, Extent, int], Value] = field(default_factory=dict)
    loaded: set[Value] = field(default_factory=set)  # the inputs that are read besides the operands of the products
    placed: dict[fx.Node, Placed] = field(default_factory=dict)
    later: set[fx.Node] = field(default_factory=set)  # outside nodes that depend on a matmul after the seed
    unfinished: dict[fx.Node, Across] = field(default_factory=dict)  # these are placed with one result for each sample
    cuts: dict[Cut, None] = field(default_factory=dict)  # those that might have let the region do more

    @property
    def m(self) -> Size:
        return self.sizes[0]

    @property
    def n(self) -> Size:
        return self.sizes[1]

    @property
    def b(self) -> Size:
        return self.sizes[2] if self.batched else 1

    def total(self, along: str) -> Size:
        return {SAMPLES: self.b, ROWS: self.m, COLUMNS: self.n}[along]

    @property
    def device(self) -> torch.device:
        device: torch.device = self.seed.meta["val"].device
        return device

    def input(self, operand: Operand, extent: Extent, period: int = 0) -> Value:
        if operand.node.meta["val"].device != self.device:  # a 0-d tensor on the CPU, as Dynamo makes of a Python float
            operand = replace(operand, moves_to=self.device)
        if (key := (operand, extent, period)) not in self.inputs:
            batched = len(operand.shape) == 3 and not self.ends
            self.inputs[key] = ir.tensor(len(self.inputs), extent, operand.dtype, batched, period)
        return self.inputs[key]

    def operands(self) -> dict[Value, Operand]:
        return {value: operand for (operand, *_), value in self.inputs.items()}

    def unrolled(self, values: Iterable[Value]) -> list[Value]:
        """The same values, reading a copy of full width in place of each vector that repeats."""
        operands = self.operands()

        def change(value: Value) -> Value:
            if not value.columns.period or value.extent.rows:
                return value
            *outer, period = operands[value].shape
            repeated = operands[value].reshape((*outer, 1, period)).expand((*outer, quotient(self.n, period), period))
            return self.input(repeated.reshape((*outer, self.n)), value.extent)

        return ir.transform(values, change)

    def suggest_cuts(self, factors: Iterable[Factor]) -> None:
        """Notes a cut at each end of these factors, unless that is an end of the product too."""
        for factor in factors:
            for length in () if self.batched or self.ends or factor.along == REPEAT else (factor.reach, factor.step):
                if length != 1 and (count := quotient(self.total(factor.along), length)) not in (None, 1):
                    self.cuts[Cut(factor.along, count, length)] = None

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return ir.constant(size)
        self.symbols.example(size)
        if size not in self.sizes:
            self.sizes.append(size)
        return ir.size(self.sizes.index(size))

    def checked(self, value: Value, frame: Frame) -> Placed:
        if not frame.fills(value.extent, self.m, self.n, self.b):
            raise ProgramError(Why.DIFFERENT_PLACES())
        if value.batched != self.batched:
            raise ProgramError(Why.SHARED_VALUE())
        if self.ends and not value.extent.rows:
            raise ProgramError(Why.REDUCES_EXPERTS())
        return Placed(value, frame)
