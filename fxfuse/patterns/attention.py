"""Mends attention masks that would make compiled attention fall back to its slow path.

Hugging Face's BERT and ViT build their mask with `expand`, so its last stride is 0. The fused attention kernels
refuse that, and the fallback computes in float32, at up to twice eager's time for the whole model.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import fx

from fxfuse.patterns.sizes import size_of


def make_masks_contiguous(graph: fx.Graph) -> bool:
    """Works on Dynamo's graph, before attention has chosen its kernel. Returns whether anything changed."""
    mended: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node.target is not F.scaled_dot_product_attention:
            continue
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if not isinstance(mask, fx.Node) or not _is_repeated(mask.meta.get("example_value")):
            continue
        if mask not in mended:
            with graph.inserting_before(node):
                mended[mask] = graph.call_method("contiguous", (mask,))
        node.replace_input_with(mask, mended[mask])
    return bool(mended)


def _is_repeated(mask: object) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dim() > 0 and size_of(mask.stride(-1)) == 0
