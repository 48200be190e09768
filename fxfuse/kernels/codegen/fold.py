"""Launches `fold.cuh`, which sums the rows of a matrix at the speed of memory."""

from __future__ import annotations

import torch

from fxfuse.kernels.codegen.source import Source
from fxfuse.kernels.plan import Launch, View, Workspace, ceil_div
from fxfuse.kernels.target import VECTOR_BYTES, Gpu

_THREADS = 512
_MIN_ROWS = 512  # that are worth a CTA


def fold_launches(matrix: View, weights: View | None, total: View, gpu: Gpu, workspace: Workspace) -> list[Launch]:
    """total[0, c] = sum over r of matrix[r, c] * weights[r, 0]. A tall matrix is summed in parts, and then those."""
    rows, columns = matrix.layout.shape
    vector = VECTOR_BYTES // matrix.layout.dtype.itemsize
    if not matrix.layout.vectorizable or columns % vector:
        vector = 1
    across = ceil_div(columns, 32 if vector == 1 else 8 * vector)
    parts = max(1, min(gpu.multiprocessors // across, rows // _MIN_ROWS))
    sums = total if parts == 1 else workspace.tensor((parts, columns), torch.float32)
    source = Source("fold.cuh")
    arguments = [
        source.tensor("matrix", matrix, aligned=vector > 1),
        source.tensor("weights", weights) if weights else "Unweighted{}",
        source.tensor("sums", sums),
        *(source.integer(name, size) for name, size in (("rows", rows), ("columns", columns), ("parts", parts))),
    ]
    source.line(f"fold_rows<{vector}>({', '.join(arguments)});")
    launch = source.launch("fxfuse_fold", across * parts, _THREADS, alone=True)
    return [launch] if parts == 1 else [launch, *fold_launches(sums, None, total, gpu, workspace)]
