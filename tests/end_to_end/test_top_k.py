"""A `topk` after a product searches only the best groups of columns."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.extent import TILE, group
from tests.support.data import on_grid
from tests.support.fake import trace_on_cuda
from tests.support.target import CPU

BF16, F32 = torch.bfloat16, torch.float32
M, K, N = 6, 16, 4096


def searches(tracer):
    return sum(each.count for each in tracer.report.passes if each.name == "top_k")


def assert_ranks(found, scores, k, largest=True):
    """Eager's values, at distinct indices that hold them."""
    values, indices = found
    for got in (values, scores.gather(-1, indices)):
        torch.testing.assert_close(got, scores.topk(k, largest=largest).values, rtol=0, atol=0, equal_nan=True)
    assert indices.sort().values.diff().all()


def hard_rows(columns, dtype):
    """Added to a product of zeros: rising, falling, equal, and with NaNs and infinities in every role."""
    rows = torch.randn(10, columns)
    rows[0], rows[1], rows[2] = torch.arange(columns), -torch.arange(columns), 1
    rows[3, ::7], rows[4], rows[5], rows[6], rows[7] = math.nan, math.nan, math.nan, -math.inf, math.inf
    rows[5, [900, 3000]], rows[8, -3:], rows[9, -3:] = math.inf, 50, -50
    return rows.to(dtype)


@pytest.mark.parametrize(
    ("dtype", "columns", "largest"), [(BF16, N, True), (F32, N, False), (BF16, N + 5, False)], ids=str
)
def test_ties_nans_and_infinities_rank_as_in_eager(target, dtype, columns, largest):
    def search(x, w, rows):
        return (x @ w.T + rows).topk(5, largest=largest)

    inputs = target.place(torch.zeros(10, K, dtype=dtype), on_grid(columns, K, dtype=dtype), hard_rows(columns, dtype))
    compiled, tracer = target.compile(search)
    assert_ranks(compiled(*inputs), inputs[2], 5, largest)
    assert searches(tracer) == 1
    assert columns != N or group(32) in [value.extent for value in tracer.report.regions[0].program.results]


@pytest.mark.parametrize("memory", ["default", "low"])
def test_a_batch_under_inductor(target, memory):
    x, w = target.place(on_grid(3, M, K, dtype=BF16), on_grid(3, N + 5, K, dtype=BF16))
    compiled = target.compile_with_inductor(lambda x, w: (x @ w.mT).relu().topk(4), {"memory": memory})
    assert_ranks(compiled(x, w), (x @ w.mT).relu(), 4)
    assert torch.equal(compiled(x, w).indices, compiled(x, w).indices)


SPELLINGS = {
    "sparse autoencoder": (lambda x, w: torch.zeros_like(y := F.relu(x @ w.T)).scatter(1, *y.topk(8)[::-1]), 1),
    "distances": (lambda x, w: torch.cdist(x, w).topk(3, largest=False).values, 1),
    "unsorted": (lambda x, w: (x @ w.T).topk(4, sorted=False).values.sum(1), 1),
    "beside the product": (lambda x, w: ((y := x @ w.T).tanh(), y.topk(3).values), 1),
    "beside what Inductor computes": (lambda x, w: ((y := (x @ w.T).sin()).tanh(), y.topk(3).values), 0),
    "a mask": (lambda x, w: (y := x @ w.T) * (y >= y.topk(3).values[:, -1:]), 0),
    "down the columns": (lambda x, w: (w @ x.T).topk(2, dim=0).values, 0),
    "a large k": (lambda x, w: (x @ w.T).topk(64).values, 0),
    "no product": (lambda x, w: w.T.topk(2).values + x.sum(), 0),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_values_and_gradients(target, name):
    function, count = SPELLINGS[name]
    assert searches(target.check(function, torch.randn(M, K), torch.randn(N, K), train=True, whole=False)) == count


def stores_a_tile(tracer):
    return any(value.extent == TILE for region in tracer.report.regions for value in region.program.results)


SCORES = {
    "bare": lambda x, w, b: x[0] @ w[0].T,
    "layer": lambda x, w, b: F.linear(x, w[0], b).relu() * x[..., :1] - b,
    "batch": lambda x, w, b: torch.baddbmm(b, x, w.mT, beta=2, alpha=0.5),
    "odd": lambda x, w, b: x @ w[:, :-27].mT,
}


@pytest.mark.parametrize("name", SCORES)
def test_in_low_memory_the_best_groups_are_computed_again(target, name):
    inputs = target.place(on_grid(3, M, K), on_grid(3, N, K), on_grid(N))
    largest = name != "layer"
    compiled, tracer = target.compile(lambda *x: SCORES[name](*x).topk(5, largest=largest), memory="low")
    assert_ranks(compiled(*inputs), SCORES[name](*inputs), 5, largest)
    assert searches(tracer) == 1 and not stores_a_tile(tracer)


@pytest.mark.parametrize(
    ("k", "depth", "returned", "memory"),
    [(5, K, True, "low"), (8, 128, False, "low"), (5, K, False, "default")],
    ids=["needed anyway", "costly", "costly by default"],
)
def test_or_else_the_product_is_stored(k, depth, returned, memory):
    def search(x, w):
        return (y := x @ w.T).topk(k).values, y * 2 if returned else x

    tracer = CPU.check(search, on_grid(M, depth), on_grid(N, depth), whole=False, memory=memory)
    assert searches(tracer) == 1 and stores_a_tile(tracer)


@pytest.mark.parametrize("score", [lambda x, w: x @ w.T, lambda x, w: F.relu(x @ w.T)], ids=["product", "relu"])
def test_the_cost_model_finds_the_best_of_each_group_in_the_epilogue(score):
    like = (torch.empty(rows, 512, dtype=BF16, device="meta") for rows in (2048, 65536))
    (region,) = trace_on_cuda(lambda x, w: score(x, w).topk(16), *like).report.regions
    assert region.fused and "max" in region.ops


def test_a_search_of_many_short_rows_stores_no_product_by_default():
    like = (torch.empty(rows, 384, dtype=BF16, device="meta") for rows in (1024, 262144))
    tracer = trace_on_cuda(lambda x, w: (x @ w.T).topk(10), *like)
    assert tracer.report.regions[0].fused and not stores_a_tile(tracer)


@pytest.mark.parametrize("how", [{"force": False}, {"dynamic": True}], ids=str)
def test_a_search_that_is_or_may_be_small_stays(how):
    inputs = torch.randn(M, K), torch.randn(N, K)
    assert not searches(CPU.check(lambda x, w: (x @ w.T).topk(2).values, *inputs, whole=False, **how))
