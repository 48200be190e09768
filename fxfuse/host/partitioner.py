"""The tags by which AOTAutograd cuts a joint graph into a forward and a backward."""

from __future__ import annotations

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

_CHECKPOINTED = "fxfuse_checkpointed"


def tangents(joint: fx.Graph) -> list[fx.Node]:
    """The gradients that come into a joint graph."""
    return [node for node in joint.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def is_checkpointed(node: fx.Node) -> bool:
    """Whether anyone but us has told the partitioner either to save the node or to compute it again."""
    return bool(node.meta.get(_CHECKPOINTED, "recompute" in node.meta))


def is_recomputed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def save_for_backward(node: fx.Node) -> None:
    node.meta[_CHECKPOINTED] = is_checkpointed(node)
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def assign_to_pass(node: fx.Node, backward: bool) -> None:
    """Tells the partitioner which half of the joint graph a new node belongs to."""
    node.meta["partitioner_tag"] = "is_backward" if backward else "is_forward"


def caller_sees(output: fx.Node, tensor: fx.Node) -> bool:
    """Whether an argument of the graph's output node goes to the caller, and not only to the backward."""
    visible = output.meta.get("user_visible_output_idxs")
    results = output.args[0] if isinstance(output.args[0], list | tuple) else [output.args[0]]
    return visible is None or any(results[i] is tensor for i in visible)
