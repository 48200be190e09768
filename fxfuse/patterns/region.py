"""A Region: a Program, and how it connects to the graph."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from fxfuse.ir import algebra
from fxfuse.ir import value as ir
from fxfuse.ir.baseline import Baseline
from fxfuse.ir.extent import DEPTH, TILE
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.program import Output, Program
from fxfuse.ir.value import Value
from fxfuse.patterns import nodes, rotary
from fxfuse.patterns.alignment import (
    aligned,
    spaced_by_inductor,
    spared_passes,
    strides_are_free,
    suits_cublas,
    wants_gaps,
)
from fxfuse.patterns.cats import Cat, find_cats, stops_after
from fxfuse.patterns.frame import Frame
from fxfuse.patterns.growth import Growth
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.outputs import choose_outputs, outside_readers
from fxfuse.patterns.scope import Across
from fxfuse.patterns.sizes import Size, Symbols, shape_of
from fxfuse.reasons import Why


@dataclass(frozen=True)
class Result:
    """A node of the graph that one of the Program's outputs replaces, along with its second half if it has one."""

    node: fx.Node
    output: int
    frame: Frame
    across: Across | None = None


@dataclass(frozen=True)
class Region:
    program: Program
    matmuls: tuple[fx.Node, ...]
    batch: Size  # how many products each of them is; 1 for a plain one, even if the Program cuts it into samples
    members: tuple[fx.Node, ...]
    unused: tuple[fx.Node, ...]  # dead consumers, for whose sake Inductor might compute the product again
    inputs: tuple[Operand, ...]
    sizes: tuple[Size, ...]
    results: tuple[Result, ...]
    stops: dict[fx.Node, str]  # the consumers that were not taken in, and why
    symbols: Symbols
    example_inputs: tuple[Tensor, ...]  # on the meta device
    example_sizes: tuple[int, ...]
    baseline: Baseline
    saves_traffic: bool  # false if Inductor would have done all the region's pointwise work in its next kernel

    @property
    def device(self) -> torch.device:
        device: torch.device = self.matmuls[0].meta["val"].device
        return device

    def other_calls(self) -> Iterator[tuple[tuple[Tensor, ...], tuple[int, ...]]]:
        """Example inputs and sizes of the other calls that a graph with dynamic sizes will serve."""
        for symbols in self.symbols.other_calls(size for operand in self.inputs for size in operand.shape):
            with contextlib.suppress(RuntimeError):  # a view does not fit: the graph's guards rule this size out
                yield tuple(x.example(symbols)[0] for x in self.inputs), tuple(map(symbols.example, self.sizes))


def close(growth: Growth, precision: str, may_pad: bool) -> Region:
    """Settles the outputs of a grown region, and leaves out the members that they do not need."""
    scope, (stored, cats) = growth.scope, _stored(growth)
    taken = [node for cat in cats for node in cat.members]
    members = nodes.ancestors([*stored, *taken], {*growth.members, *taken})
    values = list(dict.fromkeys(scope.placed[node].value for node in stored))
    results = [
        Result(node, values.index(scope.placed[node].value), scope.placed[node].frame, scope.unfinished.get(node))
        for node in stored
    ]
    places = [[result.node for result in results if result.output == i] for i in range(len(values))]
    outputs = [Output(x, may_pad and _wants_padding(growth, x, at)) for x, at in zip(values, places, strict=True)]
    for cat in cats:
        results.append(Result(cat.node, len(outputs), cat.frame))
        outputs += cat.outputs
    values = [output.value for output in outputs]
    values = values if scope.ends else algebra.without_matmul(scope.unrolled(values)) or values

    operands = scope.operands()
    values, used = ir.renumber_inputs(values)  # so that equal layers get equal Programs
    inputs = [_cheapest(growth, operands[value], may_pad and value.extent.span == DEPTH) for value in used]
    outputs = [replace(output, value=value) for output, value in zip(outputs, values, strict=True)]
    program = Program(tuple(outputs), precision, routed=bool(scope.ends))

    left_out = (node for node in growth.members if node not in members and not nodes.is_view(node))
    stops = {node: reason for node, reason in (growth.stops | stops_after(cats)).items() if node not in taken}
    stops |= dict.fromkeys(itertools.islice(left_out, 1), Why.RECOMPUTED())
    matmuls = [term.node for each in growth.matmuls for term in each.terms]
    copied = scope.rotary and rotary.is_copied(scope, growth.members)
    baseline = Baseline(
        aligned=all(suits_cublas(matmul, scope.symbols) for matmul in matmuls),
        spaced=all(spaced_by_inductor(matmul, scope.symbols) for matmul in matmuls),
        absorbed=copied or (not cats and _is_absorbed(growth, stored)),
        demanded=tuple(i for i, value in enumerate(used) if _is_demanded(growth, value, inputs[i])),
        updates=tuple(result.output for result in results if _only_updates(result.node)),
        elementwise=tuple(result.output for result in results if _read_elementwise(result.node)),
        padding=tuple(_spared(growth, operands[value], operand) for value, operand in zip(used, inputs, strict=True)),
    )
    inputs += [Operand.of(scope.ends).reshape((1, *shape_of(scope.ends)))] if scope.ends else []
    return Region(
        program=program,
        matmuls=tuple(matmul for matmul in matmuls if matmul in members),
        batch=growth.matmuls[0].b,
        members=tuple(node for node in (*growth.members, *taken) if node in members),
        unused=tuple(node for node in growth.members if not node.users),
        inputs=tuple(inputs),
        sizes=tuple(scope.sizes),
        results=tuple(results),
        stops=stops,
        symbols=scope.symbols,
        example_inputs=tuple(operand.example(scope.symbols)[0] for operand in inputs),
        example_sizes=tuple(map(scope.symbols.example, scope.sizes)),
        baseline=baseline,
        saves_traffic=not copied and (bool(cats) or _saves_traffic(growth, program, stored)),
    )


