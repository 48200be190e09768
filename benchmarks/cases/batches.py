"""Batches of products, and side inputs that change from one sequence of a batch to the next."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Model, Must, Size, Workload

_DIT_HEADS = 16


def maxsim(size: Size) -> Workload:
    model = Model(lambda _, queries, pages: torch.einsum("qid,pjd->qpij", queries, pages).amax(-1).sum(-1))
    return Workload(model, (_random(size, 64, 32, 128), _random(size, 2048, 180, 128)))


def rerank(size: Size) -> Workload:
    model = Model(lambda _, queries, documents: (queries @ documents.mT).amax(-1).sum(-1))
    return Workload(model, (_random(size, 512, 1024, 128), _random(size, 512, 1024, 128)))


def bmm(size: Size) -> Workload:
    model = Model(lambda _, left, right: torch.bmm(left, right).relu())
    return Workload(model, (_random(size, 32, 1024, 1024), _random(size, 32, 1024, 1024)))


class DitBlock(nn.Module):
    """A diffusion transformer's block. Its norms' shift and scale, and its gates, come from the condition (adaLN)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, -1)
        qkv = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, _DIT_HEADS, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind())
        x = x + gate * self.projection(attended.transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


def dit(size: Size) -> Workload:
    def forward(m: Model, x: Tensor, condition: Tensor) -> Tensor:
        for block in m.blocks:
            x = block(x, condition)
        return x

    model = Model(forward, blocks=nn.ModuleList(DitBlock(size(1152)) for _ in range(4)))
    return Workload(model.eval(), (_random(size, 64, 256, 1152), _random(size, 64, 1152)))


def _random(size: Size, *shape: int) -> Tensor:
    return torch.randn(*map(size, shape))


def cases() -> Iterator[Case]:
    yield Case("batches", "maxsim", "bf16", "[64,32,128] and [2048,180,128]", maxsim, 2.5, Must(2.5, peak_mib=64))
    yield Case("batches", "rerank", "bf16", "512 of 1024 x 128 x 1024", rerank, 2, Must(2.5, peak_mib=64))
    yield Case("batches", "bmm-fp32", "fp32", "32 of 1024 x 1024 x 1024", bmm, 1, Must(3.0))
    yield Case("batches", "dit-infer", "bf16", "4 blocks of 1152, 64 x 256", dit, 1.5, Must(1.17), whole_model=True)
