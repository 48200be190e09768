"""Token-by-token decoding and tiny layers, where the host's time counts and the right answer may be not to fuse."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.case import Case, Must, Workload, footprint, shape_text
from benchmarks.cases import blocks


def classifier(m: int, k: int, n: int) -> Workload:
    model = nn.Sequential(nn.Linear(k, n), nn.ReLU(), nn.Linear(n, n), nn.ReLU(), nn.Linear(n, 10), nn.LogSoftmax(1))
    return Workload(model, (torch.randn(m, k),))


def softmax(m: int, k: int, n: int) -> Workload:
    return Workload(nn.Sequential(nn.Linear(k, n), nn.Softmax(1)), (torch.randn(m, k),))


_ROWS: list[tuple[str, str, blocks.Block, tuple[int, int, int]]] = [
    ("decode-gelu", "bf16", blocks.gelu, (1, 768, 3072)),
    ("decode-gelu", "fp32", blocks.gelu, (1, 768, 3072)),
    ("decode-swiglu", "bf16", blocks.swiglu_mlp, (1, 4096, 14336)),
    ("decode-swiglu-32", "bf16", blocks.swiglu_mlp, (32, 4096, 14336)),
    ("decode-add-norm-8", "bf16", blocks.add_norm, (8, 4096, 4096)),
    ("decode-greedy", "bf16", blocks.nearest, (1, 2048, 128256)),
    ("decode-sample-16", "fp32", softmax, (16, 768, 50257)),
    ("tiny-gelu", "fp32", blocks.gelu, (8, 32, 32)),
    ("tiny-gelu", "bf16", blocks.gelu, (64, 256, 256)),
    ("tiny-classifier", "fp32", classifier, (128, 784, 256)),
    ("tiny-add-norm", "bf16", blocks.add_norm, (512, 384, 384)),
    ("tiny-router", "bf16", softmax, (4096, 1024, 8)),
]


def cases() -> Iterator[Case]:
    for label, precision, block, shape in _ROWS:
        make, gib = functools.partial(blocks.at_shape, block, shape), footprint(shape, precision)
        yield Case("small", label, precision, shape_text(shape), make, gib, Must(0.97), wall=True)
