"""Rows that are written by a sort's order are read by its inverse."""

import pytest
import torch
from torch._inductor import ir

from fxfuse.patterns import nodes
from tests.support.target import CPU, compare

TOKENS, K, WIDTH = 13, 3, 8


def tensors(tokens=TOKENS):
    return torch.randint(5, (tokens * K,)), torch.randn(tokens, WIDTH), torch.randn(tokens * K, WIDTH)


def put(base, index, rows, adds=False):
    return base.index_put((index,), rows, adds)


def across(index):
    return index.view(-1, 1).expand(-1, WIDTH)


def inverse(order, start=0):
    return put(torch.zeros_like(order), order, torch.arange(start, start + len(order), device=order.device))


def changes(tracer):
    return sum(each.count for each in tracer.report.passes if each.name == "permutations")


def scatters(tracer):
    found = (node for gm in tracer.graphs for node in gm.graph.nodes if nodes.is_tensor(node))
    writing = ("aten.index_put", "aten.index_add", "aten.scatter", "aten.scatter_add")
    return [node for node in found if nodes.name(node) in writing and nodes.dtype_of(node).is_floating_point]


TAKEN = {
    "put back": lambda order, x, y: put(torch.zeros_like(y), order, y),
    "over other rows": lambda order, x, y: put(y.sin(), order, y)[:, :2].detach() * y[:, :2],
    "over rows that were put back": lambda order, x, y: put(put(put(y, order, y), y[:, 0].argsort(), y), order, y),
    "the gradient of a read": lambda order, x, y: x[order // K].sin(),
    "of a vector": lambda order, x, y: y[:, 0].sin()[order].sin(),
    "of a gather": lambda order, x, y: x.gather(0, across(order // K)).sin(),
    "through the model's own inverse": lambda order, x, y: y[inverse(order)].sin(),
    "added to a shared expert": lambda order, x, y: x.sin().scatter_add(0, across(order // K), y),
    "index_add in bfloat16": lambda order, x, y: x.bfloat16().index_add(0, order // K, y.bfloat16()),
    "index_add": lambda order, x, y: x.sin().index_add(0, order // K, y.T.contiguous().T),
}
LEFT = {
    "sorted values": lambda order, x, y: put(x, order.remainder(5).sort().values, y, True),
    "a part of the order": lambda order, x, y: put(y, order[:TOKENS], x, True),
    "for a grouped matmul": lambda order, x, y: torch._grouped_mm(
        put(y.bfloat16(), order, y.bfloat16()), x[None, :WIDTH].bfloat16(), order.max().int()[None] + 1
    ),
    "a remainder": lambda order, x, y: put(x, order % TOKENS, y, True),
    "too large a divisor": lambda order, x, y: put(x, order // (K + 1), y, True),
    "a taller base": lambda order, x, y: put(y.repeat(2, 1), order, y),
    "one row for all": lambda order, x, y: put(x, order // K, y[0], True),
    "no inverse": lambda order, x, y: put(y, inverse(order, start=-1), y.sin(), True),
    "scaled": lambda order, x, y: x.bfloat16().index_add(0, order // K, y.bfloat16(), alpha=2),
    "of columns": lambda order, x, y: y[:WIDTH].index_add(1, x[0].argsort(), x[:WIDTH]),
    "some of each row": lambda order, x, y: y.scatter(0, order[:, None], y[:, :1].sin()),
    "an order for each column": lambda order, x, y: y.scatter(0, y.argsort(0), y.sin()),
    "orders of rows": lambda order, x, y: put(y, order.view(TOKENS, K).argsort(), y.view(TOKENS, K, WIDTH), True),
}


def ordered(function):
    return lambda keys, x, y: function(keys.argsort(stable=True), x, y)


@pytest.mark.parametrize("name", TAKEN)
def test_taken(target, name):
    tracer = target.check(ordered(TAKEN[name]), *tensors(), train=True, whole=False)
    assert changes(tracer) and not scatters(tracer)


@pytest.mark.parametrize("name", LEFT)
def test_left(name):
    assert not changes(CPU.check(ordered(LEFT[name]), *tensors(), whole=False))


def test_any_number_of_tokens(target):
    def function(x):
        order = x.topk(K).indices.flatten().argsort(stable=True)
        rows = x[order // K].sin()
        return put(torch.empty_like(rows), order, rows)

    compiled, tracer = target.compile(function)
    for tokens in (TOKENS, 40, 7):
        compare(function, compiled, target.place(tensors(tokens)[1]), train=True)
    assert len(tracer.graphs) == 4 and not scatters(tracer)


def test_inductor_adds_a_tokens_rows_with_no_reduction(target, monkeypatch):
    def function(keys, y):
        return (y * 2)[inverse(keys.argsort(stable=True))].view(TOKENS, 8, WIDTH).sum(1)

    unrolled, unroll = [], ir.Reduction._unroll_reduction_fn
    monkeypatch.setattr(ir.Reduction, "_unroll_reduction_fn", staticmethod(lambda *x: unrolled.append(x) or unroll(*x)))
    inputs = target.place(torch.randint(5, (TOKENS * 8,)), torch.randn(TOKENS * 8, WIDTH))
    compare(function, target.compile_with_inductor(function, {"fx_graph_cache": False}), inputs)
    assert len(unrolled) == 1
