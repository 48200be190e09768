"""The Plan: everything that running a Program takes, as data.

A call's buffers are numbered: its inputs, then its outputs, then one workspace.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from fxfuse.kernels.target import LINE_BYTES, VECTOR_BYTES, Layout

_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Address:
    buffer: int
    offset: int = 0  # bytes


@dataclass(frozen=True)
class View:
    """A 2-D tensor in one of the call's buffers."""

    address: Address
    layout: Layout

    @property
    def transposed(self) -> View:
        return replace(self, layout=self.layout.transposed)


@dataclass(frozen=True)
class Struct:
    """A kernel argument that is passed by value. `format` is as in the `struct` module."""

    format: str
    fields: tuple[int | Address, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor for a view with contiguous rows. Its boxes are swizzled at their own width."""

    view: View
    box_rows: int
    round_to_tf32: bool = False
    box_bytes: int = 128  # or 64 or 32

    @property
    def element(self) -> str:
        """The name of the driver's type."""
        kind = "TFLOAT32" if self.round_to_tf32 else f"UINT{8 * self.view.layout.dtype.itemsize}"
        return f"CU_TENSOR_MAP_DATA_TYPE_{kind}"

    @property
    def promotion(self) -> str:
        """The name of the driver's size for the reads that fill L2.

        A row of a box that straddles two lines would pull in up to four, which slows the main loop by up to 15%.
        """
        return f"CU_TENSOR_MAP_L2_PROMOTION_L2_{256 if self.view.layout.row_alignment == LINE_BYTES else 128}B"

    @property
    def pitch(self) -> int:
        """Bytes from one row to the next. TMA wants an aligned number even where there is no next row."""
        layout = self.view.layout
        elements = layout.strides[0] if layout.shape[0] > 1 else layout.shape[1]
        return round_up(elements * layout.dtype.itemsize, VECTOR_BYTES)


Argument = Struct | TensorMap


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str = field(repr=False)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    elastic: bool = False  # whether fewer clusters would do the same work, as they should if not all can run at once


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    workspace_bytes: int


class Workspace:
    """Hands out parts of the buffer that a call's kernels pass their results through."""

    def __init__(self, buffer: int) -> None:
        self.buffer, self.bytes = buffer, 0

    def reserve(self, count: int) -> Address:
        address = Address(self.buffer, self.bytes)
        self.bytes += round_up(count, _WORKSPACE_ALIGNMENT)
        return address

    def tensor(self, shape: tuple[int, int], dtype: torch.dtype) -> View:
        """A tensor whose rows, unless they are short, start on cache lines."""
        stride = round_up(shape[1], (LINE_BYTES if shape[1] >= 64 else VECTOR_BYTES) // dtype.itemsize)
        return View(self.reserve(shape[0] * stride * dtype.itemsize), Layout(shape, (stride, 1), dtype))

    def vector(self, length: int, dtype: torch.dtype) -> View:
        """A contiguous [length, 1] tensor."""
        return View(self.reserve(length * dtype.itemsize), Layout((length, 1), (1, 1), dtype))


def divisor(number: int) -> tuple[int, int, int]:
    """The fields of a Divisor, in `types.cuh`."""
    shift = (number - 1).bit_length()
    return number, (((1 << shift) - number) << 32) // number + 1, shift


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
