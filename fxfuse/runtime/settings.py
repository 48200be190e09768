"""PyTorch's settings for cuBLAS, and what each means for a product of ours. docs/settings.md lists them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxfuse.host import saved
from fxfuse.host.cuda import fp32_precision, reserved_multiprocessors
from fxfuse.ir.extent import ProgramError
from fxfuse.ir.program import Program
from fxfuse.kernels.target import Gpu
from fxfuse.reasons import Why

# Rotary embeddings get their angles from a product with K = 1, and need every bit of it.
MIN_SPLIT_DEPTH = 16
_LARGEST_CLUSTER = 8


def float32_mode() -> str:
    """How cuBLAS would multiply float32 now: "ieee", "tf32", or a way that only it has, such as "bfx9"."""
    mode = fp32_precision()
    vetoed = mode == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    return "ieee" if vetoed or mode == "none" else mode


@dataclass(frozen=True)
class Settings:
    """Those that decide whether a region is taken, as they stood at one moment."""

    float32: str
    float16_sums: bool
    whole_sums: tuple[torch.dtype, ...]  # the dtypes for which cuBLAS may not split K
    offloads: bool  # whether hooks get the tensors that are saved for a backward, and may drop the gaps between rows

    @staticmethod
    def now() -> Settings:
        matmul = torch.backends.cuda.matmul
        may_split = {
            torch.float16: matmul.allow_fp16_reduced_precision_reduction_split_k,
            torch.bfloat16: matmul.allow_bf16_reduced_precision_reduction_split_k,
        }
        whole_sums = tuple(dtype for dtype, allowed in may_split.items() if not allowed)
        return Settings(float32_mode(), matmul.allow_fp16_accumulation, whole_sums, saved.hooks() is not None)

    def precision(self, dtype: torch.dtype) -> str:
        """A Program's, for a product of this dtype. Raises ProgramError if the product must stay with cuBLAS."""
        if dtype in self.whole_sums:
            raise ProgramError(Why.NO_SPLIT_K(dtype=dtype))
        if dtype == torch.float16 and self.float16_sums:
            raise ProgramError(Why.FP16_SUMS())
        if dtype != torch.float32:
            return "native"
        if self.float32 not in ("ieee", "tf32"):
            raise ProgramError(Why.FP32_PRECISION(mode=self.float32))
        return "tf32" if self.float32 == "tf32" else "split"


def at_call(program: Program, inputs: Sequence[torch.Tensor]) -> Program | None:
    """The Program with the precision that a call must have now. None leaves the product to cuBLAS.

    The text of a Program says only what it was judged for. A backward, a cached graph or a saved one may run under
    another setting. A float32 Program that says "native" may use TF32, but is never split.
    """
    if not program.products or program.products[0].args[0].dtype != torch.float32:
        return program
    mode = float32_mode()
    if mode == "tf32":
        return dataclasses.replace(program, precision="tf32")
    deep = program.depth(inputs) >= MIN_SPLIT_DEPTH
    may_split = program.precision == "split" or (program.precision == "tf32" and deep)
    return dataclasses.replace(program, precision="split") if mode == "ieee" and may_split else None


def carved_out(gpu: Gpu) -> Gpu:
    """The GPU without the multiprocessors that matmuls are to leave free, usually for communication."""
    if reserved := reserved_multiprocessors():
        return dataclasses.replace(gpu, multiprocessors=max(gpu.multiprocessors - reserved, _LARGEST_CLUSTER))
    return gpu
