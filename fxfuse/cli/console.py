"""What the commands that run a model have in common: their lines of output, and their check of a result."""

from __future__ import annotations

import contextlib
import copy
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from fxfuse.cli.model_file import copied
from fxfuse.debug.numerics import check_indices, check_numerics, relative_error, share_differing, split_allowance
from fxfuse.explainer import tensors_in
from fxfuse.failure import FxfuseWarning
from fxfuse.runtime import device

Step = TypeVar("Step")


def say(text: str) -> None:
    with tqdm.external_write_mode():
        print(text, flush=True)  # compiling is slow, so show progress through a pipe too


def progress(steps: Mapping[str, Step]) -> Iterator[tuple[str, Step]]:
    """Yields each item. Meanwhile a bar names it on standard error, if that is a terminal."""
    layout = "{bar:20} {n}/{total}, {elapsed}: {desc}"
    with tqdm(total=len(steps), bar_format=layout, leave=False, disable=None) as bar:
        for name, step in steps.items():
            bar.set_description_str(name)
            yield name, step
            bar.update()


def field(label: str, text: str) -> None:
    say(textwrap.fill(text, 120, initial_indent=f"  {label:11}", subsequent_indent=" " * 13, break_on_hyphens=False))


def why_no_gpu() -> str | None:
    if not torch.cuda.is_available() or torch.version.hip:
        return "PyTorch sees no NVIDIA GPU."
    reason = device.gpu_of(torch.cuda.current_device()).refusal or device.unavailable()
    return reason and f"The GPU is not used: {reason}."


@contextlib.contextmanager
def showing_fallbacks() -> Iterator[list[str]]:
    """After a failure of its own fxfuse still gives the right answer, which must not pass for success."""
    fallbacks: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield fallbacks
    fallbacks += [str(warning.message) for warning in caught if issubclass(warning.category, FxfuseWarning)]
    for fallback in fallbacks:
        field("FAILED", fallback)


def show_errors(results: Mapping[str, Any], model: nn.Module, inputs: Sequence[Any]) -> bool:
    """Prints each contender's error against float64. Returns whether ours, all but PyTorch's, pass the test."""

    def run_exact() -> list[Tensor]:
        return tensors_in(copy.deepcopy(model).double()(*copied(inputs, torch.float64)))

    passed, truths = True, run_exact()
    for number, exact in enumerate(truths):
        got = {name: tensors_in(result)[number] for name, result in results.items()}
        label = "error" if len(truths) == 1 else f"error {number}"
        measure = relative_error if exact.is_floating_point() else share_differing
        field(label, ", ".join(f"{name} {measure(result, exact):.1e}" for name, result in got.items()))
        split = got["eager"].dtype == torch.float32
        allowance = split_allowance(lambda number=number: run_exact()[number]) if split else 0  # type: ignore[misc]
        for name in [name for name in got if name not in ("eager", "Inductor")]:
            try:
                if exact.is_floating_point():
                    check_numerics(got[name], got["eager"], exact, allowance=allowance)
                else:
                    check_indices(got[name], got["eager"], exact)
            except AssertionError as error:
                field("FAILED", f"{name}: {error}")
                passed = False
    return passed
