"""Time and error of each way to multiply float32, and what a failed guard costs: `python -m benchmarks.float32`."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from fxfuse.debug.numerics import relative_error
from fxfuse.kernels.cost.choice import ranked
from fxfuse.kernels.target import Layout
from fxfuse.runtime.device import gpu_of
from fxfuse.runtime.timing import device_times
from tests.kernels.harness import Case

_SHAPES = ((1024, 8192, 8192), (16384, 768, 3072), (128, 16384, 16384))


def measure(shape: tuple[int, int, int]) -> dict[str, tuple[float, float]]:
    """Microseconds and the error against float64, for the cost model's best tiling of each kind."""
    case = Case("bare", torch.float32, shape)
    program, inputs = case.build("cuda", exact=False)
    tilings = [choice.schedule.tiling for choice in ranked(program, tuple(map(Layout.of, inputs)), gpu_of(0))]
    scaled, split = (
        replace(case, tiling=next(each for each in tilings if each.scaled == kind)).executable(program, inputs)
        for kind in (True, False)
    )
    scales = torch.logspace(-6, 6, shape[1], device="cuda")
    uneven = [inputs[0] * scales, (inputs[1].T / scales).T]
    ways = {
        "cuBLAS": (lambda operands: [torch.mm(*operands)], inputs),
        "scaled": (scaled, inputs),
        "split": (split, inputs),
        "failed guard": (scaled, uneven),
    }
    times = device_times({name: functools.partial(run, operands) for name, (run, operands) in ways.items()})
    return {
        name: (times[name], relative_error(run(operands)[0], operands[0].double() @ operands[1].double()))
        for name, (run, operands) in ways.items()
    }


if __name__ == "__main__":
    for each in _SHAPES:
        print(each, *(f"{name} {us:.0f} us, {error:.1e};" for name, (us, error) in measure(each).items()), flush=True)
