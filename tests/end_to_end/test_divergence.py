"""Distillation: each head's logits are stored once, and only the kernel for their gradient reads them back."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from fxfuse.ir.extent import TILE
from fxfuse.kernels.planner import plan
from fxfuse.kernels.schedule.stages import cut
from fxfuse.kernels.target import H100
from fxfuse.patterns import nodes
from fxfuse.runtime.device import unavailable
from tests.support.data import K, M, N, linear
from tests.support.fake import trace_on_cuda

BF16 = torch.bfloat16


def logs(logits):
    return (logits.float() / 2).log_softmax(-1)


def kl(ours, theirs):
    return F.kl_div(logs(ours), logs(theirs), reduction="batchmean", log_target=True)


def by_rows(ours, theirs):
    return F.kl_div(logs(ours), logs(theirs), reduction="none", log_target=True).sum(-1)


LOSSES = {
    "kl": kl,
    "reverse": lambda ours, theirs: kl(theirs, ours),
    "probabilities": lambda ours, theirs: F.kl_div(logs(ours), theirs.float().softmax(-1), reduction="sum"),
    "soft-labels": lambda ours, theirs: F.cross_entropy(ours, theirs.softmax(-1), reduction="none"),
}


def heads():
    return [*linear(BF16)[:2], *linear(BF16, k=2 * K)[:2]]


def sweeps_a_tile(region):
    return any(value.extent == TILE for sweep in cut(region.program, 64).sweeps for value in sweep.loads)


@pytest.mark.parametrize("name", LOSSES)
def test_no_pass_reduces_stored_logits(target, name):
    tracer = target.check(lambda x, w, y, v: LOSSES[name](x @ w.T, (y @ v.T).detach()), *heads(), train=True)
    first, second = tracer.report.regions[:2]
    assert not sweeps_a_tile(first) and not sweeps_a_tile(second)
    tiles = (value for each in (first, second) for value in each.program.values if value.extent == TILE)
    assert [value.dtype for value in tiles if value.op == "input"] == [BF16]
    assert not any(nodes.name(node) == "aten.sum" for gm in tracer.graphs for node in gm.graph.nodes)
    assert not any("sum" in region.ops for region in tracer.report.regions[2:])


def test_a_small_divergence_of_large_logits_is_accurate(target):
    """Both products are exact, so all the error is the loss's. The teacher differs in one class."""
    x, w = torch.eye(K).to(BF16), (torch.randn(N, K) + 100).to(BF16)
    v = torch.cat((w[:1] - 0.5, w[1:]))
    got = target.run(lambda x, w, y, v: by_rows(x @ w.T, y @ v.T), x, w, x.clone(), v)
    exact = F.kl_div(*((each.T.double() / 2).log_softmax(-1) for each in (w, v)), reduction="none", log_target=True)
    torch.testing.assert_close(got.cpu().double(), exact.sum(-1), rtol=0, atol=2e-6)


@pytest.mark.parametrize("rows", [1, M], ids=["classes", "tokens"])
def test_masks_give_what_eager_does(target, rows):
    def model(x, w, y, v, ours, theirs):
        return by_rows(x @ w.T + ours, y @ v.T + theirs)

    compiled, tracer = target.compile(model)
    for fill in (torch.finfo(BF16).min, -math.inf):
        ours, theirs = torch.zeros(rows, N, dtype=BF16), torch.zeros(M, N, dtype=BF16)
        ours[0, :9] = theirs[:, :9] = theirs[1] = theirs[2, 9:99] = ours[3:4] = fill
        inputs = target.place(*heads(), ours, theirs)
        got, eager = compiled(*inputs), model(*inputs)
        torch.testing.assert_close(got, eager, rtol=0.02, atol=0.002, equal_nan=True)
    assert sweeps_a_tile(tracer.report.regions[1]) == (rows > 1)


def test_a_float32_loss_over_16_bit_probabilities_keeps_its_precision(target):
    def expectation(logits, rewards):
        return ((logits - logits.logsumexp(1, keepdim=True)).exp().float() * rewards).sum(1)

    logits, rewards = target.place(torch.randn(M, N, dtype=BF16, requires_grad=True), torch.randn(M, N))
    (ours, tracer), (plain, _) = target.compile(expectation), target.compile(expectation, disable=["divergence"])
    torch.testing.assert_close(ours(logits, rewards), plain(logits, rewards))
    assert "divergence" in [each.name for each in tracer.report.passes]


def test_the_gradient_takes_the_memory_of_some_logits(target):
    x, w, y, v = target.place(*heads())
    compiled = target.compile_with_inductor(lambda x, w, y, v: kl(x @ w.T, y @ v.T))
    _, (_, backward) = run_and_get_code(lambda: compiled(x.requires_grad_(), w.requires_grad_(), y, v).backward())
    assert "# reuse" in backward and not re.search(rf"empty_strided_\w+\(\({len(x)}, {len(w)}\)", backward)


@pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))
def test_a_large_head_pays_and_spills_nothing():
    from fxfuse.runtime.compiler import build

    shapes = (4096, 1024), (128256, 1024), (4096, 2048), (128256, 2048)
    like = (torch.empty(shape, dtype=BF16, device="meta") for shape in shapes)
    teacher, student = trace_on_cuda(lambda x, w, y, v: kl(x @ w.T, y @ v.T), *like).report.regions
    assert teacher.fused and student.fused and not any(value.extent == TILE for value in student.program.results)
    assert student.site == "divergence"
    matmul, *_ = plan(student.program, student.layouts, student.sizes, H100).launches
    assert not build(matmul.kernel, H100.architecture).spill_bytes
