"""The private parts of `nn.Module`: its hooks, and the ways in which it is copied and compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's own dict. A hook's handle goes by the key, so it also removes what was put in the hook's place."""
    return module._forward_hooks


def undo_compile(module: nn.Module) -> None:
    """Undoes `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)
