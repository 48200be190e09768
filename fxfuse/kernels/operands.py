"""Brings a matmul's operands into a form that the main loop reads: as they are if it can, or else as packed copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxfuse.kernels.plan import Launch, TensorMap, View, Workspace, ceil_div, round_up
from fxfuse.kernels.source import Source
from fxfuse.kernels.target import Layout
from fxfuse.kernels.tiling import ROW_BYTES, Matmul, Tiling

_PACK_SIDE, _PACK_THREADS = 64, 256


@dataclass(frozen=True)
class Side:
    """How the tensor cores' A or B is read. Its operands are [length, K]."""

    layouts: tuple[Layout, ...]
    k_major: bool
    packed: tuple[bool, ...]
    split: bool

    @property
    def packing_bytes(self) -> int:
        """The memory traffic of making the copies."""
        copied = sum(layout.bytes for layout, packed in zip(self.layouts, self.packed, strict=True) if packed)
        return copied * (3 if self.split else 2)


def sides(matmul: Matmul, tiling: Tiling) -> tuple[Side, Side]:
    a, b = (matmul.rights, (matmul.left,)) if tiling.swapped else ((matmul.left,), matmul.rights)
    half = matmul.dtype.itemsize == 2  # TF32 instructions read only K-major operands from shared memory
    return _side(a, half or matmul.split, False), _side(b, half and tiling.j % 64 == 0, matmul.split)


def _side(layouts: tuple[Layout, ...], may_transpose: bool, split: bool) -> Side:
    if may_transpose and not all(each.fits_tma for each in layouts) and all(each.transposed.fits_tma for each in layouts):
        return Side(layouts, False, (False,) * len(layouts), split)
    return Side(layouts, True, tuple(split or not layout.fits_tma for layout in layouts), split)


def load(
    side: Side, views: Sequence[View], length: int, sharers: int, tf32: bool, workspace: Workspace
) -> tuple[list[Launch], list[TensorMap]]:
    """The launches that pack a side, and its maps. `sharers` CTAs each load a part of a tile `length` long."""
    launches, maps = [], []
    for view, packed in zip(views, side.packed, strict=True):
        if packed:
            launch, view = _pack(view, side.split, workspace)
            launches.append(launch)
        rows = length if side.k_major else ROW_BYTES // view.layout.dtype.itemsize
        maps.append(TensorMap(view if side.k_major else view.transposed, rows // sharers, tf32))
    return launches, maps


def _pack(view: View, split: bool, workspace: Workspace) -> tuple[Launch, View]:
    (length, depth), strides = view.layout.shape, view.layout.strides
    if split:
        packed = workspace.tensor((length, 2 * round_up(depth, ROW_BYTES // 4)), torch.float32)
    else:
        packed = workspace.tensor((length, depth), view.layout.dtype)
    source = Source("pack.cuh")
    tensors = source.tensor("from", view), source.tensor("to", packed, aligned=True)
    sizes = source.integer("length", length), source.integer("depth", depth)
    flags = ", ".join(str(flag).lower() for flag in (split, 0 < strides[0] < strides[1]))
    source.line(f"pack_operand<{flags}>({', '.join((*tensors, *sizes))});")
    blocks = ceil_div(length, _PACK_SIDE) * ceil_div(depth, _PACK_SIDE)
    return source.launch("fxfuse_split" if split else "fxfuse_pack", blocks, _PACK_THREADS), packed
