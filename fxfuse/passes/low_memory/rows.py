"""Which tokens a tensor of the head holds.

The head's Programs run over all the rows of its product. A tensor after `logits[:, :-1]` holds only some of them, and
its `Rows` are the slices that lead there. Reshapes change nothing, as they keep the tokens in order.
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


class Cut(NamedTuple):
    """With the tokens laid out as [outer, size, inner], it keeps `count` along the middle axis from `start` on."""

    outer: Size
    size: Size
    inner: Size
    start: Size
    count: Size


Rows: TypeAlias = tuple[Cut, ...]


def cut_of(node: fx.Node, wide: bool) -> Cut:
    """Of a `slice`, or of the `slice_scatter` that is its gradient. A wide tensor's last axis is the vocabulary."""
    named, whole = nodes.arguments(node), shape_of(nodes.source(node))
    axis, tokens = named["dim"] % len(whole), whole[:-1] if wide else whole
    if axis == len(tokens) or named["step"] != 1:
        raise ProgramError("a slice of its logits is not a run of tokens")
    count = shape_of(named.get("src", node))[axis]
    return Cut(product(tokens[:axis]), whole[axis], product(tokens[axis + 1 :]), start_of(node, count), count)


def select(node: fx.Node, rows: Rows) -> Operand:
    """From one element for each token of the product, those of `rows`."""
    operand = Operand.of(node)
    for cut in rows:
        operand = operand.reshape(cut[:3]).slice(1, cut.start, cut.count)
    return operand


def spread(emitter: Emitter, operand: Operand, rows: Rows) -> Operand:
    """The inverse of `select`, with zeros for the tokens that are left out."""
    for cut in reversed(rows):
        part = emitter.operand(operand.reshape((cut.outer, cut.count, cut.inner)))
        device = part.meta["val"].device
        zeros = emitter.call(aten.full.default, [*map(emitter.size, cut[:3])], 0, dtype=operand.dtype, device=device)
        bounds = map(emitter.size, (cut.start, normal(cut.start + cut.count)))
        operand = Operand.of(emitter.call(aten.slice_scatter.default, zeros, part, 1, *bounds))
    return operand
