"""What an operator's schema says."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx


@functools.cache
def parameters(op: Any) -> dict[str, Any]:
    """The names of an operator's parameters, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def is_mutation(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return is_higher_order(node.target) and "mutation" in node.target.__name__  # type: ignore[union-attr]


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)
