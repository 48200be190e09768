"""Options, `explain` and `fuse_graph`."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxfuse
from fxfuse.backend import configure
from fxfuse.host import config
from fxfuse.ir.program import parse as parse_program
from fxfuse.options import Options, parse
from tests.support.data import K, M, N, linear
from tests.support.target import compare

REFERENCE = {"executor": "reference"}


def test_an_option_beats_its_variable(monkeypatch):
    monkeypatch.setenv("FXFUSE_FORCE", "1")
    monkeypatch.setenv("FXFUSE_FP32", "native")
    assert parse(None) == (Options(force=True, fp32="native"), {})
    assert parse({"force": False})[0] == Options(fp32="native")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exector": "auto"}, "Did you mean 'executor'"),
        ({"max_autotne": True}, "Did you mean 'max_autotune'"),
        ({"fp32": "tf32"}, "option 'fp32' must be 'split' or 'native', not 'tf32'"),
        ({"force": "no"}, "must be False or True"),
        ({1: 2}, "an option's name must be a string, not 1"),
        (["force"], "options must be a dict"),
    ],
)
def test_a_wrong_option_is_a_clear_error(options, message):
    with pytest.raises(ValueError, match=message):
        parse(options, config.option_names())
    with pytest.raises(Exception, match=message):
        torch.compile(F.linear, backend=fxfuse.backend.backend, options=options)(*linear())


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("FXFUSE_EXECUTOR", "gpu")
    with pytest.raises(ValueError, match="FXFUSE_EXECUTOR must be"):
        parse(None)


def test_inductors_mode_and_options_pass_through():
    gm = torch.fx.symbolic_trace(nn.ReLU())
    ours, theirs = configure(gm, "reduce-overhead", {"force": True, "epilogue-fusion": False})
    assert ours.job.options.force and "force" not in theirs
    assert (theirs["triton.cudagraphs"], theirs["epilogue_fusion"]) == (True, False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(K, N, bias=False), nn.Linear(N, 10)])
        self.norm = nn.BatchNorm1d(N)

    def forward(self, x):
        hidden = self.norm(self.layers[0](x)).relu_()
        return {"scores": self.layers[1](hidden).exp().cumsum(1)}


def test_explain_names_each_matmul_and_what_stopped_it():
    report = fxfuse.explain(Block(), options=REFERENCE)(torch.randn(M, K))
    assert [region.graph for region in report.regions] == ["forward"] * 2 + ["backward"] * 3
    last = report.regions[1]
    assert (last.module, last.shape, last.dtype, last.ops) == ("layers.1", (M, N, 10), "float32", ("add", "exp"))
    assert last.fused and last.reason == "stops at aten.cumsum: it is not in the table"
    assert last.source.startswith(__file__) and last.source.endswith(".cumsum(1)}")
    assert report.regions[-1].module == "layers.0"
    assert "5 of 5 matmuls fused" in str(report) and "fused: matmul > add > exp" in report.details()
    assert parse_program(json.loads(report.to_json())["regions"][1]["program"]) == last.program


def test_explain_says_why_cpu_tensors_stay_with_inductor():
    (region,) = fxfuse.explain(lambda x, w: (x @ w.T).relu())(*linear()[:2]).regions
    assert not region.fused and "tensors are on cpu" in region.reason
    assert region.ops == ("relu",)


def test_explain_leaves_no_trace(target):
    model, x = target.place(Block(), torch.randn(M, K))
    before, x_before, seed = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    report = fxfuse.explain(lambda x: model(F.dropout(x.mul_(2)) + 1), options=target.options)(x)
    assert report.regions[0].fused
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(x, x_before) and torch.equal(torch.get_rng_state(), seed)
    assert all(parameter.grad is None for parameter in model.parameters())


def regions_in(gm):
    return sum("fxfuse" in str(node.target) for node in gm.graph.nodes)


def test_fuse_graph_on_an_exported_module(target):
    model, x = target.place(Block(), torch.randn(M, K))
    shapes = ({0: torch.export.Dim("batch", min=2)},)
    fused = fxfuse.fuse_graph(
        torch.export.export(copy.deepcopy(model), (x,), dynamic_shapes=shapes).module(), target.options
    )
    assert regions_in(fused) == 2
    with torch.no_grad():
        compare(lambda x: copy.deepcopy(model).to(x.dtype)(x), fused, [x[:40]])
        model(x[:40])
    torch.testing.assert_close(fused.norm.running_var, model.norm.running_var)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_fuse_graph_on_a_traced_function(target, mode):
    def model(x, w, b):
        return F.linear(x, w, b).add_(1).softmax(1)

    inputs = target.place(*linear())
    traced = make_fx(model, tracing_mode=mode)(*inputs)
    fused = fxfuse.fuse_graph(traced, target.options)
    assert (regions_in(traced), regions_in(fused)) == (0, 1)
    assert isinstance(fused(*inputs), torch.Tensor)
    compare(model, fused, inputs)


def test_a_fused_export_refuses_another_shape(target):
    model, x = target.place(nn.Sequential(nn.Linear(K, 40), nn.ReLU()), torch.randn(M, K))
    fused = fxfuse.fuse_graph(torch.export.export(model, (x,)), target.options)
    assert regions_in(fused) == 1
    with torch.no_grad(), pytest.raises(ValueError, match=r"input 0 is .*, and must be"):
        fused(x[:1])


def test_fuse_graph_needs_shapes():
    with pytest.raises(ValueError, match=r"torch\.export or make_fx"):
        fxfuse.fuse_graph(torch.fx.symbolic_trace(nn.Linear(4, 4)))
