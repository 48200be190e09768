"""Replaces each large bfloat16 head of a joint graph by calls that share one tile of exponentials."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import fx

from fxfuse.host import partitioner
from fxfuse.ir import idioms
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, RIGHT, ROW, SCALAR, TILE, ProgramError
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.program import Output
from fxfuse.ir.value import Value
from fxfuse.kernels.target import Layout
from fxfuse.passes.exponentials.calls import Calls
from fxfuse.passes.exponentials.ignored import Order, identity, live_tokens
from fxfuse.passes.exponentials.mend import mend
from fxfuse.passes.exponentials.products import Factored, multiply
from fxfuse.passes.exponentials.terms import ONE, Gradient, Parts
from fxfuse.passes.heads.exits import finish, splice
from fxfuse.passes.heads.head import Exit, Head, Way, find, heads_in
from fxfuse.passes.heads.lifting import Lifter
from fxfuse.passes.job import Job
from fxfuse.passes.judge import Judge
from fxfuse.patterns import nodes
from fxfuse.patterns.matmul import recognise
from fxfuse.patterns.rewrite import Emitter, all_or_nothing, detach_sizes
from fxfuse.patterns.sizes import Symbols

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default

_SAMPLE = 256  # the classes whose maximum is the guess
_ALIGNED = 8  # elements in 16 bytes
_MIN_LOGITS = 1 << 25  # a pass over fewer is shorter than the launches that are added
# The shift is the guess plus _AHEAD, and will do if the true maximum is within _REACH of it. A row's largest element is
# then within e⁴⁰ of 1, which leaves twenty decades of bfloat16's range for the others, and for the other operand.
_AHEAD, _REACH = 35.0, 40.0
_LEAST_SCALE = 2.0**-40  # of the gradient at the label, which is stored as a multiple of the scale


def run(joint: fx.Graph, job: Job) -> int:
    if not (gradients := partitioner.tangents(joint)):
        return 0
    symbols, changed = Symbols(joint, late=gradients), 0
    for node in heads_in(joint, symbols):
        with contextlib.suppress(ProgramError):
            if _is_candidate(node, symbols, job.judge):
                detach_sizes(joint, late=gradients)
                _rewrite(find(recognise(node)), symbols, job.judge, changed)
                changed += 1
    return changed


def _is_candidate(node: fx.Node, symbols: Symbols, judge: Judge) -> bool:
    """Under checkpointing the user wants nothing of this size saved."""
    judge.precision(node)
    large = symbols.bytes(node) >= 2 * _MIN_LOGITS or judge.options.force
    return large and nodes.dtype_of(node) == torch.bfloat16 and not partitioner.is_checkpointed(node)


def _rewrite(head: Head, symbols: Symbols, judge: Judge, number: int) -> None:
    """`number` counts the graph's heads before it. If this raises ProgramError, the graph is as it was."""
    matmul, graph = head.matmul, head.matmul.node.graph
    backward = nodes.backward_of(graph)
    early, late = ([out for out in head.exits if (out.node in backward) == side] for side in (False, True))
    sides = all((out.way in (Way.PER_TOKEN, Way.TOTAL)) == (out in early) for out in head.exits)
    if head.refusal or not (sides and early and late and isinstance(matmul.n, int) and matmul.n > _SAMPLE):
        raise ProgramError(head.refusal or "its forward is not rows' results, or its backward not products")
    if matmul.n % _ALIGNED and not judge.may_pad:
        raise ProgramError("its tile needs gaps between its rows")
    with all_or_nothing(graph) as made, graph.inserting_before(graph.output_node()):
        emitter = Emitter(graph, symbols, matmul.node, made)
        rewriter = _Rewriter(head, early, late, emitter, judge)
        replacements = rewriter.replacements(number)
        calls, tile = rewriter.calls, Layout.of_example(matmul.left.example(symbols)[0])
        if gpu := judge.gpu or judge.gpu_for(None, calls.scope.device):
            logits = Layout((tile.shape[0], matmul.n), (matmul.n, 1), torch.bfloat16)
            if not (calls.pay(gpu, tile, logits) or judge.options.force):
                raise ProgramError("it does not pay")
    calls.start_building()
    splice(graph, replacements, made, backward)


