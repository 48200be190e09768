"""Kernels are built while Inductor generates the code around them. The builds are mocks, so this needs no GPU."""

import logging
from types import SimpleNamespace

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import fresh_cache

from fxfuse import FxfuseWarning
from fxfuse.backend import backend
from fxfuse.ir import reference
from fxfuse.ir.program import parse
from fxfuse.kernels.target import H100
from fxfuse.passes import pipeline
from fxfuse.runtime import device, executor, op


@pytest.fixture
def machine(monkeypatch):
    """Takes CPU tensors for an H100's. The build of a Program fails if its text holds `broken`."""
    machine = SimpleNamespace(events=[], launched=[], broken=None)

    def prepare(program, *_):
        def result():
            machine.events.append("wait")
            if machine.broken and machine.broken in str(program):
                raise RuntimeError("ptxas gave up")

        machine.events.append("start")
        return SimpleNamespace(result=result)

    def execute(inputs, sizes, text):
        machine.launched.append(text)
        return reference.run(parse(text), inputs, sizes)

    def generate(graph, real=GraphLowering.compile_to_module):
        machine.events.append("generate")
        return real(graph)

    monkeypatch.setattr("fxfuse.patterns.region.Region.device", torch.device("cuda", 0))
    monkeypatch.setattr(pipeline, "uses_gpu", lambda graph: True)
    monkeypatch.setattr(device, "gpu_of", lambda index: H100)
    monkeypatch.setattr(device, "unavailable", lambda: None)
    monkeypatch.setattr(executor, "prepare", prepare)
    monkeypatch.setattr(op, "_execute", lambda: execute)
    monkeypatch.setattr(GraphLowering, "compile_to_module", generate)
    return machine


def two_layers(x, w):
    return ((x @ w).relu() @ w).tanh()


def check(model=two_layers, dynamic=False, **options):
    torch.compiler.reset()
    inputs = torch.randn(48, 64), torch.randn(64, 64) / 8
    options = {"force": True, "fx_graph_cache": False, **options}
    got = torch.compile(model, backend=backend, options=options, dynamic=dynamic, fullgraph=True)(*inputs)
    torch.testing.assert_close(got, model(*inputs), atol=1e-4, rtol=1e-4)


def test_inductor_does_not_wait_for_the_kernels(machine):
    check()
    assert machine.events == ["start", "start", "generate", "wait", "wait"] and len(machine.launched) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_late_failure_leaves_only_its_own_region_to_inductor(machine, dynamic):
    machine.broken = "tanh"
    with pytest.warns(FxfuseWarning, match="stays with Inductor.*ptxas gave up") as caught:
        check(dynamic=dynamic)
    assert [warning.category for warning in caught].count(FxfuseWarning) == 1
    assert machine.events[5:] == ["start", "start", "wait", "wait", "generate"]
    assert ["tanh" in text for text in machine.launched] == [False]


def test_a_graph_with_a_mutation_a_constant_and_a_size_from_its_data_can_be_compiled_again(machine):
    def model(x, w):
        y = two_layers(x, w) * torch.tensor([1.0, 2.0] * 32)
        x.abs_().neg_()
        return y[x[:, 0] < -0.5].sum(), x.sum()

    machine.broken, x, w = "tanh", torch.randn(48, 64), torch.randn(64, 64) / 8
    compiled = torch.compile(model, backend=backend, options={"force": True, "fx_graph_cache": False}, fullgraph=True)
    with pytest.warns(FxfuseWarning, match="ptxas gave up"):
        got = compiled(changed := x.clone(), w)
    torch.testing.assert_close((got, changed), (model(x, w), x), atol=1e-3, rtol=1e-4)
    assert machine.events.count("generate") == 2


def test_neither_attempt_is_cached(machine):
    with fresh_cache():
        machine.broken = "tanh"
        with pytest.warns(FxfuseWarning, match="ptxas gave up"):
            check(fx_graph_cache=True)
        machine.broken = None
        for events in (["start", "start", "generate", "wait", "wait"], []):
            machine.events.clear()
            check(fx_graph_cache=True)
            assert machine.events == events


def test_the_log_waits_and_so_tells_of_the_failure(machine, caplog):
    machine.broken = "tanh"
    with caplog.at_level(logging.DEBUG, "fxfuse"), pytest.warns(FxfuseWarning, match="ptxas gave up"):
        check()
    assert machine.events == ["start", "start", "wait", "wait", "generate"] and "ptxas gave up" in caplog.text


def test_a_graph_with_subgraphs_waits(machine):
    check(lambda x, w: torch.cond(x.sum() > 0, torch.sin, torch.cos, [two_layers(x, w)]))
    assert machine.events == ["start", "start", "wait", "wait", "generate"]
