"""Regions that start from `torch._grouped_mm`."""

import json
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import fxfuse
from benchmarks.case import Model
from benchmarks.cases.experts import Experts
from fxfuse.backend import backend
from fxfuse.debug import bounds
from fxfuse.debug.verify import fault_in
from fxfuse.ir import reference
from fxfuse.ir.extent import ProgramError
from fxfuse.ir.program import parse
from tests.kernels.harness import Case
from tests.support.fake import trace_on_cuda
from tests.support.target import CPU, compare

BF16 = torch.bfloat16
ROWS, DEPTH, WIDTH = 300, 72, 96
ENDS = (0, 1, 130, 130, 299, 300)
grouped = torch._grouped_mm


def tensors(ends=ENDS, rows=ROWS, depth=DEPTH, width=WIDTH):
    weights = (torch.randn(len(ends), depth, 2 * width).div(depth**0.5).to(BF16) for _ in range(2))
    return torch.randn(rows, depth).to(BF16), *weights, torch.tensor(ends, dtype=torch.int32)


def swiglu(x, w, v, ends):
    gate, up = grouped(x, w, ends).chunk(2, -1)
    return F.silu(gate) * up


def interleaved(x, w, v, ends):
    y = grouped(x, w, ends) + v[0, 0]
    return y[:, ::2].clamp(max=7).sigmoid() * (y[:, 1::2] + 1)


def routed(tracer):
    return [region for region in tracer.report.regions if region.experts]


