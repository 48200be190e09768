"""What happens when the kernels cannot be had."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from fxfuse import FxfuseWarning
from fxfuse.kernels.target import H100
from fxfuse.options import Options
from fxfuse.passes import judge
from fxfuse.runtime import device, executor
from tests.support.fake import trace_on_cuda
from tests.support.graphs import fuse_traced, trace


@pytest.fixture
def three_layers(monkeypatch):
    """A graph on CPU tensors that the judge takes for those of an H100."""
    monkeypatch.setattr("fxfuse.patterns.region.Region.device", torch.device("cuda", 0))
    monkeypatch.setattr(device, "gpu_of", lambda index: H100)
    monkeypatch.setattr(device, "unavailable", lambda: None)
    return trace(lambda x, w: (((x @ w).relu() @ w).tanh() @ w).tanh(), torch.randn(64, 64), torch.randn(64, 64))


def decide(gm):
    return fuse_traced(gm, judge.Judge(Options(force=True)))


def test_regions_whose_kernels_fail_stay_with_inductor(three_layers, monkeypatch):
    events = []

    def prepare(program, *_):
        def result():
            events.append("wait")
            if "tanh" in str(program):
                raise RuntimeError("ptxas gave up")

        events.append("start")
        return SimpleNamespace(result=result)

    monkeypatch.setattr(executor, "prepare", prepare)
    with pytest.warns(FxfuseWarning, match="ptxas gave up") as caught:
        regions = decide(three_layers)
    assert len(caught) == 1 and events == ["start"] * 3 + ["wait"] * 3
    assert [region.fused for region in regions] == [True, False, False] and "ptxas" in regions[1].reason
    assert (three_layers.code.count("fxfuse.fused"), three_layers.code.count("aten.mm")) == (1, 2)


def test_no_compiler_is_one_warning(three_layers, monkeypatch):
    monkeypatch.setattr(device, "unavailable", lambda: "NVRTC could not be loaded")
    with pytest.warns(FxfuseWarning, match="NVRTC") as caught:
        assert not any(region.fused for region in decide(three_layers))
    assert len(caught) == 1


def test_another_gpu_is_a_reason_and_no_warning(three_layers, monkeypatch):
    monkeypatch.setattr(device, "gpu_of", lambda index: dataclasses.replace(H100, name="V100", capability=(7, 0)))
    assert all(not region.fused and "V100" in region.reason for region in decide(three_layers))


@pytest.mark.parametrize("tracked", [False, True])
def test_a_small_batch_norm_does_not_pay_for_copying_its_running_statistics(tracked):
    def layer(x, w, *running):
        return torch.nn.functional.batch_norm(x @ w.T, *running or (None, None), training=True)

    shapes = [(32, 1024), (4096, 1024), *[(4096,)] * (2 * tracked)]
    (region,) = trace_on_cuda(
        layer, *(torch.empty(x, dtype=torch.float16, device="meta") for x in shapes)
    ).report.regions
    assert region.fused != tracked


@pytest.mark.parametrize(("m", "k", "n", "pays"), [(1299, 50000, 200, False), (50257, 8192, 768, True)])
def test_cublas_is_less_slow_on_an_odd_operand_that_inductor_computes(m, k, n, pays):
    like = (torch.empty(k, width, dtype=torch.bfloat16, device="meta") for width in (m, n))
    assert trace_on_cuda(lambda g, x: g.sin().T @ x, *like).report.regions[0].fused == pays
