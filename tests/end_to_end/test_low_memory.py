"""With memory="low", no tensor holds all of a head's logits or their gradient, and the gradients are as good."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from fxfuse.explainer import Tracer
from fxfuse.failure import FxfuseWarning
from fxfuse.ir.extent import ROW
from fxfuse.ir.program import parse
from fxfuse.passes.low_memory import chunks, schemes
from fxfuse.patterns import nodes
from fxfuse.runtime import op
from tests.support.data import K, linear
from tests.support.losses import LOSSES, VOCABULARY, head, with_head
from tests.support.memory import allocate_as_kernels, peak_mib
from tests.support.target import CPU, Target, compare

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
RECOMPUTED = ("per-token", "smoothing-weighted", "dpo")  # no one scalar scales these gradients


@pytest.fixture
def large(monkeypatch):
    """Makes the tests' head count as a large one, in three chunks of classes of which the last is odd."""
    monkeypatch.setattr(schemes, "ELEMENTS", 0)
    monkeypatch.setattr(schemes, "CLASSES", 400)


@pytest.fixture(params=["by tokens", "by classes"])
def counts(request):
    """Runs a test in each form, and gives its matmuls in the forward and in the backward."""
    if request.param == "by tokens":
        return [3, 0]
    request.getfixturevalue("large")
    return [1, 3]


def calls_in(tracer):
    return [call for gm in tracer.graphs for call in gm.graph.find_nodes(op="call_function", target=chunks.chunked)]


def by_class(tracer):
    return [nodes.arguments(call)["by_class"] for call in calls_in(tracer)]


def matmuls(tracer, widths=(K,)):
    """How many products of the head's size each graph computes. Asserts that it holds no such tensor but weights."""
    counts = []
    for gm in tracer.graphs:
        tensors = [node for node in gm.graph.nodes if nodes.is_tensor(node) and 0 not in node.meta["val"].stride()]
        wide = [node for node in tensors if VOCABULARY in node.meta["val"].shape]
        assert all(node.meta["val"].numel() / VOCABULARY in (1, *widths) for node in wide), wide
        calls = map(nodes.arguments, gm.graph.find_nodes(op="call_function", target=chunks.chunked))
        counts.append(sum(1 + bool(call["before"]) + len(call["factors"]) for call in calls))
    return counts


@pytest.mark.parametrize("name", LOSSES)
def test_loss(target, name):
    dtype = FP32 if name in ("class-weights", "grpo") else BF16
    tracer = target.check(with_head(LOSSES[name]), *head(dtype), train=True, memory="low")
    assert matmuls(tracer) == ([1, 3] if name in RECOMPUTED else [3, 0])


@pytest.mark.parametrize(
    ("name", "dtype"), [("per-token", FP16), ("smoothing", BF16), ("soft-cap", BF16), ("z-loss", FP32), ("dpo", BF16)]
)
def test_loss_by_classes(target, name, dtype, large):
    tracer = target.check(with_head(LOSSES[name]), *head(dtype), train=True, memory="low")
    assert (matmuls(tracer), by_class(tracer)) == ([1, 3], [False, True])
    assert "cross-entropy" in tracer.report.regions[-1].site
    assert all(parse(nodes.arguments(call)["program"]).frugal for call in calls_in(tracer))


def test_a_backward_that_needs_whole_rows_goes_by_tokens(large):
    tracer = CPU.check(with_head(LOSSES["smoothing-weighted"]), *head(BF16), train=True, memory="low")
    assert by_class(tracer) == [False, False]


def test_the_number_of_classes_is_not_a_chunks(large):
    def model(x, w, labels):
        y = F.linear(x, w)
        return F.cross_entropy(y * w.shape[0] / 1000, labels) + y.mean(-1).square().mean()

    x, w, _, labels = head(FP32)
    compiled, tracer = CPU.compile(model, dynamic=True, memory="low")
    compare(model, compiled, (x, w, labels), train=True)
    assert by_class(tracer) == [False, True]


