"""What the writers of one Program's kernels share: its stages, its sizes, and where each stored value lives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fxfuse.ir.dtypes import PRECISIONS
from fxfuse.ir.extent import WHOLE
from fxfuse.ir.ops import FLOAT, STATES
from fxfuse.ir.program import Program
from fxfuse.ir.value import Value
from fxfuse.kernels.codegen.source import Source, expression, rounding
from fxfuse.kernels.plan import Address, Struct, View, Workspace, divisor
from fxfuse.kernels.schedule.lowering import layout_of
from fxfuse.kernels.schedule.stages import Accumulator, Stages
from fxfuse.kernels.target import Gpu, samples_of

_LETTER_BYTES = 16


@dataclass
class Ledger:
    program: Program
    stages: Stages
    inputs: Sequence[View]
    outputs: Sequence[View]
    sizes: Sequence[int]
    gpu: Gpu
    workspace: Workspace
    partials: dict[Accumulator, tuple[Address, int, int]] = field(default_factory=dict)  # with slots and length
    mailboxes: tuple[Address, int] | None = None  # with the count of their letters
    _spills: dict[Value, View] = field(default_factory=dict)

    @property
    def precise(self) -> bool:
        """Whether math must be good to float32's last bits: it need not, after a product that has only 11."""
        products, precision = self.program.products, PRECISIONS[self.program.precision]
        if not products or self.program.precision == "promoted":
            return True
        return products[0].args[0].dtype == torch.float32 and precision.precise

    @property
    def samples(self) -> int:
        return samples_of(self.program, (view.layout for view in self.inputs))

    def name(self, value: Value) -> str:
        return self.program.names[value]

    def view(self, value: Value) -> View:
        """Where a value is stored. Workspace is reserved for it on first use."""
        if value.op == "input":
            view = self.inputs[value.position]
            return View(view.address, layout_of(value, view.layout))
        return self.destination(value)

    def destination(self, value: Value) -> View:
        """As `view`, but for a write: an input may also be an output."""
        value = self.stages.in_place.get(value, value)
        if value in self.program.results:
            return self.outputs[self.program.results.index(value)]
        if value not in self._spills:
            dtype = value.dtype if self.is_rounded(value) or value.kind != FLOAT else torch.float32
            shape = value.extent.shape(*self.sizes[:2])
            if value.extent.span == WHOLE:
                self._spills[value] = self.workspace.vector(shape[0], dtype, self.samples)
            else:
                self._spills[value] = self.workspace.tensor(shape, dtype, self.samples)
        return self._spills[value]

    def is_rounded(self, value: Value) -> bool:
        """Outputs and the epilogue's stores are kept in their own dtype. What sweeps pass on is kept in float32."""
        epilogue = self.stages.epilogue
        return value in self.program.results or (epilogue is not None and value in epilogue.stores)

    def computed(self, source: Source, value: Value, args: Sequence[str]) -> str:
        """The expression of a pointwise value, a constant or a size."""
        if value.op == "size":
            return source.integer(f"size{value.position}", self.sizes[value.position], wide=True)
        text = expression(value, args)
        rounds = value.op == "round" and not self.is_rounded(value)
        return rounding(value, text) if rounds else self.as_read(value, text)

    def as_read(self, value: Value, text: str) -> str:
        """A value as its consumers see it, which is the same whether they find it in a register or in memory."""
        return rounding(value, text) if self.is_rounded(value) and value in self.program.consumed else text

    def reserve_partials(self, accumulator: Accumulator, slots: int) -> None:
        if accumulator in self.partials:  # a redo writes where the first try did
            return
        rows, columns = accumulator.to.shape(*self.sizes[:2])
        address = self.workspace.reserve(self.samples * slots * rows * columns * STATES[accumulator.state].bytes)
        self.partials[accumulator] = (address, slots, rows * columns)

    def mailbox(self, number: int, count: int, letters: int) -> Address:
        """Where the letters of one of `count` relayed reductions go; see `rows.cuh`."""
        self.mailboxes = self.mailboxes or (self.workspace.reserve(count * letters * _LETTER_BYTES), count * letters)
        first = self.mailboxes[0]
        return Address(first.buffer, first.offset + number * letters * _LETTER_BYTES)

    def partials_parameter(self, source: Source, accumulator: Accumulator) -> str:
        name = f"partials{list(self.partials).index(accumulator)}"
        address, slots, length = self.partials[accumulator]
        argument = Struct("Q4I", (address, *divisor(slots), length))
        stride = slots * length if self.samples > 1 else 0
        return source.of_sample(name, f"Partials<{accumulator.state}>", argument, stride)
