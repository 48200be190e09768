"""PyTorch's structured trace, and its loggers."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

from fxfuse.failure import tolerated


def is_tracing() -> bool:
    """Whether TORCH_TRACE is set, or something else reads the structured trace."""
    with tolerated("TORCH_TRACE gets no reports"):
        from torch._logging._internal import trace_log

        folder = os.environ.get("TORCH_TRACE")
        return not trace_log.disabled and any(getattr(each, "root_dir", True) or folder for each in trace_log.handlers)
    return False


def trace_artifact(name: str, text: Callable[[], str]) -> None:
    from torch._logging._internal import trace_structured

    metadata = {"name": name, "encoding": "string"}
    trace_structured("artifact", lambda: metadata, payload_fn=text, expect_trace_id=False)


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each error that they raise, such as a model's mismatched shapes."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
