"""Gives attention its keys and values before they are repeated for each query head. This works on the joint graph.

With a mask, Hugging Face's decoders copy each key head for all the query heads that share it, and the backward sums the
copies' gradients. The kernel can do both by itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxfuse.host import dispatch
from fxfuse.passes import sdpa
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import erase_unused
from fxfuse.patterns.sizes import Shape, product, shape_of, strides_of

aten, prims = torch.ops.aten, torch.ops.prims


def run(joint: fx.Graph, job: Job) -> int:
    """Each call is right by itself, with or without the copies."""
    shared: dict[fx.Node, fx.Node] = {}
    changed = 0
    for call in sdpa.calls(joint, sdpa.FLEXIBLE):
        operands = {name: nodes.arguments(call)[name] for name in ("key", "value")}
        key, value = map(_repeat_in, operands.values())
        if key is None or value is None or shape_of(key)[:3] != shape_of(value)[:3]:
            continue
        # The backward returns the gradients of the query, the key and the value.
        gradients = [item for item in call.users if sdpa.is_backward(call) and item.args[1] in (1, 2) and item.users]
        sums = {item: _sum_of(item, shape_of((key, value)[item.args[1] == 2])) for item in gradients}
        if not all(sums.values()):
            continue
        for operand, repeat in zip(operands.values(), (key, value), strict=True):
            if operand not in shared:
                with joint.inserting_before(operand):
                    heads = nodes.emit_beside(operand, aten.squeeze.dim, nodes.source(repeat), 2)
                    shared[operand] = nodes.emit_beside(
                        operand, prims.convert_element_type.default, heads, nodes.dtype_of(operand)
                    )
        _rewrite(call, {name: shared[operand] for name, operand in operands.items()}, sums)
        changed += not sdpa.is_backward(call)
    return changed


def _repeat_in(operand: fx.Node) -> fx.Node | None:
    """The `expand` from [B,H,1,S,D] to [B,H,G,S,D], if the operand is that as [B,H*G,S,D], perhaps in another dtype."""
    node, shape = nodes.source(operand) if nodes.name(operand) == nodes.CAST else operand, shape_of(operand)
    while _only_reshapes(node):
        node = nodes.source(node)
    if nodes.name(node) != "aten.expand" or len(wide := shape_of(node)) != 5 or wide[2] == 1:
        return None
    source = nodes.source(node)
    repeats = shape_of(source) == (*wide[:2], 1, *wide[3:]) and shape == (wide[0], product(wide[1:3]), *wide[3:])
    return node if repeats and strides_of(source)[-1] == 1 and not nodes.is_overwritten(source) else None


def _sum_of(gradient: fx.Node, wide: Shape) -> fx.Node | None:
    """The sum over the repeats, if that is all that reads the gradient."""
    node = gradient
    while len(node.users) == 1:
        (node,) = node.users
        if node.target is aten.sum.dim_IntList:
            return (
                node
                if shape_of(nodes.source(node)) == wide and list(nodes.arguments(node)["dim"] or ()) == [2]
                else None
            )
        if not _only_reshapes(node) and not (nodes.name(node) == nodes.CAST and nodes.dtype_of(node).is_floating_point):
            return None
    return None


def _only_reshapes(node: fx.Node) -> bool:
    return nodes.is_view(node) and nodes.name(node) not in ("aten.expand", "aten.permute")


def _rewrite(call: fx.Node, operands: dict[str, fx.Node], sums: dict[fx.Node, Any]) -> None:
    """All that can fail comes before the call changes."""
    named = fx.map_arg(nodes.arguments(call) | operands, lambda arg: arg.meta["val"])
    with dispatch.fake_tensors(named["query"]):
        examples = call.target(**named)  # type: ignore[operator]
    replacements = {}
    for gradient, total in sums.items():
        with call.graph.inserting_before(total):
            node = call.graph.node_copy(gradient)
            node.meta["val"] = examples[gradient.args[1]]
            node = nodes.emit_beside(total, prims.convert_element_type.default, node, nodes.dtype_of(total))
            node = nodes.emit_beside(total, aten.unsqueeze.default, node, 2) if len(shape_of(total)) == 5 else node
            # The sum's readers were traced for its strides.
            replacements[total] = nodes.emit_beside(
                total, aten.clone.default, node, memory_format=torch.contiguous_format
            )
    sdpa.change(call, **operands)
    call.meta["val"] = examples
    for total, replacement in replacements.items():
        total.replace_all_uses_with(replacement)
    erase_unused(call.graph, list(replacements))
