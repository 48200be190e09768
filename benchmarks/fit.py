"""Fits the cost model: `measure FILE` times many tilings on a Hopper GPU, and `fit FILE` prints the new Rates.

Its sizes are not those of the benchmark's `floor` and `small` groups, which therefore check the fit.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares

from fxfuse.kernels.choice import Choice, ranked
from fxfuse.kernels.lowering import lower
from fxfuse.kernels.rates import Rates
from fxfuse.kernels.target import H100, Layout
from fxfuse.kernels.tiling import Tiling
from fxfuse.runtime.timing import device_times
from tests.kernels.harness import Case

_TILINGS = 12  # of each case, from the top of the present model's ranking
_BF16, _F32 = torch.bfloat16, torch.float32
_LARGE = [(1024, 8192, 8192), (16384, 768, 3072), (8192, 2048, 8192), (32768, 1024, 4096), (16384, 256, 4096)]
_MEDIUM = [(16384, 768, 768), (2048, 2048, 2048), (3000, 1536, 5000), (512, 4096, 4096), (65536, 1024, 128)]
_SMALL = [(128, 16384, 16384), (64, 4096, 4096), (8, 2048, 2048), (2, 14336, 4096), (256, 768, 768), (256, 32768, 1024)]
_NARROW = [(65536, 1024, 128), (32768, 512, 512), (8192, 4096, 1024), (8192, 2048, 2048), (300, 384, 384)]
_BRIEF = [(32, 640, 6144), (96, 1024, 5120), (192, 6144, 3584), (768, 384, 3072), (1536, 768, 2816), (6144, 192, 6144)]
_HEAVY = ("logsumexp", "softmax", "add_norm", "saved_gelu", "dropout_add", "contrastive", "argmax")
_BACKWARD = ("gelu_backward", "swiglu_backward")

CASES = [
    *(Case(name, _BF16, shape) for name in ("bare", "gelu") for shape in _LARGE + _MEDIUM + _SMALL),
    *(Case(name, _BF16, shape) for name in (*_HEAVY, "swiglu", "saved_swiglu") for shape in _LARGE + _MEDIUM[:1]),
    *(Case(name, _BF16, shape) for name in _HEAVY[:3] for shape in _NARROW),
    *(Case(name, _BF16, shape, layout="rrr") for name in _BACKWARD for shape in _LARGE + _MEDIUM[:2]),
    *(Case(name, _BF16, shape) for name in ("gelu", "logsumexp") for shape in _BRIEF),
    *(Case("gelu", _F32, shape) for shape in _LARGE[:2] + _MEDIUM[:2] + _SMALL[:5]),
    *(Case("gelu", _BF16, shape, layout="oor") for shape in _MEDIUM[:2] + _SMALL[1:3]),
]


def choices(case: Case, only: Tiling | None = None) -> list[Choice]:
    program, inputs = case.build("meta")
    found = ranked(lower(program, len(inputs))[0], tuple(map(Layout.of, inputs)), H100, only)
    return found[:_TILINGS] + [choice for choice in found[_TILINGS:] if choice.schedule.tiling.portable][:2]


def measure(path: Path) -> None:
    results = {}
    for case in CASES:
        program, inputs = case.build("cuda", exact=False)
        calls = {}
        for tiling in (choice.schedule.tiling for choice in choices(case)):
            executable = dataclasses.replace(case, tiling=tiling).executable(program, inputs)
            calls[json.dumps(dataclasses.asdict(tiling))] = functools.partial(executable, inputs)
        results[str(case)] = device_times(calls, seconds=0)
    path.write_text(json.dumps(results))


def fit(path: Path) -> Rates:
    """Least squares on logarithms. Telling a case's fastest tilings apart counts for more than its level."""
    results = json.loads(path.read_text())
    groups = [
        [
            (choice, time)
            for key, time in results[str(case)].items()
            for choice in choices(case, Tiling(**json.loads(key)))
        ]
        for case in CASES
    ]
    start = np.log(dataclasses.astuple(Rates()))

    def residuals(logarithms: Any) -> Any:
        rates, parts = Rates(*np.exp(logarithms)), [(logarithms - start) * 0.03]
        for group in groups:
            times = np.array([time for _, time in group])
            errors = np.log([choice.microseconds(rates) for choice, _ in group] / times)
            weights = (times.min() / times) ** 2
            level = np.average(errors, weights=weights)
            parts += [2 * (errors - level) * weights / np.sqrt(weights.sum()), [level]]
        return np.concatenate(parts)

    solution = least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=15).x
    rates = Rates(*(float(f"{math.exp(logarithm):.3g}") for logarithm in solution))
    losses = [min(g, key=lambda pair: pair[0].microseconds(rates))[1] / min(time for _, time in g) for g in groups]
    print(
        f"The chosen tiling takes {statistics.geometric_mean(losses):.3f}x the best, and {max(losses):.2f}x at worst."
    )
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "measure":
        measure(arguments.file)
    else:
        print(fit(arguments.file))
