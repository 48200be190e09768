"""Mends attention masks that make compiled attention slower than eager's.

Hugging Face's BERT and ViT use no mask in eager when nothing is padded. While they are traced they build one that is
all true, with `expand`, so its last stride is 0. The fused attention kernels refuse that, and the fallback computes in
float32, at up to twice eager's time for the whole model.
"""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch import fx

from fxfuse.host import dynamo
from fxfuse.passes.job import Job
from fxfuse.patterns.sizes import size_of


def run(root: fx.Graph, job: Job) -> int:
    return sum(map(mend_masks, dynamo.graphs_in(root)))


def mend_masks(graph: fx.Graph) -> int:
    """Drops the masks that hide nothing, and writes out the last axis of others that repeat along it.

    It works on Dynamo's graph, before attention has chosen its kernel. Returns how many calls it changed.
    """
    changed = 0
    for node in list(graph.nodes):
        if node.target is not F.scaled_dot_product_attention:
            continue
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if not isinstance(mask, fx.Node) or not _is_repeated(dynamo.dynamo_example(mask)):
            continue
        if _is_all_true(mask):
            mended = None
        elif _needs_dense_rows(dynamo.dynamo_example(node)):
            with graph.inserting_before(node):  # each call gets its own copy: the mask may be written to between two
                mended = _with_dense_rows(mask)
        else:
            continue
        if len(node.args) > 3:
            node.update_arg(3, mended)
        else:
            node.update_kwarg("attn_mask", mended)
        changed += 1
    return changed


def _is_repeated(mask: object) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dim() > 0 and size_of(mask.stride(-1)) == 0


def _needs_dense_rows(result: object) -> bool:
    """The CPU's kernel takes any strides, and float64 has no fused kernel to gain."""
    return isinstance(result, torch.Tensor) and result.is_cuda and result.dtype != torch.float64


def _with_dense_rows(mask: fx.Node) -> fx.Node:
    """Any other axis that repeats is cut to one element, which attention broadcasts again."""
    example = dynamo.dynamo_example(mask)
    assert isinstance(example, torch.Tensor)
    index = tuple(slice(1 if size_of(stride) == 0 else None) for stride in example.stride()[:-1])
    return mask.graph.call_method("contiguous", (mask.graph.call_function(operator.getitem, (mask, index)),))


def _is_all_true(mask: fx.Node) -> bool:
    """Whether the mask is a view of `positions >= 0`."""
    while _is_view(mask) and _is_unchanged(mask):
        mask = mask.all_input_nodes[0]
    if mask.target is not operator.ge or mask.args[1] != 0:
        return False
    return _is_unchanged(mask) and _are_positions(mask.args[0])


def _are_positions(node: object) -> bool:
    """Whether this is `arange(n)`, perhaps reshaped and shifted up."""
    if not isinstance(node, fx.Node) or not _is_unchanged(node):
        return False
    if node.target is torch.arange:
        return len(node.args) == 1 and node.kwargs.keys() <= {"device"}
    shifts = node.target is operator.add and isinstance(node.args[1], int) and 0 <= node.args[1] < 2**31
    return (shifts or _is_view(node)) and _are_positions(node.args[0])


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or (node.op == "call_method" and node.target in ("expand", "unsqueeze"))


def _is_unchanged(node: fx.Node) -> bool:
    """Dynamo's graph is not functional, so any user that is not known to be harmless may write to the tensor."""
    harmless = (operator.add, operator.ge, F.scaled_dot_product_attention)
    return all(user.target in harmless or (_is_view(user) and _is_unchanged(user)) for user in node.users)
