"""Mixtures of experts: Hugging Face's models, and a layer that is written by hand over `torch._grouped_mm`."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Must, Size, Workload, upcast
from benchmarks.cases.transformers import TRUNK_VOCABULARY, passing


class Experts(nn.Module):
    """Each token goes to its k best experts. `favour` is added to the router's scores, and skews the routing."""

    def __init__(self, experts: int, width: int, hidden: int, k: int, favour: Tensor | None = None) -> None:
        super().__init__()
        self.k, self.router = k, nn.Linear(width, experts, bias=False)
        self.gate, self.up = (nn.Parameter(torch.randn(experts, hidden, width) / width**0.5) for _ in range(2))
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / hidden**0.5)
        self.favour = nn.Buffer(torch.zeros(experts) if favour is None else favour)

    def forward(self, x: Tensor) -> Tensor:
        weights, choices = upcast(self.router(x) + self.favour).softmax(-1).topk(self.k)
        chosen, order = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(chosen, torch.arange(len(self.gate), device=x.device), right=True, out_int32=True)
        tokens = (order // self.k)[:, None].expand(-1, x.shape[1])
        rows = x.gather(0, tokens)
        gate, up = (torch._grouped_mm(rows, weight.mT, ends) for weight in (self.gate, self.up))
        results = torch._grouped_mm(F.silu(gate) * up, self.down.mT, ends)
        return torch.zeros_like(x).scatter_add(0, tokens, (results * weights.flatten()[order, None]).to(x.dtype))


def qwen(size: Size, train: bool) -> Workload:
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    sizes = {"hidden_size": size(2048), "moe_intermediate_size": size(768), "head_dim": size(4096) // 32}
    counts = {"num_experts": size(128), "num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = Qwen3MoeConfig(**sizes, **counts, num_hidden_layers=1, vocab_size=size(TRUNK_VOCABULARY))
    return _trunk(Qwen3MoeModel(config), size, train)


def mixtral(size: Size) -> Workload:
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": size(4096), "intermediate_size": size(14336), "head_dim": size(4096) // 32}
    return _trunk(MixtralModel(MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=size(TRUNK_VOCABULARY))), size)


def skewed(size: Size) -> Workload:
    """Every token takes the first expert, and each later one is less in demand. Most get no token."""
    favour = -2 * torch.arange(1, size(128) + 1, dtype=torch.float32).log()
    model = Experts(size(128), size(2048), size(768), 8, favour.to(torch.get_default_dtype()))
    return Workload(model, (torch.randn(size(8192), size(2048)),))


def few_tokens(size: Size) -> Workload:
    return Workload(Experts(size(128), size(2048), size(768), 8), (torch.randn(32, size(2048)),))


def _trunk(model: nn.Module, size: Size, train: bool = False) -> Workload:
    ids = torch.randint(size(TRUNK_VOCABULARY), (8, size(1024)))
    upstream = torch.randn(*ids.shape, model.get_parameter("norm.weight").numel()) if train else None
    return Workload(model.train(train), (ids,), upstream, 4, caller=passing("input_ids", result="last_hidden_state"))


def cases() -> Iterator[Case]:
    trunk, shape = functools.partial(Case, "experts", whole_model=True), "Qwen3-MoE trunk, 1 layer, 8 x 1024"
    yield trunk("moe-infer", "bf16", shape, functools.partial(qwen, train=False), 4, Must(1.28))
    yield trunk("moe-train", "bf16", shape, functools.partial(qwen, train=True), 8, Must(1.3), train=True)
    yield trunk("mixtral", "bf16", "Mixtral trunk, 1 layer, 8 x 1024", mixtral, 7, Must(0.97))
    yield Case("experts", "skewed", "bf16", "8192 tokens, 8 of 128 experts of 2048 x 768", skewed, 4, Must(0.97))
    yield Case("experts", "few-tokens", "bf16", "32 tokens, 8 of 128 experts of 2048 x 768", few_tokens, 4, Must(0.97))
