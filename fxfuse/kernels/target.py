"""What a Plan is made for: the GPU, and the layout of each tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fxfuse.ir.program import Program
from fxfuse.reasons import Why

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
        return Why.OLD_GPU(gpu=self.name, architecture=self.architecture)


H100 = Gpu("NVIDIA H100", (9, 0), 132, 232448)
SMALLEST_SHARED_MEMORY = 101376  # of any supported GPU


@dataclass(frozen=True)
class Layout:
    """A 2-D tensor, or one for each sample, without its data. Strides count elements."""

    shape: tuple[int, int]
    strides: tuple[int, int]
    dtype: torch.dtype
    aligned: bool = True  # whether the first element lies on a 16-byte boundary
    samples: int = 1
    sample_stride: int = 0  # 0 if there is one sample, or if the tensor was expanded to several

    @staticmethod
    def strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, aligned: bool = True) -> Layout:
        """For [rows, columns] or [samples, rows, columns]."""
        samples = shape[0] if len(shape) == 3 else 1
        sample_stride = strides[0] if samples > 1 else 0
        return Layout((shape[-2], shape[-1]), (strides[-2], strides[-1]), dtype, aligned, samples, sample_stride)

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout.strided(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES == 0)

    @staticmethod
    def of_example(tensor: torch.Tensor) -> Layout:
        """For a tensor with no data, whose storage will be aligned."""
        aligned = tensor.storage_offset() * tensor.dtype.itemsize % VECTOR_BYTES == 0
        return Layout.strided(tensor.shape, tensor.stride(), tensor.dtype, aligned)

    @property
    def batched(self) -> bool:
        """Whether each sample has elements of its own. If not, a kernel sees one 2-D tensor that they all share."""
        return self.sample_stride != 0

    @property
    def copies(self) -> int:
        """How many 2-D tensors there are in memory."""
        return self.samples if self.batched else min(self.samples, 1)

    @property
    def transposed(self) -> Layout:
        return Layout(self.shape[::-1], self.strides[::-1], self.dtype, self.aligned, self.samples, self.sample_stride)

    @property
    def vectorizable(self) -> bool:
        """Whether every row is contiguous and starts on a 16-byte boundary."""
        return self.aligned and self.strides[1] == 1 and self.row_alignment >= VECTOR_BYTES

    @property
    def fits_tma(self) -> bool:
        """TMA also wants rows that do not overlap, as those of an expanded tensor do."""
        return self.vectorizable and (self.shape[0] == 1 or self.strides[0] >= self.shape[1])

    @property
    def row_alignment(self) -> int:
        """The bytes, up to a line of L2, that the distance between any two rows is a multiple of."""
        elements = math.gcd(self.strides[0] * (self.shape[0] > 1), self.sample_stride)
        return math.gcd(elements * self.dtype.itemsize, LINE_BYTES)

    @property
    def bytes(self) -> int:
        return self.copies * self.shape[0] * self.shape[1] * self.dtype.itemsize


def samples_of(program: Program, layouts: Iterable[Layout]) -> int:
    """B, for a call with these inputs. A routed Program has no samples: its 3-D layouts count experts."""
    return 1 if program.routed else next((layout.samples for layout in layouts if layout.samples != 1), 1)


def is_empty(layouts: Sequence[Layout], sizes: Sequence[int]) -> bool:
    """Whether B, M, N or K is 0. No kernel runs such a call."""
    return 0 in sizes[:2] or not all(layout.bytes for layout in layouts)
