"""Sizes are run-time arguments: new ones need no new graph, and fusing adds no guard."""

import pytest
import torch
import torch.nn.functional as F
from torch._guards import TracingContext

from fxfuse.explainer import Tracer
from fxfuse.ir.extent import ProgramError
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from tests.support.data import K, linear
from tests.support.target import assert_fused, compare, leftovers

CHAINS = {
    "gelu": lambda y, t: F.gelu(y),
    "residual-norm": lambda y, t: F.layer_norm(y + t[..., None] / 50, y.shape[-1:]),
    "over-all-tokens": lambda y, t: (y.tanh().mean((0, 1)), y.var((0, 1))),
    "divided-by-a-size": lambda y, t: y.relu().sum(-1) / y.shape[1],
    "loss": lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten()),
    "shifted-loss": lambda y, t: F.cross_entropy(y[:, :-1].flatten(0, 1), t[:, 1:].flatten()),
    "last-token": lambda y, t: y[:, -1].softmax(-1),
    "transposed": lambda y, t: y.transpose(0, 1).sigmoid(),
}


def inputs(target, batch, length, n):
    _, w, b = linear(n=n)
    return target.place(torch.randn(batch, length, K), w, b, torch.randint(n, (batch, length)))


@pytest.mark.parametrize("name", CHAINS)
def test_one_graph_serves_every_size(target, name):
    def model(x, w, b, labels):
        return CHAINS[name](F.linear(x, w, b), labels)

    compiled, tracer = target.compile(model, dynamic=True)
    for sizes in ((3, 17, 104), (5, 40, 104), (2, 9, 200)):
        compare(model, compiled, inputs(target, *sizes))
    assert len(tracer.graphs) == 1
    assert_fused(tracer.report)
    assert not leftovers(tracer)


class Declining(Judge):
    def precision(self, matmul):
        raise ProgramError("declined")


@pytest.mark.parametrize("name", CHAINS)
def test_fusing_adds_no_guard(name):
    def guards(judge):
        found = []

        def backend(gm, example_inputs):
            compiled = Tracer({}, judge)(gm, example_inputs)
            found.extend(str(guard.expr) for guard in TracingContext.get().fake_mode.shape_env.guards)
            return compiled

        torch.compiler.reset()
        model = torch.compile(lambda x, w, b, t: CHAINS[name](F.linear(x, w, b), t), backend=backend, dynamic=True)
        model(torch.randn(3, 17, K).bfloat16(), *linear(torch.bfloat16, n=101)[1:], torch.randint(101, (3, 17)))
        return set(found)

    options = Options(executor="reference")
    assert guards(Judge(options)) == guards(Declining(options))


def test_training(target):
    def model(x, w, b, labels):
        hidden = F.gelu(F.linear(x, w, b))
        return F.cross_entropy((hidden @ w).flatten(0, 1), labels.flatten() % K)

    compiled, tracer = target.compile(model, dynamic=True)
    for sizes in ((3, 17, 104), (5, 40, 104)):
        compare(model, compiled, inputs(target, *sizes), train=True)
    assert len(tracer.graphs) == 2
    assert_fused(tracer.report)


def test_a_python_float_that_changes(target):
    def model(x, w, b, temperature):
        return (F.linear(x, w, b) / temperature).tanh()

    compiled, tracer = target.compile(model, dynamic=True)
    for temperature in (0.7, 1.3):
        compare(model, compiled, [*target.place(*linear()), temperature])
    assert len(tracer.graphs) == 1
    assert not leftovers(tracer)


def test_a_size_that_depends_on_data_is_declined(target):
    def model(x, w, b):
        return F.linear(x[x[:, 0] > 0], w, b).relu()

    (region,) = target.check(model, *linear(), whole=False).report.regions
    assert (region.fused, region.reason) == (False, "one of its sizes depends on the data")


@pytest.mark.parametrize("train", [False, True])
def test_a_jagged_tensor(target, train):
    def model(x, w, b):
        return F.gelu(F.linear(x, w, b))

    values, w, b = (x.requires_grad_(train) for x in target.place(*linear()))
    offsets = torch.tensor([0, 3, 70, len(values)], device=target.device)
    compiled, tracer = target.compile(model)
    got, want = compiled(torch.nested.nested_tensor_from_jagged(values, offsets), w, b).values(), model(values, w, b)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    if train:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (got, want)), atol=1e-3, rtol=1e-4)
    assert_fused(tracer.report)
