"""What `explain` reports, in each of its forms, and what it leaves alone."""

import json
from html import escape

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.report import advice
from tests.support.data import K, M, N, linear
from tests.support.graphs import fuse_traced, trace

REFERENCE = {"executor": "reference"}


def report_on(function, *inputs, **options):
    return fxfuse.explain(function, options=REFERENCE | options)(*inputs)


@pytest.mark.parametrize(
    ("tail", "stages", "passes"),
    [
        (lambda y: y, 1, 0),
        (F.gelu, 1, 2),  # the product is neither written nor read
        (lambda y: (y, y.relu()), 1, 1),  # it is written, and not read
        (lambda y: y.logsumexp(1), 2, 2),
    ],
)
def test_stages_and_traffic(tail, stages, passes):
    gm = trace(lambda x, w, b: tail(F.linear(x, w, b)), *linear(torch.bfloat16, m=512, k=64, n=4096))
    (entry,) = fuse_traced(gm)
    assert len(entry.stages) == stages and entry.stages[0].startswith("fxfuse_linear")
    assert entry.saved_bytes == passes * 512 * 4096 * 2
    assert ("saves 8.4 MB of memory traffic" in str(entry)) == (passes == 2)


def test_the_op_that_stopped_a_region_has_its_own_line_and_advice():
    def model(x, w):
        y = (x @ w.T).relu()
        return y.double()

    report = report_on(model, *linear()[:2])
    (entry,) = json.loads(report.to_json())["regions"]
    (stop,) = entry["stops"]
    assert stop["op"] == "prims.convert_element_type" and stop["source"].endswith("return y.double()")
    assert entry["advice"] == ["Compute it in float32, bfloat16 or float16."]
    assert entry["stages"] == list(report.regions[0].stages) != []
    assert stop["source"] in str(report) and entry["advice"][0] in str(report)


def test_a_shape_is_always_m_k_n():
    x, w = torch.randn(6, 25, K), torch.randn(K, N)
    (batched,) = fuse_traced(trace(lambda x: x @ x.mT, x))
    assert (batched.batch, batched.shape) == (6, (25, K, 25)) and "a batch of 6, each 25 x" in str(batched)
    (folded,) = fuse_traced(trace(lambda x, w: torch.bmm(x, w.expand(6, K, N)).relu(), x, w))
    assert (folded.batch, folded.shape) == (1, (150, K, N))


def test_graph_breaks_are_named():
    def model(x, w):
        total = (x @ w.T).amax()
        y = (x + 1) @ w.T
        print(end="")
        for _ in range(2):  # Dynamo gives up on a frame with a break in a loop
            y = y.relu()
            torch._dynamo.graph_break()
        return y, total

    for _ in range(2):  # Dynamo logs a break that it has met before in other words
        report = report_on(model, *linear()[:2])
        first, second = (f"{__file__}:{model.__code__.co_firstlineno + offset}" for offset in (3, 6))
        whole, parted = report.regions
        assert whole.graph_break is None
        assert parted.graph_break.source == first and "print" in parted.graph_break.reason
        assert parted.advice == (advice.GRAPH_BREAK,)
        assert [each["source"] for each in json.loads(report.to_json())["graph_breaks"]] == [first, second]
        assert second in str(report)


@pytest.mark.parametrize("returned", [True, False])
def test_returned_logits(returned):
    def head(x, w, labels):
        logits = x @ w.T
        loss = F.cross_entropy(logits.float(), labels)
        return (loss, logits) if returned else loss

    x, w, _ = linear(torch.bfloat16)
    forward = report_on(head, x, w.requires_grad_(), torch.randint(N, (M,))).regions[0]
    assert (advice.LOGITS in forward.advice) == returned


def test_equal_layers_are_told_once_and_names_stay_text():
    name = "<img src=x>\x1b[2J"
    model = nn.Sequential(*(nn.Sequential(nn.Linear(K, K), nn.ReLU()) for _ in range(5)))
    model.add_module(name, nn.Linear(K, 8))
    with torch.no_grad():
        report = report_on(model, torch.randn(M, K))
    assert len(report.regions) == 6 and [len(group) for group in report.groups()] == [5, 1]
    assert "and 4 more like it, up to 4.0" in str(report) and "\x1b" not in str(report)
    assert "<img" not in report._repr_html_() and escape("<img src=x>") in report._repr_html_()


def test_compiled_functions_stay_compiled_and_static():
    def double(x):
        return x * 2

    def layer(x, w):
        return (x @ w.T).relu()

    graphs = []

    def counting(gm, inputs):
        graphs.append(gm)
        return gm

    other, same = torch.compile(double, backend=counting), torch.compile(layer, backend=counting)
    x, w, _ = linear()
    other(x), same(x, w)
    assert report_on(same, x[:40], w).regions[0].shape == (40, K, N)
    other(x), same(x, w)
    assert len(graphs) == 2

    for rows in range(2, 4 + torch._dynamo.config.recompile_limit):
        assert report_on(layer, x[:rows], w).regions[0].shape == (rows, K, N)
    other(x), same(x, w)
    assert len(graphs) == 3  # only the explained function was traced again, and it is not past the limit
    assert not any(isinstance(node.meta["example_value"], torch.SymInt) for node in graphs[2].graph.nodes if node.users)


def test_a_step_that_calls_backward_and_writes_in_eager_code_leaves_no_trace():
    layer, x = nn.Linear(K, N), torch.randn(M, K)
    gradient = layer.weight.grad = torch.ones(N, K)
    before, padding = x.clone(), torch.tensor(torch.nan).expand(4)

    def step(x, padding):
        torch.compiler.disable(x.add_)(1)
        layer(x).relu().sum().backward()

    assert report_on(step, x, padding).regions[0].fused
    assert torch.equal(x, before) and layer.bias.grad is None
    assert layer.weight.grad is gradient and gradient.eq(1).all()
