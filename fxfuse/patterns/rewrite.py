"""Replaces regions by calls of the fused op."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxfuse.host import provenance
from fxfuse.ir.extent import ProgramError
from fxfuse.patterns import nodes
from fxfuse.patterns.alignment import SPACED
from fxfuse.patterns.growth import Context
from fxfuse.patterns.operand import Operand, is_table, unflatten
from fxfuse.patterns.region import Region, Result
from fxfuse.patterns.returned import keep_apart
from fxfuse.patterns.sizes import Size, Symbols, normal, shape_of, size_of, strides_of

aten = torch.ops.aten
_ARITHMETIC = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def rewrite(
    graph: fx.Graph, context: Context, regions: Sequence[Region], call: Callable[[Region], Sequence[Any]]
) -> None:
    """All or nothing: if this raises, the graph computes what it did before.

    `call` gives a region's operator, then any arguments that follow the Program.
    """
    if not regions:
        return
    rearrange(context.order.nodes)
    replacements: dict[fx.Node, fx.Node] = {}
    position = context.order.position.__getitem__
    firsts = {min(region.members, key=position): region for region in regions}
    copies: dict[int, dict[Operand, fx.Node]] = defaultdict(dict)  # a mutation may leave the earlier ones stale
    with all_or_nothing(graph) as made:
        for first in sorted(firsts, key=position):
            region = firsts[first]
            with graph.inserting_before(first):
                emitter = Emitter(graph, context.symbols, region.matmuls[0], made)
                inputs = emitter.inputs(region, copies[context.order.epoch[first]])
                replacements |= emitter.region(region, inputs, *call(region))
    for spaced in (node for node in made if node.target is SPACED):
        # The backward gets the same rows. To save them without their gaps, Inductor would write them twice.
        graph.output_node().replace_input_with(nodes.source(spaced), spaced)
    replace(graph, replacements)
    erase_unused(graph, [node for region in regions for node in region.unused])
    for result in replacements.values():
        keep_apart(result)


@contextlib.contextmanager
def all_or_nothing(graph: fx.Graph) -> Iterator[dict[fx.Node, fx.Node]]:
    """Gives the `made` of some Emitters. If the block raises, their nodes are erased: no old node may use one yet."""
    made: dict[fx.Node, fx.Node] = {}
    try:
        yield made
    except BaseException:
        for node in reversed(made):
            graph.erase_node(node)
        raise


def replace(graph: fx.Graph, replacements: dict[fx.Node, fx.Node]) -> None:
    """Puts each new node in place of an old one, and erases what only the old ones needed."""
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    erase_unused(graph, list(replacements))


def rearrange(order: Sequence[fx.Node]) -> None:
    """Puts all of a graph's nodes in this order."""
    for previous, node in itertools.pairwise(order):
        if previous.next is not node:
            previous.append(node)


def detach_sizes(graph: fx.Graph, late: Container[fx.Node] = ()) -> None:
    """Computes sizes from the graph's inputs. Read from a tensor, a size would pass for a use of its elements.

    `late` is as for `Symbols`.
    """
    symbols = Symbols(graph, late)
    for node in list(graph.nodes):
        if nodes.name(node) not in ("aten.sym_size", "aten.sym_numel"):
            continue
        if nodes.source(node).op != "placeholder" or nodes.source(node) in late:
            with graph.inserting_before(node), contextlib.suppress(ProgramError):
                node.replace_all_uses_with(Emitter(graph, symbols, nodes.source(node), {}).size_node(size_of(node)))
                graph.erase_node(node)


def erase_unused(graph: fx.Graph, stack: list[fx.Node]) -> None:
    """Only what the regions made useless: whether any other node may go is for Inductor to say."""
    erased = set()
    while stack:
        node = stack.pop()
        pure = node.op == "call_function" and not nodes.mutates(node) and not nodes.has_effect(node)
        if pure and not node.users and node not in erased:
            stack.extend(node.all_input_nodes)
            graph.erase_node(node)
            erased.add(node)