def log_softmaxes(*logits):
    return [(y.float() / 2).log_softmax(-1) for y in logits]


def jsd(ours, theirs):
    mean = torch.logaddexp(ours, theirs) - math.log(2)
    return sum(F.kl_div(mean, each, reduction="batchmean", log_target=True) for each in (ours, theirs))


DIVERGENCES = {
    "kl": lambda ours, theirs: F.kl_div(ours, theirs.exp(), reduction="batchmean"),
    "reverse-kl": lambda ours, theirs: F.kl_div(theirs, ours, reduction="batchmean", log_target=True),
    "jsd": jsd,
    "per-token": lambda ours, theirs: F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1),
}


@pytest.mark.parametrize("name", DIVERGENCES)
def test_distillation_holds_neither_heads_logits(target, name, large):
    def model(x, w, b, teachers, v):
        with torch.no_grad():
            theirs = F.linear(teachers, v)
        return DIVERGENCES[name](*log_softmaxes(F.linear(x, w, b), theirs))

    inputs = *head(BF16)[:3], *linear(BF16, k=2 * K, n=VOCABULARY)[:2]
    tracer = target.check(model, *inputs, train=True, memory="low")
    assert matmuls(tracer, (K, 2 * K)) == ([2, 4] if name == "per-token" else [4, 0])


def test_a_teacher_that_stays_whole():
    def model(x, w, teachers, v):
        return F.cross_entropy(F.linear(x, w).float(), F.linear(teachers, v).detach().softmax(-1))

    with pytest.warns(FxfuseWarning, match="another head reads them"):
        inputs = *head(BF16)[:2], *head(FP32)[:2]
        tracer = CPU.check(model, *inputs, train=True, whole=False, memory="low")
    assert [nodes.arguments(call)["before"] for call in calls_in(tracer)] == [None]


def test_an_adapter_on_the_head(target, large):
    def model(x, w, labels, a, b):
        return F.cross_entropy((F.linear(x, w.detach()) + 2 * F.linear(F.linear(x, a), b)).float(), labels)

    x, w, _, labels = head(BF16)
    adapter = linear(BF16, n=8)[1], linear(BF16, k=8, n=VOCABULARY)[1]
    assert matmuls(target.check(model, x, w, labels, *adapter, train=True, memory="low"), (K, 8)) == [2, 5]


@pytest.mark.parametrize("disable", [[], ["one_hot"]])
@pytest.mark.parametrize(
    "loss",
    [LOSSES["mean"], LOSSES["smoothing"], lambda y, t, c: F.nll_loss(c[: len(t), None] * y.float().log_softmax(-1), t)],
    ids=["mean", "smoothing", "scaled"],
)
def test_only_without_one_hot_are_the_labels_gradients_summed(loss, disable):
    tracer = CPU.check(with_head(loss), *head(BF16), train=True, memory="low", disable=disable)
    (call,) = tracer.graphs[0].graph.find_nodes(op="call_function", target=chunks.chunked)
    values = parse(nodes.arguments(call)["program"]).values
    assert sum(value.op == "sum" and value.extent == ROW for value in values) == len(disable)
    assert matmuls(tracer) == [3, 0]


def test_float16_waits_for_the_gradient_scale(target):
    """At a scale of 1, most of these gradients would underflow."""
    model = with_head(lambda y, t, c: F.cross_entropy(y.float(), t) * 2**14)
    assert matmuls(target.check(model, *head(FP16), train=True, memory="low")) == [1, 3]


def next_token_loss(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w, b)[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten())


