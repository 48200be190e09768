"""Where a region ends and why, what it stores, and what it takes in from the side."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.extent import TILE
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from fxfuse.patterns import growth, nodes, order
from tests.support.data import linear
from tests.support.graphs import fuse_traced, regions_of, trace

M, K, N = 24, 16, 24
BF16 = torch.bfloat16


def after_linear(tail, *sides, dtype=torch.float32, **kwargs):
    inputs = *linear(dtype, M, K, N)[:2], *sides
    return regions_of(lambda x, w, *sides: tail(x @ w.T, *sides), *inputs, **kwargs)


STOPS = {
    "not in the table": lambda y: y.relu().cumsum(1),
    "depends on this region": lambda y: y + y.cumsum(1),
    "different places of the product": lambda y: y.relu() + y.T,
    "only some of the leading axes": lambda y: y.view(4, 6, N).relu().sum(0),
    "reduces across samples": lambda y: (y.view(4, 6, N) * torch.arange(4.0 * N).view(4, 1, N)).var((0, 1)),
    "columns that are not adjacent": lambda y: y.view(M, 4, 6).amax(1),
    "regroups elements": lambda y: y.view(16, 36).relu(),
    "windows overlap": lambda y: F.avg_pool1d(y, 4, 2),
    "do not divide the features": lambda y: F.avg_pool1d(y, 5),
    "other than one element": lambda y: y.gather(1, torch.zeros(M, 2, dtype=torch.long)),
    "another order": lambda y: y.T.argmax(),
    "torch.float64 is not supported": lambda y: y.double(),
    "rounding mode": lambda y: torch.div(y, 1000, rounding_mode="trunc"),
    "besides its slice": lambda y: (y[:, :4].relu(), y.sum()),
    "parts that are used apart": lambda y: [part.relu() for part in y.chunk(3, 1)],
    "slices of the product overlap": lambda y: y[:, 1:] - y[:, :-1],
    "depends on a reduction": lambda y: y.softmax(1)[:, 0],
    "would have to be copied": lambda y: y.view(2, 3, 4, N) + torch.arange(8.0 * N).view(2, 1, 4, N).cumsum(0),
}


@pytest.mark.parametrize("reason", STOPS)
def test_every_stop_has_its_reason(reason):
    (region,) = after_linear(STOPS[reason])
    assert region.fused and reason in region.reason


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.view(2, 12, K) @ x.view(2, K, 12), None),
        (lambda x: x.double() @ x.double().T, "float64"),
        (lambda x: torch.addmm(x[0, 0], x, x.T, alpha=0), "alpha is zero"),
        (lambda x: (x @ x[:1].T).argmax(1), None),
    ],
)
def test_matmuls_that_are_declined_or_left_bare(function, reason):
    (region,) = regions_of(function, torch.randn(M, K))
    assert reason in region.reason if reason else region.program.products
    assert region.fused == (reason is None)


def test_two_regions_never_need_each_other():
    """Each is convex alone, but with both of these consumers taken neither could run first."""

    def model(x, w, v):
        a = x @ w.T
        ordered = a.cumsum(1)
        b = (x * 2) @ v.T
        return a * b.cumsum(0), b + ordered

    first, second = regions_of(model, *linear(m=M, k=K, n=N)[:2], torch.randn(N, K))
    assert (first.ops, second.ops) == (("mul",), ())


def test_a_sum_of_many_products_keeps_few_alive():
    def model(x, w):
        return sum(((x + i) @ w.T).relu() for i in range(4))

    assert [region.ops for region in regions_of(model, *linear(m=M, k=K, n=N)[:2])] == [("relu", "add")] * 4


def test_products_that_never_meet_stay_apart():
    regions = regions_of(lambda x, w: ((x @ w.T).relu(), (x @ (w * 2).T).tanh()), *linear(m=M, k=K, n=N)[:2])
    assert [len(region.program.products) for region in regions] == [1, 1]


def test_halves_that_never_meet_stay_one_product():
    (region,) = after_linear(lambda y: [half.tanh() for half in y.relu().chunk(2, 1)])
    assert (len(region.program.products), region.ops) == (1, ("relu",))


def test_a_region_never_crosses_a_mutation():
    def tail(y, side):
        y = y.relu()
        side.mul_(2)
        return y + side

    (region,) = after_linear(tail, torch.randn(M, N), functional=False)
    assert region.ops == ("relu",) and "changed in place" in region.reason


def test_a_producer_is_not_recomputed_after_its_input_has_changed():
    def model(x, w, side):
        doubled = side * 2
        side.zero_()
        return x @ w.T + doubled

    assert regions_of(model, *linear(m=M, k=K, n=N), functional=False)[0].ops == ("add",)


def test_random_numbers_are_drawn_in_the_same_order():
    def model(x, w):
        y = x @ w.T
        return torch.bernoulli(y.sigmoid()), y + torch.rand(M, N)

    inputs = linear(m=M, k=K, n=N)[:2]
    gm = trace(model, *inputs, functional=False)
    assert fuse_traced(gm)[0].ops == ("sigmoid",)
    draws = [nodes.name(node) for node in gm.graph.nodes if nodes.has_effect(node)]
    assert draws == ["aten.bernoulli", "aten.rand"]


def stored_tiles(region):
    return [value.dtype for value in region.program.results if value.extent == TILE]


def test_the_narrowest_tensor_is_stored():
    def tail(y, side):
        wide = y.float()
        return wide.tanh().view(4, 6, N).sum(0), wide.exp().view(4, 6, N).amax(0)

    (region,) = after_linear(tail, torch.randn(N), dtype=BF16)
    assert stored_tiles(region) == [BF16] and not region.ops


def test_a_tensor_that_must_be_stored_serves_its_other_readers():
    (region,) = after_linear(lambda y: (h := y.relu(), h.float().exp().view(4, 6, N).sum(0)), dtype=BF16)
    assert stored_tiles(region) == [BF16] and region.ops == ("relu",)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_only_an_unseen_tile_is_padded_and_the_next_region_reads_it_as_it_is(dtype):
    def model(x, w):
        hidden = (x @ w.T).relu()
        return (hidden @ w).tanh()

    first, second = regions_of(model, *linear(dtype, M, 13, 27)[:2])
    assert [region.program.outputs[0].padded for region in (first, second)] == [True, False]
    assert second.layouts[0].strides == first.program.outputs[0].layout(first.sizes)[1] == (64, 1)


@pytest.mark.parametrize(("columns", "padded"), [(10, False), (582, False), (1027, True)])
def test_only_long_rows_are_padded_for_inductors_kernels(columns, padded):
    (region,) = regions_of(lambda x, w: (x @ w.T).relu().cumsum(0), *linear(BF16, M, K, columns)[:2])
    assert region.program.outputs[0].padded == padded


@pytest.mark.parametrize(("columns", "padded"), [(10, False), (75, True)])
def test_a_narrow_operand_gets_gaps_only_if_nothing_else_reads_it(columns, padded):
    def operand_has_gaps(function):
        (region,) = regions_of(function, *linear(BF16, M, columns, N)[:2])
        return region.layouts[0].strides[0] > columns

    assert operand_has_gaps(lambda x, w: (x.sin() @ w.T).relu())
    assert operand_has_gaps(lambda x, w: (((y := x.sin()) @ w.T).relu(), y.sum(0))) == padded


def test_a_tile_that_is_stored_without_gaps_is_not_copied_to_get_some():
    def model(x, w, v):
        return ((x @ w.T).relu().view(-1, 13) @ v).tanh()

    first, second = regions_of(model, *linear(BF16, M, K, 104)[:2], torch.randn(13, 8).to(BF16))
    assert not first.program.outputs[0].padded and second.layouts[0].strides == (13, 1)


@pytest.mark.parametrize(
    ("side", "ops"),
    [(lambda a, b: a.float().exp(), ("exp", "mul")), (lambda a, b: a + b, ("mul",))],
    ids=["fewer-bytes", "more-bytes"],
)
def test_producers_are_taken_unless_more_would_be_read(side, ops):
    sides = torch.randn(2, M, N).bfloat16().unbind()
    assert after_linear(lambda y, a, b: y * side(a, b), *map(torch.clone, sides))[0].ops == ops


def test_equal_layers_have_equal_programs():
    def model(x, w):
        for _ in range(3):
            x = F.layer_norm(x + x @ w.T, (K,))
        return x

    assert len({str(region.program) for region in regions_of(model, torch.randn(M, K), torch.randn(K, K))}) == 1


class Picky(Judge):
    """Takes the first candidate that has none of these ops."""

    def __init__(self, *unwanted):
        super().__init__(Options(executor="reference"))
        self.unwanted = unwanted

    def refusal(self, region):
        return "too slow" if any(value.op in self.unwanted for value in region.program.values) else None


@pytest.mark.parametrize(("unwanted", "last"), [("sumexp", "mul"), ("deviation", "relu"), ("relu", None)])
def test_smaller_candidates_follow_a_refusal(unwanted, last):
    (region,) = after_linear(lambda y: F.group_norm(y.relu(), 3).softmax(1), judge=Picky(unwanted))
    assert region.fused and region.ops[-1:] == ((last,) if last else ())
    assert region.reason.endswith("(too slow)")


def test_a_refusal_of_all_leaves_the_graph_alone():
    gm = trace(lambda x, w, b: F.linear(x, w, b).softmax(1), *linear())
    before = gm.code
    (region,) = fuse_traced(gm, Picky("dot"))
    assert (region.fused, region.reason, gm.code) == (False, "too slow", before)


def test_a_long_chain_is_cut():
    def tail(y):
        for _ in range(growth.MAX_NODES + 10):
            y = y.tanh()
        return y

    (region,) = after_linear(tail)
    assert len(region.ops) == growth.MAX_NODES - 1 and "stops growing" in region.reason


def test_a_distant_consumer_is_left(monkeypatch):
    monkeypatch.setattr(order, "REACH", 4)
    (region,) = after_linear(lambda y, side: y + side.sin().cos().sin().cos().sin(), torch.randn(N))
    assert not region.ops and "nodes after the matmul" in region.reason


def test_the_work_of_matching_is_linear(monkeypatch):
    """Every layer has a consumer at the very end, which a search for convexity would walk the whole graph to reach."""
    monkeypatch.setattr(order, "REACH", 32)

    def model(x, w, layers):
        hidden = [x := (x @ w).tanh() for _ in range(layers)]
        return sum(h.cumsum(0) * h for h in hidden)

    def steps(layers):
        gm, calls, needs = (
            trace(lambda x, w: model(x, w, layers), torch.randn(M, K), torch.randn(K, K)),
            [],
            order.Order.needs,
        )
        with monkeypatch.context() as patch:
            patch.setattr(order.Order, "needs", lambda *args: calls.append(0) or needs(*args))
            assert sum(region.fused for region in fuse_traced(gm)) == layers
        return len(calls)

    assert steps(160) < 4.5 * steps(40)
