"""Emits the calls of a head's Programs, and keeps the account by which they are judged."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxfuse.debug import verify
from fxfuse.ir import value as ir
from fxfuse.ir.extent import Extent
from fxfuse.ir.program import Output, Program, parse
from fxfuse.ir.value import Value
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.cost.rates import rates_of, speeds_of
from fxfuse.kernels.cost.rival import copy_us, cublas_us
from fxfuse.kernels.target import Gpu, Layout
from fxfuse.passes.heads.report import describe_call
from fxfuse.passes.judge import Judge
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.scope import Scope
from fxfuse.patterns.sizes import Size
from fxfuse.report.entry import RegionReport, gpu_for

_STANDS_FOR = "fxfuse_stands_for"  # in a call's metadata: what its report says, if it replaces a matmul of the graph
_GLUE_US, _GLUE_PASSES = 100.0, 8  # the small kernels between the matmuls, and their passes over the left operand


class _Call(NamedTuple):
    program: Program
    layouts: tuple[Layout, ...]
    sizes: tuple[int, ...]
    replaces: bool  # a matmul of the graph
    idle: bool  # unless a guess was bad


class Calls:
    def __init__(self, scope: Scope, judge: Judge) -> None:
        self.scope, self.judge = scope, judge
        self._made: list[_Call] = []

    def read(self, node: fx.Node, extent: Extent) -> Value:
        return self.scope.input(Operand.of(node), extent)

    def operand(self, value: Value) -> Operand:
        return self.scope.operands()[value]

    def arguments(
        self,
        emitter: Emitter,
        outputs: Sequence[Output],
        shape: tuple[Size, Size],
        live: tuple[str, fx.Node] | None,
        replaces: bool = False,
        idle: bool = False,
    ) -> tuple[list[fx.Node], list[Any], str]:
        """The inputs, the sizes and the Program of a call. `live` has what the count is of, and the count."""
        values, used = ir.renumber_inputs([output.value for output in outputs])
        renumbered = tuple(Output(value, output.padded) for value, output in zip(values, outputs, strict=True))
        program, symbols = Program(renumbered, live=live and live[0]), self.scope.symbols
        operands = [*map(self.operand, used), *([Operand.of(live[1])] if live else [])]
        sizes = (*shape, *self.scope.sizes[2:])
        layouts = tuple(Layout.of_example(operand.example(symbols)[0]) for operand in operands)
        self._made.append(_Call(program, layouts, tuple(map(symbols.example, sizes)), replaces, idle))
        return [*map(emitter.operand, operands)], [*map(emitter.size, sizes)], program.line

    def run(
        self,
        emitter: Emitter,
        outputs: Sequence[Output],
        shape: tuple[Size, Size],
        live: tuple[str, fx.Node] | None = None,
        report: str | None = None,
    ) -> dict[Value, fx.Node]:
        """Emits a call. With a `report`, it stands for the matmul that is the emitter's origin."""
        outputs, options = [*{output.value: output for output in outputs}.values()], self.judge.options
        arguments = self.arguments(emitter, outputs, shape, live, replaces=report is not None)
        if options.verify:
            checks = verify.arguments(self.judge.operator, "a training head", options.dump_dir)
            node = emitter.call(verify.verified, *arguments, *checks)
        else:
            node = emitter.call(self.judge.operator, *arguments)
        if report:
            node.meta[_STANDS_FOR] = (report, self._made[-1].layouts, self._made[-1].sizes)
        return {output.value: emitter.call(operator.getitem, node, i) for i, output in enumerate(outputs)}

    def pay(self, gpu: Gpu, left: Layout, tile: Layout) -> bool:
        """Against cuBLAS and one pass over the tile, if every token counts. Raises ProgramError if one cannot run."""
        rates = rates_of(gpu)
        ours, theirs = _GLUE_US + copy_us(left, _GLUE_PASSES, rates), copy_us(tile, 2, rates)
        for program, layouts, sizes, replaces, idle in self._made:
            if program.products:
                ours += estimate(program, layouts, sizes, gpu).ours_us * (not idle)
            if replaces:
                left, right = (layouts[operand.position] for operand in program.terms[0])
                theirs += cublas_us(left, right, program.precision, gpu, aligned=True)
        return speeds_of(gpu).measured and ours < theirs

    def start_building(self) -> None:
        for call in self._made:
            self.judge.start_building(call.program, call.layouts, call.sizes, self.scope.device)


def describe_calls(graph: fx.Graph, kind: str, gpu: Gpu | None) -> Iterator[RegionReport]:
    calls = [node for node in graph.nodes if _STANDS_FOR in node.meta]
    for node in calls:
        (reason, layouts, sizes), named = node.meta[_STANDS_FOR], nodes.arguments(node)
        entry = describe_call(node, kind, parse(named["program"]), named["inputs"], reason)
        card, tile = gpu or gpu_for(node.meta["val"][0].device), max(layouts, key=lambda layout: layout.bytes)
        pass_us = copy_us(tile, 2, rates_of(card)) / len(calls) * (kind == "backward")
        yield dataclasses.replace(entry, layouts=layouts, sizes=sizes, gpu=card, pass_us=pass_us)
