"""Has the slices of a product saved for the backward, and not the product. This works on the joint graph."""

from __future__ import annotations

import functools
import operator

import sympy
import torch
from torch import fx

from fxfuse.host import dispatch, partitioner
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import replace
from fxfuse.patterns.sizes import is_contiguous, product, shape_of
from fxfuse.patterns.slices import side_by_side

aten = torch.ops.aten

# An identity that the partitioner neither recomputes nor takes for a view. Inductor's own graphs never hold it.
_MARK = aten.alias_copy.default
_PADDED_TO = 8  # Inductor pads a size to a multiple of this, or of 4 in float32


def run(joint: fx.Graph, job: Job) -> int:
    for glu in joint.find_nodes(op="call_function", target=aten.glu.default) if partitioner.tangents(joint) else ():
        _spell_with_slices(glu)
    seeds = (*nodes.MATMULS, nodes.GROUPED_MM)
    matmuls = [node for node in joint.nodes if nodes.name(node) in seeds]
    marks = sum(_save_slices_of_product(node) for node in matmuls if not partitioner.is_checkpointed(node))
    return marks if partitioner.tangents(joint) else 0  # an inference graph saves nothing


def remove_marks(graph: fx.Graph) -> None:
    """Takes out of a forward graph what `run` put in."""
    for mark in graph.find_nodes(op="call_function", target=_MARK):
        if mark.meta.get("fxfuse_mark"):
            mark.replace_all_uses_with(nodes.source(mark))
            graph.erase_node(mark)


def _spell_with_slices(glu: fx.Node) -> None:
    """`F.glu` reads a whole product, and its backward slices a float32 copy. Both then read the same two halves."""
    whole, width = nodes.source(glu), shape_of(glu)[-1]
    others = [user for user in whole.users if user is not glu]
    widened = [nodes.name(user) for user in others] == [nodes.CAST]
    slices = side_by_side(others[0].users if widened else others)
    if not slices or not _is_product(whole) or shape_of(slices[0]) != shape_of(glu) or not isinstance(width, int):
        return
    pinned = "recompute" in glu.meta and not partitioner.is_recomputed(glu)  # then each new node would be saved
    if pinned or not all(nodes.fuses_producers(reader) for part in slices for reader in nodes.readers(part)):
        return

    def cast(origin: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        convert = torch.ops.prims.convert_element_type.default
        return node if nodes.dtype_of(node) == dtype else nodes.emit_beside(origin, convert, node, dtype)

    with glu.graph.inserting_before(whole.next):
        halves = [nodes.emit_beside(glu, aten.slice.Tensor, whole, -1, start, start + width) for start in (0, width)]
        value, gate = (cast(glu, half, torch.promote_types(nodes.dtype_of(glu), torch.float32)) for half in halves)
        gated = nodes.emit_beside(glu, aten.mul.Tensor, value, nodes.emit_beside(glu, aten.sigmoid.default, gate))
        replacements = {glu: cast(glu, gated, nodes.dtype_of(glu))}
    for old, half in zip(slices, halves, strict=True):
        with glu.graph.inserting_before(old):
            replacements[old] = cast(old, half, nodes.dtype_of(old))
    replace(glu.graph, replacements)


def _is_product(node: fx.Node) -> bool:
    """Perhaps reshaped, or sliced as after Inductor's padding."""
    while nodes.name(node) == "aten.slice" or (nodes.is_view(node) and nodes.reshaped(node)):
        node = nodes.source(node)
    return nodes.name(node) in nodes.MATMULS


def _save_slices_of_product(matmul: fx.Node) -> int:
    """The partitioner would save the whole product and slice it again, so the slices could not move onto an operand.

    That would cost a gate on two halves its fusion, and so it would every head with an odd vocabulary, because
    Inductor pads such a matmul.
    """
    node, parts = matmul, []
    while len(node.users) == 1:
        (node,) = node.users
        if nodes.name(node) == "aten.slice" and not nodes.is_view(node):
            parts = [] if _is_half_padding(matmul, node) else [node]
        elif not nodes.is_view(node) and not _masks_experts(node, matmul):
            parts = list(node.users) if _makes_halves(node) else parts
            break
    else:
        parts = side_by_side(node.users) or parts
    readers = [reader for part in parts for reader in nodes.readers(part)]
    if not all(nodes.fuses_producers(reader) or reader.op == "output" for reader in readers):
        return 0
    examples = [_example(part) for part in parts]
    if any(example is None for example in examples):
        return 0
    for part, example in zip(parts, examples, strict=True):
        with matmul.graph.inserting_after(part):
            mark = matmul.graph.call_function(_MARK, (part,))
        mark.meta = {**part.meta, "val": example, "fxfuse_mark": True}
        partitioner.save_for_backward(mark)
        part.replace_all_uses_with(mark, functools.partial(operator.is_not, mark))
    return len(parts)


def _is_half_padding(matmul: fx.Node, part: fx.Node) -> bool:
    """Whether the slice drops no more than Inductor's padding, and yet half of the product or more.

    The partitioner then saves what follows the slice, and Inductor adds a float32 bias in its own kernel. With the
    slice saved it would keep an `addmm`, which takes a further kernel.
    """
    whole, kept = shape_of(matmul), shape_of(part)
    padding = len(whole) == len(kept) and all(a - b in range(_PADDED_TO) for a, b in zip(whole, kept, strict=True))
    return padding and bool(sympy.sympify(product(whole) - 2 * product(kept)).is_nonnegative)


def _masks_experts(node: fx.Node, matmul: fx.Node) -> bool:
    """Whether it is the mask of the rows that no expert has, which stands between such a product and its halves."""
    return (nodes.name(matmul), nodes.name(node)) == (nodes.GROUPED_MM, "aten.where")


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
    while node is not whole and nodes.is_part(node):
        node = nodes.source(node)
    return node is whole