def test_inductor_runs_it_with_any_sequence_length(target, counts):
    compiled = target.compile_with_inductor(next_token_loss, {"memory": "low"}, fullgraph=True)
    for length in (25, 60):
        x, w, b, labels = target.place(*head(BF16, 6 * length))
        inputs = x.view(6, length, K).requires_grad_(), w.requires_grad_(), b.requires_grad_(), labels.view(6, length)
        for tensor in (inputs[0], inputs[3]):
            torch._dynamo.mark_dynamic(tensor, 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(*inputs)
        assert "fxfuse::chunked" in {event.name for event in profile.events()}
        with torch.compiler.set_stance("fail_on_recompile"):
            compare(next_token_loss, compiled, inputs, train=True)


def test_every_label_ignored(target):
    x, w, b, labels = (x.requires_grad_(x.is_floating_point()) for x in target.place(*head(BF16)))
    compiled, tracer = target.compile(with_head(LOSSES["mean"]), memory="low")
    loss = compiled(x, w, b, torch.full_like(labels, -100))
    assert loss.isnan() and not any(gradient.any() for gradient in torch.autograd.grad(loss, (x, w, b)))
    assert matmuls(tracer) == [3, 0]


def test_the_sum_over_chunks_is_not_rounded(monkeypatch):
    """In bfloat16 it would stop growing after 256 equal terms."""
    monkeypatch.setattr(schemes, "TOKENS", 1)
    x, w = torch.ones(400, 8, dtype=BF16), torch.zeros(16, 8, dtype=BF16, requires_grad=True)
    compiled, _ = CPU.compile(lambda x, w, t: F.cross_entropy(x @ w.T, t, reduction="sum"), memory="low")
    compiled(x, w, x.new_zeros(400, dtype=torch.long)).backward()
    assert w.grad[:, 0].tolist() == [-376] + [25] * 15  # -375, rounded once


def test_a_weight_stored_as_k_by_n(counts):
    x, w, _, labels = head(BF16)
    loss = lambda x, w, t: F.cross_entropy((x @ w).float(), t)  # noqa: E731
    assert matmuls(CPU.check(loss, x, w.T.contiguous(), labels, train=True, memory="low")) == counts


def test_a_learned_temperature_and_an_accuracy(counts):
    def model(x, w, b, labels, scale):
        logits = F.linear(x, w, b) * scale.exp()
        return F.cross_entropy(logits, labels), logits.argmax(-1) == labels

    assert matmuls(CPU.check(model, *head(FP32), torch.tensor(0.3), train=True, memory="low")) == counts


def test_the_matchers_other_reductions_over_the_classes():
    def model(y, t, c):
        return F.cross_entropy(y, t) + y.var(-1).mean(), y.argmin(-1), (y > 2).any(-1), (y > 2).sum(-1), (y > 2).sum()

    assert matmuls(CPU.check(with_head(model), *head(FP32), train=True, memory="low")) == [3, 0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_number_of_tokens_is_not_a_chunks_and_each_sequence_has_its_scale(dynamic):
    def model(x, w, labels, scale):
        y = F.linear(x, w) * (x.shape[0] * x.shape[1]) / 100
        return F.cross_entropy((y[:, 1:] * scale.detach()[:, None, None]).flatten(0, 1), labels[:, 1:].flatten())

    x, w, _, labels = head(FP32)
    compiled, tracer = CPU.compile(model, dynamic, memory="low")
    compare(model, compiled, (x.view(6, 25, K).clone(), w, labels.view(6, 25).clone(), torch.rand(6)), train=True)
    assert any("in chunks" in region.reason for region in tracer.report.regions)


def test_a_frozen_weight_has_no_product():
    x, w, b, labels = head(FP32)
    model = with_head(LOSSES["mean"])
    compiled, tracer = CPU.compile(model, memory="low")
    got, want = (torch.autograd.grad(f(x.requires_grad_(), w, b, labels), x) for f in (compiled, model))
    torch.testing.assert_close(got, want, atol=1e-8, rtol=1e-4)
    assert matmuls(tracer) == [2, 0]


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


def test_a_backward_that_is_not_linear_is_not_scaled():
    model = with_head(lambda y, t, c: F.cross_entropy(Clip.apply(y), t))
    assert matmuls(CPU.check(model, *head(FP32), train=True, memory="low")) == [1, 3]


def of_some_tokens(y, t, c):
    mask = t > 500
    return F.cross_entropy(y[mask], t[mask])


def without_a_class(y, t, c):
    y[:, 0] = -1e4
    return F.cross_entropy(y, t.clamp(min=1))


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda y, t, c: (y, F.cross_entropy(y, t)), "returns only the loss"),
        (lambda y, t, c: F.cross_entropy(y, t) + y.logsumexp(0).mean(), "aten.amax reads them"),
        (lambda y, t, c: F.cross_entropy(y.view(6, 25, -1).mT, t.view(6, 25)), "aten.permute reads them"),
        (without_a_class, "aten.select(_scatter)? reads them"),
        (of_some_tokens, "aten.index reads them"),
        (lambda y, t, c: F.cross_entropy(torch.cat([y, y * 2]), t.repeat(2)), "aten.cat reads them"),
        (lambda y, t, c: F.cross_entropy(F.pad(y, (0, 1)), t), "aten.constant_pad_nd reads them"),
    ],
)
def test_a_head_that_cannot_be_chunked_says_why(loss, reason):
    with pytest.warns(FxfuseWarning, match=reason):
        CPU.check(with_head(loss), *head(FP32), train=True, whole=False, memory="low")


