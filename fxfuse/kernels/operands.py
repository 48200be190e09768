"""Brings a matmul's operands into a form that the main loop reads: as they are if it can, or else as packed copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxfuse.kernels.plan import Launch, View, Workspace, ceil_div, round_up
from fxfuse.kernels.source import Source
from fxfuse.kernels.target import LINE_BYTES, Layout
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
    def aligned(self) -> bool:
        """Whether it can be read 16 bytes at a time."""
        return all(layout.vectorizable for layout in self._in_place)

    @property
    def row_alignment(self) -> int:
        """In bytes, of the rows that the main loop reads. Those of a packed copy start on lines of L2."""
        return min((layout.row_alignment for layout in self._in_place), default=LINE_BYTES)

    @property
    def _in_place(self) -> list[Layout]:
        """The operands that are not packed, with their rows as the main loop reads them."""
        pairs = zip(self.layouts, self.packed, strict=True)
        return [layout if self.k_major else layout.transposed for layout, packed in pairs if not packed]

    @property
    def packing_bytes(self) -> int:
        """The memory traffic of making the copies."""
        copied = sum(layout.bytes for layout, packed in zip(self.layouts, self.packed, strict=True) if packed)
        return copied * (3 if self.split else 2)


def sides(matmul: Matmul, tiling: Tiling) -> tuple[Side, Side]:
    a, b = (matmul.rights, (matmul.left,)) if tiling.swapped else ((matmul.left,), matmul.rights)
    half = matmul.dtype.itemsize == 2  # TF32 instructions read only K-major operands from shared memory
    a_side = _side(a, half or matmul.split or tiling.portable, False, tiling.portable)
    return a_side, _side(b, half and tiling.j % 64 == 0, matmul.split, tiling.portable)


def _side(layouts: tuple[Layout, ...], may_transpose: bool, split: bool, portable: bool) -> Side:
    if portable and not split:  # it reads any strides, though quickly only along the shorter one
        k_major = not (may_transpose and all(0 < each.strides[0] < each.strides[1] for each in layouts))
        return Side(layouts, k_major, (False,) * len(layouts), split)
    if (
        may_transpose
        and not all(each.fits_tma for each in layouts)
        and all(each.transposed.fits_tma for each in layouts)
    ):
        return Side(layouts, False, (False,) * len(layouts), split)
    return Side(layouts, True, tuple(split or not layout.fits_tma for layout in layouts), split)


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
    copies, squares = view.layout.copies, ceil_div(length, _PACK_SIDE) * ceil_div(depth, _PACK_SIDE)
    columns = 2 * round_up(depth, ROW_BYTES // 4) if split else depth
    packed = workspace.tensor((length, columns), view.layout.dtype, copies)
    source = Source("pack.cuh", sample="blockIdx.x / squares")
    tensors = source.tensor("from", view), source.tensor("to", packed, aligned=True)
    sizes = source.integer("length", length), source.integer("depth", depth)
    square = f"blockIdx.x % {source.integer('squares', squares)}" if copies > 1 else "blockIdx.x"
    flags = ", ".join(str(flag).lower() for flag in (split, 0 < strides[0] < strides[1]))
    source.line(f"pack_operand<{flags}>({', '.join((*tensors, *sizes, square))});")
    return source.launch("fxfuse_split" if split else "fxfuse_pack", copies * squares, _PACK_THREADS), packed
