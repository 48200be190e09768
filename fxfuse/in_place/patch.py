"""Gives one module another `forward`, and keeps that out of its copies."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from fxfuse.failure import warn_once
from fxfuse.host import modules

Forward = Callable[..., Any]  # takes the module first, as a method does


class Patch:
    """Puts methods in a module's `__dict__`, where both `module(...)` and `module.forward(...)` find them.

    They are real methods, and none holds on to the module, because accelerate and `deepcopy` bind them anew.
    `wrap` gets the module's forward, and returns the one to trace and the one to run.
    """

    def __init__(self, module: nn.Module, wrap: Callable[[Forward], tuple[Forward, Forward]]) -> None:
        if earlier := Patch.of(module):
            earlier.remove(module)
        self.previous = vars(module).get("forward")
        self.plain = _unbound(module)
        self.traced, self.run = wrap(self.plain)

        @functools.wraps(self.plain)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():  # as part of a larger graph
                return self.traced(module, *args, **kwargs)
            return self.run(module, *args, **kwargs)

        def reduce(module: nn.Module, protocol: int) -> object:  # pickle, copy and deepcopy all ask for this
            patched = dict(vars(module))
            try:
                self._clean(module)
                return type(module).__reduce_ex__(module, protocol)
            finally:
                vars(module).update(patched)

        def replicate(module: nn.Module) -> nn.Module:  # or each replica would run the first GPU's weights
            warn_once("DataParallel's replicas run eagerly, so nothing is fused. Use DistributedDataParallel")
            replica = getattr(type(module), modules.REPLICATE)(module)
            self._clean(replica)
            return replica

        reduce.patch = self  # type: ignore[attr-defined]
        reduce.__name__, replicate.__name__ = "__reduce_ex__", modules.REPLICATE  # a method is pickled by its name
        self.methods: dict[str, Forward] = {
            "forward": own_code(forward, module),
            "__reduce_ex__": reduce,
            modules.REPLICATE: replicate,
        }
        vars(module).update({name: MethodType(method, module) for name, method in self.methods.items()})

    @staticmethod
    def of(module: nn.Module) -> Patch | None:
        return getattr(vars(module).get("__reduce_ex__"), "patch", None)

    def remove(self, module: nn.Module) -> None:
        self._clean(module)
        self.traced = self.run = self.plain  # another library may have wrapped our forward, and will go on calling it

    def _clean(self, module: nn.Module) -> None:
        attributes = vars(module)
        for name, method in self.methods.items():
            if getattr(attributes.get(name), "__func__", None) is method:
                del attributes[name]
        if self.previous is not None:
            attributes.setdefault("forward", self.previous)


def own_code(function: Forward, module: nn.Module) -> Forward:
    """Dynamo keeps its graphs on the code object, and only a few on each. So models must not share one of ours."""
    function.__code__ = function.__code__.replace(co_name=f"{type(module).__name__}_{function.__code__.co_name}")
    return function


def _unbound(module: nn.Module) -> Forward:
    forward = module.forward
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__

    def unbound(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    try:
        signature = inspect.signature(forward)
    except ValueError:  # a builtin
        return unbound
    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    unbound.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    return unbound
