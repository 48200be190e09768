"""The real backend, with Inductor generating the code around the regions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache, run_and_get_code

from fxfuse import FxfuseWarning
from fxfuse.backend import backend
from fxfuse.passes import caching
from tests.support.data import K, M, N, linear
from tests.support.target import compare


def count_regions(compiled, *inputs):
    """In each piece of code that Inductor wrote for a call."""
    _, sources = run_and_get_code(compiled, *inputs)
    return [
        sum("= extern_kernels.fxfuse_" in line and "#" not in line for line in code.splitlines()) for code in sources
    ]


def gelu_softmax(x, w, b):
    return F.gelu(F.linear(x, w, b)).softmax(1)


def test_a_region_and_inductors_tail(target):
    def mean_residual(x, w, b):
        return F.gelu(F.linear(x, w, b).mean(1, keepdim=True)) + x

    compiled, inputs = target.compile_with_inductor(mean_residual), target.place(*linear())
    assert count_regions(compiled, *inputs) == [1]
    compare(mean_residual, compiled, inputs)


def test_training_with_dynamic_shapes_and_a_padded_head(target):
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.out = nn.Linear(K, N), nn.Linear(N, 1003)

        def forward(self, x, labels):
            return F.cross_entropy(self.out(F.gelu(self.hidden(x))).float(), labels)

    (model,) = target.place(Head().bfloat16())
    compiled = target.compile_with_inductor(model, {"disable": ["exponentials"]}, dynamic=True)
    batches = [target.place(torch.randn(m, K).bfloat16(), torch.randint(1003, (m,))) for m in (M, 40)]
    assert count_regions(lambda x, t: compiled(x.clone().requires_grad_(), t).backward(), *batches[0]) == [2, 4]
    for batch in batches:
        compare(model, compiled, batch, train=True)


def test_results_have_eagers_strides(target):
    def model(x, w, b, t):
        y = F.linear(x, w, b)
        return y.T.relu(), t + y, y.tanh().T.contiguous()

    inputs = target.place(*linear(torch.bfloat16, n=101), torch.randn(101, M).bfloat16().T)
    compiled = target.compile_with_inductor(model)
    assert [y.stride() for y in compiled(*inputs)] == [y.stride() for y in model(*inputs)]
    compare(model, compiled, inputs)


def test_a_returned_copy_shares_no_memory_with_a_returned_view(target):
    def model(x, w, b):
        y = F.linear(x, w, b).tanh()
        return y.clone(), y[-1]

    copy, view = target.compile_with_inductor(model)(*target.place(*linear()))
    assert copy.untyped_storage() is not view.untyped_storage()


def test_returned_copies_of_a_slice_share_no_memory(target):
    def model(x, w, b):
        part = F.linear(x, w, b).tanh()[:, :16]
        return part.T.clone(), part.clone()[0], part.contiguous(), part.reshape(-1), part.T.contiguous()

    compiled, inputs = target.compile_with_inductor(model), target.place(*linear())
    assert count_regions(compiled, *inputs) == [1]
    results = compiled(*inputs)
    assert len({each.untyped_storage().data_ptr() for each in results}) == len(results)
    compare(model, compiled, inputs)


@pytest.mark.gpu
def test_reduce_overhead(monkeypatch):
    monkeypatch.setenv("FXFUSE_FORCE", "1")
    compiled = torch.compile(gelu_softmax, backend=backend, mode="reduce-overhead")
    skips = counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # warm up, record, replay
        compare(gelu_softmax, lambda *args: compiled(*args).clone(), [x.cuda() for x in linear()])
    assert counters["inductor"]["cudagraph_skips"] == skips


def test_the_cache_tells_options_and_sources_apart(monkeypatch):
    def run(**options):
        torch.compiler.reset()
        hits = counters["inductor"]["fxgraph_cache_hit"]
        compiled = torch.compile(lambda x, w: x @ w.T, backend=backend, options={"executor": "reference", **options})
        (regions,) = count_regions(compiled, *linear()[:2])
        return regions, counters["inductor"]["fxgraph_cache_hit"] - hits

    with fresh_cache():
        assert [run(), run(), run(fp32="native")] == [(1, 0), (1, 1), (0, 0)]
        monkeypatch.setattr(caching, "_sources", lambda: "edited")
        assert run() == (1, 0)


def test_the_users_own_pass_runs_first():
    class Recorder(CustomGraphPass):
        seen = ()

        def __call__(self, graph):
            Recorder.seen = [node.target for node in graph.nodes]

        def uuid(self):
            return None

    options = {"executor": "reference", "post_grad_custom_pre_pass": Recorder()}
    assert count_regions(torch.compile(gelu_softmax, backend=backend, options=options), *linear()) == [1]
    assert torch.ops.aten.addmm.default in Recorder.seen


@pytest.mark.parametrize("broken", ["fxfuse.passes.fusion.match", "fxfuse.patterns.rewrite.unflatten"])
def test_a_failure_of_ours_is_one_warning(monkeypatch, broken):
    monkeypatch.setattr(broken, lambda *args: 1 / 0)
    compiled = torch.compile(F.linear, backend=backend, options={"executor": "reference", "fx_graph_cache": False})
    with pytest.warns(FxfuseWarning, match="ZeroDivisionError") as caught:
        assert count_regions(compiled, *linear()) == [0]
        compare(F.linear, compiled, linear(m=7))
    assert [warning.category for warning in caught].count(FxfuseWarning) == 1
