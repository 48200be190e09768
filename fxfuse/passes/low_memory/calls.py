"""One call of the chunked op: its Program, and the nodes that feed it and read it."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import fx

from fxfuse.debug import verify
from fxfuse.host import provenance
from fxfuse.ir import value as ir
from fxfuse.ir.extent import LEFT, RIGHT, TILE, ProgramError
from fxfuse.ir.program import Output, Program
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.target import Layout
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory import chunks
from fxfuse.passes.low_memory.head import Exit, Head, Way
from fxfuse.passes.low_memory.lifting import Lifter
from fxfuse.passes.low_memory.rows import select
from fxfuse.passes.low_memory.seed import Seed
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.scope import Scope
from fxfuse.patterns.sizes import Size, shape_of

aten, prims = torch.ops.aten, torch.ops.prims


def add_call(head: Head, exits: Sequence[Exit], emitter: Emitter, judge: Judge, seed: Seed | None) -> list[fx.Node]:
    """Returns the call's result for each exit, for `finish`. The call may stand ahead of some of its inputs.

    Raises ProgramError if one Program cannot give all these exits.
    """
    own = nodes.descendants((out.node for out in exits), stop=[seed.node] if seed else [])
    if any(out.factor in own or out.factor in head.wide for out in exits):
        raise ProgramError("they are multiplied by a matrix that depends on them")
    lifter = Lifter(head, own, emitter, seed)
    results = {out: lifter.result(out) for out in exits}
    outputs, scope = list(dict.fromkeys(results.values())), lifter.scope
    values, used = ir.renumber_inputs(outputs)
    program = Program(tuple(Output(x, padded=x.extent == TILE) for x in values), judge.precision(head.matmul.node))
    _check_kernels(program, used, scope, head.matmul.left.shape[1], judge)

    products = {out: lifter.operand(out.factor) for out in exits if out.factor is not None}
    call = emitter.call(
        chunks.chunked,
        [emitter.operand(scope.operands()[value]) for value in used],
        [emitter.size(size) for size in (head.matmul.m, *scope.sizes[1:])],
        program.line,
        [emitter.operand(x.permute((1, 0)) if _is_transposed(out) else x) for out, x in products.items()],
        [outputs.index(results[out]) for out in products],
        [int(out.way is Way.SUMMED_PRODUCT) for out in products],
        judge.uses_kernels,
        verify.encoded(judge.options.dump_dir) if judge.options.verify else None,
    )
    call.meta.update({key: head.matmul.node.meta.get(key) for key in provenance.SOURCE})
    returned = [*(value for value in outputs if value.extent != TILE), *products]
    items = {each: emitter.call(operator.getitem, call, i) for i, each in enumerate(returned)}
    return [items[out if out in products else results[out]] for out in exits]


def _check_kernels(program: Program, inputs: Sequence[ir.Value], scope: Scope, depth: Size, judge: Judge) -> None:
    """Raises ProgramError if the kernels cannot run the Program on a chunk. Its speed is not asked."""
    if gpu := judge.gpu_for(program, scope.device):
        m, n, *_ = sizes = [*map(scope.symbols.example, scope.sizes)]
        k = scope.symbols.example(depth)
        shapes = [{LEFT: (m, k), RIGHT: (k, n)}.get(value.extent) or value.extent.shape(m, n) for value in inputs]
        layouts = [Layout(shape, (shape[1], 1), value.dtype) for shape, value in zip(shapes, inputs, strict=True)]
        estimate(program, layouts, sizes, gpu)


def _is_transposed(out: Exit) -> bool:
    """Whether the graph has factor @ wide, where the op computes wide.T @ factor.T."""
    return out.factor is out.node.args[0]


def finish(out: Exit, node: fx.Node, emitter: Emitter, seed: Seed | None) -> fx.Node:
    """Turns the call's result for an exit into the tensor that the graph expects."""
    if out.way in (Way.PER_TOKEN, Way.TOTAL):
        node = emitter.operand(select(node, out.rows))
    if out.way is Way.TOTAL:
        node = emitter.call(aten.sum.default if nodes.name(out.node) == "aten.sum" else aten.mean.default, node)
    if seed and out.node in seed.scaled:
        node = emitter.call(prims.convert_element_type.default, node, torch.float32)
        # Where every label is ignored the seed is 1/0, and eager's gradients are zero.
        scaled = emitter.call(aten.mul.Tensor, node, emitter.operand(Operand.of(seed.node).reshape(())))
        node = emitter.call(aten.where.self, emitter.call(aten.eq.Scalar, node, 0), node, scaled)
    node = emitter.call(prims.convert_element_type.default, node, nodes.dtype_of(out.node))
    if _is_transposed(out):
        node = emitter.operand(Operand.of(node).permute((1, 0)))
        node = emitter.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    return emitter.operand(Operand.of(node).reshape(shape_of(out.node)))
