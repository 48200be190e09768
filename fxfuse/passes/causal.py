"""Gives attention `is_causal=True` in place of a mask that says the same. This works on the joint graph.

Hugging Face's decoders pass that flag in eager when nothing is padded. While they are traced they build the mask, and
attention then computes the hidden half too, at twice eager's time. A mask that depends on no input is simply computed
here and looked at, so it does not matter how the model spells it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse.host import dispatch
from fxfuse.passes import sdpa
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import strides_of

# Ops that give the same bits on every device. A cumsum does so only for integers.
_EXACT = {
    *(f"aten.{op}" for op in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "where")),
    *(f"aten.{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "not")),
    *("aten.slice", "aten.select", "aten.index", "aten.cat", "aten.constant_pad_nd", "prims.iota", "prims.device_put"),
    *(nodes.CAST, *nodes.FILLS),
}
_MAX_BYTES = 256 << 20  # of each tensor that is computed on the host


def run(joint: fx.Graph, job: Job) -> int:
    return drop_causal_masks(joint)


def drop_causal_masks(joint: fx.Graph) -> int:
    """A forward and its backward share their mask, so both change or neither does."""
    calls = list(filter(sdpa.may_take_flag, sdpa.calls(joint)))
    constants = _constants(joint) if calls else {}
    is_causal = functools.cache(_is_causal)
    dropped = 0
    for call in calls:
        if (mask := sdpa.mask_of(call)) in constants and is_causal(constants[mask], sdpa.hidden(call)):
            sdpa.make_causal(call, None)
            dropped += not sdpa.is_backward(call)
    return dropped


def _constants(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Maps each node that depends on no input to the first with the same value: every layer converts the mask anew."""
    first: dict[fx.Node, fx.Node] = {}
    spellings: dict[str, fx.Node] = {}
    for node in graph.nodes:
        if all(arg in first for arg in node.all_input_nodes) and _is_computable(node):
            spelling = repr((node.target, fx.map_arg((node.args, node.kwargs), first.__getitem__)))
            first[node] = spellings.setdefault(spelling, node)
    return first


def _is_computable(node: fx.Node) -> bool:
    counts = nodes.name(node) == "aten.cumsum" and not nodes.dtype_of(node).is_floating_point
    exact = counts or nodes.name(node) in _EXACT or nodes.is_view(node)
    return exact and node.meta["val"].untyped_storage().nbytes() <= _MAX_BYTES


def _is_causal(mask: fx.Node, hidden: float) -> bool:
    """Whether it adds 0 up to the diagonal, and -inf or `hidden` past it, for every sequence and head."""
    if 0 in strides_of(mask)[-2:]:  # it repeats a row or a column, and may be far larger than its storage
        return False
    with dispatch.real_tensors():
        try:
            bias = _computed(mask)
        except IndexError:  # the model's own, which it will raise when it runs
            return False
        bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:-2])]  # without its repeats
        future = bias.new_ones(bias.shape[-2:], dtype=torch.bool).triu_(1)
        return bool(torch.where(future, bias.isneginf() | (bias == bias.new_tensor(hidden)), bias == 0).all())


def _computed(constant: fx.Node) -> Tensor:
    values: dict[fx.Node, Tensor] = {}

    def on_host(arg: Any) -> Any:
        if isinstance(arg, torch.device):
            return torch.device("cpu")
        return values[arg] if isinstance(arg, fx.Node) else arg

    for node in sorted(nodes.ancestors([constant])):
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), on_host)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[constant]
