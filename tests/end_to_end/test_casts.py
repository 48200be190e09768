"""A region reads 8-bit weights, and the 16-bit operands of a float32 product, from before their casts."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fxfuse.debug.numerics import relative_error
from fxfuse.kernels.target import H100
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from tests.support.data import K, M, N, linear
from tests.support.fake import trace_on_cuda
from tests.support.graphs import fuse_traced, trace
from tests.support.target import CPU

BF16, F16, F32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operand_dtypes(tracer):
    return {x.dtype for region in tracer.report.regions for term in region.program.terms for x in term}


def quantised(narrow, wide, k=80):
    x, w, b = linear(wide, k=k)
    scale = w.abs().amax(1) / 127
    return x, (w / scale[:, None]).to(narrow), scale, b


def swiglu(x, w, s, b):
    gate, up = (F.linear(x, half.to(x.dtype)) * scale for half, scale in zip(w.chunk(2), s.chunk(2), strict=True))
    return F.silu(gate) * up


WEIGHTS = {
    "scaled after": (lambda x, w, s, b: F.gelu(F.linear(x, w.to(x.dtype)) * s + b), INT8, BF16),
    "transposed first": (lambda x, w, s, b: (x @ w.t().to(x.dtype) * s).softmax(1), INT8, F16),
    "scaled before": (lambda x, w, s, b: F.linear(x, w.to(x.dtype) * s[:, None], b).relu(), E5M2, F16),
    "with no cast": (lambda x, w, s, b: F.linear(x, s[:, None] * w), INT8, BF16),
    "in float32": (lambda x, w, s, b: F.linear(x, (w.float() * s.float()[:, None]).to(x.dtype), b), E4M3, BF16),
    "one scale": (lambda x, w, s, b: F.linear(x, w.to(x.dtype) * s[0]).tanh()[:, 8:], E4M3, F16),
    "a gate": (swiglu, INT8, BF16),
    "a batch": (lambda x, w, s, b: x.view(3, 50, -1) @ (w.to(x.dtype) * s[:, None]).view(3, 88, -1).mT, INT8, BF16),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_no_wide_copy_of_a_weight_is_made(on_hopper, name):
    function, narrow, wide = WEIGHTS[name]
    tracer = on_hopper.check(function, *quantised(narrow, wide))
    assert operand_dtypes(tracer) == {narrow, wide} and tracer.report.regions[0].gain == "8-bit weights"
    made = (node.meta["val"] for node in tracer.graphs[0].graph.nodes if isinstance(node.meta.get("val"), torch.Tensor))
    assert not [x for x in made if x.dtype != narrow and x.shape[-2:] in ((N, 80), (80, N)) and 0 not in x.stride()]


@pytest.mark.parametrize("wide", [BF16, F16], ids=str)
@pytest.mark.parametrize("narrow", [INT8, E4M3, E5M2], ids=str)
def test_every_byte_is_widened_exactly(on_hopper, narrow, wide):
    w = torch.zeros(256, 64, dtype=torch.uint8)
    w[torch.arange(256), torch.arange(256) * 5 % 64] = torch.arange(256, dtype=torch.uint8)
    compiled, tracer = on_hopper.compile(lambda x, w: F.linear(x, w.to(x.dtype)))
    got = compiled(*on_hopper.place(torch.eye(64, dtype=wide), w.view(narrow)))
    wanted = torch.eye(64) @ w.view(narrow).float().T
    torch.testing.assert_close(got.float().cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    assert narrow in operand_dtypes(tracer)


@pytest.mark.parametrize(
    "weight",
    [
        lambda w, s: (w.to(BF16).view(N, 5, 16) * s[:, None, None] * s[:5, None]).flatten(1),
        lambda w, s: w.to(BF16) * s[:80],
        lambda w, s: (w.to(BF16) - 3) * s[:, None],
    ],
    ids=["scales for groups", "scales along K", "a zero point"],
)
def test_any_other_weight_is_widened_by_inductor(weight):
    tracer = CPU.check(lambda x, w, s, b: F.linear(x, weight(w, s), b).relu(), *quantised(INT8, BF16))
    assert operand_dtypes(tracer) == {BF16}


def test_a_frozen_weight_passes_gradients(on_hopper):
    tracer = on_hopper.check(WEIGHTS["scaled after"][0], *quantised(INT8, BF16, k=K), train=True)
    assert INT8 in operand_dtypes(tracer)


def upcast_head(x, w, labels):
    return F.linear(x.float(), w.float()).log_softmax(-1).gather(-1, labels[:, None])


@pytest.mark.parametrize(("dtype", "train"), [(BF16, False), (F16, True)], ids=str)
def test_a_float32_head_reads_its_16_bit_values(on_hopper, dtype, train):
    tracer = on_hopper.check(upcast_head, *linear(dtype)[:2], torch.randint(N, (M,)), train=train)
    program = tracer.report.regions[0].program
    assert program.precision == "promoted" and {x.dtype for x in program.terms[0]} == {dtype}


@pytest.mark.parametrize("positive", [False, True])
def test_a_long_sum_keeps_float32s_accuracy(on_hopper, positive):
    x, w = (
        each.abs() if positive else each for each in linear(BF16, m=2048 if on_hopper is not CPU else 8, k=16384)[:2]
    )
    w = w.repeat(16 if on_hopper is not CPU else 1, 1)  # so many tiles that K is not divided
    got = on_hopper.run(lambda x, w: x.float() @ w.float().T, x, w)
    x, w = on_hopper.place(x, w)
    assert relative_error(got, x.double() @ w.double().T) < 2**-19


def test_a_sum_of_a_float32_product_still_needs_no_matmul():
    (region,) = CPU.check(lambda x, w: F.linear(x.float(), w.float()).sum(1), *linear(BF16)[:2]).report.regions
    assert not region.program.products


@pytest.mark.parametrize(("narrow", "wide"), [(BF16, F32), (E4M3, BF16)], ids=str)
def test_the_product_before_a_cast_is_computed_once(narrow, wide):
    def model(x, w, other):
        return (other.to(wide) @ F.linear(x, w).relu().to(narrow).to(wide).T).tanh()

    gm = trace(model, *linear(BF16)[:2], linear(BF16, k=N)[0])
    first, second = fuse_traced(gm)
    assert first.program.results[0].dtype == second.program.terms[0][1].dtype == narrow
    assert "aten.mm" not in gm.code


def test_under_inductor(on_hopper):
    def model(x, w, s, head, labels):
        return upcast_head(F.linear(x, w.to(x.dtype) * s[:, None]).relu(), head, labels)

    inputs = on_hopper.place(*quantised(INT8, BF16)[:3], linear(BF16, k=N)[1], torch.randint(N, (M,)))
    assert relative_error(on_hopper.compile_with_inductor(model, {"verify": True})(*inputs), model(*inputs)) < 1e-2


@pytest.mark.parametrize("changed", [False, True])
def test_a_weight_that_changes_after_its_cast_is_not_read_again(changed):
    def model(x, w):
        wide = torch.ops.prims.convert_element_type(w, x.dtype)
        if changed:
            w.add_(1)
        return (x @ wide.permute(1, 0)).relu()

    (region,) = fuse_traced(trace(model, *quantised(INT8, BF16)[:2], functional=False))
    assert region.fused and region.program.terms[0][1].dtype == (BF16 if changed else INT8)


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(("rows", "dtype"), [(16, INT8), (32768, BF16)])
def test_the_cost_model_widens_in_the_kernel_for_few_rows(rows, dtype):
    inputs = meta(rows, 2048), meta(8192, 2048, dtype=INT8), meta(8192), meta(8192)
    (region,) = trace_on_cuda(WEIGHTS["scaled after"][0], *inputs).report.regions
    assert region.fused and region.program.terms[0][1].dtype == dtype


def test_a_region_that_is_declined_for_its_sweeps_says_so():
    def head(x, w):
        return F.linear(x.float(), w.float()).log_softmax(-1).cumsum(0)

    (region,) = trace_on_cuda(head, meta(4096, 1024), meta(32000, 1024)).report.regions
    assert region.fused and "slower than Inductor's" in region.reason


@pytest.mark.parametrize(
    ("options", "gpu", "precision"),
    [({}, H100, "promoted"), ({}, dataclasses.replace(H100, portable=True), "split"), ({"fp32": "native"}, H100, None)],
    ids=["hopper", "another gpu", "native"],
)
def test_what_becomes_of_a_float32_head(options, gpu, precision):
    gm = trace(upcast_head, *linear(BF16)[:2], torch.randint(N, (M,)))
    (region,) = fuse_traced(gm, Judge(Options(force=True, **options), gpu=gpu))
    assert (region.program.precision if region.fused else None) == precision
