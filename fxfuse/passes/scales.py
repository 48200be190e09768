"""Moves a constant factor from a large tensor to the small products that read it. This works on the joint graph.

The backward of a low-rank adapter, s (x A) B, scales the whole of the layer's gradient, only to multiply it by B and
by x A. Scaling those two narrow products spares a pass over the gradient.
"""

from __future__ import annotations

import contextlib

import torch
from torch import fx

from fxfuse.ir.extent import ProgramError
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import Symbols, strides_of
from fxfuse.patterns.sums import may_move

_RATIO = 8  # by which each product must be smaller than the tensor
_MIN_BYTES = 1 << 22  # a shorter pass takes no longer than the launch that may be added


def run(joint: fx.Graph, job: Job) -> int:
    symbols, moved = Symbols(joint), 0
    for node in joint.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        with contextlib.suppress(ProgramError):  # a size depends on the data
            if products := _narrow_products(node, symbols):
                _move(node, products)
                moved += 1
    return moved


def _narrow_products(scaled: fx.Node, symbols: Symbols) -> list[fx.Node]:
    """The matmuls that read a scaled tensor, if they are all its readers and it is worth moving the factor."""
    source, factor = scaled.args
    if not nodes.is_tensor(source) or not may_move(factor, nodes.dtype_of(scaled)):
        return []
    source, products, size = nodes.source(scaled), [*dict.fromkeys(nodes.readers(scaled))], symbols.bytes(scaled)
    if (nodes.dtype_of(source), strides_of(source)) != (nodes.dtype_of(scaled), strides_of(scaled)):
        return []
    if not nodes.dtype_of(scaled).is_floating_point or size < _MIN_BYTES or nodes.is_overwritten(source):
        return []
    narrow = all(_reads_once(product, scaled) and _RATIO * symbols.bytes(product) <= size for product in products)
    # Unless the tensor is in memory anyway, Inductor scales it in the kernel that computes it, at no cost.
    stored = any(nodes.name(reader) in nodes.MATMULS for reader in nodes.readers(nodes.under_views(source)))
    return products if narrow and stored else []


def _reads_once(product: fx.Node, tensor: fx.Node) -> bool:
    if product.target is not torch.ops.aten.mm.default:
        return False
    return [nodes.under_views(operand) for operand in product.args].count(tensor) == 1  # type: ignore[arg-type]


def _move(scaled: fx.Node, products: list[fx.Node]) -> None:
    """All that can fail comes before any node gets new operands."""
    replacements = {}
    for product in products:
        with scaled.graph.inserting_after(product):
            replacements[product] = nodes.emit_beside(product, torch.ops.aten.mul.Tensor, product, scaled.args[1])
    for product, result in replacements.items():
        for user in product.users.keys() - {result}:
            user.replace_input_with(product, result)
    scaled.replace_all_uses_with(nodes.source(scaled))
    scaled.graph.erase_node(scaled)
