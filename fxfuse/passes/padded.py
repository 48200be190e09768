"""Parts a mask that hides the future and some keys into `is_causal=True` and one row. This works on the joint graph.

Given an `attention_mask`, Hugging Face's decoders build a [B,1,S,S] mask. Attention then reads it for every head, and
computes the hidden half too. The mask depends on an input, and its size may be dynamic, so its form is proved from the
ops that make it: it must be a conjunction of `key <= query` and of terms that are the same for every query. A sliding
window may be among them if it hides nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfuse.passes import sdpa
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import Size, normal, product, shape_of, size_of

aten = torch.ops.aten
_MAX_DEPTH = 16
# Each comparison, as sign * (left - right) + shift <= 0.
_COMPARISONS = {"aten.le": (1, 0), "aten.lt": (1, 1), "aten.ge": (-1, 0), "aten.gt": (-1, 1)}


class _Linear(NamedTuple):
    """An integer tensor that is `query * row + key * column + offset` in its last two axes."""

    query: int
    key: int
    offset: Size

    def plus(self, other: _Linear, sign: int) -> _Linear:
        return _Linear(*(normal(ours + sign * theirs) for ours, theirs in zip(self, other, strict=True)))


_CAUSAL = _Linear(query=-1, key=1, offset=0)


def run(joint: fx.Graph, job: Job) -> int:
    """A forward and its backward share their mask, so both change or neither does."""
    rows: dict[fx.Node, fx.Node | None] = {}
    changed = 0
    for call in filter(sdpa.may_take_flag, sdpa.calls(joint, sdpa.FLEXIBLE)):
        bias = _unbroadcast(sdpa.mask_of(call))
        if (keys := _key_terms(bias, sdpa.hidden(call))) is None:
            continue
        if bias not in rows:
            with joint.inserting_before(bias):
                rows[bias] = _one_row(bias, keys) if keys else None
        sdpa.make_causal(call, rows[bias])
        changed += not sdpa.is_backward(call)
    return changed


def _key_terms(bias: fx.Node, hidden: float) -> list[fx.Node] | None:
    """The terms besides `key <= query`, if the bias is made from a boolean mask of that form."""
    if nodes.name(bias) != "aten.where" or not nodes.is_tensor(mask := bias.args[0]):
        return None
    if nodes.fill_of(bias.args[1]) != 0 or nodes.fill_of(bias.args[2]) not in (hidden, -torch.inf):
        return None
    terms = [term for term in _conjunction(mask, _MAX_DEPTH) if nodes.fill_of(term) != 1]
    length = shape_of(bias)[-1]
    keys = [term for term in terms if _last_two(term) == (1, length)]
    others = {_inequality(term, length) for term in terms if term not in keys}
    return keys if {each for each in others if not _is_wide_window(each, length)} == {_CAUSAL} else None


def _conjunction(mask: Any, depth: int) -> Iterator[fx.Node]:
    mask = _unbroadcast(mask)
    both = nodes.name(mask) in ("aten.bitwise_and", "aten.logical_and") and len(mask.all_input_nodes) == 2
    if depth and both and all(nodes.dtype_of(arg) == torch.bool for arg in mask.all_input_nodes):
        for arg in mask.all_input_nodes:
            yield from _conjunction(arg, depth - 1)
    else:
        yield mask


def _inequality(term: fx.Node, length: Size) -> _Linear | None:
    """What is at most 0 where the term is true."""
    if nodes.name(term) not in _COMPARISONS or _last_two(term) != (length, length):
        return None
    (sign, shift), (left, right) = _COMPARISONS[nodes.name(term)], (_linear(arg, _MAX_DEPTH) for arg in term.args)
    return left and right and _Linear(0, 0, shift).plus(left.plus(right, -1), sign)


def _is_wide_window(inequality: _Linear | None, length: Size) -> bool:
    """Whether it is a sliding window in which even the last query sees the first key."""
    if inequality is None or inequality[:2] != (1, -1):
        return False
    return isinstance(excess := normal(length - 1 + inequality.offset), int) and excess <= 0


def _linear(node: Any, depth: int, placed: tuple[Size, Size] | None = None) -> _Linear | None:
    """`placed` is the last two sizes of a view of the node, if that has moved its one long axis."""
    if not nodes.is_tensor(node):
        number = node.meta.get("val") if isinstance(node, fx.Node) else node
        return _Linear(0, 0, size_of(number)) if isinstance(number, int | torch.SymInt) else None
    if not depth or nodes.dtype_of(node) != torch.int64:  # a narrower integer might wrap around
        return None
    name, last_two = nodes.name(node), placed or _last_two(node)
    if name == "prims.iota":
        named = nodes.arguments(node)
        step = named["step"]
        found = _Linear(step * (last_two[0] != 1), step * (last_two[1] != 1), size_of(named["start"]))
        return found if isinstance(step, int) else None
    if name in ("aten.add", "aten.sub") and nodes.arguments(node)["alpha"] == 1:
        left, right = (_linear(arg, depth - 1, placed if _is_long(arg) else None) for arg in node.args[:2])
        return left and right and left.plus(right, 1 if name == "aten.add" else -1)
    if placed is None and _unbroadcast(node) is not node:
        return _linear(_unbroadcast(node), depth - 1)
    # Any view of a vector keeps its order, unless it repeats it.
    is_vector = 1 in last_two and product(last_two) == product(shape_of(node)) and _is_long(node)
    if is_vector and nodes.is_view(node) and _is_long(source := nodes.source(node)):
        return _linear(source, depth - 1, last_two) if product(shape_of(source)) == product(last_two) else None
    return None


def _is_long(node: Any) -> bool:
    """Whether it is a tensor with exactly one axis whose size is not 1."""
    return nodes.is_tensor(node) and sum(size != 1 for size in shape_of(node)) == 1


def _last_two(node: fx.Node) -> tuple[Size, Size]:
    return (1, 1, *shape_of(node))[-2:]  # type: ignore[return-value]


def _unbroadcast(node: Any) -> fx.Node:
    """Steps back over the views that broadcasting would undo."""
    while nodes.is_view(node) and nodes.name(node) != "aten.permute":
        shape, source = shape_of(node), nodes.source(node)
        if (
            nodes.name(node) != "aten.expand"
            and (1,) * (len(shape) - len(shape_of(source))) + shape_of(source) != shape
        ):
            break
        node = source
    return node


def _one_row(bias: fx.Node, keys: list[fx.Node]) -> fx.Node:
    """The bias of these terms alone, as [B,H,1,S], where B and H may be 1."""
    call = functools.partial(nodes.emit_beside, bias)
    row = call(
        aten.where.self, functools.reduce(functools.partial(call, aten.logical_and.default), keys), *bias.args[1:]
    )
    while len(shape_of(row)) < 4:
        row = call(aten.unsqueeze.default, row, 0)
    return call(aten.clone.default, row, memory_format=torch.contiguous_format)
