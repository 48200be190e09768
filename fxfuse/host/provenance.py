"""Where in the user's model a node came from."""

from __future__ import annotations

import re

from torch import fx

# The keys of a node's metadata that say where in the user's model it came from.
SOURCE = ("stack_trace", "nn_module_stack")
PROVENANCE = (*SOURCE, "fwd_nn_module_stack", "source_fn_stack", "seq_nr", "custom")


def module_path(node: fx.Node) -> str:
    """The path of the innermost module that a node came from, such as "layers.0.mlp". Empty outside any submodule."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = list(stack.values())[-1][0]  # Dynamo's spelling, such as L['self']._modules['layers'][0].mlp
    # Under a decorator that takes *args, the model is L['args'][0].
    path = re.sub(r"^L\['args'\]\[0\]|^[LG]\[[^\]]*\]|\._modules|\._orig_mod", "", path)
    return re.sub(r"\['?([^'\]]*)'?\]", r".\1", path).lstrip(".")


def original_operator(node: fx.Node) -> str:
    """What the node was decomposed from."""
    return str(node.meta.get("original_aten"))
