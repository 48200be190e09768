"""What goes on under a compiled function: when Dynamo compiles, and which matmuls run outside its graphs."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Context = Callable[[], contextlib.AbstractContextManager[object]]
_MATMULS = frozenset(f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul"))
_around: ContextVar[Context | None] = ContextVar("around", default=None)
_entered = contextlib.ExitStack()  # Dynamo compiles one frame at a time, under a lock


@contextlib.contextmanager
def around_compiles(context: Context) -> Iterator[None]:
    """Enters `context()` for each compile that this thread begins within.

    To hold Dynamo's settings for the whole call would cost time in every call, and they may be shared among threads.
    """
    from torch._dynamo.callback import callback_handler

    if _enter not in callback_handler.start_callbacks:  # torch.compiler.reset() forgets them
        callback_handler.register_start_callback(_enter)
        callback_handler.register_end_callback(_leave)
    token = _around.set(context)
    try:
        yield
    finally:
        _around.reset(token)


def _enter(_: object) -> None:
    if context := _around.get():
        _entered.enter_context(context())


def _leave(_: object) -> None:
    _entered.close()


def whole_graph_settings() -> contextlib.AbstractContextManager[object]:
    from torch._dynamo import config

    # Hugging Face adds these methods to every logger.
    notices = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    return config.patch(
        ignore_logging_functions={*config.ignore_logging_functions, *notices},
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        skip_nnmodule_hook_guards=False,  # or a hook that is added after the first call would never run
    )


def is_tracing_error(error: Exception) -> bool:
    """Whether an operator refused its arguments while Dynamo traced it."""
    from torch._dynamo.exc import TorchRuntimeError

    return isinstance(error, TorchRuntimeError)


def watching_matmuls(seen: Callable[[], None]) -> contextlib.AbstractContextManager[object]:
    """Calls `seen` for each matmul that runs, except inside a function from `unwatched`."""
    return _watcher()(seen)


def unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

    watcher = _watcher()

    def run(*args: Any) -> Any:
        if not isinstance(_get_current_dispatch_mode(), watcher):
            return function(*args)
        with _pop_mode_temporarily():
            return run(*args)

    return run


@functools.cache
def _watcher() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, seen: Callable[[], None]) -> None:
            super().__init__()
            self.seen = seen

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # under any other mode, Dynamo compiles nothing

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func.name().partition(".")[0] in _MATMULS:
                self.seen()
            return func(*args, **(kwargs or {}))

    return Watcher
