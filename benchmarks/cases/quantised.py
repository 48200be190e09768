"""Layers whose weights have eight bits, and a scale for each output."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Model, Must, Workload, shape_text
from benchmarks.cases.blocks import at_shape


class Int8Linear(nn.Module):
    weight: Tensor
    scale: Tensor

    def __init__(self, k: int, n: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (n, k), dtype=torch.int8))
        self.register_buffer("scale", (1 + torch.rand(n)) / (127 * k**0.5))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


def int8_mlp(m: int, k: int, n: int) -> Workload:
    layers = {"gate": Int8Linear(k, n), "up": Int8Linear(k, n), "down": Int8Linear(n, k)}
    return Workload(Model(lambda p, x: p.down(F.silu(p.gate(x)) * p.up(x)), **layers), (torch.randn(m, k),))


def cases() -> Iterator[Case]:
    for label, rows, must in (("int8-decode", 16, Must(3, peak_mib=16)), ("int8-batch", 256, None)):
        shape = (rows, 4096, 14336)
        yield Case(
            "quantised", label, "bf16", shape_text(shape), functools.partial(at_shape, int8_mlp, shape), 1.5, must
        )
