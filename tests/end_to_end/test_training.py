"""Forward and backward graphs go through the same matcher, and the gradients meet the numerics test."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxfuse.ir.extent import COLUMN, TILE
from tests.support.data import K, M, N, linear

FP32, BF16 = torch.float32, torch.bfloat16

TAILS = {
    "lse-chain": lambda y: F.gelu(F.leaky_relu(y.logsumexp(1, keepdim=True))),
    "gelu-softmax": lambda y: F.gelu(y).softmax(1),
    "scaled-softmax": lambda y: (y / 0.7).softmax(1),
    "mean": lambda y: F.gelu(y.mean(1)),
    "max-with-index": lambda y: y.max(0).values.tanh(),
    "layer-norm": lambda y: F.layer_norm(y, (N,)).sigmoid(),
    "group-norm": lambda y: F.group_norm(y, 11).tanh(),
    "halves": lambda y: F.glu(y),
    "max-pool": lambda y: F.max_pool1d(y, 4),
    "last-token": lambda y: y.view(6, 25, N)[:, -1].tanh(),
}


@pytest.mark.parametrize("name", TAILS)
def test_gradients(target, name):
    dtype = (FP32, BF16)[list(TAILS).index(name) % 2]
    target.check(lambda x, w, b: TAILS[name](F.linear(x, w, b)), *linear(dtype), train=True)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("extreme", [lambda y: y.amax(1), lambda y: y.norm(torch.inf, dim=0)], ids=["amax", "norm"])
def test_the_backward_of_a_max_compares_the_values_that_it_was_taken_of(target, extreme, dtype):
    """Recomputed with other rounding, no element would equal the maximum, and the gradient would be NaN."""

    def model(x, w, b):
        return extreme(F.gelu(F.linear(x, w, b)))

    inputs = [x.requires_grad_() for x in target.place(*linear(dtype))]
    compiled, tracer = target.compile(model)
    *_, bias = torch.autograd.grad(compiled(*inputs).sum(), inputs)
    assert bias.isfinite().all() and bias.any()
    compared = [node for node in tracer.graphs[1].graph.nodes if node.target is torch.ops.aten.eq.Tensor]
    ancestors = set(compared)
    for node in reversed(tracer.graphs[1].graph.nodes):
        ancestors.update(node.all_input_nodes if node in ancestors else ())
    assert torch.ops.aten.erf.default not in {node.target for node in ancestors}


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_an_mlp_fuses_the_derivative_and_the_bias_gradient(target, dtype):
    model = nn.Sequential(nn.Linear(K, N), nn.GELU(), nn.Linear(N, K)).to(dtype)
    report = target.check(model, torch.randn(M, K).to(dtype), train=True).report
    first, derivative = report.regions[0], next(region for region in report.regions[2:] if "gelu_slope" in region.ops)
    assert [(value.extent, value.dtype) for value in first.program.results] == [(TILE, dtype)] * 2
    assert {value.extent for value in derivative.program.results} == {TILE, COLUMN}
    # It reads the saved product, and no float32 tile that Inductor would have had to write for it.
    assert [layout.dtype for layout in derivative.layouts] == [dtype] * 3


def spelt_out_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize("gelu", [lambda x: F.gelu(x, approximate="tanh"), spelt_out_gelu], ids=["pytorch", "gpt2"])
def test_the_derivative_of_the_tanh_form_is_one_op(target, gelu):
    inputs = *linear(BF16), linear(BF16)[1]
    report = target.check(lambda x, w, b, v: gelu(F.linear(x, w, b)) @ v, *inputs, train=True).report
    assert ("gelu_tanh_slope", "mul", "sum") in [region.ops for region in report.regions]


def test_swiglu(target):
    def model(x, a, b, c):
        return (F.silu(x @ a.T) * (x @ b.T)) @ c

    report = target.check(model, linear(BF16)[0], *(linear(BF16)[1] for _ in range(3)), train=True).report
    assert len(report.regions[0].program.products) == 2
    (gate,) = (region for region in report.regions if region.graph == "backward" and "silu" in region.ops)
    assert "sigmoid" in gate.ops and "exp" not in gate.ops


def test_a_gate_on_two_halves_saves_each_half(target):
    def model(x, w, b, down):
        gate, up = F.linear(x, w, b).chunk(2, -1)
        return (F.silu(gate) * up) @ down

    region = target.check(model, *linear(BF16), linear(BF16, n=N // 2)[1], train=True).report.regions[0]
    assert len(region.program.products) == 2 and "silu" in region.ops


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d])
def test_the_backward_of_a_norm_joins_the_matmul_before_it(target, norm):
    report = target.check(nn.Sequential(norm(K), nn.Linear(K, N)), torch.randn(M, K), train=True).report
    (region,) = (region for region in report.regions if "sum" in region.ops)
    assert region.reason == "runs to the end of the graph"


def test_batch_norm_updates_its_statistics(target):
    model = nn.Sequential(nn.Linear(K, N, bias=False), nn.BatchNorm1d(N), nn.Tanh())
    assert "deviation" in target.check(model, torch.randn(M, K), train=True).report.regions[0].ops


def test_a_head_saves_its_logits_once_with_aligned_rows(target):
    def loss(x, w, b, labels):
        return F.cross_entropy(F.linear(x, w, b).float(), labels, label_smoothing=0.1)

    report = target.check(loss, *linear(BF16, n=1003), torch.randint(1003, (M,)), train=True).report
    tiles = [output for output in report.regions[0].program.outputs if output.value.extent == TILE]
    assert [(output.value.dtype, output.padded) for output in tiles] == [(BF16, True)]


def test_a_saved_view_whose_strides_change_between_calls_is_not_padded(target):
    def loss(x, w):
        return F.linear(x, w).view(6, -1, 1003)[:, :-1].float().logsumexp(-1)

    compiled, tracer = target.compile(loss)
    x, w = (x.requires_grad_() for x in target.place(*linear(BF16, n=1003)[:2]))
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x, w)
    assert [output.padded for output in tracer.report.regions[0].program.outputs] == [False]


class Autocast(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.norm = nn.Linear(K, N), nn.Linear(K, N), nn.Linear(N, K), nn.LayerNorm(K)

    def forward(self, x):
        with torch.autocast(x.device.type, BF16):
            return self.norm(x + self.down(F.silu(self.gate(x)) * self.up(x)))


@pytest.mark.parametrize("train", [False, True])
def test_autocast(target, train):
    report = target.check(Autocast(), torch.randn(M, K), train=train).report
    assert {region.dtype for region in report.regions} == {"bfloat16"}
    assert report.regions[1].paired and "deviation" in report.regions[2].ops
