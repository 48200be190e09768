"""Inductor pads a matmul with odd sizes on the GPU, when that is faster. Regions must see through it."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.fx_passes import pad_mm
from torch._inductor.utils import run_and_get_code

from fxfuse.backend import backend
from fxfuse.host import partitioner
from fxfuse.ir.extent import TILE
from fxfuse.passes.judge import Judge
from fxfuse.patterns import nodes
from fxfuse.patterns.alignment import SPACED
from tests.support.data import K, linear
from tests.support.target import compare

BF16, TOKENS, VOCABULARY = torch.bfloat16, 152, 1003


@pytest.fixture(autouse=True)
def always_pad(monkeypatch):
    """Inductor would decide by timing, and never pads on the CPU."""
    padded, pad = [], pad_mm.pad_mat2
    monkeypatch.setattr(
        pad_mm, "should_pad", lambda match, left, right, *_, **__: any(size % 2 for size in (*left.shape, *right.shape))
    )
    monkeypatch.setattr(pad_mm, "pad_mat2", lambda right, **kwargs: padded.append(right.shape) or pad(right, **kwargs))
    with torch._inductor.config.patch(force_shape_pad=True, force_disable_caches=True):
        yield
    assert any(size % 2 for shape in padded for size in shape if isinstance(size, int))


@pytest.fixture
def baselines(monkeypatch):
    """Those of the regions that are offered to the judge."""
    seen, refusal = [], Judge.refusal
    monkeypatch.setattr(Judge, "refusal", lambda judge, region: seen.append(region.baseline) or refusal(judge, region))
    return seen


def pads(graph):
    return graph.find_nodes(op="call_function", target=torch.ops.aten.constant_pad_nd.default)


def loss(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w, b).float(), labels)


def head(m=TOKENS):
    return *linear(BF16, m=m, n=VOCABULARY), torch.randint(VOCABULARY, (m,))


def test_an_aligned_weight_is_read_in_place(target):
    tracer = target.check(loss, *head(m=151))
    assert tracer.report.regions[0].sizes == (151, VOCABULARY)
    assert not pads(tracer.graphs[0].graph)


def test_a_padded_cast_is_read_past(on_hopper):
    tracer = on_hopper.check(lambda x, w, b, labels: loss(x.float(), w.float(), None, labels), *head())
    assert tracer.report.regions[0].program.precision == "promoted"


def test_unaligned_rows_keep_their_padded_copy(target):
    (region,) = target.check(lambda x, w, b: F.linear(x, w, b).relu(), *linear(BF16, k=51)).report.regions
    assert all(layout.vectorizable or layout.transposed.vectorizable for layout in region.layouts[:2])
    assert region.layouts[0].shape[1] == 51


def test_a_training_head_still_fuses_its_loss(target):
    region = target.check(loss, *head(), train=True, disable=["exponentials"]).report.regions[0]
    assert "sumexp" in region.ops and region.layouts[1].shape == (K, VOCABULARY)
    assert [output.padded for output in region.program.outputs if output.value.extent == TILE] == [True]


def test_both_gradients_read_one_aligned_gradient_of_the_logits(target):
    tracer = target.check(loss, *head(), train=True, disable=["exponentials"])
    backward = tracer.graphs[1].graph
    assert not pads(backward)
    assert len(backward.find_nodes(op="call_function", target=SPACED)) == 1
    assert {region.layouts[0].strides for region in tracer.report.regions[1:]} == {(1008, 1), (1, 1008)}


def logits_and_loss(x, w, b, labels):
    logits = F.linear(x.view(8, -1, K), w, b)
    return logits, F.cross_entropy(logits.float().flatten(0, 1), labels)


def test_a_head_that_returns_its_logits_still_fuses_its_loss(target):
    assert "sumexp" in target.check(logits_and_loss, *head(), train=True).report.regions[0].ops


def test_the_backward_leaves_returned_logits_alone(target):
    compare(logits_and_loss, target.compile_with_inductor(logits_and_loss), target.place(*head()), train=True)


def test_a_head_that_is_declined_runs_in_inductor(target):
    compiled = target.compile_with_inductor(loss, {"fp32": "native"})
    compare(loss, compiled, target.place(*linear(n=VOCABULARY), torch.randint(VOCABULARY, (150,))), train=True)


def test_a_matmul_that_stays_with_inductor_reads_the_spaced_rows_too(target, monkeypatch):
    def squared_error(x, w, wanted):
        return F.mse_loss(F.linear(x, w), wanted)

    refusal = Judge.refusal  # of the weight's gradient, whose M is the vocabulary
    monkeypatch.setattr(Judge, "refusal", lambda *x: "a test's" if x[1].sizes[0] == VOCABULARY else refusal(*x))
    monkeypatch.setattr(pad_mm, "should_pad", lambda match, left, *_, **__: left.shape[0] == TOKENS)
    inputs = target.place(*head()[:2], torch.randn(TOKENS, VOCABULARY).to(BF16))
    compiled = target.compile_with_inductor(squared_error)
    _, (_, backward) = run_and_get_code(compare, squared_error, compiled, inputs, train=True)
    assert re.search(rf"extern_kernels.mm\(reinterpret_tensor\(\w+, \({VOCABULARY}, {TOKENS}\), \(1, 1008\)", backward)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_no_copy_lies_between_two_regions(dtype, padded, target, monkeypatch):
    def mlp(x, up, down):
        return F.linear(F.gelu(F.linear(x, up)), down).tanh()

    monkeypatch.setattr(pad_mm, "should_pad", lambda match, left, *_, **__: padded or left.shape[1] == K)
    inputs = target.place(*linear(dtype, m=TOKENS, n=VOCABULARY)[:2], (torch.randn(64, VOCABULARY) / 32).to(dtype))
    _, (code,) = run_and_get_code(compare, mlp, target.compile_with_inductor(mlp), inputs)
    assert code.count("= dot ") >= 2 and not re.search(rf"empty_strided_\w+\(\({TOKENS}, ", code)


@pytest.mark.parametrize(
    ("m", "n", "kept", "saved"),
    [(2, 64, 64, False), (2, 10, 10, False), (5, 5, 5, False), (7, 64, 64, True), (7, 64, 16, True)],
)
def test_a_product_that_is_half_padding_is_saved_as_inductor_would(m, n, kept, saved, target, monkeypatch):
    def layer(x, w, b):
        return F.gelu(F.linear(x, w, b)[:, :kept])

    def spy(mark):
        node = nodes.source(mark)
        while nodes.name(node) == "aten.slice":
            node = nodes.source(node)
        marked.append(nodes.name(node))
        save(mark)

    marked, save = [], partitioner.save_for_backward
    monkeypatch.setattr(partitioner, "save_for_backward", spy)
    compare(layer, target.compile_with_inductor(layer), target.place(*linear(m=m, k=51, n=n)), train=True)
    assert ("aten.addmm" in marked) == saved


def autocast_layer(x, w):
    return F.linear(x.to(BF16), w.to(BF16)).relu()


def test_a_padded_copy_that_the_backward_keeps_is_read_and_not_counted_as_spared(target, baselines):
    forward = target.check(autocast_layer, *linear(k=51)[:2], train=True).graphs[0].graph
    (kept,) = (pad for pad in pads(forward) if pad.meta["val"].shape[1] == 56 and "output" in map(str, pad.users))
    assert len(kept.users) > 1 and len(kept.args[0].users) == 1
    assert baselines[0].padding[0] == 0


@pytest.mark.parametrize(("columns", "passes"), [(1003, 1), (1027, 0)])
def test_a_copy_that_inductor_makes_in_place_is_not_counted_as_spared(columns, passes, target, baselines):
    def product_and_sum(x, w):
        return ((y := x.sin()) @ w).relu(), y.sum(0)

    target.check(product_and_sum, torch.randn(TOKENS, columns).to(BF16), torch.randn(columns, 64).to(BF16))
    assert baselines[0].padding[0] == passes


def test_an_operand_that_is_saved_is_written_once(target, monkeypatch):
    monkeypatch.setattr(pad_mm, "should_pad", lambda match, left, *_, **__: left.shape[1] != 83)
    x, w = target.place(torch.randn(TOKENS, 83), torch.randn(64, 83))
    compiled = target.compile_with_inductor(autocast_layer)
    _, (forward, _) = run_and_get_code(compare, autocast_layer, compiled, [x, w], train=True)
    assert re.findall(rf"empty_strided_\w+\(\({TOKENS}, 83\), \((\d+), 1\), torch.bfloat16", forward) == ["88"]


@pytest.mark.gpu
def test_triton_is_not_told_that_rows_of_odd_width_are_aligned():
    def layer(x, w):
        return (x.softmax(-1) @ w).relu()

    inputs = [torch.randn(shape, dtype=BF16, device="cuda") for shape in ((TOKENS, VOCABULARY), (VOCABULARY, 64))]
    compiled = torch.compile(layer, backend=backend, options={"force": True})
    _, (code,) = run_and_get_code(compare, layer, compiled, inputs)
    (kernel,) = (part for part in code.split("async_compile.triton(") if re.search(r"tl.store.* 1008\*", part))
    assert "(0,): [['tt.divisibility'" in kernel and "(1,): [['tt.divisibility'" not in kernel
