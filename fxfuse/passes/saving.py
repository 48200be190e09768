"""Steers what a training graph saves for its backward. This works on the joint graph, before it is cut in two."""

from __future__ import annotations

import functools
import operator

import torch
from torch import fx

from fxfuse.host import dispatch, partitioner
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import is_contiguous, shape_of
from fxfuse.patterns.ties import Tie, find_ties

# An identity that the partitioner neither recomputes nor takes for a view. Inductor's own graphs never hold it.
_MARK = torch.ops.aten.alias_copy.default


def steer(joint: fx.Graph) -> None:
    tied = [tie.value for tie in find_ties(joint, nodes.outside_forward(joint)) if not _is_recomputed_once(tie)]
    for node in list(joint.nodes):
        if nodes.name(node) in nodes.MATMULS and not partitioner.is_checkpointed(node):
            _save_slices_of_product(node)
    for value in tied:
        for node in (value, *filter(nodes.is_item, value.users)):  # a tuple can only be saved through its items
            partitioner.save_for_backward(node)


def remove_marks(graph: fx.Graph) -> None:
    """Takes out of a forward graph what `steer` put in."""
    for mark in graph.find_nodes(op="call_function", target=_MARK):
        if mark.meta.get("fxfuse_mark"):
            mark.replace_all_uses_with(nodes.source(mark))
            graph.erase_node(mark)


def _save_slices_of_product(matmul: fx.Node) -> None:
    """The partitioner would save the whole product and slice it again, so the slices could not move onto an operand.

    That would cost a gate on two halves its fusion, and so it would every head with an odd vocabulary, because
    Inductor pads such a matmul.
    """
    node, parts = matmul, []
    while len(node.users) == 1:
        (node,) = node.users
        if nodes.name(node) == "aten.slice" and not nodes.is_view(node):
            parts = [node]
        elif not nodes.is_view(node):
            parts = list(node.users) if _makes_halves(node) else parts
            break
    readers = [reader for part in parts for reader in nodes.readers(part)]
    if not all(nodes.fuses_producers(reader) or reader.op == "output" for reader in readers):
        return
    examples = [_example(part) for part in parts]
    for part, example in zip(parts, examples, strict=True) if all(x is not None for x in examples) else ():
        with matmul.graph.inserting_after(part):
            mark = matmul.graph.call_function(_MARK, (part,))
        mark.meta = {**part.meta, "val": example, "fxfuse_mark": True}
        partitioner.save_for_backward(mark)
        part.replace_all_uses_with(mark, functools.partial(operator.is_not, mark))


def _makes_halves(node: fx.Node) -> bool:
    if (
        nodes.name(node) not in ("aten.split", "aten.split_with_sizes")
        or not len(node.meta["val"]) == len(node.users) == 2
    ):
        return False
    first, second = map(shape_of, node.users)
    return first == second and first[:-1] == shape_of(nodes.source(node))[:-1]


def _example(part: fx.Node) -> torch.Tensor | None:
    """A fake tensor for the part, which shares memory with the graph's result if the part is returned.

    The backward may overwrite a saved tensor that seems to share none, and Inductor's padding hides the link.
    """
    example: torch.Tensor = part.meta["val"]
    returned = [node for node in part.graph.output_node().all_input_nodes if _is_part_of(node, part)]
    if returned in ([], [part]):
        return example
    first = returned[0]
    if (
        len(returned) > 1
        or nodes.name(first) != "aten.view"
        or nodes.source(first) is not part
        or not is_contiguous(first)
    ):
        return None
    with dispatch.fake_tensors(example):
        return first.meta["val"].view(example.shape)


def _is_part_of(node: fx.Node, whole: fx.Node) -> bool:
    while node is not whole and (nodes.is_view(node) or nodes.is_item(node) or nodes.name(node) in nodes.SLICES):
        node = nodes.source(node)
    return node is whole


def _is_recomputed_once(tie: Tie) -> bool:
    """Whether checkpointing runs both ops again, on one tensor in memory. A custom attention kernel is such a case."""
    in_memory = not nodes.fuses_producers(tie.test) and tie.value in map(nodes.under_views, tie.test.all_input_nodes)
    return in_memory and partitioner.is_recomputed(tie.result)
