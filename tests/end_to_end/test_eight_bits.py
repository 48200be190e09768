"""Products of two 8-bit operands, and results that are quantised in the region."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.cases import CASES
from benchmarks.cases.quantised import scaled_mm
from fxfuse.debug.numerics import relative_error
from fxfuse.kernels.target import H100
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from tests.support.data import linear, on_grid
from tests.support.graphs import fuse_traced, trace
from tests.support.target import CPU, assert_fused, leftovers

BF16, F16, F32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
M, K, N = 150, 400, 272


def on_target(target, function, *inputs):
    compiled, tracer = target.compile(function)
    inputs = target.place(*inputs)
    got = compiled(*inputs)
    assert_fused(tracer.report)
    assert not leftovers(tracer), tracer.report
    return got, function(*inputs), tracer.report


@pytest.mark.parametrize(
    ("left", "dtype", "by_rows", "fast", "depth"),
    [(E4M3, BF16, True, True, K), (E5M2, F16, False, False, K), *((E4M3, F32, False, x, 8192) for x in (False, True))],
    ids=str,
)
def test_a_scaled_product_is_as_accurate_as_cublas(on_hopper, left, dtype, by_rows, fast, depth):
    def layer(x, w, rows, columns, bias, dtype=dtype):
        return F.gelu(scaled_mm(x, w.T, rows, columns, dtype, fast, None if depth > K else bias))

    x, w, bias = linear(m=M, k=depth, n=N)
    scales = (torch.rand(shape if by_rows else ()) + 0.5 for shape in ((M, 1), (1, N)))
    inputs = x.to(left), (w * 16).to(E4M3), next(scales) / 16, next(scales), bias.to(dtype)
    got, eager, report = on_target(on_hopper, layer, *inputs)
    exact = layer(*inputs, torch.float64)
    assert report.regions[0].program.precision == ("fp8_fast" if fast else "fp8")
    assert relative_error(got, exact) < max(1.5 * relative_error(eager, exact), 2**-19)


def test_an_integer_product_is_summed_exactly(on_hopper):
    x, w = (torch.randint(100, 128, (rows, 1024), dtype=INT8) for rows in (M, N))
    x[::2], w[::3] = -x[::2] - 1, -w[::3]
    got, eager, _ = on_target(on_hopper, lambda x, w: (torch._int_mm(x, w.T) * 0.5).relu(), x, w)
    assert torch.equal(got, eager)


EDGES = [0.0, 2**-10, 1.5 * 2**-9, 2**-17, 1.5 * 2**-16, 17, 19, 448, 464, 465, 1e4, 57344, 61439, 61440, math.inf]


@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8], ids=str)
def test_results_round_and_overflow_as_in_eager(target, dtype):
    def layer(x, w, values):
        y = F.linear(x, w) + values
        small = (y.round().clamp(-128, 127) if dtype == INT8 else y).to(dtype)
        return small, small.float() * 2, y.clamp(-99, 99).to(dtype), y.abs().amax()

    values = torch.randn(M, N) * torch.logspace(-6, 5, N)
    edges = torch.tensor([0.5, 1.5, 2.5, *EDGES, *[math.nan] * (dtype != INT8)])
    values[0, : len(edges)], values[1, : len(edges)] = edges, -edges
    got, eager, _ = on_target(target, layer, torch.zeros(M, 16), on_grid(N, 16), values)
    for ours, theirs in zip(got, eager, strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


def test_a_sum_of_quantised_values_keeps_its_matmul(target):
    got, eager, _ = on_target(target, lambda x, w: (x @ w.T).to(INT8).float().sum(1), on_grid(M, 16), on_grid(N, 16))
    assert torch.equal(got, eager)


def test_a_number_is_rounded_to_eight_bits_before_it_is_compared():
    ones = torch.ones(M, 16), torch.ones(N, 16)
    assert CPU.run(lambda x, w: (x @ w.T).to(E4M3) == 17, *ones).all()


def test_a_scale_that_is_a_power_of_two_is_computed_once(on_hopper):
    def quantised(x):
        scale = (x.abs().amax(1, keepdim=True) / 127).log2().ceil().exp2()
        return (x / scale).round().to(INT8), scale

    def layers(x, w):
        x, scale = quantised(x)
        y, scale = quantised((torch._int_mm(x, w.T) * scale).relu())
        return y, scale * x[:, :1].cumsum(0).float() * y.cumsum(1).float()

    compiled, tracer = on_hopper.compile(layers)
    compiled(*on_hopper.place(torch.randn(M, K), torch.randint(-127, 128, (N, K), dtype=INT8)))
    (graph,), (region,) = tracer.graphs, tracer.report.regions
    assert graph.code.count("aten.ceil") == region.ops.count("ceil") == 1


def test_a_gate_whose_layers_each_quantise_the_input_is_one_region(on_hopper):
    workload = CASES["quantised/fp8-mlp/bf16"].build(on_hopper.device, 256)
    compiled, tracer = on_hopper.compile(workload.model)
    got = compiled(*workload.inputs)
    assert [region.paired for region in tracer.report.regions] == [False, True, False]
    assert {value.dtype for value in tracer.report.regions[0].program.results} == {E4M3, F32}
    verified = on_hopper.compile_with_inductor(workload.model, {"verify": True})(*workload.inputs)
    assert all(relative_error(each, workload.model(*workload.inputs)) < 0.03 for each in (got, verified))


def scaled(x, w, scale, **arguments):
    return torch._scaled_mm(x, w.T, scale, scale, **{"out_dtype": BF16, **arguments}).float().relu()


A100 = dataclasses.replace(H100, name="A100", capability=(8, 0))
DECLINED = {
    "scales for blocks": (lambda x, w, one: scaled(x, w, one.expand(2, 2)), E4M3, H100, "scaling"),
    "a scale for the result": (lambda x, w, one: scaled(x, w, one, scale_result=one), E4M3, H100, "scaling"),
    "an 8-bit result": (lambda x, w, one: scaled(x, w, one, out_dtype=E4M3), E4M3, H100, "product_dtype"),
    "e5m2 twice": (lambda x, w, one: scaled(x, w, one), E5M2, H100, "product_dtype"),
    "a bias for each row": (lambda x, w, one: scaled(x, w, one, bias=x[:, :1].to(BF16)), E4M3, H100, "eager_refuses"),
    "few rows of int8": (lambda x, w, one: torch._int_mm(x[:8], w.T) * one, INT8, H100, "eager_refuses"),
    "integers": (lambda x, w, one: torch._int_mm(x, w.T) + 1, INT8, H100, "integer_product"),
    "integers returned": (lambda x, w, one: (y := torch._int_mm(x, w.T), y * one), INT8, H100, "integer_product"),
    "int8 on an A100": (lambda x, w, one: torch._int_mm(x, w.T) * one, INT8, A100, "needs_hopper"),
    "fp8 on an A100": (lambda x, w, one: scaled(x, w, one), E4M3, A100, "no_float8"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_is_declined_has_a_reason(name):
    function, dtype, gpu, code = DECLINED[name]
    inputs = (*(torch.empty(256, 256, dtype=dtype, device="meta") for _ in range(2)), torch.empty((), device="meta"))
    (region,) = fuse_traced(trace(function, *inputs), Judge(Options(force=True), gpu=gpu))
    assert (region.fused, region.code) == (False, code)
