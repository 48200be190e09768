"""Inductor's options, and the hooks among them on which passes hang."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass

GraphPass = Callable[[fx.Graph], None]
# The options that ask for eager's bits, or for the same bits in every batch. Not every release has each of them.
_EXACTING = (
    "batch_invariant",
    "emulate_precision_casts",
    "fallback_by_default",
    "strict_reduction",
    "eager_numerics.disable_ftz",
    "eager_numerics.division_rounding",
    "eager_numerics.use_pytorch_libdevice",
)
# Inductor tells a pass of this class whether the graph is for inference. Older releases tell no pass.
_AwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)


@dataclass
class _Pass(_AwarePass):
    """Runs the user's own passes, then ours."""

    theirs: Sequence[GraphPass]
    ours: GraphPass
    key: Callable[[], str]

    def __call__(self, graph: fx.Graph, **details: Any) -> None:
        for step in self.theirs:
            step(graph, **(details if isinstance(step, _AwarePass) else {}))
        self.ours(graph)

    def uuid(self) -> str | None:
        keys = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in self.theirs]
        return repr([self.key(), *keys]) if all(keys) else None  # None turns Inductor's caches off


@functools.cache
def option_names() -> frozenset[str]:
    return frozenset(config.get_config_copy())


def checked(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a mode stands for, then the given ones. A wrong one raises Inductor's own error."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def exacting_option() -> str | None:
    """The name of an option of the compile in progress that forbids other roundings or another order of sums."""
    return next((name for name in _EXACTING if getattr(config, name, False)), None)


def autotunes() -> bool:
    """Whether the compile in progress was asked to time its choices, and may: a tiling sets the order of sums."""
    return bool(config.max_autotune or config.max_autotune_gemm) and not config.deterministic


def settings(
    mode: str | None, options: Mapping[str, Any], passes: Mapping[str, GraphPass], key: Callable[[], str]
) -> dict[str, Any]:
    """Inductor's configuration for one compile. `passes` maps the names of its hooks to what we hang on them."""
    patches = checked(mode, options)
    if patches.get("fx_wrapper", config.fx_wrapper):  # torch 2.11 cannot put its checks of our outputs into FX
        patches |= {"size_asserts": False, "alignment_asserts": False}
    for hook, ours in passes.items():
        theirs = patches.get(hook, getattr(config, hook)) or []
        patches[hook] = _Pass(theirs if isinstance(theirs, list | tuple) else [theirs], ours, key)
    return patches
