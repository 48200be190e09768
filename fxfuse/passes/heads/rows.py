"""Which tokens a tensor of the head holds.

The head's Programs run over all the rows of its product. A tensor after `logits[:, :-1]` holds only some of them, and
its `Rows` are the slices that lead there. Reshapes change nothing, as they keep the tokens in order.

The matcher moves such a slice onto the product's operands. That is no use here, as the gradients need all their rows.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import torch
from torch import fx

from fxfuse.ir.extent import ProgramError
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.sizes import Size, normal, product, shape_of
from fxfuse.patterns.slices import start_of

aten = torch.ops.aten


class Slice(NamedTuple):
    """With the tokens laid out as [outer, size, inner], it keeps `count` along the middle axis from `start` on."""

    outer: Size
    size: Size
    inner: Size
    start: Size
    count: Size


Rows: TypeAlias = tuple[Slice, ...]


def slice_of(node: fx.Node, wide: bool) -> Slice:
    """Of a `slice`, or of the `slice_scatter` that is its gradient. A wide tensor's last axis is the vocabulary."""
    named, whole = nodes.arguments(node), shape_of(nodes.source(node))
    axis, tokens = named["dim"] % len(whole), whole[:-1] if wide else whole
    if axis == len(tokens) or named["step"] != 1:
        raise ProgramError("a slice of its logits is not a run of tokens")
    count = shape_of(named.get("src", node))[axis]
    return Slice(product(tokens[:axis]), whole[axis], product(tokens[axis + 1 :]), start_of(node, count), count)


def select(node: fx.Node, rows: Rows) -> Operand:
    """From one element for each token of the product, those of `rows`."""
    operand = Operand.of(node)
    for each in rows:
        operand = operand.reshape(each[:3]).slice(1, each.start, each.count)
    return operand


def spread(emitter: Emitter, operand: Operand, rows: Rows) -> Operand:
    """The inverse of `select`, as [M,1], with zeros for the tokens that are left out."""
    for each in reversed(rows):
        part = emitter.operand(operand.reshape((each.outer, each.count, each.inner)))
        device = part.meta["val"].device
        zeros = emitter.call(aten.full.default, [*map(emitter.size, each[:3])], 0, dtype=operand.dtype, device=device)
        bounds = map(emitter.size, (each.start, normal(each.start + each.count)))
        operand = Operand.of(emitter.call(aten.slice_scatter.default, zeros, part, 1, *bounds))
    return operand.reshape((product(operand.shape), 1))