# Each with the products and the terms of its one Program.
LAYERS = {
    "halves": (swiglu, 2, 2),
    "interleaved": (interleaved, 2, 2),
    "two weights": (lambda x, w, v, ends: F.gelu(grouped(x, w, ends)) * grouped(x, v, ends), 2, 2),
    "a sum": (lambda x, w, v, ends: (grouped(x, w, ends) + grouped(x.flip(1), v, ends)).relu(), 1, 2),
    "the sum of each row": (lambda x, w, v, ends: (grouped(x, w, ends) * x[:, :1]).sum(1), 1, 1),
    "a norm": (lambda x, w, v, ends: F.layer_norm(grouped(x, w, ends).view(3, 100, -1), [2 * WIDTH]), 1, 1),
    "cast weights": (lambda x, w, v, ends: grouped(x, (8 * w).to(torch.int8).to(x.dtype), ends).relu(), 1, 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(on_hopper, name):
    function, products, terms = LAYERS[name]
    (program,) = {region.program for region in on_hopper.check(function, *tensors()).report.regions}
    assert (program.routed, len(program.products), len(program.terms)) == (True, products, terms)
    assert parse(program.line) == program


STOPS = {
    "reduces_experts": lambda x, w, v, ends: grouped(x, w, ends).relu().sum(0),
    "slice_of_experts": lambda x, w, v, ends: grouped(x, w, ends).relu()[7:].exp(),
    "reduces_some_rows": lambda x, w, v, ends: grouped(x, w, ends).view(3, 100, -1).amax(1),
    "later_matmul": lambda x, w, v, ends: grouped(x, w, ends).relu() * grouped(x, v, ends.clamp(min=9)),
}


@pytest.mark.parametrize("code", STOPS)
def test_what_a_region_leaves(on_hopper, code):
    first, *_ = regions = routed(on_hopper.check(STOPS[code], *tensors(), whole=False))
    assert all(region.fused and len(region.program.terms) == 1 for region in regions) and first.code == code


def test_a_dense_product_shares_no_accumulator_with_a_routed_one(on_hopper):
    tracer = on_hopper.check(lambda x, w, v, ends: grouped(x, w, ends) + x @ v[0], *tensors(), whole=False)
    assert [(region.fused, region.program.routed) for region in tracer.report.regions] == [(True, True), (True, False)]


@pytest.mark.parametrize("dense", [False, True])
def test_rows_that_a_grouped_matmul_reads_stay_aligned(on_hopper, dense):
    def function(x, w, v, ends):
        first, second = (x @ w[0] if dense else grouped(x, w, ends)).chunk(2, -1)
        return first * second, grouped(first, v[:, :20], ends)

    regions = on_hopper.check(function, *tensors(width=20), whole=False).report.regions
    assert regions[0].code == "needs_gaps"


def test_one_compile_serves_every_routing_and_any_number_of_rows(on_hopper):
    def masked(x, w, v, ends):  # PyTorch leaves the rows past the last end unwritten
        return swiglu(x, w, v, ends).masked_fill(torch.arange(len(x), device=x.device)[:, None] >= ends[-1], 1)

    compiled, tracer = on_hopper.compile(masked, dynamic=True)
    for ends, rows in ((ENDS, ROWS), ((0,) * 5 + (700,), 700), ((9,) * 6, 700), ((1, 2, 3, 4, 5, 6), 7)):
        compare(masked, compiled, on_hopper.place(*tensors(ends, rows)))
    assert [region.fused for region in tracer.report.regions] == [True]


def test_ends_are_taken_as_rising_and_within_the_rows(on_hopper):
    x, w, v, ends = tensors((-5, 100, 40, 2**31 - 1, 7, -(2**31)))
    wanted = swiglu(*on_hopper.place(x, w, v, torch.tensor((0, 100, 100, 300, 300, 300), dtype=torch.int32)))
    torch.testing.assert_close(on_hopper.run(swiglu, x, w, v, ends), wanted, atol=0.03, rtol=0.02)


@pytest.mark.gpu
def test_a_cuda_graph_replays_under_new_routing():
    x, w, v, ends = (tensor.cuda() for tensor in tensors())
    compiled = torch.compile(swiglu, backend=backend, options={"force": True})
    compiled(x, w, v, ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x, w, v, ends)
    ends.copy_(torch.tensor((200, 200, 201, 260, 260, 300)))
    graph.replay()
    torch.testing.assert_close(result, swiglu(x, w, v, ends), atol=0.03, rtol=0.02)


def layer():
    """Every token takes every expert, so that no rounding can change the routing."""
    return Experts(4, DEPTH, WIDTH, k=4).to(BF16)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training(on_hopper, checkpointed):
    def forward(m, x):  # a backward in float64 has no grouped matmul to recompute with
        return checkpoint(m.inner, x, use_reentrant=False) if checkpointed and x.dtype == BF16 else m.inner(x)

    regions = routed(on_hopper.check(Model(forward, inner=layer()), tensors()[0], train=True, whole=False))
    assert [region.code for region in regions if not region.fused] == ["not_routed"] * 3
    assert {("forward", "SwiGLU"), ("backward", "SwiGLU")} <= {(region.graph, region.site) for region in regions}
    assert any(region.site.startswith("sum of products") for region in regions)


def test_a_mask_of_rows_does_not_part_a_gate_from_its_backward(on_hopper):
    def masked(x, w, v, ends):
        gate, up = grouped(x, w, ends).masked_fill(x[:, :1] > 0, 0).chunk(2, -1)
        return grouped(F.silu(gate) * up, v[..., :WIDTH].mT, ends)

    regions = routed(on_hopper.check(masked, *tensors(), train=True, whole=False))
    assert regions[0].site == "SwiGLU"
    (backward,) = (x.program for x in regions if x.fused and x.graph == "backward" and "sigmoid" in x.ops)
    assert [(output.half, output.value.op) for output in backward.outputs] == [("first", "where"), ("second", "where")]


@pytest.mark.parametrize(
    "masked",
    [
        lambda x: torch.cat((x, x.sin()), 1).masked_fill(x.repeat(1, 2) > 0, 0),
        lambda x: torch.cat((x, x.sin())).masked_fill(x.repeat(2, 1)[:, :1] > 0, 0),
        lambda x: torch.cat((x, x.sin()), 1).masked_fill(x[:, :1] > 0, 0).sin(),
        lambda x: torch.where(x[:, :1] > 0, 0, torch.cat((x[:1], x[:1].sin()), 1)),
    ],
)
def test_other_masks_stay_after_their_cat(masked):
    tracer = CPU.check(lambda x: (y := masked(x)) @ y.T, torch.randn(40, 16), whole=False)
    assert "cats" not in {each.name for each in tracer.report.passes}


def test_training_under_inductor(on_hopper):
    (model,), (x,) = on_hopper.place(layer()), on_hopper.place(tensors()[0])
    _, codes = run_and_get_code(compare, model, on_hopper.compile_with_inductor(model), [x], train=True)
    # PyTorch's kernel for a weight's gradient fails on a GPU if the tokens are its operand's contiguous axis.
    lefts = re.findall(r"= \S*_grouped_mm[.\w]*\((reinterpret_tensor\(\w+, \(\d+, 1200\), \(1, )?", codes[-1])
    assert len(lefts) == 3 and all(lefts)


_SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 4}
_SIZES |= {"num_hidden_layers": 1, "vocab_size": 64, "initializer_range": 0.12}
_SHARED = {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
CONFIGS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": WIDTH},
    "mixtral": {"num_local_experts": 4, "intermediate_size": WIDTH},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": WIDTH, **_SHARED},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": WIDTH},
}


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("name", CONFIGS)
def test_hugging_face_layers(on_hopper, name):
    block = hf.AutoModel.from_config(hf.AutoConfig.for_model(name, **_SIZES, **CONFIGS[name]), dtype=BF16).layers[0].mlp
    tracer = on_hopper.check(block, torch.randn(2, 40, 64).to(BF16), train=True, whole=False)
    gate, *_ = regions = routed(tracer)
    assert [region.code for region in regions if not region.fused] == ["not_routed"] * 2
    assert len(gate.program.products) == 2 and {"silu", "sigmoid"} & set(gate.ops)
    assert "permutations" in {each.name for each in tracer.report.passes}


