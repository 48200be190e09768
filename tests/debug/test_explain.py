"""What `explain` reports, in each of its forms, and what it leaves alone."""

import json
import re
from html import escape

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse import explainer
from fxfuse.report import advice
from fxfuse.report.others import others_in
from fxfuse.runtime import timing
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
    assert stop["source"] in report.details() and entry["advice"][0] in str(report)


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
        assert parted.advice == (parted.graph_break.cure,) and "reorderable_logging_functions" in parted.advice[0]
        assert str(report).index(parted.advice[0]) < str(report).index("Site") and not report.eager_matmuls
        assert [each["source"] for each in json.loads(report.to_json())["graph_breaks"]] == [first, second]
        assert second in report.details() and second not in str(report)


def test_a_break_that_leaves_matmuls_eager_comes_first():
    def model(x, w):
        for _ in range(2):
            x = x @ w
            torch._dynamo.graph_break()
        return x

    report = report_on(model, torch.randn(8, 8), torch.randn(8, 8))
    assert report.eager_matmuls == 2 and not report.regions
    assert "2 matmuls ran eagerly" in str(report) and advice.GRAPH_BREAK in str(report)


@pytest.mark.parametrize(
    ("site", "tail"),
    [
        ("bare product", lambda x, w, y: y),
        ("arithmetic", lambda x, w, y: y * y),
        ("SwiGLU", lambda x, w, y: F.silu(y) * (x @ w.T)),
        ("GeGLU", lambda x, w, y: F.gelu(y[:, :32]) * y[:, 32:]),
        ("sigmoid", lambda x, w, y: y * (1.702 * y).sigmoid()),
        ("GELU", lambda x, w, y: F.gelu(y) * (x > 0)),
        ("residual + RMS norm", lambda x, w, y: F.rms_norm(x + y, [64])),
        ("layer norm + ReLU", lambda x, w, y: F.layer_norm(y, [64]).relu()),
        ("group norm", lambda x, w, y: F.group_norm(y, 4)),
        ("tanh + cross-entropy", lambda x, w, y: F.cross_entropy(y.tanh(), x[:, 0].long())),
        ("softmax", lambda x, w, y: y.softmax(1)),
        ("log-softmax", lambda x, w, y: y.log_softmax(1)),
        ("log-sum-exp", lambda x, w, y: y.logsumexp(1)),
        ("argmax", lambda x, w, y: y.max(1)),
        ("rotary embedding", lambda x, w, y: y * x + torch.cat((-y[:, 32:], y[:, :32]), 1) * x.flip(0)),
        ("sum of products", lambda x, w, y: y + x @ w.T),
    ],
)
def test_a_site_is_named_by_what_it_computes(site, tail):
    x, w = torch.randn(128, 64), torch.randn(64, 64)
    assert {entry.site for entry in fuse_traced(trace(lambda x, w: tail(x, w, x @ w), x, w))} == {site}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 1024), nn.Linear(1024, 64, bias=False)

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(self.query(x), x, x)
        return F.layer_norm(x + self.down(F.gelu(self.up(x))), [64])


def test_the_table_ranks_the_kinds_of_site():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), Block()).bfloat16()
    report = fxfuse.explain(model, gpu="H100", options={"force": True})(torch.randn(2, 1, 64, 64).bfloat16())
    sites = {(site.name, site.graph): site for site in report.sites}
    gelu, attention = sites["GELU", "forward"], sites["attention", "backward"]
    assert (gelu.where, gelu.count, gelu.gain) == (("up",), 1, "fusion") and gelu.fxfuse_us < gelu.inductor_us
    assert (attention.count, attention.inductor_us) == (1, None)
    assert {"residual + layer norm", "GELU + bias", "bare product", "convolution"} <= {name for name, _ in sites}
    times = [site.inductor_us or 0 for site in report.sites]
    assert times == sorted(times, reverse=True)
    assert sum(site.count for site in report.sites) == len(report.regions) + len(report.others)
    assert len(str(report).splitlines()) <= 40 and "with nothing after the product" in report.summary
    saved = json.loads(report.to_json())
    assert sum(entry["inductor_us"] or 0 for entry in saved["regions"]) == pytest.approx(sum(times))
    assert [site["name"] for site in saved["sites"]] == [site.name for site in report.sites]


def test_products_that_start_no_region_are_listed():
    def model(x, q):
        return torch._weight_int8pack_mm(x[0], q, x[0, 0]), torch._grouped_mm(x, x.mT), torch._int_mm(q, q)

    dtypes = {torch.bfloat16: (2, 32, 32), torch.int8: (32, 32)}
    gm = trace(model, *(torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in dtypes.items()))
    assert [op.site for op in others_in(gm.graph, "inference")] == ["quantised matmul"]  # the others get entries


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gpu": "H1"}, ValueError, "must be 'H100' or None"),
        ({"gpu": "H100", "measure": True}, ValueError, "only one of"),
        ({"measure": True}, RuntimeError, "measure=True needs .* GPU"),
    ],
)
def test_what_cannot_be_done_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        fxfuse.explain(torch.sin, **arguments)(torch.ones(2))


def test_a_training_step_is_measured_and_undone(target, monkeypatch):
    if target.device == "cpu":  # without the timers, and without Inductor's slow code generation
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **how: f if "options" in how else real(f, **how))
        monkeypatch.setattr(explainer, "uses_gpu", lambda graph: True)
        monkeypatch.setattr(timing, "device_times", lambda calls, seconds: {"inductor": 900.0, "fxfuse": 600.0})
        monkeypatch.setattr(timing, "peak_memory", lambda call: 1 << 20)
    model, x = target.place(nn.Sequential(nn.Linear(K, N), nn.ReLU(), nn.BatchNorm1d(N)), torch.randn(M, K))
    backwards = []
    model[0].bias.register_hook(backwards.append)
    report = fxfuse.explain(model, options=target.options, measure=True)(x)
    assert min(vars(report.measured).values()) > 0 and json.loads(report.to_json())["measured"] == vars(report.measured)
    assert re.search(r"under fxfuse: \d+\.\d\dx\.\nThe fused sites are about \d+% of Inductor's step", str(report))
    assert len(backwards) >= 4 and model[0].bias.grad is None and model[2].num_batches_tracked == 0


def test_equal_layers_are_told_once_and_names_stay_text():
    name = "<img src=x>\x1b[2J"
    model = nn.Sequential(*(nn.Sequential(nn.Linear(K, K), nn.ReLU()) for _ in range(5)))
    model.add_module(name, nn.Linear(K, 8))
    with torch.no_grad():
        report = report_on(model, torch.randn(M, K))
    assert len(report.regions) == 6 and [len(group) for group in report.groups()] == [5, 1]
    assert "and 4 more like it, up to 4.0" in report.details() and "\x1b" not in f"{report}{report.details()}"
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