def test_a_head_that_is_a_batched_matmul_says_so():
    x, w, _, labels = head(FP32)
    loss = lambda x, w, t: F.cross_entropy(torch.einsum("mk,nk->mn", x, w), t)  # noqa: E731
    with pytest.warns(FxfuseWarning, match="still holds all its logits"):
        CPU.check(loss, x, w, labels, train=True, whole=False, memory="low")


def test_a_graph_break_before_the_loss_is_not_silent():
    x, w, b, labels = (x.requires_grad_(x.is_floating_point()) for x in head(FP32))
    model = with_head(of_some_tokens)
    with pytest.warns(FxfuseWarning, match="graph break"):
        torch.compile(model, backend=Tracer({**CPU.options, "memory": "low"}))(x, w, b, labels)


def test_chunks_are_even_and_bounded():
    assert [*map(chunks.Chunking(False, 4096).step, (1, 150, 8192, 8200, 327680))] == [1, 75, 4096, 2816, 4096]


@pytest.mark.parametrize(
    ("tokens", "trains", "expected", "mib"),
    [(256, True, [], 0), (8192, True, [False, True], 700), (32768, True, [False], 2400), (8192, False, [False], 300)],
)
def test_what_a_large_head_allocates_on_an_h100(tokens, trains, expected, mib, monkeypatch):
    """Of 2004 MiB of logits at 8192 tokens. The gradients count, and the bias must not cost a second chunk."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        x, w, b = (torch.empty(shape, dtype=BF16) for shape in ((tokens, 2048), (128256, 2048), (128256,)))
        floats = x.requires_grad_(), w.requires_grad_(trains), b.requires_grad_()
        model = lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b).float(), t)  # noqa: E731
        compiled, tracer = CPU.compile(model, memory="low", force=False, joint_graph_constant_folding=False)
        compiled(*floats, torch.empty(tokens, dtype=torch.long)).backward()
    assert by_class(tracer) == expected
    monkeypatch.setitem(op.IMPLEMENTATIONS, "reference", allocate_as_kernels)
    for call in calls_in(tracer):
        assert mib / 2 * bool(nodes.arguments(call)["factors"]) < peak_mib(chunks._run, call) < mib


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "classes"), [(32768, 32000), (8192, 128256)])
def test_peak_memory(tokens, classes):
    width = 256
    x, w = (torch.randn(rows, width, device="cuda", dtype=BF16, requires_grad=True) for rows in (tokens, classes))
    labels = torch.randint(classes, (tokens,), device="cuda")
    loss = lambda x, w, t: F.cross_entropy(F.linear(x, w).float(), t)  # noqa: E731
    compiled, _ = Target("cuda", {}).compile(loss, memory="low")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(x, w, labels).backward()
    assert torch.cuda.max_memory_allocated() - before < tokens * classes * BF16.itemsize / 4
