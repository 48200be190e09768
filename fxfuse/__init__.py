"""Fused linear layers for torch.compile: `torch.compile(model, backend="fxfuse")`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

# These define the `fxfuse::` operators, which a saved program needs before it can be loaded.
from fxfuse.debug import verify as _verify  # noqa: F401
from fxfuse.passes.exponentials import mend as _mend  # noqa: F401
from fxfuse.passes.low_memory import chunks as _chunks  # noqa: F401
from fxfuse.patterns import spaced as _spaced  # noqa: F401
from fxfuse.runtime import op as _op  # noqa: F401

if TYPE_CHECKING:
    from fxfuse.backend import fuse_graph
    from fxfuse.explainer import explain
    from fxfuse.failure import FxfuseWarning, VerificationError
    from fxfuse.in_place.compiler import compile

__all__ = ["FxfuseWarning", "VerificationError", "compile", "explain", "fuse_graph"]

_HOMES = {
    "FxfuseWarning": "fxfuse.failure",
    "VerificationError": "fxfuse.failure",
    "compile": "fxfuse.in_place.compiler",
    "explain": "fxfuse.explainer",
    "fuse_graph": "fxfuse.backend",
}


def __getattr__(name: str) -> Any:
    # Importing Inductor takes seconds, which a user who only runs a saved program should not pay.
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'fxfuse' has no attribute {name!r}")