def _stored(growth: Growth) -> tuple[list[fx.Node], list[Cat]]:
    """The nodes that get a tensor each, and the cats whose parts share one. A value can be stored in only one place."""
    cats = find_cats(growth)
    parts = [part for cat in cats for part in cat.parts]
    stored = [node for node in choose_outputs(growth, parts) if node not in parts]
    halves = [output.value for cat in cats for output in cat.outputs]
    if len(set(halves).difference(growth.scope.placed[node].value for node in stored)) < len(halves):
        return choose_outputs(growth), []
    return stored, cats


def _cheapest(growth: Growth, operand: Operand, may_pad: bool) -> Operand:
    scope, better = growth.scope, aligned(operand, may_pad, _is_shared(growth, operand), growth.scope.order.stored)
    return better if all(scope.order.undisturbed(x.node, scope.seed) for x in (operand, better)) else operand


def _spared(growth: Growth, operand: Operand, better: Operand) -> int:
    return 0 if _is_shared(growth, operand) else spared_passes(operand, better)


def _is_shared(growth: Growth, operand: Operand) -> bool:
    """Whether anything else reads it. An input of many layers has many readers, so this stops at the first."""
    return any(reader not in growth.computing for reader in nodes.readers(operand.node, among=growth.computing))


def _wants_padding(growth: Growth, value: Value, places: list[fx.Node]) -> bool:
    # A symbolic N is left alone: reshaping the padded tensor would guard on whether N happens to be aligned.
    if value.extent != TILE or not isinstance(n := growth.scope.n, int):
        return False
    wanted = any(wants_gaps(node, n, value.dtype, outside_readers(growth, node)) for node in places)
    return wanted and all(map(strides_are_free, places))


def _is_absorbed(growth: Growth, stored: list[fx.Node]) -> bool:
    """Inductor also has cuBLAS add one product to another, where no view lies between them."""
    if any(nodes.name(user) == "aten.add" for term in growth.matmuls[0].terms[1:] for user in term.node.users):
        return True
    tiles = [node for node in stored if growth.scope.placed[node].value.extent == TILE]
    readers = [reader for node in tiles for reader in outside_readers(growth, node)]
    picks = bool(readers) and all(nodes.name(reader) == "aten.gather" for reader in readers)  # they read little of it
    return bool(tiles) and not picks and all(map(nodes.fuses_producers, readers))


def _is_demanded(growth: Growth, value: Value, operand: Operand) -> bool:
    if value.extent != TILE:
        return operand.is_scaled
    source = nodes.under_views(operand.node)
    looked_up = bool(growth.scope.ends) and nodes.name(source) == "aten.index"  # such as each row's expert's bias
    computed = (nodes.is_pointwise(source) or looked_up) and source not in growth.context.order.claimed
    return computed and not outside_readers(growth, source)


def _only_updates(node: fx.Node) -> bool:
    """Whether a tensor is only copied into another, as a batch norm's running statistics are."""
    return {nodes.name(reader) for reader in nodes.readers(node)} == {"aten.copy_"}


def _read_elementwise(node: fx.Node) -> bool:
    return all(map(nodes.has_pointwise_tag, nodes.readers(node)))


def _saves_traffic(growth: Growth, program: Program, stored: list[fx.Node]) -> bool:
    readers = [reader for node in stored for reader in outside_readers(growth, node)]
    if growth.scope.ends:  # Inductor also computes inside the gather that puts the experts' rows back
        readers = [reader for reader in readers if nodes.name(reader) != "aten.index"]
    if not all(map(nodes.fuses_producers, readers)) or any(v.op in (*REDUCTIONS, "dot_sum") for v in program.values):
        return True
    tiles = (v for v in program.values if v.op == "input" and v.extent == TILE and not v.columns.period)
    tiles_read = sum(tile.batched == program.batched for tile in tiles)
    return sum(value.extent == TILE for value in program.results) < len(program.terms) + tiles_read
