"""Layers whose weights have eight bits and a scale for each output, and those that quantise their inputs too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Model, Must, Workload, shape_text
from benchmarks.cases.blocks import at_shape

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


class Int8Linear(nn.Module):
    weight: Tensor
    scale: Tensor

    def __init__(self, k: int, n: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (n, k), dtype=torch.int8))
        self.register_buffer("scale", (1 + torch.rand(n)) / (127 * k**0.5))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


def scaled_mm(
    x: Tensor, w: Tensor, rows: Tensor, columns: Tensor, dtype: torch.dtype, fast: bool, bias: Tensor | None = None
) -> Tensor:
    """`torch._scaled_mm`. It is spelt out for float64, and for the CPU, whose kernel lacks most forms."""
    if dtype != torch.float64 and (x.is_cuda or torch.compiler.is_compiling()):
        return torch._scaled_mm(x, w, rows, columns, bias, out_dtype=dtype, use_fast_accum=fast)
    return (x.double() @ w.double() * rows * columns + (0 if bias is None else bias)).to(dtype)


def in_float8(x: Tensor) -> tuple[Tensor, Tensor]:
    """With a float32 scale for each row."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / _LARGEST
    return (x / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn), scale


class Float8Linear(nn.Module):
    weight: Tensor
    scale: Tensor

    def __init__(self, k: int, n: int) -> None:
        super().__init__()
        for name, tensor in zip(("weight", "scale"), in_float8(torch.randn(n, k) / k**0.5), strict=True):
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        small, scale = in_float8(x)
        return scaled_mm(small, self.weight.T, scale, self.scale.T, x.dtype, fast=True)


def mlp(layer: Callable[[int, int], nn.Module], residual: bool, m: int, k: int, n: int) -> Workload:
    def forward(p: Model, x: Tensor) -> Tensor:
        y: Tensor = p.down(F.silu(p.gate(x)) * p.up(x))
        return x + y if residual else y

    return Workload(Model(forward, gate=layer(k, n), up=layer(k, n), down=layer(n, k)), (torch.randn(m, k),))


def cases() -> Iterator[Case]:
    int8, fp8 = functools.partial(mlp, Int8Linear, False), functools.partial(mlp, Float8Linear, True)
    for label, block, shape, must in (
        ("int8-decode", int8, (16, 4096, 14336), Must(3, peak_mib=16)),
        ("int8-batch", int8, (256, 4096, 14336), None),
        ("fp8-mlp", fp8, (8192, 2048, 8192), Must(1.10)),
    ):
        yield Case("quantised", label, "bf16", shape_text(shape), functools.partial(at_shape, block, shape), 1.5, must)
