"""The two ops that tell the halves of a group of columns apart. Rotary embeddings are made of them.

Both take the length of a half as their last operand, a constant. Twice that must divide N. With halves of 2:

    x              x0 x1 x2 x3 | x4 x5 x6 x7
    swap x         x2 x3 x0 x1 | x6 x7 x4 x5
    join x y       x0 x1 y2 y3 | x4 x5 y6 y7
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fxfuse.ir.extent import TILE, WHOLE, ProgramError
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.value import Value, constant, intern
from fxfuse.reasons import Why

OPS = ("swap", "join")
RUN = 8  # the tensor cores deal a row out to threads in runs of this many columns, two to each


def swap(value: Value, half: int) -> Value:
    """Exchanges the halves. It takes a pointwise function of tiles, of columns, and of what a whole group shares."""
    if _is_shared(value, _checked(half)):
        return value
    if value.op == "swap" and half_of(value) == half:
        return value.args[0]
    swap_leaves(value, half)  # raises if the kernels could not
    return intern("swap", (value, constant(half)), value.extent, value.dtype)


def join(first: Value, second: Value, half: int) -> Value:
    """A tile with the first halves of one value and the second halves of the other."""
    if first.dtype != second.dtype or not (TILE.covers(first.extent) and TILE.covers(second.extent)):
        raise ProgramError(Why.WRONG_OPERANDS(op="join"))
    return intern("join", (first, second, constant(_checked(half))), TILE, first.dtype)


def half_of(value: Value) -> int:
    half = value.args[-1].literal
    assert isinstance(half, int)
    return half


def swap_leaves(root: Value, half: int) -> Value:
    """The same as `swap`, with only products and inputs swapped. A kernel just reads those from another place."""

    @functools.cache
    def swapped(value: Value) -> Value:
        if _is_shared(value, half):
            return value
        if value.op in REDUCTIONS or value.extent.span != 1 or (value.op in OPS and half_of(value) != half):
            raise ProgramError(Why.DIFFERENT_PLACES())
        if value.op == "swap":
            return value.args[0]
        if value.op == "dot":
            return intern("swap", (value, constant(half)), TILE, value.dtype)
        if value.op == "input":
            if value.columns.half not in (0, half):
                raise ProgramError(Why.DIFFERENT_PLACES())
            columns = value.columns._replace(half=half - value.columns.half)
            return intern("input", (), value.extent, value.dtype, value.literal, value.batched, columns)
        args = [*map(swapped, value.args)]
        return value.with_args((args[1], args[0], args[2]) if value.op == "join" else args)

    return swapped(root)


def swapped_tensor(x: Tensor, half: int) -> Tensor:
    return x.unflatten(-1, (-1, 2, half)).flip(-2).flatten(-3)


def joined_tensors(first: Tensor, second: Tensor, half: int) -> Tensor:
    return torch.where(torch.arange(first.shape[-1], device=first.device) // half % 2 == 0, first, second)


def _is_shared(value: Value, half: int) -> bool:
    """Whether it is the same in both halves."""
    period = value.columns.period
    return value.extent.span == WHOLE or value.extent.span % (2 * half) == 0 or (period > 0 and half % period == 0)


def _checked(half: int) -> int:
    """A column and its partner must belong to one thread."""
    if half != 1 and (half < 1 or half % RUN):
        raise ProgramError(Why.DIFFERENT_PLACES())
    return half