def test_hugging_faces_own_grouped_matmul_is_listed():
    config = hf.AutoConfig.for_model("mixtral", **_SIZES, **CONFIGS["mixtral"])
    block = hf.AutoModel.from_config(config).layers[0].mlp.requires_grad_(False)
    report = fxfuse.explain(block, options=CPU.options)(torch.randn(2, 40, 64))
    assert [op.site for op in report.others] == ["grouped matmul"] * 2


def test_a_grouped_matmul_with_no_offsets_has_an_entry():
    (entry,) = fxfuse.explain(lambda x: grouped(x, x.mT), options=CPU.options)(torch.randn(2, 32, 32).to(BF16)).regions
    assert (entry.code, entry.batch, entry.experts) == ("not_routed", 2, 0)


def large(rows=65536, experts=128):
    x, w = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((rows, 2048), (experts, 1536, 2048)))
    return x, w.mT, x, torch.empty(experts, dtype=torch.int32, device="meta")


def test_the_cost_model_takes_a_gate_and_leaves_a_bare_product():
    (entry,) = trace_on_cuda(swiglu, *large()).report.regions
    assert entry.fused and entry.stages == ("fxfuse_routes", "fxfuse_linear_silu_mul")
    assert "65536 x 2048 x 1536 among 128 experts" in str(entry)
    assert entry.fxfuse_us < entry.inductor_us and json.dumps(entry.to_dict())
    torch.compiler.reset()
    (entry,) = trace_on_cuda(lambda x, w, v, ends: grouped(x, w, ends), *large()).report.regions
    assert not entry.fused


def test_weights_that_the_last_gather_can_apply_are_left_to_it():
    def down(x, w, v, ends):
        return (grouped(x, w, ends) * v[:, :1])[v[:, 0].argsort()].view(-1, 8, w.shape[-1]).sum(1)

    (entry,) = trace_on_cuda(down, *large()).report.regions
    assert entry.code == "saves_no_traffic"


def test_too_many_experts_stay_with_pytorch():
    (entry,) = trace_on_cuda(swiglu, *large(experts=1025), force=True).report.regions
    assert entry.code == "too_many_experts"


def test_dumps_and_verify(tmp_path):
    assert routed(CPU.check(swiglu, *tensors(), verify=True, dump_dir=tmp_path))
    assert any("ROUTED = true" in path.read_text() for path in tmp_path.rglob("*.cu"))
    assert "among 6 experts" in fxfuse.explain(swiglu, options=CPU.options)(*tensors()).details()


def test_verify_finds_one_row_from_the_wrong_expert(monkeypatch):
    monkeypatch.setattr(bounds, "_PORTION", 100 * WIDTH)
    case = Case("gelu", BF16, (ROWS, DEPTH, WIDTH), ends=(0, 130, 250))
    program, inputs = case.build("cpu")
    assert fault_in(program, inputs, case.sizes, reference.run(program, inputs, case.sizes)) is None
    wrong = reference.run(program, [*inputs[:-1], inputs[-1] + torch.tensor([0, 1, 0])], case.sizes)
    assert "at [130, " in fault_in(program, inputs, case.sizes, wrong)


def test_the_operator_checks_its_inputs_and_its_program():
    case = Case("gelu", BF16, (ROWS, DEPTH, WIDTH), ends=ENDS)
    program, (*inputs, ends) = case.build("cpu")
    for bad, message in ((ends.long(), "must be torch.int32"), (ends[0], "of shape"), (ends[:, 1:], "input 1 is")):
        with pytest.raises(ValueError, match=message):
            torch.ops.fxfuse.reference([*inputs, bad], case.sizes, program.line)
    for change in ({"program": "batch_norm"}, {"samples": 2}, {"operands": (None, torch.int8)}):
        with pytest.raises(ProgramError, match="a routed or live Program has"):
            replace(case, **change).build("meta")
