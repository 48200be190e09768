"""The dispatcher's modes: real tensors, fake tensors, and watching each operator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Steps out of the compiler's tracing modes."""
    from torch._dispatch.python import no_python_dispatcher
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), no_python_dispatcher():
        yield


@contextlib.contextmanager
def fake_tensors(like: Any) -> Iterator[None]:
    """Computes the metadata of new nodes, in the mode of the fake tensor `like`, without adding shape guards."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = like.fake_mode
    with (
        mode,
        enable_python_dispatcher(),
        mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext(),
    ):
        yield


def is_plain_fake(example: object) -> bool:
    """Whether it stands for an ordinary tensor, and not for one of a subclass."""
    from torch._subclasses.fake_tensor import FakeTensor

    return type(example) is FakeTensor


def changing_results(change: Callable[[str, Any, Any], Any]) -> contextlib.AbstractContextManager[object]:
    """Passes each operator's name, such as "aten.mm", its arguments and its result through `change`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Changing(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return change(str(func.overloadpacket), args, func(*args, **(kwargs or {})))

    return Changing()


def rounded(number: float, dtype: torch.dtype) -> float:
    with real_tensors():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))
