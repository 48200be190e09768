"""The state of one growing region: its inputs, and the value and frame of each node that it has taken in."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import Extent, ProgramError
from fxfuse.ir.value import Value
from fxfuse.patterns.frame import Frame
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.order import Order
from fxfuse.patterns.sizes import Size, Symbols


class Placed(NamedTuple):
    value: Value
    frame: Frame


@dataclass
class Scope:
    order: Order
    symbols: Symbols
    tied: Container[fx.Node]
    seed: fx.Node  # the first matmul
    sizes: list[Size]  # M, N, and any other integers that the Program reads
    inputs: dict[tuple[Operand, Extent], Value] = field(default_factory=dict)
    loaded: set[Value] = field(default_factory=set)  # the inputs that are read besides the operands of the products
    placed: dict[fx.Node, Placed] = field(default_factory=dict)
    later: set[fx.Node] = field(default_factory=set)  # outside nodes that depend on a matmul after the seed

    @property
    def m(self) -> Size:
        return self.sizes[0]

    @property
    def n(self) -> Size:
        return self.sizes[1]

    @property
    def device(self) -> torch.device:
        device: torch.device = self.seed.meta["val"].device
        return device

    def input(self, operand: Operand, extent: Extent) -> Value:
        if (operand, extent) not in self.inputs:
            self.inputs[operand, extent] = ir.tensor(len(self.inputs), extent, operand.dtype)
        return self.inputs[operand, extent]

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return ir.constant(size)
        self.symbols.example(size)
        if size not in self.sizes:
            self.sizes.append(size)
        return ir.size(self.sizes.index(size))

    def checked(self, value: Value, frame: Frame) -> Placed:
        if not frame.fills(value.extent, self.m, self.n):
            raise ProgramError("it combines elements from different places of the product")
        return Placed(value, frame)
