"""Inductor's options, and the hooks among them on which passes hang."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfuse.failure import tolerated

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


@dataclass
class _Hook:
    """Runs the user's own passes, then ours."""

    theirs: Sequence[GraphPass]
    ours: GraphPass
    key: Callable[[], str]

    def __call__(self, graph: fx.Graph, **details: Any) -> None:
        for step in self.theirs:
            step(graph, **(details if isinstance(step, _aware_pass()) else {}))
        self.ours(graph)

    def uuid(self) -> str | None:
        from torch._inductor.custom_graph_pass import CustomGraphPass

        keys = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in self.theirs]
        return repr([self.key(), *keys]) if all(keys) else None  # None turns Inductor's caches off


def _aware_pass() -> Any:
    """Inductor tells a pass of this class whether the graph is for inference. Older releases tell no pass."""
    from torch._inductor import custom_graph_pass
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)


@functools.cache
def option_names() -> frozenset[str]:
    from torch._inductor import config

    return frozenset(config.get_config_copy())


def checked(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a mode stands for, then the given ones. A wrong one raises Inductor's own error."""
    if wrapper := getattr(torch, "_TorchCompileInductorWrapper", None):
        return wrapper(mode, dict(options), None).config
    from torch._inductor import list_mode_options

    return {**list_mode_options(mode or "default"), **options}


def exacting_option() -> str | None:
    """The name of an option of the compile in progress that forbids other roundings or another order of sums."""
    from torch._inductor import config

    return next((name for name in _EXACTING if getattr(config, name, False)), None)


def autotunes() -> bool:
    """Whether the compile in progress was asked to time its choices, and may: a tiling sets the order of sums."""
    from torch._inductor import config

    return bool(config.max_autotune or config.max_autotune_gemm) and not config.deterministic


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's configuration for one compile."""
    from torch._inductor import config

    patches = checked(mode, options)
    if patches.get("fx_wrapper", getattr(config, "fx_wrapper", False)):
        patches |= {"size_asserts": False, "alignment_asserts": False}  # torch 2.11 cannot put these checks into FX
    if patches.get("cpp_wrapper"):
        # Inductor sets these for a backward only if `cpp_wrapper` is set globally, and on a GPU fails without them.
        with tolerated("cpp_wrapper may fail in a backward"), config.patch(patches):
            from torch._inductor.compile_fx import get_cpp_wrapper_config

            patches |= get_cpp_wrapper_config()
    return patches


def hang(patches: dict[str, Any], hook: str, ours: GraphPass, key: Callable[[], str]) -> None:
    """Adds a pass to the configuration, after the user's own on that hook. `key` goes into the keys of the caches."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    theirs = patches.get(hook, getattr(config, hook)) or []
    for base in (CustomGraphPass, _aware_pass()):
        base.register(_Hook)  # to inherit from them, this file would have to import them as it loads
    patches[hook] = _Hook(theirs if isinstance(theirs, list | tuple) else [theirs], ours, key)
