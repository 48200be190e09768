"""Spells a convolution whose windows tile its input as the linear layer that it is. This works on Dynamo's graph.

That is how a vision transformer embeds its patches. cuDNN's tensor-core kernels want channels in multiples of eight, so
on an image's three they are far slower than a matmul. Autograd has not run yet, so the backward becomes matmuls too.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxfuse.host import dispatch, dynamo
from fxfuse.passes.job import Job

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_MAX_CHANNELS, _MIN_WINDOW = 7, 64


def run(root: fx.Graph, job: Job) -> int:
    changed = 0
    for graph in dynamo.graphs_in(root):
        for node in [node for node in graph.nodes if node.target in _CONVOLUTIONS]:
            named: dict[str, Any] = {**_DEFAULTS, **dict(zip(_DEFAULTS, node.args, strict=False)), **node.kwargs}
            if _is_linear(named, dynamo.dynamo_example(node)):
                with graph.inserting_before(node):
                    node.replace_all_uses_with(_as_linear(node, named), propagate_meta=True)
                graph.erase_node(node)
                changed += 1
    return changed


def _is_linear(named: dict[str, Any], result: Any) -> bool:
    x, weight = (_example(named[name]) for name in ("input", "weight"))
    # In float32 cuDNN uses TF32 by default, and a matmul does not.
    if not all(map(dispatch.is_plain_fake, (x, weight, result))) or result.dtype.itemsize != 2:
        return False
    if x.dim() != weight.dim() or not all(isinstance(size, int) for size in (*x.shape[1:], *weight.shape)):
        return False
    channels, *window = weight.shape[1:]

    def is_all(name: str, wanted: list[int]) -> bool:
        given = named[name]
        return (list(given) if isinstance(given, tuple | list) else [given] * len(window)) == wanted

    plain = named["groups"] == 1 and is_all("dilation", [1] * len(window))
    unpadded = named["padding"] == "valid" or is_all("padding", [0] * len(window))
    tiled = is_all("stride", window) and all(size % step == 0 for size, step in zip(x.shape[2:], window, strict=True))
    return plain and unpadded and tiled and channels <= _MAX_CHANNELS and weight.shape[2:].numel() >= _MIN_WINDOW


def _as_linear(convolution: fx.Node, named: dict[str, Any]) -> fx.Node:
    """For an image: [B,C,H,W] to [B,C,H/h,h,W/w,w] to [B,H/h,W/w,C*h*w], which the weight multiplies."""
    graph, x, window = convolution.graph, named["input"], _example(named["weight"]).shape[2:]

    def method(name: str, *args: Any) -> fx.Node:
        return graph.call_method(name, args)

    for axis, size in reversed(list(enumerate(window, 2))):
        x = method("unflatten", x, axis, (-1, size))
    end = 2 + 2 * len(window)
    x = method("flatten", method("permute", x, (0, *range(2, end, 2), *range(1, end, 2))), 1 + len(window))
    y = graph.call_function(F.linear, (x, method("flatten", named["weight"], 1), named["bias"]))
    y = method("movedim", y, -1, 1)
    # Later views were traced for the convolution's strides, which are these or else channels-last.
    return method("contiguous", y) if _example(convolution).is_contiguous() else y


def _example(node: fx.Node) -> Any:
    return dynamo.dynamo_example(node)
