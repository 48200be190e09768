"""One call of the chunked op: its Program, and the nodes that feed it and read it."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from fxfuse.debug import verify
from fxfuse.host import provenance
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, TILE, ProgramError
from fxfuse.ir.program import Output, Program
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.target import Layout
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory import chunks
from fxfuse.passes.low_memory.head import Exit, Head, Way
from fxfuse.passes.low_memory.lifting import Input, Lifter
from fxfuse.passes.low_memory.rows import select, spread
from fxfuse.passes.low_memory.seed import Seed
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.sizes import Size, Symbols, shape_of

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True)
class Call:
    head: Head
    program: Program
    inputs: list[Input]
    sizes: list[Size]
    outputs: dict[Exit, int]  # the Program's output that each result of the head is, or is a product of
    seed: Seed | None


def plan_call(head: Head, exits: Sequence[Exit], symbols: Symbols, judge: Judge, seed: Seed | None = None) -> Call:
    """Changes nothing in the graph. Raises ProgramError if one pass over each chunk cannot give all these results."""
    own = nodes.descendants((out.node for out in exits), stop=[seed.node] if seed else [])
    if any(out.factor in own or out.factor in head.wide for out in exits):
        raise ProgramError("they are multiplied by a matrix that depends on them")
    lifter = Lifter(head, own, seed and seed.node)
    results = [lifter.result(out) for out in exits]
    values = list(dict.fromkeys(results))
    outputs = {out: values.index(result) for out, result in zip(exits, results, strict=True)}

    sources = {value: source for source, value in lifter.inputs.items()}
    values, used = ir.renumber_inputs(values)
    program = Program(tuple(Output(x, padded=x.extent == TILE) for x in values), judge.precision(head.matmul.node))

    sizes = [head.matmul.m, head.matmul.n, *lifter.sizes]
    examples = [chunks.tokens_at_once(symbols.example(sizes[0])), *map(symbols.example, sizes[1:])]
    (m, n), k = examples[:2], symbols.example(head.matmul.left.shape[1])
    shapes = [{LEFT: (m, k), RIGHT: (k, n)}.get(value.extent) or value.extent.shape(m, n) for value in used]
    layouts = [Layout(shape, (shape[1], 1), value.dtype) for shape, value in zip(shapes, used, strict=True)]
    if gpu := judge.gpu_for(program, head.matmul.node.meta["val"].device):
        estimate(program, layouts, examples, gpu)  # raises if the kernels cannot run it
    return Call(head, program, [sources[value] for value in used], sizes, outputs, seed)


def emit(call: Call, symbols: Symbols, judge: Judge, made: dict[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
    """Adds the call to the graph, perhaps ahead of some of its inputs. Returns what stands for each old result."""
    graph = call.head.matmul.node.graph
    first = next(node for node in graph.nodes if any(node is out.node for out in call.outputs))
    products = [out for out in call.outputs if out.factor is not None]
    with graph.inserting_before(first):
        writer = _Writer(call, Emitter(graph, symbols, first, made))
        emitter = writer.emitter
        node = emitter.call(
            chunks.chunked,
            [emitter.operand(writer.input(source)) for source in call.inputs],
            [emitter.size(size) for size in call.sizes],
            call.program.line,
            [emitter.operand(writer.factor(out)) for out in products],
            [call.outputs[out] for out in products],
            [int(out.way is Way.SUMMED_PRODUCT) for out in products],
            judge.uses_kernels,
            verify.encoded(judge.options.dump_dir) if judge.options.verify else None,
        )
        node.meta.update({key: call.head.matmul.node.meta.get(key) for key in provenance.SOURCE})
        kept = [i for i, value in enumerate(call.program.results) if value.extent != TILE]
        items = [emitter.call(operator.getitem, node, i) for i in range(len(kept) + len(products))]
    replacements = {}
    for out, output in call.outputs.items():
        with graph.inserting_before(out.node):
            item = items[len(kept) + products.index(out) if out in products else kept.index(output)]
            seed = call.seed.node if call.seed and out.node in call.seed.scaled else None
            replacements[out.node] = _result(Emitter(graph, symbols, out.node, made), out, item, seed)
    return replacements


class _Writer:
    """Makes the op's arguments."""

    def __init__(self, call: Call, emitter: Emitter) -> None:
        self.call, self.emitter = call, emitter
        self.device = call.head.matmul.node.meta["val"].device
        self._unscaled: dict[fx.Node, fx.Node] = {}

    def input(self, source: Input) -> Operand:
        emitter, (m, n) = self.emitter, self.call.sizes[:2]
        if source.operand is not None:
            operand = dataclasses.replace(source.operand, node=self.unscaled(source.operand.node))
        elif source.extent == COLUMN:
            details = {"start": 0, "step": 1, "dtype": torch.int64, "device": self.device, "requires_grad": False}
            classes = emitter.call(prims.iota.default, emitter.size(n), **details)
            operand = Operand.of(emitter.call(prims.convert_element_type.default, classes, torch.float32)).reshape(
                (1, n)
            )
        else:
            cut = source.rows[-1]
            shape = [*map(emitter.size, (cut.outer, cut.count, cut.inner))]
            operand = Operand.of(emitter.call(aten.full.default, shape, True, dtype=torch.bool, device=self.device))
        return spread(emitter, operand, source.rows).reshape((m, 1)) if source.extent == ROW else operand

    def factor(self, out: Exit) -> Operand:
        assert out.factor is not None
        return Operand.of(self.unscaled(out.factor)).permute((1, 0) if _is_transposed(out) else (0, 1))

    def unscaled(self, node: fx.Node) -> fx.Node:
        """The node as it would be for a seed of 1."""
        seed = self.call.seed
        if seed is None or (node is not seed.node and node not in seed.scaled):
            return node
        if node not in self._unscaled:
            if node is seed.node:
                details = {"dtype": nodes.dtype_of(node), "device": node.meta["val"].device}
                self._unscaled[node] = self.emitter.call(aten.full.default, [*shape_of(node)], 1, **details)
            else:
                assert callable(node.target)
                self._unscaled[node] = self.emitter.call(
                    node.target, *fx.map_arg(node.args, self.unscaled), **node.kwargs
                )
        return self._unscaled[node]


def _is_transposed(out: Exit) -> bool:
    """Whether the graph has factor @ wide, where the op computes wide.T @ factor.T."""
    return out.factor is out.node.args[0]


def _result(emitter: Emitter, out: Exit, node: fx.Node, seed: fx.Node | None) -> fx.Node:
    if out.way in (Way.PER_TOKEN, Way.TOTAL):
        node = emitter.operand(select(node, out.rows))
    if out.way is Way.TOTAL:
        node = emitter.call(aten.sum.default if nodes.name(out.node) == "aten.sum" else aten.mean.default, node)
    if seed is not None:
        node = emitter.call(prims.convert_element_type.default, node, torch.float32)
        # Where every label is ignored the seed is 1/0, and eager's gradients are zero.
        scaled = emitter.call(aten.mul.Tensor, node, emitter.operand(Operand.of(seed).reshape(())))
        node = emitter.call(aten.where.self, emitter.call(aten.eq.Scalar, node, 0), node, scaled)
    node = emitter.call(prims.convert_element_type.default, node, nodes.dtype_of(out.node))
    if _is_transposed(out):
        node = emitter.operand(Operand.of(node).permute((1, 0)))
        node = emitter.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    return emitter.operand(Operand.of(node).reshape(shape_of(out.node)))
