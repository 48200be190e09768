"""Whether a region pays: our time beside that of cuBLAS and the kernels that Inductor would write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxfuse.ir.program import Program
from fxfuse.kernels.choice import check_limits, choose, matmul_of
from fxfuse.kernels.durations import BYTES_PER_US, LAUNCH_US, sweep_us, traffic
from fxfuse.kernels.lowering import lower
from fxfuse.kernels.stages import cut
from fxfuse.kernels.target import Gpu, Layout


@dataclass(frozen=True)
class Estimate:
    ours_us: float
    inductor_us: float
    pays: bool


def estimate(program: Program, layouts: Sequence[Layout], sizes: Sequence[int], gpu: Gpu) -> Estimate:
    """Raises ProgramError where the kernels cannot run the Program at all."""
    check_limits(program, layouts, sizes)
    m, n = sizes[:2]
    lowered, sums = lower(program, len(layouts))
    extended = (*layouts, *(Layout(value.extent.shape(m, n), (1, 1), torch.float32) for value in sums))
    ours = theirs = 0.0
    for value in sums:
        left, right = (layouts[arg.position] for arg in value.args[:2])
        ours += 3 * LAUNCH_US + (left.bytes + right.bytes) / BYTES_PER_US
        theirs = _cublas_us(m, n, left.shape[1], left.dtype, program.precision) + 2 * LAUNCH_US
    if lowered.products:
        choice = choose(lowered, extended, gpu)
        matmul = matmul_of(lowered, extended)
        ours += choice.microseconds
        theirs = len(matmul.rights) * _cublas_us(*matmul.shape, matmul.dtype, program.precision)
        if any(value.op not in ("input", "dot", "round", "add", "cast") for value in program.values):
            read = len(matmul.rights) * m * n * matmul.dtype.itemsize
            theirs += 2 * LAUNCH_US + (read + traffic(program.results, m, n)) / BYTES_PER_US
    else:
        ours += sum(sweep_us(sweep, m, n, gpu) for sweep in cut(lowered, 1).sweeps)
    return Estimate(ours, theirs, ours < theirs)


def _cublas_us(m: int, n: int, k: int, dtype: torch.dtype, precision: str) -> float:
    rate = 720e6 if dtype.itemsize == 2 else 360e6 if precision == "tf32" else 51e6
    return 2 * LAUNCH_US + max(2 * m * n * k / rate, (m * k + k * n + m * n) * dtype.itemsize / BYTES_PER_US)
