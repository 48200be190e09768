"""Varied chains after a matmul, from every class that fxfuse takes, at large sizes, in fp32 and bf16."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Model, Must, Workload, footprint, shape_text
from benchmarks.cases.blocks import Block, at_shape

SQUARE = (1024, 8192, 8192)
BATCH = (16384, 4096, 4096)
TALL = (32768, 1024, 4096)
WIDE = (128, 16384, 16384)
HUGE = (128, 32768, 32768)

_CHAINS: list[tuple[str, Block, tuple[int, int, int], bool]] = []


def chain(shape: tuple[int, int, int], algebra: bool = False) -> Callable[[Block], Block]:
    """Registers a function of M, K and N as a case, under its own name."""

    def register(block: Block) -> Block:
        _CHAINS.append((block.__name__.replace("_", "-"), block, shape, algebra))
        return block

    return register


def _after(m: int, k: int, n: int, tail: Callable[..., Tensor], *extra: Tensor, **parts: nn.Module) -> Workload:
    """`tail(model, linear(x), *extra)`. The model has a learned `scale` and `shift` for each feature."""
    model = Model(
        lambda p, x, *rest: tail(p, p.linear(x), *rest),
        linear=nn.Linear(k, n),
        scale=nn.Parameter(torch.randn(n)),
        shift=nn.Parameter(torch.randn(n)),
        **parts,
    )
    return Workload(model, (torch.randn(m, k), *extra))


def _affine(norm: nn.Module) -> nn.Module:
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


# Pointwise


@chain(SQUARE)
def scale_hardtanh_gelu(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.gelu(F.hardtanh(y * 0.5, -2, 2)))


@chain(TALL)
def silu_div_clamp_tanh(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: torch.tanh((y * torch.sigmoid(y) / 2).clamp(-1, 1)))


@chain(BATCH)
def mish_softplus_of_a_3d_input(m: int, k: int, n: int) -> Workload:
    workload = _after(m, k, n, lambda p, y: F.softplus(F.mish(y) + p.shift))
    return Workload(workload.model, (workload.inputs[0].view(8, -1, k),))


@chain(TALL)
def masked_elu_residual(m: int, k: int, n: int) -> Workload:
    def tail(p: Model, y: Tensor, mask: Tensor, weights: Tensor, skip: Tensor) -> Tensor:
        return F.elu(y).masked_fill(mask, 0) * weights + skip

    return _after(m, k, n, tail, torch.rand(m, n) < 0.1, torch.randn(m, 1), torch.randn(m, n))


@chain(WIDE)
def matmul_where_hardswish(m: int, k: int, n: int) -> Workload:
    def forward(p: Model, x: Tensor) -> Tensor:
        y = x @ p.weight
        return torch.where(y > 0, F.hardswish(y), -y.abs().sqrt())

    return Workload(Model(forward, weight=nn.Parameter(torch.randn(k, n) / k**0.5)), (torch.randn(m, k),))


# Along a row, a column, or both


@chain(HUGE)
def sigmoid_sum(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: torch.sigmoid(y).sum(dim=1, keepdim=True))


@chain(BATCH)
def residual_clamp_logsumexp_mish(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.mish(torch.logsumexp((y * 2 + y).clamp(-10, 10), dim=1, keepdim=True)))


@chain(TALL)
def relu_column_variance(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: torch.rsqrt(F.relu(y).var(dim=0) + 1e-5))


@chain(TALL)
def einsum_argmin(m: int, k: int, n: int) -> Workload:
    def forward(p: Model, x: Tensor) -> Tensor:
        return (p.norms - 2 * torch.einsum("mk,nk->mn", x, p.centers)).argmin(dim=1)

    centers = torch.randn(n, k) / k**0.5
    model = Model(forward, centers=nn.Parameter(centers), norms=nn.Parameter(centers.square().sum(dim=1)))
    return Workload(model, (torch.randn(m, k),))


@chain(SQUARE)
def transposed_addmm_norm_max(m: int, k: int, n: int) -> Workload:
    def forward(p: Model, x: Tensor) -> Tensor:
        return torch.addmm(p.linear.bias, x.T, p.linear.weight.T).norm(dim=1).max()

    return Workload(Model(forward, linear=nn.Linear(k, n)), (torch.randn(k, m),))


@chain(SQUARE, algebra=True)
def scale_sum(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: (y / 2 * p.scale).sum(dim=1, keepdim=True) * 1.5)


@chain(BATCH, algebra=True)
def column_mean_tanh(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: torch.tanh((y + p.shift).mean(dim=0)))


# Reduce, then apply


@chain(WIDE)
def scaled_softmax(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.softmax(y / 0.7, dim=1))


@chain(TALL)
def leaky_relu_log_softmax(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.log_softmax(F.leaky_relu(y), dim=1))


@chain(BATCH)
def layer_norm_gelu(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.gelu(p.norm(y)), norm=_affine(nn.LayerNorm(n)))


@chain(TALL)
def residual_rms_norm(m: int, k: int, n: int) -> Workload:
    norm = _affine(nn.RMSNorm(n, eps=1e-6))
    return _after(m, k, n, lambda p, y, skip: p.norm(y + skip), torch.randn(m, n), norm=norm)


@chain(SQUARE)
def instance_norm_gate(m: int, k: int, n: int) -> Workload:
    def tail(p: Model, y: Tensor, other: Tensor) -> Tensor:
        return (F.instance_norm(y.unsqueeze(1)).squeeze(1) + other) * other

    return _after(m, k, n, tail, torch.randn(m, n))


@chain(WIDE)
def tanh_normalize(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.normalize(torch.tanh(y), dim=1))


@chain(SQUARE)
def batch_norm_scale_softmax(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.softmax(p.norm(y) * p.scale, dim=1), norm=_affine(nn.BatchNorm1d(n)))


@chain(BATCH)
def eval_batch_norm_relu(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.relu(p.norm(y)), norm=_affine(nn.BatchNorm1d(n)).eval())


# Groups of features


@chain(TALL)
def silu_group_norm_16(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: p.norm(F.silu(y) + p.shift), norm=_affine(nn.GroupNorm(n // 16, n)))


@chain(SQUARE)
def group_norm_512_min(m: int, k: int, n: int) -> Workload:
    norm = _affine(nn.GroupNorm(max(1, n // 512), n))
    return _after(m, k, n, lambda p, y: p.norm(y).min(dim=1, keepdim=True).values, norm=norm)


@chain(HUGE)
def max_pool_sum(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.max_pool1d(y.unsqueeze(1), 2).squeeze(1).sum(dim=1) * 0.5)


@chain(SQUARE)
def gelu_average_pool_max(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: F.avg_pool1d(F.gelu(y).unsqueeze(1), 16).squeeze(1).amax(dim=1))


@chain(BATCH)
def geglu_on_halves(m: int, k: int, n: int) -> Workload:
    def tail(p: Model, y: Tensor) -> Tensor:
        value, gate = y.chunk(2, dim=1)
        return value * F.gelu(gate, approximate="tanh")

    return _after(m, k, n, tail)


@chain(TALL)
def sigmoid_gate_on_two_products(m: int, k: int, n: int) -> Workload:
    model = Model(lambda p, x: p.value(x) * torch.sigmoid(p.gate(x)), value=nn.Linear(k, n), gate=nn.Linear(k, n))
    return Workload(model, (torch.randn(m, k),))


# Chains of layers


@chain(TALL)
def two_layers_logsumexp(m: int, k: int, n: int) -> Workload:
    return _after(m, k, n, lambda p, y: torch.logsumexp(p.second(torch.sigmoid(y)), dim=1), second=nn.Linear(n, k))


def cases() -> Iterator[Case]:
    for precision in ("fp32", "bf16"):
        for label, block, shape, algebra in _CHAINS:
            make, gib = functools.partial(at_shape, block, shape), footprint(shape, precision)
            yield Case("family", label, precision, shape_text(shape), make, gib, Must(0.97), algebra=algebra)
