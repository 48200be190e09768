"""Forced bf16 regions over a grid of shapes, to be held against the bare matmul: is the epilogue free?"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.case import Case, Model, Workload, footprint, shape_text
from benchmarks.cases.blocks import at_shape

ROWS = (1, 16, 128, 1024, 8192, 65536)
DEPTHS = (128, 512, 2048, 8192, 32768)
WIDTH = 4096
_LARGEST_INPUT = 1 << 29  # elements; leaves out only 65536 x 32768, whose float64 copy takes 16 GiB


def gelu(m: int, k: int, n: int) -> Workload:
    # The tanh form, because that is the one cuBLASLt's epilogue computes.
    linear, x = nn.Linear(k, n), torch.randn(m, k)
    model = Model(lambda p, x: F.gelu(p.linear(x), approximate="tanh"), linear=linear)
    rival = functools.partial(torch._addmm_activation, linear.bias, x, linear.weight.detach().T, use_gelu=True)
    return Workload(model, (x,), rival=rival)


def logsumexp(m: int, k: int, n: int) -> Workload:
    model = Model(lambda p, x: torch.logsumexp(p.linear(x), dim=1), linear=nn.Linear(k, n))
    return Workload(model, (torch.randn(m, k),))


def cases() -> Iterator[Case]:
    for (i, m), (j, k) in itertools.product(enumerate(ROWS), enumerate(DEPTHS)):
        if m * k > _LARGEST_INPUT:
            continue
        block = (gelu, logsumexp)[(i + j) % 2]  # a chequerboard: each M and each K meets both kinds
        shape = (m, k, WIDTH)
        make, gib = functools.partial(at_shape, block, shape), footprint(shape, "bf16")
        yield Case("floor", f"{block.__name__}-m{m}-k{k}", "bf16", shape_text(shape), make, gib, force=True)
