"""What the cost model predicts for one entry of a report."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fxfuse.ir.baseline import Baseline
from fxfuse.ir.extent import ProgramError
from fxfuse.ir.program import Program
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.cost.rival import cublas_us, is_bare
from fxfuse.kernels.target import Gpu, Layout


class Times(NamedTuple):
    inductor_us: float
    fxfuse_us: float


@functools.lru_cache(maxsize=256)
def of_region(
    program: Program, layouts: tuple[Layout, ...], sizes: tuple[int, ...], gpu: Gpu, baseline: Baseline
) -> Times | None:
    try:
        cost = estimate(program, layouts, sizes, gpu, baseline)
    except ProgramError:  # the reference executor takes regions that are past the kernels' limits
        return None
    return Times(cost.inductor_us, cost.ours_us)


@functools.lru_cache(maxsize=256)
def of_product(
    sizes: tuple[int, ...], dtype: torch.dtype, precision: str, gpu: Gpu, baseline: Baseline
) -> Times | None:
    """For a matmul that stays with cuBLAS. `sizes` are B, M, K and N."""
    b, m, k, n = sizes
    left, right = Layout.strided((b, m, k), (m * k, k, 1), dtype), Layout.strided((b, k, n), (k * n, 1, k), dtype)
    try:
        time = cublas_us(left, right, precision, gpu, baseline.aligned, baseline.spaced)
    except ProgramError:
        return None
    return Times(time, time)


def source_of_gain(program: Program, baseline: Baseline) -> str:
    if not program.products:
        return "algebra"
    if program.precision in ("split", "promoted"):
        return "float32 on tensor cores"
    if [operand.dtype.itemsize for operand in program.products[0].args] == [2, 1]:
        return "8-bit weights"
    if not is_bare(program):
        return "fusion"
    return "tiling" if baseline.aligned and not any(baseline.padding) else "unaligned rows"
