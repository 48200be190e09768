"""The four founding models: `nn.Linear(8192, 8192)` and a tail, on `torch.rand` inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Model, Must, Size, Workload, footprint, shape_text

WIDTH = 8192


def lse_chain(y: Tensor) -> Tensor:
    y = torch.logsumexp(y, dim=1, keepdim=True)
    return F.gelu(F.gelu(F.leaky_relu(F.leaky_relu(y, 0.01), 0.01)))


def gelu_softmax(y: Tensor) -> Tensor:
    return F.softmax(F.gelu(y), dim=1)


def max_center(y: Tensor, max_dim: int = 1, mean_dim: int = 1) -> Tensor:
    y = torch.max(y, dim=max_dim, keepdim=True).values
    return F.gelu(y - y.mean(dim=mean_dim, keepdim=True))


def _tail(tail: Callable[[Tensor], Tensor], size: Size) -> Workload:
    model = Model(lambda m, x: tail(m.linear(x)), linear=nn.Linear(size(WIDTH), size(WIDTH)))
    return Workload(model, (torch.rand(size(1024), size(WIDTH)),))


def _mean_residual(size: Size) -> Workload:
    def forward(m: Model, x: Tensor) -> Tensor:
        original = x.clone().detach()
        y = (m.linear(x) - m.offset).mean(dim=1, keepdim=True)
        return F.gelu(torch.logsumexp(y, dim=1, keepdim=True)) + original

    width = size(WIDTH)
    model = Model(forward, linear=nn.Linear(width, width), offset=nn.Parameter(torch.randn(width)))
    return Workload(model, (torch.rand(size(2048), width),))


def cases() -> Iterator[Case]:
    tails: list[tuple[str, Callable[[Tensor], Tensor], float, float]] = [  # with the musts in fp32 and bf16
        ("lse-chain", lse_chain, 4.05, 1.00),
        ("gelu-softmax", gelu_softmax, 3.95, 1.18),
        # max-center is zero for any finite input; its two variants are not.
        ("max-center", max_center, 4.05, 0.98),
        ("max-center-max0", functools.partial(max_center, max_dim=0), 3.3, 0.98),
        ("max-center-mean0", functools.partial(max_center, mean_dim=0), 3.3, 0.98),
    ]
    for precision in ("fp32", "tf32", "bf16"):
        shape = (1024, WIDTH, WIDTH)
        for label, tail, fp32, bf16 in tails:
            must = Must({"fp32": fp32, "tf32": 0.98, "bf16": bf16}[precision])
            make = functools.partial(_tail, tail)
            yield Case("founding", label, precision, shape_text(shape), make, footprint(shape, precision), must)
        shape = (2048, WIDTH, WIDTH)
        must, gib = Must(25 if precision == "fp32" else 4), footprint(shape, precision)
        yield Case("founding", "mean-residual", precision, shape_text(shape), _mean_residual, gib, must, algebra=True)
