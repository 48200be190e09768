"""`loss_only`: logits that do not leave the graph need not be stored."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from torch import nn

from fxfuse.in_place.patch import Forward


def dropping_logits(forward: Forward) -> Forward:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    positional = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    place = positional.index("labels") if "labels" in positional else None

    def loss_only(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if place is not None and place < len(args) else kwargs.get("labels")
        output = forward(module, *args, **kwargs)
        return _without_logits(output) if module.training and labels is not None else output

    return loss_only


def _without_logits(output: Any) -> Any:
    """An output with no loss, or with no names for its parts, comes back as it is."""
    if isinstance(output, dict):
        if output.get("loss") is None or output.get("logits") is None:
            return output
        fields = {**output, "logits": None}
        return type(output)(**fields)
    if getattr(output, "loss", None) is None or getattr(output, "logits", None) is None:
        return output
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        return dataclasses.replace(output, logits=None)
    return output._replace(logits=None) if isinstance(output, tuple) else output  # type: ignore[attr-defined]
