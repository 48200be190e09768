"""What a Plan is made for: the GPU, and the layout of each tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

VECTOR_BYTES = 16  # the alignment that TMA and vector loads need
LINE_BYTES = 128  # of a line of L2


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one CTA may ask for
    portable: bool = False  # makes a Hopper card run the code that the other GPUs run

    @property
    def hopper(self) -> bool:
        """Whether the kernels may use TMA, wgmma, clusters and overlapped launches."""
        return self.capability == (9, 0) and not self.portable

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability) + "a" * self.hopper

    @property
    def refusal(self) -> str | None:
        """Why the kernels cannot run on this GPU, if they cannot."""
        if self.capability >= (8, 0):
            return None
        return f"{self.name} is {self.architecture}, and the kernels need sm_80 or later"


H100 = Gpu("NVIDIA H100", (9, 0), 132, 232448)
SMALLEST_SHARED_MEMORY = 101376  # of any supported GPU


@dataclass(frozen=True)
class Layout:
    """A 2-D tensor without its data. Strides count elements."""

    shape: tuple[int, int]
    strides: tuple[int, int]
    dtype: torch.dtype
    aligned: bool = True  # whether the first element lies on a 16-byte boundary

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
        return Layout((rows, columns), (row_stride, column_stride), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES == 0)

    @staticmethod
    def of_example(tensor: torch.Tensor) -> Layout:
        """For a tensor with no data, whose storage will be aligned."""
        (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
        aligned = tensor.storage_offset() * tensor.dtype.itemsize % VECTOR_BYTES == 0
        return Layout((rows, columns), (row_stride, column_stride), tensor.dtype, aligned)

    @property
    def transposed(self) -> Layout:
        return Layout(self.shape[::-1], self.strides[::-1], self.dtype, self.aligned)

    @property
    def vectorizable(self) -> bool:
        """Whether every row is contiguous and starts on a 16-byte boundary."""
        pitch = self.strides[0] * self.dtype.itemsize
        return self.aligned and self.strides[1] == 1 and (self.shape[0] == 1 or pitch % VECTOR_BYTES == 0)

    @property
    def fits_tma(self) -> bool:
        """TMA also wants rows that do not overlap, as those of an expanded tensor do."""
        return self.vectorizable and (self.shape[0] == 1 or self.strides[0] >= self.shape[1])

    @property
    def row_alignment(self) -> int:
        """The bytes, up to a line of L2, that the distance between rows is a multiple of."""
        return math.gcd(self.strides[0] * self.dtype.itemsize * (self.shape[0] > 1), LINE_BYTES)

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize


def is_empty(layouts: Sequence[Layout], sizes: Sequence[int]) -> bool:
    """Whether M, N or K is 0. No kernel runs such a call."""
    return 0 in sizes[:2] or not all(layout.bytes for layout in layouts)
