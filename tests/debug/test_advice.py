"""Each piece of advice is followed, and gains. Where it would not, it is not given."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fxfuse
from fxfuse.cli import doctor
from fxfuse.kernels.target import H100
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from fxfuse.patterns.order import REACH
from fxfuse.reasons import Why
from fxfuse.report import advice
from fxfuse.runtime import device
from tests.support.fake import trace_on_cuda
from tests.support.graphs import fuse_traced, trace

M, K, N = 16384, 768, 3072


def entries(function, dtype=torch.bfloat16, functional=True, **options):
    """For an H100."""
    x, w = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((M, K), (K, N)))
    return fuse_traced(trace(function, x, w, functional=functional), Judge(Options(**options), gpu=H100))


def assert_gains(text, before, after):
    def gain(regions):
        return sum(entry.inductor_us - entry.fxfuse_us for entry in regions if entry.inductor_us)

    assert text in before[0].advice and not any(text in entry.advice for entry in after)
    assert gain(after) > gain(before)


def layer(x, w):
    return F.gelu(x @ w)


def after_others(x, w, late):
    y = x @ w
    y = y if late else y.relu()
    for _ in range(REACH + 1):
        w = w.sin()
    return y.relu() if late else y, w


def changing(x, w, early):
    y = x @ w
    y = y if early else y.relu()
    x.add_(1)
    return y.relu() if early else y


def one_layer(x, w):
    y = x @ w
    return y[:, :K], F.gelu(y[:, K:])


def head(x, w):
    logits = x @ w
    return F.cross_entropy(logits, x[:, 0].long()), logits


REWRITES = {
    Why.DTYPE.advice: (lambda x, w: (x @ w).double().relu(), lambda x, w: (x @ w).float().relu()),
    Why.PARTS_USED_APART.advice: (one_layer, lambda x, w: (x @ w[:, :K], F.gelu(x @ w[:, K:]))),
    Why.REDUCES_APART.advice: (
        lambda x, w: (x @ w).view(M, 4, -1).amax(1),
        lambda x, w: (x @ w).view(M, -1, 4).amax(2),
    ),
    Why.TOO_FAR.advice: (lambda x, w: after_others(x, w, True), lambda x, w: after_others(x, w, False)),
    Why.CHANGED_IN_PLACE.advice: (lambda x, w: changing(x, w, True), lambda x, w: changing(x, w, False)),
    advice.LOGITS: (head, lambda x, w: head(x, w)[0]),
}


@pytest.mark.parametrize("text", REWRITES)
def test_rewriting_the_model(text):
    functional = text not in (Why.CHANGED_IN_PLACE.advice, Why.TOO_FAR.advice)
    assert_gains(text, *(entries(function, functional=functional) for function in REWRITES[text]))


def test_dropping_the_option():
    assert_gains(Why.FP32_NATIVE.advice, entries(layer, torch.float32, fp32="native"), entries(layer, torch.float32))


def test_turning_a_setting_off(matmul_settings):
    after = entries(layer, torch.float16)
    matmul_settings(allow_fp16_accumulation=True)
    assert_gains(Why.FP16_SUMS.advice, entries(layer, torch.float16), after)


def test_bounding_a_size():
    def centred(x, w):
        y = x @ w
        return y - y.mean(0)

    x, w = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((M, K), (K, N)))
    before, after = (trace_on_cuda(centred, x, w, dynamic_rows=least).report.regions for least in (2, 8192))
    assert_gains(Why.MIGHT_LOSE.advice, before, after)


def test_passing_a_tensor():
    def scaled(scale):
        x, w = torch.randn(4096, 64).bfloat16(), torch.randn(64, 2048).bfloat16()
        gm = make_fx(lambda x, w, s: (x @ w * scale(s)).relu(), tracing_mode="symbolic")(x, w, torch.ones(()))
        return fuse_traced(gm, Judge(Options(force=True), gpu=H100))

    assert_gains(Why.DYNAMIC_FLOAT.advice, scaled(lambda s: s.item()), scaled(lambda s: s))


def on_h100(function, gpu="H100"):
    x, w = torch.randn(512, 64).bfloat16(), torch.randn(64, 512).bfloat16()
    return fxfuse.explain(function, gpu=gpu)(x, w).regions


def test_predicting_for_a_gpu():
    assert_gains(Why.NOT_ON_GPU.advice, on_h100(layer, None), on_h100(layer))


def test_asking_the_doctor(monkeypatch, capsys):
    monkeypatch.setattr(device, "unavailable", lambda: Why.OLD_DRIVER(cuda=(12, 4), nvrtc=(13, 0)))
    assert "fxfuse doctor" in Why.OLD_DRIVER.advice and not doctor.run()
    assert "Update the NVIDIA driver" in capsys.readouterr().out


def around(middle):
    def parted(x, w):
        y = x @ w
        scale = middle(x)
        return F.gelu(y) * scale

    return parted


def printing(x):
    print("here")
    return 2


BREAKS = {  # what breaks the graph, what takes its place, and Dynamo's settings
    advice.CURES["`print`"]: (printing, printing, {"reorderable_logging_functions": {print}}),
    advice.CURES["Tensor.item()"]: (lambda x: x.sum().item(), lambda x: x.sum(), {}),
    advice.CURES["data-dependent branching"]: (
        lambda x: 2 if x.sum() > 0 else 3,
        lambda x: torch.where(x.sum() > 0, 2, 3),
        {},
    ),
    advice.GRAPH_BREAK: (lambda x: torch._dynamo.graph_break() or 2, lambda x: 2, {}),
}


@pytest.mark.parametrize("cure", BREAKS)
def test_curing_a_break(cure):
    broken, cured, settings = BREAKS[cure]
    before = on_h100(around(broken))
    with torch._dynamo.config.patch(settings):
        assert_gains(cure, before, on_h100(around(cured)))


def test_all_advice_is_followed_here():
    alone = (Why.FP32_NATIVE, Why.FP16_SUMS, Why.MIGHT_LOSE, Why.DYNAMIC_FLOAT, Why.NOT_ON_GPU, Why.OLD_DRIVER)
    given = {*(row.advice for row in Why if row.advice), *advice.CURES.values(), advice.GRAPH_BREAK, advice.LOGITS}
    assert given == {*REWRITES, *BREAKS, *(row.advice for row in alone)}


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y.topk(4),
        lambda y: y.sum(1).double(),
        lambda y: y.to(torch.uint8),
        lambda y: F.scaled_dot_product_attention(*y.view(1, 1, M, 3, -1).unbind(3)),
        lambda y: y + torch.cat([-y[:, K:], y[:, :K]], 1),
    ],
    ids=["topk", "reduced", "quantised", "attention", "rotation"],
)
def test_no_advice_where_nothing_would_be_gained(tail):
    first = entries(lambda x, w: tail(x @ w))[0]
    assert first.stops and not first.advice
