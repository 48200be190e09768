"""Decides how the main loop reads a matmul's operands: as they are if it can, or else as packed copies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from fxfuse.ir.program import Program
from fxfuse.kernels.plan import View
from fxfuse.kernels.schedule.tiling import Schedule
from fxfuse.kernels.target import LINE_BYTES, Layout

T = TypeVar("T", Layout, View)


@dataclass(frozen=True)
class Side:
    """How the tensor cores' A or B is read. Its operands are [length, K]."""

    layouts: tuple[Layout, ...]
    k_major: bool
    packed: tuple[bool, ...]
    split: bool  # or scaled: either way it is always packed

    @property
    def aligned(self) -> bool:
        """Whether it can be read 16 bytes at a time."""
        return all(layout.vectorizable for layout in self._in_place(0))

    @functools.cached_property
    def row_alignment(self) -> int:
        """In bytes, of the rows that the main loop mostly reads. Those of a packed copy start on lines of L2."""
        deep = self._in_place(max(layout.shape[1] for layout in self.layouts) // 8)
        return min((layout.row_alignment for layout in deep), default=LINE_BYTES)

    def _in_place(self, depth: int) -> list[Layout]:
        """The operands of at least this K that are not packed, with their rows as the main loop reads them."""
        pairs = zip(self.layouts, self.packed, strict=True)
        return [x if self.k_major else x.transposed for x, packed in pairs if not packed and x.shape[1] >= depth]

    @property
    def packed_bytes(self) -> int:
        """Of the operands that are copied."""
        return sum(layout.bytes for layout, packed in zip(self.layouts, self.packed, strict=True) if packed)


def operands_of(program: Program, inputs: Sequence[T]) -> tuple[tuple[T, ...], tuple[T, ...]]:
    """A call's left and right operands, in the order and the orientation that a Matmul has them in."""
    terms = list(zip(*(product.terms for product in program.products), strict=True))
    rights = tuple(inputs[right.position].transposed for pairs in terms for _, right in pairs)
    return tuple(inputs[pairs[0][0].position] for pairs in terms), rights


def sides(schedule: Schedule) -> tuple[Side, Side]:
    matmul, tiling = schedule.matmul, schedule.tiling
    a, b = (matmul.rights, matmul.lefts) if tiling.swapped else (matmul.lefts, matmul.rights)
    # TF32 and 8-bit instructions read only K-major operands from shared memory, and so does the loop that widens.
    half = matmul.dtype.itemsize == 2 and not matmul.widened
    # An expert's rows start anywhere, but a box must start on 16 bytes.
    a_side = _side(a, (half or matmul.split or tiling.portable) and not matmul.experts, False, tiling.portable)
    return a_side, _side(b, half and tiling.j % 64 == 0, matmul.split, tiling.portable)


@functools.lru_cache(maxsize=256)  # most tilings of one product read it alike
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
