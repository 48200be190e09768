"""`explain(measure=True)`: the time and memory of a whole step, under each backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.report.entry import in_units
from fxfuse.report.overview import in_microseconds
from fxfuse.runtime import timing

_SECONDS = 2.0


@dataclass(frozen=True)
class Measurement:
    """The median time on the device, and the peak of memory beyond what was allocated before the step."""

    inductor_us: float
    fxfuse_us: float
    inductor_bytes: int
    fxfuse_bytes: int

    @staticmethod
    def of(inductor: timing.Call, fxfuse: timing.Call) -> Measurement:
        calls = {"inductor": inductor, "fxfuse": fxfuse}
        for call in 2 * [*calls.values()]:  # the first call compiles, and the second may do so again
            call()
        times = timing.device_times(calls, _SECONDS)
        return Measurement(times["inductor"], times["fxfuse"], *map(timing.peak_memory, calls.values()))

    def __str__(self) -> str:
        return (
            f"Measured: {in_microseconds(self.inductor_us)} and {in_units(self.inductor_bytes)} under Inductor, "
            f"{in_microseconds(self.fxfuse_us)} and {in_units(self.fxfuse_bytes)} under fxfuse: "
            f"{self.inductor_us / self.fxfuse_us:.2f}x."
        )


def differentiate(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Runs the backward, if there is one, and keeps nothing. It starts from the losses, or else from every result."""
    results = [result for result in results if result.requires_grad]
    roots = [result for result in results if result.dim() == 0] or results
    if roots and inputs:
        torch.autograd.grad(roots, inputs, [torch.ones_like(root) for root in roots], allow_unused=True)
