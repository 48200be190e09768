"""Writes the kernels that copy an operand into a form that the main loop reads."""

from __future__ import annotations

from collections.abc import Sequence

from fxfuse.kernels.codegen.source import Source
from fxfuse.kernels.plan import Launch, View, Workspace, ceil_div, round_up
from fxfuse.kernels.schedule.sides import Side
from fxfuse.kernels.schedule.tiling import ROW_BYTES

_SQUARE, _THREADS = 64, 256


def prepare(side: Side, views: Sequence[View], workspace: Workspace) -> tuple[list[Launch], list[View]]:
    """The launches that pack a side, and the matrices that the main loop then reads, row by row."""
    launches, matrices = [], []
    for view, packed in zip(views, side.packed, strict=True):
        if packed:
            launch, view = _pack(view, side.split, workspace)
            launches.append(launch)
        matrices.append(view if side.k_major else view.transposed)
    return launches, matrices


def _pack(view: View, split: bool, workspace: Workspace) -> tuple[Launch, View]:
    (length, depth), strides = view.layout.shape, view.layout.strides
    copies, squares = view.layout.copies, ceil_div(length, _SQUARE) * ceil_div(depth, _SQUARE)
    columns = 2 * round_up(depth, ROW_BYTES // 4) if split else depth
    packed = workspace.tensor((length, columns), view.layout.dtype, copies)
    source = Source("pack.cuh", sample="blockIdx.x / squares")
    tensors = source.tensor("from", view), source.tensor("to", packed, aligned=True)
    sizes = source.integer("length", length), source.integer("depth", depth)
    square = f"blockIdx.x % {source.integer('squares', squares)}" if copies > 1 else "blockIdx.x"
    flags = ", ".join(str(flag).lower() for flag in (split, 0 < strides[0] < strides[1]))
    source.line(f"pack_operand<{flags}>({', '.join((*tensors, *sizes, square))});")
    return source.launch("fxfuse_split" if split else "fxfuse_pack", copies * squares, _THREADS), packed
