"""One call of the chunked op: its Program, and the nodes that feed it and read it."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch import fx

from fxfuse.debug import verify
from fxfuse.host import provenance
from fxfuse.ir import idioms
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, TILE, ProgramError
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.program import Output, Program
from fxfuse.ir.value import Value
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.target import Gpu, Layout
from fxfuse.passes.heads.head import Head, Way
from fxfuse.passes.heads.lifting import Lifter
from fxfuse.passes.heads.seed import Seed
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory import chunks
from fxfuse.passes.low_memory.schemes import Call
from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.scope import Scope


def add_call(head: Head, call: Call, emitter: Emitter, judge: Judge, seed: Seed | None) -> list[fx.Node]:
    """Returns the call's result for each exit, for `finish`. The call may stand ahead of some of its inputs.

    Raises ProgramError if one Program cannot give all these exits.
    """
    exits, chunking = call
    own = nodes.descendants((out.node for out in exits), stop=[seed.node] if seed else [])
    if any(out.factor in own or out.factor in head.wide for out in exits):
        raise ProgramError("they are multiplied by a matrix that depends on them")
    lifter = Lifter(head, own, emitter, seed)
    results, scope = {out: lifter.result(out) for out in exits}, lifter.scope
    # By tokens, a sweep writes the tile over the logits. A Program that sums it too has to keep both.
    totals = [out for out in exits if out.way is Way.PER_CLASS]
    if chunking.by_class:
        results |= {out: idioms.reduce("sum", results[out], COLUMN) for out in totals}
        totals = []
    outputs = list(dict.fromkeys(results.values()))
    values = _for_some_classes(outputs, scope) if chunking.by_class else outputs
    programs = _programs(values, lifter.products, judge.precision(head.matmul.node))
    operands, sizes, (*before, last) = scope.operands(), (head.matmul.m, *scope.sizes[1:]), programs
    m, n, *rest = map(scope.symbols.example, sizes)
    for program, used in programs.items():
        if gpu := judge.gpu_for(program, scope.device):
            depth = next(scope.symbols.example(operands[x].shape[1]) for x in used if x.extent == LEFT)
            _check_kernels(program, depth, (*chunking.shape(m, n), *rest), gpu)

    products = {out: lifter.operand(out.factor) for out in exits if out.factor is not None}
    node = emitter.call(
        chunks.chunked,
        [emitter.operand(operands[value]) for used in programs.values() for value in used],
        [*map(emitter.size, sizes)],
        last.line,
        [emitter.operand(x.permute((1, 0)) if out.is_transposed else x) for out, x in products.items()],
        [outputs.index(results[out]) for out in (*products, *totals)],
        [int(out.way is Way.SUMMED_PRODUCT) for out in products],
        judge.uses_kernels,
        verify.encoded(judge.options.dump_dir) if judge.options.verify else None,
        *chunking,
        before[0].line if before else None,
    )
    node.meta.update({key: head.matmul.node.meta.get(key) for key in provenance.SOURCE})
    returned = [*(value for value in outputs if value.extent != TILE), *products, *totals]
    items = {each: emitter.call(operator.getitem, node, i) for i, each in enumerate(returned)}
    return [items[out if out in items else results[out]] for out in exits]


def _for_some_classes(outputs: list[Value], scope: Scope) -> list[Value]:
    """The same outputs where the Program's N is a chunk's. Of a row, chunks can give only a sum that nothing reads."""
    values = ir.ancestry(outputs)
    along_rows = {x for x in values if x.extent == ROW and (x.op in REDUCTIONS or x in outputs)}
    if any(x.op != "sum" for x in along_rows) or any(along_rows.intersection(x.args) for x in values):
        raise ProgramError("its backward needs whole rows")
    scope.sizes.append(scope.n)
    return ir.transform(outputs, lambda x: ir.size(len(scope.sizes) - 1) if x is ir.size(1) else x)


def _programs(outputs: list[Value], products: list[Value], precision: str) -> dict[Program, list[Value]]:
    """Those of the call in their order, each with the inputs that the call passes it. Each has one of the products."""
    products, parts, given = [x for x in products if x in ir.ancestry(outputs)], [outputs], []
    if len(products) > 1:
        given = [ir.tensor(-1, TILE, products[1].dtype)]
        parts = [[products[1]], [*given, *ir.transform(outputs, lambda x: given[0] if x is products[1] else x)]]
    programs = {}
    for part in parts:
        values, used = ir.renumber_inputs(part)
        kept = (new for new, old in zip(values, part, strict=True) if old not in given)
        program = Program(tuple(Output(x, padded=x.extent == TILE) for x in kept), precision, frugal=True)
        programs[program] = [value for value in used if value not in given]
    return programs


def _check_kernels(program: Program, depth: int, sizes: Sequence[int], gpu: Gpu) -> None:
    """Raises ProgramError if the kernels cannot run the Program on a chunk of these sizes. Its speed is not asked."""
    m, n = sizes[:2]
    shapes = [{LEFT: (m, depth), RIGHT: (depth, n)}.get(x.extent) or x.extent.shape(m, n) for x in program.inputs]
    layouts = [Layout(shape, (shape[1], 1), x.dtype) for shape, x in zip(shapes, program.inputs, strict=True)]
    estimate(program, layouts, sizes, gpu)
