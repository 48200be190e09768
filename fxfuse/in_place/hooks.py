"""A form that Dynamo can trace, for the hook that makes a frozen embedding's output require a gradient.

Hugging Face adds that hook with checkpointing. It cannot just be dropped: a reentrant checkpoint none of whose inputs
requires a gradient gives none to the weights inside it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxfuse.host import modules


def make_traceable(model: nn.Module) -> None:
    for module in model.modules():
        hooks = modules.forward_hooks(module)
        for key, hook in hooks.items():
            if _body(hook) == _body(_require_grad):
                hooks[key] = hook = _StandIn(hook)
            if isinstance(hook, _StandIn):
                hook.move_to(next(module.parameters(), hook.leaf).device)


def _require_grad(module: nn.Module, inputs: object, output: Tensor) -> None:
    output.requires_grad_(True)


def _body(function: object) -> object:
    """Libraries and scripts each have their own copy of the hook, so it is known by its code."""
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


class _StandIn:
    """A graph cannot make a new leaf, so there the output is tied to one that exists already."""

    def __init__(self, hook: Callable[..., None]) -> None:
        self.hook, self.leaf = hook, torch.zeros(())

    def move_to(self, device: torch.device) -> None:
        if self.leaf.device != device or not self.leaf.requires_grad:  # an input on the CPU would forbid CUDA graphs
            with torch.inference_mode(False):
                self.leaf = torch.zeros((), device=device, requires_grad=True)

    def __call__(self, module: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
        if not torch.compiler.is_dynamo_compiling():
            return self.hook(module, inputs, output)
        return _Tie.apply(output, self.leaf) if torch.is_grad_enabled() and not output.requires_grad else None

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.hook], 0)  # a copy or a pickle gets the hook itself


class _Tie(torch.autograd.Function):
    """Passes no gradient on, so the compiler drops the matmuls that would compute one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:  # type: ignore[override]
        return None, None