class Emitter:
    """Adds nodes at the graph's insertion point, with the metadata that Inductor needs, and notes them in `made`."""

    def __init__(self, graph: fx.Graph, symbols: Symbols, origin: fx.Node, made: dict[fx.Node, fx.Node]) -> None:
        self.graph, self.symbols, self.origin, self.made = graph, symbols, origin, made
        self.sizes: dict[Size, fx.Node] = {}

    def inputs(self, region: Region, copies: dict[Operand, fx.Node]) -> list[fx.Node]:
        """A table that has to be copied is added to `copies`, where all later regions find it."""
        tables = (region.inputs[x.position] for x in region.program.values if x.op == "input" and is_table(x.extent))
        for table in tables:
            if table not in copies and table.example(self.symbols)[1]:
                copies[table] = self.copy(table)
        return [copies.get(operand) or self.operand(operand) for operand in region.inputs]

    def copy(self, operand: Operand) -> fx.Node:
        """Spells out the copy that the operand's last reshape needs. Inductor would make it anew for each reader."""
        steps = operand.steps[:-1] if operand.steps[-1][0] is aten.reshape.default else operand.steps
        node = self.operand(dataclasses.replace(operand, steps=steps))
        node = self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self.operand(Operand.of(node).reshape(operand.shape))

    def region(
        self, region: Region, inputs: list[fx.Node], op: Callable[..., Any], *extra: Any
    ) -> dict[fx.Node, fx.Node]:
        call = self.call(op, inputs, [self.size(size) for size in region.sizes], region.program.line, *extra)
        outputs: dict[int, fx.Node] = {}
        replacements = {}
        for result in region.results:
            shared = result.output in outputs
            if not shared:
                outputs[result.output] = self.call(operator.getitem, call, region.program.places[result.output])
            output, shape = Operand.of(outputs[result.output]), shape_of(result.node)
            if result.across:
                parts = self.operand(unflatten(output, result.frame, result.frame.shape))
                node = self.operand(
                    Operand.of(self.call(result.across.op, parts, [*result.across.axes])).reshape(shape)
                )
            else:
                node = self.operand(unflatten(output, result.frame, shape))
            if nodes.dtype_of(node) != nodes.dtype_of(result.node):
                node = self.call(torch.ops.prims.convert_element_type.default, node, nodes.dtype_of(result.node))
            padded = region.program.outputs[result.output].padded
            replacements[result.node] = self.laid_out(node, result, copy=shared, any_strides=padded)
        return replacements

    def laid_out(self, node: fx.Node, result: Result, copy: bool, any_strides: bool) -> fx.Node:
        """Gives a result its old strides, and memory of its own where the graph computed one value twice."""
        order = self._memory_order(result.node)
        if not copy and (any_strides or order is None or order == self._memory_order(node)):
            return node
        order = order or list(range(len(shape_of(node))))
        node = self.operand(Operand.of(node).permute(order))
        node = self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self.operand(Operand.of(node).permute([order.index(axis) for axis in range(len(order))]))

    def _memory_order(self, node: fx.Node) -> list[int] | None:
        """The axes from the outermost in memory to the innermost, if the tensor has no gaps and no repeats."""
        shape, strides = ([*map(self.symbols.example, sizes)] for sizes in (shape_of(node), strides_of(node)))
        order = sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, shape[axis] != 1 and -strides[axis]))
        sizes = [shape[axis] for axis in order]
        dense = all(sizes[i] == 1 or strides[axis] == math.prod(sizes[i + 1 :]) for i, axis in enumerate(order))
        return order if dense else None

    def operand(self, operand: Operand) -> fx.Node:
        node = operand.node
        if operand.moves_to is not None:
            # As an operand of a pointwise op it travels in a kernel's arguments. A copy would stall the host.
            one = self.call(aten.full.default, [], 1, dtype=operand.dtype, device=operand.moves_to)
            node = self.call(aten.mul.Tensor, one, node)
            return self.call(aten.reshape.default, node, [1, 1])
        for view, *args in operand.steps:
            sized = ([self.size(size) for size in arg] if isinstance(arg, tuple) else self.size(arg) for arg in args)
            node = self.spaced(node, *args) if view is SPACED else self.call(view, node, *sized)
        return node

    def spaced(self, matrix: fx.Node, pitch: int) -> fx.Node:
        """One for all regions, and ahead of the matrix's other users, which would settle its layout."""
        if shared := next((user for user in matrix.users if user.target is SPACED), None):
            return shared
        with self.graph.inserting_after(matrix):
            return self.call(SPACED, matrix, pitch)

    def size(self, size: Size) -> Any:
        if isinstance(size, int | float):
            return size
        if size.is_Integer:
            return int(size)
        if size not in self.sizes:
            self.sizes[size] = self._compute_size(size)
        return self.sizes[size]

    def size_node(self, size: Size) -> fx.Node:
        node: fx.Node = self.call(operator.add, size, 0) if isinstance(size, int) else self.size(size)
        return node

    def _compute_size(self, size: Size) -> Any:
        if source := self.symbols.sources.get(normal(size)):
            node, axis = source
            return node if axis is None else self.call(aten.sym_size.int, node, axis)
        if isinstance(size, sympy.Pow) and size.exp.is_Integer and size.exp > 0:
            combine, terms = operator.mul, [size.base] * int(size.exp)
        elif type(size).__name__ in _ARITHMETIC:
            combine, terms = _ARITHMETIC[type(size).__name__], size.args  # type: ignore[assignment]
        else:
            raise ProgramError(f"the size {size} cannot be computed from the graph's inputs")
        return functools.reduce(lambda a, b: self.call(combine, a, b), map(self.size, terms))

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        node = nodes.emit(self.origin, provenance.PROVENANCE, target, *args, **kwargs)
        self.made[node] = self.origin
        return node
