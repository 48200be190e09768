"""Vocabulary heads and searches: products so wide that reading them back costs as much as computing them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Model, Must, Workload, footprint, shape_text, upcast
from benchmarks.cases.blocks import Block, at_shape, head


def logprob_entropy(m: int, k: int, n: int) -> Workload:
    def forward(p: Model, x: Tensor, tokens: Tensor) -> Tensor:
        logits = upcast(p.linear(x)) / 0.7
        chosen = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
        return torch.stack([chosen, logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)], -1)

    model = Model(forward, linear=nn.Linear(k, n, bias=False))
    return Workload(model, (torch.randn(m, k), torch.randint(n, (m,))), pieces=8)


def head_upcast(m: int, k: int, n: int) -> Workload:
    def forward(p: Model, x: Tensor, tokens: Tensor) -> Tensor:
        return F.linear(upcast(x), upcast(p.linear.weight)).log_softmax(-1).gather(-1, tokens[:, None])

    model = Model(forward, linear=nn.Linear(k, n, bias=False))
    return Workload(model, (torch.randn(m, k), torch.randint(n, (m,))), pieces=4)


def head_masked(m: int, k: int, n: int) -> Workload:
    """Eight sequences, of which the first halves are prompts and have no labels."""
    workload = head(m, k, n)
    labels = workload.inputs[1]
    labels.view(8, 2, -1)[:, 0] = -100
    return replace(workload, terms=labels >= 0)


def distill(m: int, k: int, n: int) -> Workload:
    """The teacher is twice as wide, and frozen."""

    def forward(p: Model, x: Tensor, teachers: Tensor) -> Tensor:
        ours, theirs = (upcast(logits).div(2).log_softmax(-1) for logits in (p.student(x), p.teacher(teachers)))
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    student, teacher = nn.Linear(k, n, bias=False), nn.Linear(2 * k, n, bias=False).requires_grad_(False)
    return Workload(
        Model(forward, student=student, teacher=teacher), (torch.randn(m, k), torch.randn(m, 2 * k)), pieces=8
    )


def knn(m: int, k: int, n: int) -> Workload:
    model = Model(lambda p, queries: (queries @ p.data.T).topk(10).indices, data=nn.Parameter(torch.randn(n, k)))
    return Workload(model, (torch.randn(m, k),), pieces=4)


def knn_in_order(m: int, k: int, n: int, step: float) -> Workload:
    """Each row of scores rises from its start to its end, or with no `step` is all equal."""
    data = torch.ones(n, k).mul_(1 + step * torch.arange(n, dtype=torch.float32)[:, None] / n)
    model = Model(lambda p, queries: (queries @ p.data.T).topk(10).values, data=nn.Parameter(data))
    return Workload(model, (torch.rand(m, k),), pieces=4)


def sae_topk(m: int, k: int, n: int) -> Workload:
    model = Model(lambda p, x: p.linear(x).relu().topk(32).values, linear=nn.Linear(k, n))
    return Workload(model, (torch.randn(m, k),), pieces=4)


_BLOCKS: list[tuple[str, Block, tuple[int, int, int], Must]] = [
    ("logprob-entropy", logprob_entropy, (8192, 1536, 151936), Must(1.6, peak_mib=64)),
    ("head-upcast", head_upcast, (4096, 1536, 151936), Must(10, peak_mib=64)),
    ("knn", knn, (4096, 384, 262144), Must(4, peak_mib=128)),
    ("knn-sorted", functools.partial(knn_in_order, step=100), (4096, 384, 262144), Must(0.97)),
    ("knn-equal", functools.partial(knn_in_order, step=0), (4096, 384, 262144), Must(0.97)),
    ("sae-topk", sae_topk, (8192, 768, 65536), Must(3)),
    ("head-masked-train", head_masked, (8192, 2048, 128256), Must(1.8)),
    ("head-low-train", head, (8192, 2048, 128256), Must(0.85, peak_mib=700 - 533)),  # peaks leave out the gradients
    ("distill-train", distill, (4096, 1024, 128256), Must(1.22)),
]


def cases() -> Iterator[Case]:
    for label, block, shape, must in _BLOCKS:
        train, low = label.endswith("-train"), "-low-" in label
        make, gib = functools.partial(at_shape, block, shape, train=train), footprint(shape, "fp32")
        yield Case("searches", label, "bf16", shape_text(shape), make, gib, must, train, low_memory=low)