def _may_change(inputs: list[fx.Node]) -> bool:
    """Whether the graph overwrites one, or a tensor from which the partitioner could compute one again."""
    cheap = {x for x in inputs[0].graph.nodes if x.op == "placeholder" or nodes.is_pointwise(x) or nodes.is_part(x)}
    return any(map(nodes.is_overwritten, nodes.ancestors(inputs, cheap)))


class _Stored(NamedTuple):
    """What the forward leaves for the backward."""

    tile: fx.Node
    shift: fx.Node
    rows: dict[Value, fx.Node]


class _Rewriter:
    def __init__(self, head: Head, early: list[Exit], late: list[Exit], emitter: Emitter, judge: Judge) -> None:
        self.head, self.early, self.late, self.emitter, self.judge = head, early, late, emitter, judge
        self.shape = (head.matmul.m, head.matmul.n)
        self.after = Emitter(emitter.graph, emitter.symbols, late[0].node, emitter.made)  # for the backward's nodes
        self.order = Order.of(live_tokens(head, early, late, emitter), head.matmul.m, emitter)
        self.first = Lifter(head, nodes.descendants(out.node for out in early), emitter)
        self.second = Lifter(head, nodes.descendants(out.node for out in late), self.after, scope=self.first.scope)
        self.calls = Calls(self.first.scope, judge)
        self._alike: dict[object, Value] = {}
        self._in_order = functools.cache(self._reordered)

    def replacements(self, number: int) -> dict[fx.Node, fx.Node]:
        results = self._ordered(*map(self.first.result, self.early))
        gradients = {idioms.uncast(self.second.result(out)) for out in self.late}
        if _may_change([operand.node for operand in self.calls.scope.operands().values()]):
            raise ProgramError("the graph overwrites a tensor that its backward would read again")
        tops = [x for x in ir.ancestry(results) if x.op == "max" and x.extent == ROW]
        labels = {*self._ordered(*self.second.hits.values())}
        if not len(gradients) == len(tops) == len(labels) == 1:
            raise ProgramError("it has more than one softmax, gradient or label")
        (top,), (label,), (gradient, product) = tops, labels, self._ordered(*gradients, *self.first.products)
        if label.op != "input" or label.extent != ROW:
            raise ProgramError("its tokens do not each have a label of their own")
        late = self._late_inputs()
        if label in late or any(x.op in REDUCTIONS for x in ir.ancestry(top.args)):
            raise ProgramError("its logits or its labels need the forward's results")
        hits, at_labels = self._ordered(*self.second.hits), functools.partial(self._at_labels, label)
        parts = Gradient(top, product, label, hits, late, at_labels, self._total).parts(gradient)
        stored = self._forward(results, top, parts, number)
        factored = self._mended(stored, top, label, parts)
        found = [self.order.theirs(stored.rows[value], self.emitter) for value in results]
        replacements = {out.node: finish(out, x, self.emitter) for out, x in zip(self.early, found, strict=True)}
        for out in self.late:
            emitter = Emitter(self.emitter.graph, self.emitter.symbols, out.node, self.emitter.made)
            replacements[out.node] = finish(out, multiply(out, factored, self.order, self.calls, emitter), emitter)
        return replacements

    def _forward(self, results: list[Value], top: Value, parts: Parts, number: int) -> _Stored:
        calls, emitter = self.calls, self.emitter

        def sampled(x: Value) -> Value:
            if x.op != "input" or x.extent not in (RIGHT, COLUMN):
                return x
            return calls.scope.input(calls.operand(x).slice(1, 0, _SAMPLE), x.extent)

        guess = apply("add", *ir.transform([top], sampled), _AHEAD)
        shift = calls.run(emitter, [Output(guess)], (self.shape[0], _SAMPLE))[guess]
        if number:  # the partitioner merges equal calls, and each backward needs a tile of its own to write to
            shift = emitter.call(aten.sub.Tensor, shift, number * 2.0**-10)
        tile = self._tile(top, parts, shift)
        wanted = ir.ancestry([top, parts.scale, parts.at_label, *parts.shares.values()])
        rows = [Output(x) for x in (*results, *(x for x in wanted if x.op in REDUCTIONS))]
        report = "it stores the exponentials that both of its backward's matmuls read"
        report += ", and skips the tokens whose label is ignored" * (self.order.mask is not None)
        found = calls.run(emitter, [*rows, tile], self.shape, ("rows", self.order.count), report)
        return _Stored(found[tile.value], shift, found)

    def _tile(self, top: Value, parts: Parts, shift: fx.Node) -> Output:
        value = apply("exp", apply("sub", top.args[0], self.calls.read(shift, ROW)))
        value = ir.cast(value if parts.slope is ONE else apply("mul", value, parts.slope), torch.bfloat16)
        return Output(value, padded=self.shape[1] % _ALIGNED != 0)

    def _mended(self, stored: _Stored, top: Value, label: Value, parts: Parts) -> Factored:
        calls, order, call = self.calls, self.order, self.after.call
        distance = call(aten.abs.default, call(aten.sub.Tensor, stored.rows[top], stored.shift))
        fits = call(aten.le.Scalar, distance, _REACH)  # NaN does not
        shift = call(aten.where.self, fits, stored.shift, stored.rows[top])
        computed = call(aten.lt.Tensor, order.numbers, order.count)
        bad = call(aten.logical_and.default, computed, call(aten.logical_not.default, fits))
        again = call(aten.mul.Tensor, order.count, call(aten.any.default, bad))

        least = apply("mul", apply("abs", parts.at_label), _LEAST_SCALE)
        scale = apply("where", apply("lt", apply("abs", parts.scale), least), least, parts.scale)
        unshift = apply("exp", apply("sub", calls.read(shift, ROW), top))
        exact = apply("where", apply("eq", scale, 0.0), 0.0, apply("div", apply("div", parts.at_label, scale), unshift))
        # The label's element is usually the row's largest, so the whole row takes on its rounding, and it is exact.
        patch = ir.rounded(exact, torch.bfloat16)
        excess = apply("div", exact, patch)
        excess = apply("where", apply("lt", apply("abs", apply("sub", excess, 1.0)), 2.0**-7), excess, 1.0)
        values = [patch, scale, apply("mul", unshift, excess), *parts.shares.values()]
        values = ir.transform(values, lambda x: calls.read(stored.rows[x], ROW) if x.op in REDUCTIONS else x)
        if order.live is not None:
            values = [apply("where", calls.read(order.live, ROW), x, 0.0) for x in values]
        values = [ir.cast(ir.expand(x, ROW), torch.float32 if i else torch.bfloat16) for i, x in enumerate(values)]
        found = calls.run(self.after, [*map(Output, values)], self.shape)
        patches, scales, unshifts, *shares = (found[x] for x in values)

        redo = calls.arguments(self.after, [self._tile(top, parts, shift)], self.shape, ("rows", again), idle=True)
        labels = self.after.operand(calls.operand(label))
        done = call(mend, *redo, stored.tile, labels, patches, unshifts, self.judge.uses_kernels)
        weights = (None if x is ONE else self.after.operand(calls.operand(x)) for x in parts.shares)
        return Factored(stored.tile, scales, call(operator.getitem, done, 0), [*zip(shares, weights, strict=True)])

    def _ordered(self, *values: Value) -> list[Value]:
        """The same for the tokens in our order."""
        return ir.transform(values, lambda x: self._in_order(x) if x.op == "input" and x.extent.rows else x)

    def _reordered(self, value: Value) -> Value:
        if value.extent == TILE:
            raise ProgramError("it reads another tensor of its size")
        operand = self.calls.operand(value)
        emitter = self.after if operand.node in nodes.backward_of(self.emitter.graph) else self.emitter
        node = emitter.operand(operand)
        if (key := (identity(node), value.extent)) not in self._alike:
            self._alike[key] = self.calls.read(self.order.ours(node, emitter), value.extent)
        return self._alike[key]

    def _late_inputs(self) -> Container[Value]:
        later = nodes.descendants(out.node for out in self.early) | nodes.backward_of(self.emitter.graph)
        return {value for value, operand in self.calls.scope.operands().items() if operand.node in later}

    def _at_labels(self, label: Value, weights: Value) -> Value:
        vector = self.after.operand(self.calls.operand(weights).reshape(self.shape[1:]))
        labels = self.after.operand(self.calls.operand(label))
        return self.calls.read(self.after.call(aten.index.Tensor, vector, [labels]), ROW)

    def _total(self, weights: Value) -> Value:
        if weights is ONE:
            return idioms.length(TILE, ROW)
        wide = self.after.call(convert, self.after.operand(self.calls.operand(weights)), torch.float32)
        return self.calls.read(self.after.call(aten.sum.dim_IntList, wide, [1], True), SCALAR)
