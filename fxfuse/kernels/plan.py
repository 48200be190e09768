"""The Plan: everything that running a Program takes, as data.

A call's buffers are numbered: its inputs, then the tensors that it returns, then one workspace.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from fxfuse.ir.program import Output
from fxfuse.kernels.target import LINE_BYTES, VECTOR_BYTES, Layout

_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Address:
    buffer: int
    offset: int = 0  # bytes


@dataclass(frozen=True)
class View:
    """A tensor in one of the call's buffers."""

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
    """A TMA descriptor for a view with contiguous rows. A box is swizzled at its width, and lies in one sample."""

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
    def shape(self) -> tuple[int, ...]:
        """Innermost first, as TMA counts: columns, rows and, if the view is batched, samples."""
        layout = self.view.layout
        return (*layout.shape[::-1], layout.samples)[: self.rank]

    @property
    def pitches(self) -> tuple[int, ...]:
        """Bytes from one row, and one sample, to the next. TMA wants an aligned number even if there is no next row."""
        layout = self.view.layout
        row = layout.strides[0] if layout.shape[0] > 1 else layout.shape[1]
        pitches = round_up(row * layout.dtype.itemsize, VECTOR_BYTES), layout.sample_stride * layout.dtype.itemsize
        return pitches[: self.rank - 1]

    @property
    def box(self) -> tuple[int, ...]:
        return (self.box_bytes // self.view.layout.dtype.itemsize, self.box_rows, 1)[: self.rank]

    @property
    def rank(self) -> int:
        return 3 if self.view.layout.batched else 2


Argument = Struct | TensorMap


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str = field(repr=False)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    ctas: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    crew: int = 0  # if not 0, any multiple of so many CTAs can do the work, and no more should start than run at once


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

    def tensor(self, shape: tuple[int, int], dtype: torch.dtype, samples: int = 1) -> View:
        """A tensor for each sample, whose rows, unless they are short, start on cache lines."""
        stride = round_up(shape[1], (LINE_BYTES if shape[1] >= 64 else VECTOR_BYTES) // dtype.itemsize)
        return self._rows(samples, shape, stride, dtype)

    def vector(self, length: int, dtype: torch.dtype, samples: int = 1) -> View:
        """A contiguous [length, 1] tensor for each sample."""
        return self._rows(samples, (length, 1), 1, dtype)

    def _rows(self, samples: int, shape: tuple[int, int], stride: int, dtype: torch.dtype) -> View:
        layout = Layout.strided((samples, *shape), (shape[0] * stride, stride, 1), dtype)
        return View(self.reserve(samples * shape[0] * stride * dtype.itemsize), layout)


def output_view(output: Output, buffer: int, sizes: Sequence[int]) -> View:
    """Halves that meet within a vector are both taken for unaligned, so that no wide store lies across their border."""
    shape, strides, dtype = output.layout(sizes)
    aligned = not output.half or shape[-1] * dtype.itemsize % VECTOR_BYTES == 0
    return View(Address(buffer, output.offset(sizes) * dtype.itemsize), Layout.strided(shape, strides, dtype, aligned))


def divisor(number: int) -> tuple[int, int, int]:
    """The fields of a Divisor, in `types.cuh`."""
    shift = (number - 1).bit_length()
    return number, (((1 << shift) - number) << 32) // number + 1, shift


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
