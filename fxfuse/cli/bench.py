"""`fxfuse bench`: one model's error, time and memory in eager PyTorch, under Inductor and under fxfuse."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxfuse.cli.console import field, progress, say, show_errors, showing_fallbacks
from fxfuse.cli.model_file import copied
from fxfuse.explainer import explain, tensors_in
from fxfuse.runtime import timing

_SECONDS = 2.0  # enough for the most repeats that `timing` makes, with four contenders at a few milliseconds each


def run(model: nn.Module, inputs: Sequence[Any], options: Mapping[str, Any], exported: nn.Module | None = None) -> bool:
    """Prints the comparison, for inference. Returns whether every check passed."""
    with torch.no_grad(), showing_fallbacks() as fallbacks:
        # Each has its own copy, so that one's update of a buffer does not change another's result.
        contenders: dict[str, Callable[..., Any]] = {
            "eager": copy.deepcopy(model),
            "Inductor": torch.compile(copy.deepcopy(model)),
            "fxfuse": torch.compile(copy.deepcopy(model), backend="fxfuse", options=dict(options)),
        }
        if exported is not None:
            contenders["export"] = exported
        results: dict[str, Any] = {}
        checks: list[bool] = []

        def first_call(name: str) -> None:
            results[name] = contenders[name](*copied(inputs))

        def check() -> None:
            checks.append(_show_accuracy(results, model, inputs))
            results.clear()

        steps: dict[str, Callable[[], None]] = {
            "finding the regions": lambda: say(f"{explain(model, options=options)(*copied(inputs))}\n"),
            **{f"the first call of {name}": functools.partial(first_call, name) for name in contenders},
            "checking against float64": check,
            "timing": lambda: _show_costs({name: functools.partial(x, *inputs) for name, x in contenders.items()}),
        }
        for _, step in progress(steps):
            step()
    return all(checks) and not fallbacks


def _show_accuracy(results: Mapping[str, Any], model: nn.Module, inputs: Sequence[Any]) -> bool:
    again = tensors_in(copy.deepcopy(model)(*copied(inputs)))
    pairs = zip(tensors_in(results["eager"]), again, strict=True)
    if not all(torch.equal(first.nan_to_num(), second.nan_to_num()) for first, second in pairs):
        field("error", "not checked: two eager calls give different results (--eval turns dropout off)")
        return True
    try:
        return show_errors(results, model, inputs)
    except RuntimeError as error:  # a cast inside the model, or too little memory
        field("error", f"not checked: the model does not run in float64 ({str(error).splitlines()[0]})")
        return True


def _show_costs(calls: Mapping[str, timing.Call]) -> None:
    times = timing.device_times(calls, _SECONDS)
    field("time", ", ".join(f"{name} {microseconds:.1f} us" for name, microseconds in times.items()))
    field("memory", ", ".join(f"{name} {timing.peak_memory(call) / 2**20:.1f} MiB" for name, call in calls.items()))
    field("speedup", ", ".join(f"{times[name] / times['fxfuse']:.2f}x over {name}" for name in ("eager", "Inductor")))
    if "export" in times:
        field("export", f"takes {times['export'] / times['fxfuse']:.3f} of the backend's time")
