"""A value that is tested against a function of itself is computed once. Otherwise no element would be the winner."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxfuse.debug.numerics import relative_error
from fxfuse.failure import FxfuseWarning
from fxfuse.passes import ties
from fxfuse.patterns import nodes
from tests.models import zoo
from tests.support.data import K, M, N, linear
from tests.support.losses import LOSSES, head, with_head
from tests.support.target import CPU, assert_fused


def finding_its_winner_by(test, largest=lambda x: x.topk(1).values):
    class Top(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            top = largest(x)
            ctx.save_for_backward(x, top)
            return top

        @staticmethod
        def backward(ctx, gradient):
            wins = test(*ctx.saved_tensors).float()
            return gradient * wins / wins.sum(1, keepdim=True)

    return Top.apply


def scattered(y, how):
    rows = (torch.arange(M, device=y.device) % 4)[:, None].expand(M, N)
    return y.new_zeros(4, N).scatter_reduce(0, rows, y, how, include_self=False)


WINNERS = {
    "scatter-amax": lambda y: scattered(y, "amax"),
    "scatter-amin": lambda y: scattered(-y, "amin"),
    "median": lambda y: y.median(),
    "nanmedian": lambda y: y.nanmedian(),
    "inf-norm": lambda y: torch.linalg.vector_norm(y, torch.inf, 1),
    "segments": lambda y: torch.segment_reduce(y, "max", lengths=torch.full((6,), M // 6, device=y.device)),
    "cdist": lambda y: torch.cdist(y, y.new_zeros(2, N), p=torch.inf),
    "equal": finding_its_winner_by(lambda x, top: x == top),
    "difference": finding_its_winner_by(lambda x, top: x - top == 0),
    "sign": finding_its_winner_by(lambda x, top: (x - top).sign() + 1),
    "cast": finding_its_winner_by(lambda x, top: ~(x - top).bool()),
    "flipped": finding_its_winner_by(lambda x, top: (x.flip(1) >= top).flip(1)),
    "two-reductions": lambda y: y.sum(1) * (y.topk(1).values[:, 0] == y.amax(1)),
    "top-k-mask": lambda y: y * (y >= y.topk(3).values[:, -1:]),
}


@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("name", WINNERS)
def test_the_gradient_goes_to_the_winner(target, name, checkpointed):
    def block(x, w, b):
        return WINNERS[name](F.gelu(F.linear(x, w, b)))

    def model(*inputs):
        return checkpoint(block, *inputs, use_reentrant=False) if checkpointed else block(*inputs)

    inputs = [x.requires_grad_() for x in target.place(*linear())]
    compiled, tracer = target.compile(model)
    for got, want in zip(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled, block)), strict=True):
        assert got.isfinite().all() and relative_error(got, want) < 1e-4
    assert_fused(tracer.report)
    assert "gelu" in tracer.report.regions[0].ops

    # Two ways to compute the activation may agree on a winner by luck, so see that it, or the verdict, was saved.
    if not (checkpointed and name in ("segments", "cdist")):  # these two run again, on one tensor in memory
        result, size = compiled(*inputs), F.gelu(F.linear(*inputs)).abs()
        saved = result.grad_fn.saved_tensors
        tiles = [x.abs() for x in saved if x.shape == size.shape and x.is_floating_point()]
        assert (
            any(x.dtype == torch.bool for x in saved)
            or any(relative_error(x, size) < 1e-4 for x in tiles)
            or (name == "two-reductions" and sum(x.numel() == M for x in saved) >= 2)
        )


@pytest.mark.parametrize("test", [lambda x, top: x - top == 0, lambda x, top: x >= top], ids=["difference", "at-least"])
def test_every_row_has_a_winner_in_bfloat16(target, test):
    top = finding_its_winner_by(test, lambda x: x.amax(1, keepdim=True))
    inputs = [x.requires_grad_() for x in target.place(*linear(torch.bfloat16))]
    compiled, tracer = target.compile(lambda *inputs: top(F.gelu(F.linear(*inputs))))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(compiled(*inputs).sum(), inputs))
    assert "max" in tracer.report.regions[0].ops


def test_a_test_outside_the_region_reads_what_the_region_computed(target):
    def model(x, w, b):
        y = F.gelu(F.linear(x, w, b).float())
        return (y - y.amax(1, keepdim=True).flip(1) == 0).sum(1)

    compiled, tracer = target.compile(model)
    assert compiled(*target.place(*linear(torch.bfloat16))).all()
    assert "max" in tracer.report.regions[0].ops
    assert "aten.erf" not in map(nodes.name, tracer.graphs[0].graph.nodes)


def test_a_chunked_head_does_not_look_for_a_winner_among_new_logits():
    model = with_head(lambda y, t, c: y.logsumexp(1) + (y * (y >= y.amax(1, keepdim=True))).sum(1))
    with pytest.warns(FxfuseWarning, match="looks for a winner"):
        CPU.check(model, *head(torch.float32), train=True, whole=False, memory="low")


def layers():
    norms = nn.Linear(K, K), nn.GELU(), nn.LayerNorm(K), nn.ReLU(), nn.Linear(K, K), nn.BatchNorm1d(K), nn.ReLU()
    model = nn.Sequential(*norms, nn.Linear(K, 2 * K), nn.GLU(), nn.RMSNorm(K), nn.Dropout(), nn.Linear(K, K))
    return lambda x: checkpoint(model, x + model(x).relu(), use_reentrant=False), [torch.randn(M, K)]


def language_model(name):
    model, batch = zoo.build(name, torch.bfloat16, "cpu")
    return lambda: model(**batch, use_cache=False).loss, []


def loss(name):
    return with_head(LOSSES[name]), [x.requires_grad_(x.is_floating_point()) for x in head(torch.bfloat16)]


ORDINARY = {
    "layers": layers,
    "llama": lambda: language_model("llama"),
    **{name: lambda name=name: loss(name) for name in ("smoothing", "z-loss", "grpo")},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_graph_saves_no_more(name, monkeypatch):
    def saved_bytes():
        torch.compiler.reset()
        compiled, tracer = CPU.compile(model)
        compiled(*inputs)
        results = filter(nodes.is_tensor, tracer.graphs[0].graph.output_node().all_input_nodes)
        return sum(node.meta["val"].nbytes for node in results)

    model, inputs = ORDINARY[name]()
    with_ties = saved_bytes()
    monkeypatch.setattr(ties, "find_ties", lambda *graph: [])
    assert with_ties == saved_bytes()
