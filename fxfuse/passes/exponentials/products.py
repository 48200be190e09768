"""The matmuls of a head's backward, from the stored tile."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, SCALAR
from fxfuse.ir.idioms import apply
from fxfuse.ir.program import Output
from fxfuse.passes.exponentials.calls import Calls
from fxfuse.passes.exponentials.ignored import Order
from fxfuse.passes.heads.head import Exit, Way
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.sizes import shape_of

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default
_REPORT = "it reads the forward's exponentials, so the logits' gradient is never written"
_NARROWEST = 8  # columns of an operand that TMA reads in place


class Factored(NamedTuple):
    """The logits' gradient is tile * unshifts * scales, plus each share times its weights."""

    tile: fx.Node
    scales: fx.Node  # [M,1], as are the next; the product of the two might underflow
    unshifts: fx.Node
    shares: list[tuple[fx.Node, fx.Node | None]]  # the weights are [1,N], or all ones


def multiply(out: Exit, gradient: Factored, order: Order, calls: Calls, emitter: Emitter) -> fx.Node:
    if out.way is Way.PRODUCT:
        return _over_classes(out, gradient, order, calls, emitter)
    if out.factor is not None:
        factor = Operand.of(out.factor).permute((1, 0) if out.is_transposed else (0, 1))
        ordered = order.ours(emitter.operand(factor), emitter)
        return _over_tokens(out, ordered, gradient, order, calls, emitter)
    shape, device = [emitter.size(shape_of(gradient.tile)[0]), _NARROWEST], calls.scope.device
    ones = emitter.call(aten.full.default, shape, 1, dtype=torch.float32, device=device)
    return emitter.call(aten.select.int, _over_tokens(out, ones, gradient, order, calls, emitter), 1, 0)


def _over_classes(out: Exit, gradient: Factored, order: Order, calls: Calls, emitter: Emitter) -> fx.Node:
    assert out.factor is not None
    value = ir.dot(calls.read(gradient.tile, LEFT), calls.read(out.factor, RIGHT))
    value = apply("mul", apply("mul", value, calls.read(gradient.unshifts, ROW)), calls.read(gradient.scales, ROW))
    for share, weights in gradient.shares:
        total = _weighted_sum(out.factor, weights and _turned(weights, emitter), emitter)
        value = apply("add", value, apply("mul", calls.read(share, ROW), calls.read(total, COLUMN)))
    value, live = ir.cast(value, nodes.dtype_of(out.node)), ("rows", order.count) if order.mask else None
    return order.theirs(calls.run(emitter, [Output(value)], shape_of(out.node), live, _REPORT)[value], emitter)


def _over_tokens(
    out: Exit, factor: fx.Node, gradient: Factored, order: Order, calls: Calls, emitter: Emitter
) -> fx.Node:
    """The scales go onto the factor. Their largest goes into the epilogue, so that tiny gradients do not underflow."""
    call = emitter.call
    largest = call(aten.amax.default, call(aten.abs.default, gradient.scales), [0], True)
    largest = call(aten.clamp_min.default, largest, torch.finfo(torch.float32).tiny)
    scales = call(aten.mul.Tensor, call(aten.div.Tensor, gradient.scales, largest), gradient.unshifts)
    scaled = call(convert, call(aten.mul.Tensor, factor, scales), torch.bfloat16)
    left, right = (scaled, gradient.tile) if out.is_transposed else (gradient.tile, scaled)
    value = ir.dot(calls.read(_turned(left, emitter), LEFT), calls.read(right, RIGHT))
    value = apply("mul", value, calls.read(largest, SCALAR))

    def along(vector: fx.Node, rows: bool) -> ir.Value:
        return calls.read(_turned(vector, emitter), ROW) if rows else calls.read(vector, COLUMN)

    for share, weights in gradient.shares:
        term = along(_weighted_sum(factor, share, emitter), rows=out.is_transposed)
        value = apply("add", value, apply("mul", term, along(weights, not out.is_transposed)) if weights else term)
    value, live = ir.cast(value, nodes.dtype_of(out.node)), ("depth", order.count) if order.mask else None
    shape = shape_of(left)[1], shape_of(right)[1]
    return calls.run(emitter, [Output(value)], shape, live, _REPORT if out.factor else None)[value]


def _weighted_sum(matrix: fx.Node, weights: fx.Node | None, emitter: Emitter) -> fx.Node:
    """Of its rows, in float32."""
    terms = emitter.call(convert, matrix, torch.float32)
    return emitter.call(aten.sum.dim_IntList, emitter.call(aten.mul.Tensor, terms, weights or 1), [0], True)


def _turned(matrix: fx.Node, emitter: Emitter) -> fx.Node:
    return emitter.call(aten.permute.default, matrix, [1, 0])
