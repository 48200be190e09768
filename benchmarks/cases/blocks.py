"""The blocks that real models are made of, in bf16, for inference and for training."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Model, Must, Size, Workload, footprint, shape_text, upcast


def gelu(m: int, k: int, n: int) -> Workload:
    return Workload(nn.Sequential(nn.Linear(k, n), nn.GELU()), (torch.randn(m, k),))


def swiglu(m: int, k: int, n: int) -> Workload:
    gate, up = nn.Linear(k, n, bias=False), nn.Linear(k, n, bias=False)
    return Workload(Model(lambda p, x: F.silu(p.gate(x)) * p.up(x), gate=gate, up=up), (torch.randn(m, k),))


def add_norm(m: int, k: int, n: int) -> Workload:
    model = Model(lambda p, x, skip: p.norm(p.linear(x) + skip), linear=nn.Linear(k, n), norm=nn.LayerNorm(n))
    return Workload(model, (torch.randn(m, k), torch.randn(m, n)))


def nearest(m: int, k: int, n: int) -> Workload:
    return Workload(Model(lambda p, x: p.linear(x).argmax(dim=1), linear=nn.Linear(k, n)), (torch.randn(m, k),))


def contrastive(m: int, k: int, n: int) -> Workload:
    def forward(_: Model, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
        logits = a @ b.T * (1 / 0.07)
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    a, b = F.normalize(torch.randn(m, k)), F.normalize(torch.randn(n, k))
    return Workload(Model(forward), (a, b, torch.arange(m)))


def head(m: int, k: int, n: int) -> Workload:
    def forward(p: Model, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(upcast(p.linear(x)), labels)

    model = Model(forward, linear=nn.Linear(k, n, bias=False))
    return Workload(model, (torch.randn(m, k), torch.randint(n, (m,))), pieces=max(4, m // 2048))


def mlp(m: int, k: int, n: int) -> Workload:
    model = nn.Sequential(nn.Linear(k, n), nn.GELU(), nn.Linear(n, k))
    return Workload(model, (torch.randn(m, k),), upstream=torch.randn(m, k))


def swiglu_mlp(m: int, k: int, n: int) -> Workload:
    gated = swiglu(m, k, n)
    model = nn.Sequential(gated.model, nn.Linear(n, k, bias=False))
    return Workload(model, gated.inputs, upstream=torch.randn(m, k))


Block = Callable[[int, int, int], Workload]

_SMALL_HEAD, _LARGE_HEAD, _LONG_HEAD = (8192, 768, 50257), (8192, 2048, 128256), (32768, 2048, 128256)
_BLOCKS: list[tuple[str, Block, tuple[int, int, int], Must]] = [
    ("gelu", gelu, (16384, 768, 3072), Must(1.5)),
    ("swiglu", swiglu, (8192, 2048, 8192), Must(1.08)),
    ("add-norm", add_norm, (16384, 768, 768), Must(1.3)),
    ("nearest", nearest, (65536, 128, 16384), Must(3.0, peak_mib=64)),
    ("contrastive", contrastive, (16384, 512, 16384), Must(1.4, peak_mib=64)),
    ("head-small", head, _SMALL_HEAD, Must(1.8, peak_mib=64)),
    ("head-large", head, _LARGE_HEAD, Must(1.15, peak_mib=64)),
    ("mlp-train", mlp, (16384, 768, 3072), Must(1.2)),
    ("swiglu-train", swiglu_mlp, (8192, 2048, 8192), Must(1.04)),
    ("head-small-train", head, _SMALL_HEAD, Must(1.55)),
    ("head-large-train", head, _LARGE_HEAD, Must(1.15)),
]


def at_shape(block: Block, shape: tuple[int, int, int], size: Size, train: bool = False) -> Workload:
    workload = block(*map(size, shape))
    workload.inputs[0].requires_grad_(train)  # inside a network, the input of a block needs its gradient too
    return workload


def cases() -> Iterator[Case]:
    for label, block, shape, must in _BLOCKS:
        train = label.endswith("-train")
        make = functools.partial(at_shape, block, shape, train=train)
        yield Case("blocks", label, "bf16", shape_text(shape), make, footprint(shape, "bf16") + train, must, train)
    shape, must = _LONG_HEAD, Must(1.0, peak_mib=1760)
    make = functools.partial(at_shape, head, shape, train=True)
    yield Case("blocks", "low-memory-train", "bf16", shape_text(shape), make, 14, must, True, low_memory=True)
