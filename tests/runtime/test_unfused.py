"""A region with dynamic sizes leaves its products to cuBLAS at the sizes where it would lose."""

import dataclasses
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fxfuse.debug.verify import fault_in
from fxfuse.ir import reference
from fxfuse.ir.baseline import Baseline
from fxfuse.ir.program import parse
from fxfuse.ir.unfused import unfuse
from fxfuse.kernels.cost.estimate import estimate, may_be_optional
from fxfuse.kernels.target import H100, Layout
from fxfuse.runtime import op
from tests.kernels.cases import BF16, F32
from tests.kernels.harness import Case
from tests.support.fake import trace_on_cuda

PARTED = ["bare", "saved_gelu", "saved_relu", "saved_swiglu", "side_inputs", "add_norm", "cross_entropy", "pools"]
PARTED += ["rotary", "normed_rotary", "rotary_pairs"]


# cuBLAS rounds a sum after each term, as eager does, so only in float32 is that the Program's result.
@pytest.mark.parametrize(("name", "dtype"), [*itertools.product(PARTED, [BF16, F32]), ("four_terms", F32)], ids=str)
def test_the_parts_give_the_programs_results(target, name, dtype, monkeypatch):
    executor = pytest.importorskip("fxfuse.runtime.executor")

    def interpreted(program, layouts, sizes, device):
        assert not program.products
        return SimpleNamespace(result=lambda: lambda inputs: reference.run(program, inputs, sizes))

    if target.device == "cpu":
        monkeypatch.setattr(executor, "prepare", interpreted)
    case = Case(name, dtype, (70, 40, 640))
    program, inputs = case.build(target.device)
    outputs = executor.unfused_runner(program, inputs, case.sizes)(inputs)
    assert [(x.shape, x.stride(), x.dtype) for x in outputs] == [each.layout(case.sizes) for each in program.outputs]
    assert fault_in(program, inputs, case.sizes, outputs) is None


@pytest.mark.parametrize("name", ["gelu_backward", "batch_norm", "algebra"])
def test_a_reduction_down_the_columns_is_not_parted(name):
    program, inputs = Case(name, BF16, (70, 40, 208)).build("meta")
    assert unfuse(program, len(inputs)) is None


@pytest.mark.parametrize(
    ("name", "dtype", "in_cublas"),
    [("gelu", BF16, True), ("gelu", F32, False), ("saved_gelu", F32, True), ("cross_entropy", F32, True)],
    ids=str,
)
def test_cublas_adds_the_bias_where_it_would_under_inductor(name, dtype, in_cublas):
    program, inputs = Case(name, dtype, (70, 40, 208)).build("meta")
    (product,) = unfuse(program, len(inputs)).products
    assert (product.bias is not None) == in_cublas


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("widths", [(2135, 3584), (2136, 3584), (1000, 1001), (4096, 14336)], ids=str)
def test_the_judge_foresees_what_a_call_chooses_without_its_baseline(dtype, widths):
    baselines = [
        Baseline(aligned=False),
        Baseline(False, spaced=True),
        Baseline(absorbed=True),
        Baseline(demanded=(0,)),
    ]
    for rows in 8, 292, 3000:
        case = Case("gelu", dtype, (rows, *widths))
        program, inputs = case.build("meta")
        call = dataclasses.replace(program, optional=True), [*map(Layout.of, inputs)], case.sizes, H100
        assert {estimate(*call, each).unfused for each in baselines} == {estimate(*call).unfused}


@pytest.mark.parametrize(
    "case",
    [Case("gelu", F32, (8, 2135, 3584)), Case("bare", BF16, (168, 1152, 3584), layout="rrr")],
    ids=["packing an odd weight", "a loss within noise"],
)
def test_cublas_takes_a_call_that_would_not_gain(case):
    program, inputs = case.build("meta")
    assert estimate(dataclasses.replace(program, optional=True), [*map(Layout.of, inputs)], case.sizes, H100).unfused


def test_only_an_optional_program_is_parted_and_only_where_it_would_lose():
    def parted(rows, optional):
        case = Case("gelu", BF16, (rows, 4096, 14336))
        program, inputs = case.build("meta")
        program = parse(dataclasses.replace(program, optional=optional).line)
        return estimate(program, [*map(Layout.of, inputs)], case.sizes, H100).unfused

    assert [parted(292, True), parted(292, False), parted(8192, True)] == [True, False, False]


@pytest.mark.parametrize(("depth", "parted"), [(1080, True), (1075, False)])
def test_cublas_gets_no_odd_rows_though_gaps_align_them(depth, parted):
    program, (left, right) = Case("bare", BF16, (4572, 1080, 2560), layout="rrr").build("meta")
    layouts = Layout.of(left[:, :depth]), Layout.of(right[:depth])
    assert estimate(dataclasses.replace(program, optional=True), layouts, (4572, 2560), H100).unfused == parted


def programs_for_dynamic_rows(function, k, n, least=None, dtype=BF16, **options):
    x, w = torch.empty(8192, k, dtype=dtype, device="meta"), torch.empty(n, k, dtype=dtype, device="meta")
    tracer = trace_on_cuda(function, x, w, dynamic_rows=least or 2, **options)
    calls = [node for gm in tracer.graphs for node in gm.graph.find_nodes(op="call_function", target=op.fused)]
    return [parse(node.args[2]) for node in calls], tracer.report


@pytest.mark.parametrize("force", [False, True])
def test_a_dynamic_region_is_optional_unless_it_is_forced(force):
    (program,), _ = programs_for_dynamic_rows(lambda x, w: F.gelu(x @ w.T), 4096, 14336, force=force)
    assert program.optional != force


@pytest.mark.parametrize("padding", [0, 1])
def test_a_region_that_reads_past_the_padding_of_odd_rows_is_not_optional(padding):
    def function(x, w):
        return F.gelu(F.pad(x, (0, 1)) @ F.pad(w.T, (0, 0, 0, 1)) if padding else x @ w.T)

    (program,), _ = programs_for_dynamic_rows(function, 767, 3072, least=4096)
    assert program.optional != padding


@pytest.mark.parametrize(("tail", "optional"), [(torch.lgamma, False), (lambda y: y.cumsum(1), True)])
def test_a_region_is_not_optional_if_it_returns_a_sum_whose_bias_inductor_would_add_later(tail, optional):
    (program,), _ = programs_for_dynamic_rows(lambda x, w: tail(F.linear(x, w, w[:, 0])), 1024, 4096, 4096, F32)
    assert program.results[0].op == "add" and program.optional == optional


@pytest.mark.parametrize(("name", "optional"), [("saved_gelu", False), ("gelu", True)])
def test_a_region_is_not_optional_if_addmm_would_write_padded_rows(name, optional):
    case = Case(name, BF16, (70, 40, 1001))
    program, inputs = case.build("meta")
    assert may_be_optional(program, [*map(Layout.of, inputs)], case.sizes, Baseline(aligned=False)) == optional


def test_a_dynamic_region_that_cannot_be_parted_is_declined_until_its_size_is_bounded():
    def function(x, w):
        return F.gelu(x @ w.T).amax(0)

    programs, report = programs_for_dynamic_rows(function, 2048, 14336)
    assert not programs and "might lose" in report.regions[0].reason and "mark_dynamic" in str(report)
    assert programs_for_dynamic_rows(function, 2048, 14336, least=4096)[0]
