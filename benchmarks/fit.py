"""Fits the cost model: `measure FILE` times many tilings on a Hopper GPU, and `fit FILE` prints the new Rates."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import pickle
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from benchmarks.fit_cases import cases
from fxfuse.ir.program import Program, parse
from fxfuse.kernels.cost.choice import Choice, ranked
from fxfuse.kernels.cost.rates import Rates
from fxfuse.kernels.plan import Plan
from fxfuse.kernels.planner import plan, tilings
from fxfuse.kernels.schedule.lowering import with_sums
from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.kernels.target import H100, Layout
from fxfuse.runtime.timing import device_times

_FAVOURITES, _CONTENDERS = 6, 16  # tilings of each region, from the top of the present model's ranking
_STEP = 1e-4  # in the logarithm of a rate
_PAUSE = 2e-4  # seconds; these calls take the host a tenth of that


@dataclasses.dataclass(frozen=True)
class Sample:
    """One region's times, in microseconds."""

    program: str
    layouts: tuple[Layout, ...]
    sizes: tuple[int, ...]
    times: dict[Tiling, float]
    cublas: float  # for its first product alone

    def choices(self) -> list[tuple[Choice, float]]:
        lowered = with_sums(parse(self.program), self.layouts, self.sizes)
        return [(choice, time) for tiling, time in self.times.items() for choice in ranked(*lowered, H100, tiling)]


def worth_timing(program: Program, layouts: Sequence[Layout], sizes: Sequence[int]) -> dict[Tiling, Plan]:
    ranking = tilings(program, layouts, sizes, H100)
    # Past the favourites, the best of each kind, so that a kind which the present rates misjudge is still timed.
    contenders = reversed(ranking[:_CONTENDERS])
    kinds = {(t.relayed, t.helped, t.scaled, t.prescaled, t.k_ctas > 1, t.pingpong): t for t in contenders}
    chosen = [*ranking[:_FAVOURITES], *kinds.values(), *[t for t in ranking if t.portable][:1]]
    return {tiling: plan(program, layouts, sizes, H100, tiling) for tiling in chosen}


def time_plans(program: Program, layouts: Sequence[Layout], sizes: Sequence[int], pending: dict[Tiling, Any]) -> Sample:
    inputs = [*map(_random, layouts)]
    calls = {repr(tiling): functools.partial(each.result(), inputs) for tiling, each in pending.items()}
    cublas = functools.partial(torch.mm, *(inputs[operand.position] for operand in program.products[0].args))
    cublas()  # its first call at a size is slow on the host
    times = device_times({"cublas": cublas, **calls}, seconds=0, pause=_PAUSE)
    return Sample(program.line, (*layouts,), (*sizes,), {each: times[repr(each)] for each in pending}, times["cublas"])


def _random(layout: Layout) -> Tensor:
    offset = int(not layout.aligned)
    reach = offset + 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    storage = torch.empty(reach, dtype=layout.dtype, device="cuda")
    storage = storage.normal_(std=0.25) if layout.dtype.is_floating_point else storage.random_(2)
    return storage.as_strided(layout.shape, layout.strides, offset)


def measure() -> list[Sample]:
    from fxfuse.runtime.executable import Pending

    regions = []
    for case in cases():  # all the kernels compile side by side, before anything is timed
        program, inputs = case.build("meta")
        layouts = [*map(Layout.of, inputs)]
        plans = worth_timing(program, layouts, case.sizes)
        pending = {tiling: Pending(program, each, case.sizes, 0) for tiling, each in plans.items()}
        regions.append((program, layouts, case.sizes, pending))
    return [time_plans(*region) for region in regions]


def fit(samples: Sequence[Sample], only: Sequence[str] = ()) -> Rates:
    """Least squares on logarithms. Telling a region's fastest tilings apart counts for more than its level.

    With `only`, the other rates stay as they are.
    """
    groups = [group for sample in samples if (group := sample.choices())]
    start = np.log(dataclasses.astuple(Rates()))
    free = np.array([[not only or field.name in only] for field in dataclasses.fields(Rates)])

    @functools.lru_cache(maxsize=1)
    def residuals(*logarithms: float) -> Any:
        """One column for these rates, then one for a small step in each of them."""
        steps = np.array(logarithms)[:, None] + _STEP * np.eye(len(start), len(start) + 1, 1)
        rates, parts = Rates(*np.exp(np.where(free, steps, start[:, None]))), [(steps - start[:, None]) * 0.03]
        for group in groups:
            times = np.array([[time] for _, time in group])
            errors = np.log([choice.microseconds(rates) for choice, _ in group] / times)
            weights = (times.min() / times) ** 2
            level = (errors * weights).sum(0, keepdims=True) / weights.sum()
            parts += [2 * (errors - level) * weights / np.sqrt(weights.sum()), level]
        return np.concatenate(parts)

    def slopes(logarithms: Any) -> Any:
        return (residuals(*logarithms)[:, 1:] - residuals(*logarithms)[:, :1]) / _STEP

    solution = least_squares(lambda x: residuals(*x)[:, 0], start, slopes, loss="soft_l1", f_scale=0.05, max_nfev=12).x
    rates = Rates(*(float(f"{math.exp(logarithm):.3g}") for logarithm in solution))
    losses = [min(g, key=lambda pair: pair[0].microseconds(rates))[1] / min(time for _, time in g) for g in groups]
    print(
        f"The chosen tiling takes {statistics.geometric_mean(losses):.3f}x the best, and {max(losses):.2f}x at worst."
    )
    return rates


if __name__ == "__main__":
    from benchmarks import fit as named  # the file must name Sample by a module that another program can import

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", nargs="+", default=(), metavar="RATE", help="fit these rates, and keep the rest")
    arguments = parser.parse_args()
    if arguments.action == "measure":
        arguments.file.write_bytes(pickle.dumps(named.measure()))
    else:
        print(fit(pickle.loads(arguments.file.read_bytes()), arguments.only))
