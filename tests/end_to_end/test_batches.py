"""Batches of products, and plain products that are cut into samples."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.fx_passes import pad_mm

from fxfuse.ir.extent import TILE
from fxfuse.kernels.target import H100
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from fxfuse.patterns import nodes
from tests.support.fake import trace_on_cuda
from tests.support.graphs import fuse_traced, regions_of, trace
from tests.support.target import assert_fused, compare, leftovers

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
B, M, K, N = 3, 150, 40, 200
SIZES = {"b": B, "m": M, "k": K, "n": N, "1": 1}


def tensors(shapes, dtype=F32, **sizes):
    """One for each word, whose letters name its axes. The second is scaled so that a product is of order 1."""
    made = [torch.randn([(SIZES | sizes)[axis] for axis in word]) for word in shapes.split()]
    made[1] /= K**0.5
    return [x.to(dtype) for x in made]


def first_program(tracer):
    return tracer.report.regions[0].program


def stores_tile(program):
    return any(value.extent == TILE for value in program.results)


def operators(tracer):
    return [nodes.name(node) for gm in tracer.graphs for node in gm.graph.nodes]


def adaptive_norm(x, w, gate, residual, scale):
    y = residual + gate * F.linear(x, w)
    return y, F.layer_norm(y, y.shape[-1:]) * (1 + scale)


def masked_mean(x, w, mask):
    keep = mask > -0.5
    return (F.linear(x, w).tanh() * keep).sum(1) / M


def maxsim(queries, pages):
    return torch.einsum("md,pjd->mpj", queries, pages).amax(-1)


# The shapes of the inputs, and a function that one batched region computes whole.
WHOLE = {
    "bmm": ("bmk bkn", lambda x, w: torch.bmm(x, w).tanh()),
    "baddbmm": ("bmk bkn b1n", lambda x, w, bias: torch.baddbmm(bias, x, w, beta=0.5, alpha=2).tanh()),
    "baddbmm-shared-right": ("bmk kn b1n", lambda x, w, bias: torch.baddbmm(bias, x, w.expand(len(x), -1, -1)).tanh()),
    "einsum": ("bkm bnk", lambda x, w: torch.einsum("bkm,bnk->bnm", x, w).softmax(-1)),
    "shared-left": ("mk bkn", lambda x, w: torch.bmm(x.expand(len(w), -1, -1), w).tanh()),
    "rerank": ("bmk bnk", lambda x, w: (x @ w.mT).logsumexp(-1).sum(-1)),
    "adaptive-norm": ("bmk nk b1n bmn b1n", adaptive_norm),
    "table": ("bmk nk mn", lambda x, w, table: F.linear(x, w) + table),
    "transposed-residual": ("bmk nk bnm", lambda x, w, residual: F.linear(x, w) + residual.mT),
    "masked-mean": ("bmk nk bm1", masked_mean),
    "masked-max": ("bmk nk bm1", lambda x, w, mask: F.linear(x, w).masked_fill(mask > 0.5, -torch.inf).amax(1)),
    "maxsim": ("mk bnk", maxsim),
    "gate": ("bmk bkn bkn", lambda x, w, v: F.silu(x @ w) * (x @ v)),
    "gate-after-a-cut": ("bmk nk nk b1n", lambda x, w, v, shift: F.silu(F.linear(x, w) + shift) * F.linear(x, v)),
    "halves": ("bmk bkn", lambda x, w: F.glu(x @ w)),
    "slice-of-rows": ("bmk bkn bmn", lambda x, w, r: (x @ w + r)[:, 1:].tanh()),
    "slice-of-samples": ("bmk bkn 1mn", lambda x, w, r: (x @ w + r)[1:].tanh()),
    "one-sample": ("bmk bkn b1n", lambda x, w, r: (x @ w + r)[1].softmax(0)),
    "cut-then-slice": ("bmk nk b1n", lambda x, w, gate: (F.linear(x, w) * gate)[:, :-1].tanh()),
    "slice-then-cut": ("bmk nk", lambda x, w: F.linear(x, w)[:, 1:].tanh().mean(1)),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_batched_region_takes_it_whole(target, name):
    shapes, function = WHOLE[name]
    assert first_program(target.check(function, *tensors(shapes, BF16), verify=True)).batched


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("name", ["baddbmm", "shared-left", "adaptive-norm", "masked-mean"])
def test_training(target, name, dtype):
    shapes, function = WHOLE[name]
    assert first_program(target.check(function, *tensors(shapes, dtype), train=True)).batched


@pytest.mark.parametrize("name", ["table", "maxsim", "gate", "slice-of-rows"])
def test_training_in_float32(target, name):
    shapes, function = WHOLE[name]
    target.check(function, *tensors(shapes), train=True)


@pytest.mark.parametrize("name", ["baddbmm", "adaptive-norm", "masked-mean", "maxsim", "slice-then-cut"])
def test_one_graph_serves_every_size(target, name):
    shapes, function = WHOLE[name]
    compiled, tracer = target.compile(function, dynamic=True)
    for b, m, n in ((3, 150, 200), (5, 33, 72), (2, 260, 136)):
        compare(function, compiled, target.place(*tensors(shapes, b=b, m=m, n=n)))
    assert_fused(tracer.report)
    assert len(tracer.graphs) == 1 and first_program(tracer).batched


def test_training_with_dynamic_sizes(target):
    def model(x, w, v, gate):
        return (F.linear(x, w) * gate).tanh() @ v

    compiled, tracer = target.compile(model, dynamic=True)
    for b, m, n in ((3, 150, 200), (5, 33, 72)):
        compare(model, compiled, target.place(*tensors("bmk nk bnk b1n", b=b, m=m, n=n)), train=True)
    assert_fused(tracer.report)
    assert len(tracer.graphs) == 2


@pytest.mark.parametrize("name", ["adaptive-norm", "maxsim", "gate"])
def test_with_inductor(target, name):
    shapes, function = WHOLE[name]

    def model(*inputs):
        return function(*inputs), (inputs[0] @ inputs[0].mT).tanh().mean()

    compare(model, target.compile_with_inductor(model), target.place(*tensors(shapes)))


@pytest.mark.parametrize(
    "reduce",
    [torch.sum, torch.max, lambda y: y.mean((0, 1)), lambda y: y.amin((0, 2), keepdim=True), lambda y: (y > 0).sum()],
    ids=["sum", "max", "mean", "amin", "count"],
)
def test_a_reduction_across_samples_stores_no_tile(target, reduce):
    x, w = (x.round() for x in (torch.randn(B, M, K), torch.randn(B, K, N)))
    tracer = target.check(lambda x, w: reduce((x @ w).relu()) * 2, x, w, whole=False)
    assert_fused(tracer.report)
    assert not stores_tile(first_program(tracer))


def test_other_reductions_across_samples_stop_the_region(target):
    tracer = target.check(lambda x, w: (x @ w).tanh().var((0, 1)), *tensors("bmk bkn"), whole=False)
    assert_fused(tracer.report)
    assert "it reduces across samples" in tracer.report.regions[0].reason


@pytest.mark.parametrize(
    ("shapes", "function"),
    [
        ("bmk nk bmn", lambda x, w, residual: (F.linear(x, w) + residual).softmax(-1)),
        ("bmk nk b11", lambda x, w, scale: F.linear(x, w) * scale),
        ("bmk kn", lambda x, w: torch.bmm(x, w.expand(B, K, N)).tanh()),
        ("bmk kn", lambda x, w: torch.bmm(x, w.expand(B, K, N).contiguous()).tanh()),
        ("mk nk", lambda x, w: F.group_norm(F.linear(x, w), 2)),
    ],
    ids=["residual", "scale", "shared-right", "copied-right", "group-norm"],
)
def test_samples_fold_into_the_rows_where_nothing_tells_them_apart(target, shapes, function):
    assert not first_program(target.check(function, *tensors(shapes))).batched


def test_an_operand_that_was_copied_only_to_repeat_it_is_read_in_place(target):
    tracer = target.check(lambda x, w: torch.bmm(x.expand(B, M, K).contiguous(), w).tanh(), *tensors("mk bkn"))
    assert not first_program(tracer).products[0].args[0].batched and "aten.clone" not in operators(tracer)


def test_a_copy_is_not_looked_through_past_a_change_in_place():
    def model(x, w):
        w = w * 1
        copies = w.expand(B, K, N).contiguous()
        w.zero_()
        return torch.bmm(x, copies).tanh()

    assert regions_of(model, *tensors("bmk kn"), functional=False)[0].fused


def test_the_uncut_region_is_offered_when_the_cut_is_declined():
    class NoBatches(Judge):
        def refusal(self, region):
            return "no batches" if region.program.batched else None

    shapes, function = WHOLE["masked-mean"]
    (region,) = regions_of(function, *tensors(shapes), judge=NoBatches(Options(executor="reference")))
    assert region.fused and not region.program.batched and "tanh" in region.ops and "no batches" in region.reason


@pytest.mark.parametrize(("name", "sizes"), [("bmm", {"m": 151, "n": 203}), ("bmm", {"k": 51}), ("table", {"m": 151})])
def test_inductors_padding_is_undone(target, monkeypatch, name, sizes):
    monkeypatch.setattr(pad_mm, "should_pad", lambda _, a, b, *__, **___: any(n % 2 for n in (*a.shape, *b.shape)))
    shapes, function = WHOLE[name]
    x, w, *rest = tensors(shapes, BF16, **sizes)
    w = w.mT.contiguous().mT if name == "bmm" else w  # with K innermost, its rows are aligned whatever N is
    with torch._inductor.config.patch(force_shape_pad=True, force_disable_caches=True):
        tracer = target.check(function, x, w, *rest, shape_padding=True)
    (region,) = tracer.report.regions
    assert region.sizes == (sizes.get("m", M), sizes.get("n", N), B) and region.layouts[0].shape[-1] == x.shape[-1]
    assert ("aten.constant_pad_nd" in operators(tracer)) == ("k" in sizes)  # unaligned rows keep their padded copy


def spelt_out_attention(q, k, v):
    return (q @ k.transpose(-2, -1)).div(8.0).softmax(-1) @ v


@pytest.mark.parametrize("attention", [F.scaled_dot_product_attention, spelt_out_attention])
def test_attention_stays_with_pytorchs_kernels(target, attention):
    inputs = target.place(*(torch.randn(2, 4, 128, 64).to(BF16) for _ in range(3)))
    compiled, tracer = target.compile(attention)
    compiled(*inputs)
    assert not tracer.report.regions and any("scaled_dot_product" in name for name in operators(tracer))


def test_a_short_float32_batch_stays_with_cublas():
    gm = trace(lambda x, w: (x @ w).relu().sum(-1), *tensors("bmk bkn", k=8))
    (region,) = fuse_traced(gm, Judge(Options(), gpu=H100))
    assert not region.fused and "K = 8" in region.reason


def test_reports_count_every_sample():
    (batch,) = regions_of(WHOLE["rerank"][1], *tensors("bmk bnk"))
    assert (batch.batch, batch.shape, batch.saved_bytes) == (B, (M, K, N), 2 * B * M * N * 4)
    (cut,) = regions_of(masked_mean, *tensors("bmk nk bm1"))
    assert (cut.batch, cut.shape, cut.saved_bytes) == (1, (B * M, K, N), 2 * B * M * N * 4)
    assert f"cut into {B} samples, each {M} x {N}" in str(cut)


def test_a_dump_holds_the_batched_program(target, tmp_path):
    target.check(masked_mean, *tensors("bmk nk bm1"), dump_dir=str(tmp_path))
    assert any("[B,M,N]" in path.read_text() for path in tmp_path.rglob("*") if path.is_file())


def test_maxsim_at_full_size_is_cut_into_pages():
    def model(queries, pages):
        return torch.einsum("qid,pjd->qpij", queries, pages).amax(-1).sum(-1)

    like = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((64, 32, 128), (2048, 180, 128)))
    tracer = trace_on_cuda(model, *like, force=True)
    assert tracer.report.regions[0].sizes == (2048, 180, 2048) and not stores_tile(first_program(tracer))
    assert leftovers(tracer) == ["aten.sum"]
