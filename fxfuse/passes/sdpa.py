"""The calls of PyTorch's fused attention kernels in a joint graph, forward and backward."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import shape_of

# Each kernel, and its name for the mask.
KERNELS = {"cudnn_attention": "attn_bias", "efficient_attention": "attn_bias", "flash_attention_for_cpu": "attn_mask"}
# These take a mask of one row beside `is_causal`, and fewer key heads than query heads.
FLEXIBLE = ("cudnn_attention", "flash_attention_for_cpu")
_CUDNN_HIDDEN = -65504.0
_FLOAT32 = torch.finfo(torch.float32)


def calls(joint: fx.Graph, kernels: tuple[str, ...] = tuple(KERNELS)) -> list[fx.Node]:
    return [node for node in joint.nodes if _kernel(node) in kernels]


def _kernel(node: fx.Node) -> str:
    return nodes.name(node).removeprefix("aten._scaled_dot_product_").removesuffix("_backward")


def is_backward(call: fx.Node) -> bool:
    return nodes.name(call).endswith("_backward")


def mask_of(call: fx.Node) -> fx.Node | None:
    mask: fx.Node | None = nodes.arguments(call)[KERNELS[_kernel(call)]]
    return mask


def hidden(call: fx.Node) -> float:
    """What PyTorch makes of a boolean mask's False, for this call's kernel."""
    return _CUDNN_HIDDEN if _kernel(call) == "cudnn_attention" else -math.inf


def may_take_flag(call: fx.Node) -> bool:
    """Whether the call has a square mask, whose upper triangle `is_causal` could stand for."""
    named, mask = nodes.arguments(call), mask_of(call)
    scale, rows = 1 if named["scale"] is None else named["scale"], shape_of(named["query"])[-2]
    # With the flag a kernel may write its -inf before it scales, so the scale has to be positive, in float32.
    if mask is None or isinstance(scale, fx.Node) or not _FLOAT32.tiny <= scale <= _FLOAT32.max:
        return False
    return bool(shape_of(named["key"])[-2] == rows and shape_of(mask)[-2:] == (rows, rows))


def make_causal(call: fx.Node, mask: fx.Node | None) -> None:
    """Sets the flag, with this mask for whatever else is hidden."""
    change(call, is_causal=True, **{KERNELS[_kernel(call)]: mask})


def change(call: fx.Node, **arguments: Any) -> None:
    named = nodes.arguments(call) | arguments
    positional = (position + 1 for position, name in enumerate(named) if name in arguments and name not in call.kwargs)
    call.args = tuple(named.values())[: max([len(call.args), *positional])]
    call.kwargs = {name: named[name] for name in call.kwargs}
