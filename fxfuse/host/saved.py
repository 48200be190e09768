"""The hooks that get each tensor that is saved for a backward, as under `save_on_cpu`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack of the innermost `saved_tensors_hooks` that the caller is within."""
    try:
        return torch._C._autograd._top_saved_tensors_default_hooks(True)
    except AttributeError:
        return None


def keeping_strides(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph that may save rows with gaps between them, because it was compiled with no hooks on.

    Dynamo does not compile again when hooks come on. Most close the gaps, and the backward is compiled to find them.
    """

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        if (theirs := hooks()) is None:
            return compiled(*args)
        pack, unpack = theirs
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (pack(tensor), tensor.stride()), lambda kept: _with_strides(unpack(kept[0]), kept[1])
        ):
            return compiled(*args)

    return call


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]  # an expanded axis is written once
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct).as_strided(tensor.shape, strides)
