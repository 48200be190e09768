"""PyTorch's structured trace, and its loggers."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

from torch._logging._internal import trace_log, trace_structured
from torch._subclasses.fake_tensor import (
    FakeTensor,
)


def is_tracing() -> bool:
    """Whether TORCH_TRACE is set, or something else reads the structured trace."""
    readers = (getattr(handler, "root_dir", True) or os.environ.get("TORCH_TRACE") for handler in trace_log.handlers)
    return not trace_log.disabled and any(readers)


def trace_artifact(name: str, text: Callable[[], str]) -> None:
    metadata = {"name": name, "encoding": "string"}
    trace_structured("artifact", lambda: metadata, payload_fn=text, expect_trace_id=False)


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each error that they raise, such as a model's mismatched shapes."""
    log = logging.getLogger(FakeTensor.__module__)
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
