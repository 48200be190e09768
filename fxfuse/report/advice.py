"""Chooses the advice for a matmul. A piece of advice is given only where following it would gain."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator

import torch
from torch import fx

from fxfuse.host import partitioner
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.patterns import nodes
from fxfuse.patterns.growth import MAX_NODES
from fxfuse.patterns.matcher import Match
from fxfuse.patterns.region import Region
from fxfuse.patterns.sizes import product, shape_of
from fxfuse.reasons import NOT_FLOAT64, OWN_LAYER, advice_for, code_of

GRAPH_BREAK = "Remove the break, or move it past the matmul's consumers."
LOGITS = "The logits are stored because they are returned. Compile a function that returns only the loss."

# Words in Dynamo's reason for a break, and its cure.
CURES = {
    "`print`": "Remove the print, or defer it: torch._dynamo.config.reorderable_logging_functions.add(print).",
    "Tensor.item()": "Keep the number in a tensor, or set torch._dynamo.config.capture_scalar_outputs = True.",
    "data-dependent branching": "Choose between the two results with torch.where, and not with an if.",
}
_ACTIVATIONS = {"relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "erf", "exp", "maximum"}


def cure_for(reason: str) -> str:
    return next((cure for words, cure in CURES.items() if words in reason), GRAPH_BREAK)


def for_obstacles(match: Match, backward: bool) -> Iterator[str]:
    """For the refusal, or else for the ops at which the region stops. Nobody writes those of a backward graph."""
    for reason in filter(None, (match.refusal, match.passed_over)):
        if text := _advice(reason, match.matmul):
            yield text
            return
    if match.region and not backward:
        stops = match.region.stops.items()
        yield from filter(None, (_advice(reason, node) for node, reason in stops if _reads_tile(node, match.region)))


def fate(matmul: fx.Node, members: Container[fx.Node]) -> tuple[bool, bool]:
    """Whether the product, or a pointwise function of it, is returned to the caller; and whether it is gathered."""
    # A residual stream would lead through the whole model.
    tensors = _elementwise(matmul, lambda user: nodes.name(user) != "aten.add" or user in members)
    uses = [(tensor, user) for tensor in tensors for user in tensor.users]
    returned = any(user.op == "output" and partitioner.caller_sees(user, tensor) for tensor, user in uses)
    return returned, any(nodes.name(user) == "aten.gather" and user.args[0] is tensor for tensor, user in uses)


def is_unfinished(region: Region | None) -> bool:
    """Whether it holds neither an activation nor a reduction, so that one is likely to follow."""
    return region is not None and not any(v.op in (*_ACTIVATIONS, *REDUCTIONS) for v in region.program.values)


def _advice(reason: str, node: fx.Node) -> str:
    text = advice_for(code_of(reason))
    if text == NOT_FLOAT64:  # a narrow or an integer dtype is there for a purpose
        return text if nodes.is_tensor(node) and nodes.dtype_of(node) == torch.float64 else ""
    if text == OWN_LAYER:  # queries and keys, or the halves of a rotary embedding, would gain nothing
        ops = (nodes.TABLE.get(nodes.name(each)) for each in _elementwise(node))
        return text if any(op and op.name in _ACTIVATIONS for op in ops) else ""
    return text


def _reads_tile(node: fx.Node, region: Region) -> bool:
    """To fuse an op on what the region has already reduced would save next to nothing."""
    whole = region.symbols.example(product(shape_of(region.matmuls[0])))
    read = (arg for arg in node.all_input_nodes if nodes.is_tensor(arg))
    return any(2 * region.symbols.example(product(shape_of(arg))) >= whole for arg in read)


def _elementwise(root: fx.Node, allowed: Callable[[fx.Node], bool] = lambda node: True) -> list[fx.Node]:
    """The root, and the views, slices and pointwise functions of it."""
    found = [root]
    for tensor in found:
        for user in tensor.users:
            follows = nodes.is_view(user) or nodes.is_pointwise(user) or nodes.name(user) in (*nodes.SLICES, "getitem")
            if follows and allowed(user) and len(found) < MAX_NODES and user not in found:
                found.append(user)
    return found
