"""Fused linear layers for torch.compile: `torch.compile(model, backend="fxfuse")`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxfuse.backend import fuse_graph
    from fxfuse.debug.explain import explain
    from fxfuse.failure import FxfuseWarning, VerificationError

__all__ = ["FxfuseWarning", "VerificationError", "explain", "fuse_graph"]

_HOMES = {
    "FxfuseWarning": "fxfuse.failure",
    "VerificationError": "fxfuse.failure",
    "explain": "fxfuse.debug.explain",
    "fuse_graph": "fxfuse.backend",
}


def __getattr__(name: str) -> Any:
    # Importing Inductor takes seconds, which a user of only the IR or the kernels should not pay.
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'fxfuse' has no attribute {name!r}")
