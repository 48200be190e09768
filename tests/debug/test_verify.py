"""`verify=True` finds a planted fault, and stays silent on right results."""

import math
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxfuse import FxfuseWarning, VerificationError
from fxfuse.backend import configure
from fxfuse.debug import bounds, verify
from fxfuse.debug.verify import fault_in
from fxfuse.ir import reference
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW
from fxfuse.ir.ops import POINTWISE
from fxfuse.ir.program import Output, Program
from fxfuse.runtime import op
from tests.kernels.harness import Case
from tests.kernels.programs import COLUMN_MULTIPLE, PROGRAMS, applying
from tests.support.data import K, M, N, linear
from tests.support.losses import head, with_head

F32, BF16 = torch.float32, torch.bfloat16
SHAPE = (70, 72, 192)
SPECIAL = [0.0, 1.0, -1.0, 1e-20, 50.0, -200.0, 1e14, -1e14, 3e38, math.inf, -math.inf, math.nan]


def call(name, dtype, shape=SHAPE, device="cpu", precision=None):
    case = Case(name, dtype, shape, precision=precision)
    return *case.build(device, exact=False), case.sizes


def as_a_kernel_may(program, inputs, sizes):
    """The reference with each product off by 2^-19, and every other value rounded to its dtype."""

    class Kernel(reference._Evaluator):
        def rounded(self, value, result):
            if value.op == "dot":
                result = result * (1 + 2**-19 * torch.randn_like(result).sign() * (program.precision == "split"))
            return result.to(value.dtype).to(result.dtype)

    known = Kernel(program, inputs, sizes, exact=False).run(program.values, {}, program.results)
    return [known[value].to(value.dtype) for value in program.results]


@pytest.mark.parametrize("name", [name for name, op in POINTWISE.items() if op.arity == 1 and "f" in op.kinds])
def test_a_range_holds_the_op_of_every_number_in_its_operands_range(name):
    low = torch.arange(-4, 4, 0.13, dtype=torch.float64)[:, None]
    value = ir.pointwise(name, ir.tensor(0, ROW, F32))
    found = bounds._pointwise(value, [bounds.Range(low, low + 0.6)])
    assert not found.excludes(POINTWISE[name].reference(low + torch.linspace(0, 0.599, 500))).any()


def test_a_wrong_element_of_a_batch_is_placed(monkeypatch):
    monkeypatch.setattr(bounds, "_PORTION", 40)
    tile = ir.dot(ir.tensor(0, LEFT, F32), ir.tensor(1, RIGHT, F32, batched=True))
    program = Program((Output(ir.pointwise("sub", tile, ir.reduce("max", tile, COLUMN))),), "split")
    inputs, sizes = [torch.randn(9, 16), torch.randn(3, 16, 8)], (9, 8, 3)
    (output,) = reference.run(program, inputs, sizes)
    assert fault_in(program, inputs, sizes, [output]) is None
    output[2, 7, 5] += 1
    assert "in 1 of 216 elements: at [2, 7, 5]" in fault_in(program, inputs, sizes, [output])


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_right_results_pass_and_one_wrong_element_does_not(name, dtype, monkeypatch):
    monkeypatch.setattr(bounds, "_PORTION", 32 * SHAPE[2])
    program, inputs, sizes = call(name, dtype, (*SHAPE[:2], math.lcm(SHAPE[2], COLUMN_MULTIPLE.get(name, 1))))
    for run in (as_a_kernel_may, reference.run):
        outputs = run(program, inputs, sizes)
        assert fault_in(program, inputs, sizes, outputs) is None
    for number, output in enumerate(outputs):
        wrong = output.clone()
        wrong[-1, -1] = ~wrong[-1, -1] if output.dtype == torch.bool else 2 * output.abs().max() + 1
        fault = fault_in(program, inputs, sizes, [*outputs[:number], wrong, *outputs[number + 1 :]])
        assert re.match(rf"output {number} .* in 1 of .* at \[{len(wrong) - 1}, {wrong.shape[1] - 1}\]", fault)


@pytest.mark.parametrize(
    ("name", "dtype", "error"), [("gelu", F32, 1e-3), ("softmax", F32, 1e-3), ("gelu", BF16, 0.03)]
)
def test_a_small_error_shows(name, dtype, error):
    program, inputs, sizes = call(name, dtype)
    (output,) = reference.run(program, inputs, sizes)
    assert fault_in(program, inputs, sizes, [output * (1 + error)])
    assert fault_in(program, inputs, sizes, [output.index_fill(0, torch.tensor(3), math.nan)])


def test_an_index_may_differ_only_at_a_near_tie():
    program, (x, w, *rest), sizes = call("argmax", F32)
    w[:, 5] = w[:, 9] = x[0] * 10
    for bias in rest:
        bias[:, 9] = bias[:, 5]
    verdicts = {}
    for choice in (5, 9, 10):
        (index,) = reference.run(program, [x, w, *rest], sizes)
        index[0] = choice
        verdicts[choice] = fault_in(program, [x, w, *rest], sizes, [index]) is None
    assert verdicts == {5: True, 9: True, 10: False}


@pytest.mark.parametrize("dtype", [F32, torch.float16])
def test_special_values_raise_no_alarm(dtype):
    for name in (*map(applying, POINTWISE), "softmax", "extremes", "cross_entropy", "add_norm"):
        program, inputs, sizes = call(name, dtype, (16, 8, 64))
        for tensor in (tensor for tensor in inputs[2:] if tensor.is_floating_point()):
            special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), tensor.shape)].to(tensor.dtype)
            tensor.copy_(special.where(torch.rand(tensor.shape) < 0.5, tensor))
        for run in (as_a_kernel_may, reference.run):
            assert fault_in(program, inputs, sizes, run(program, inputs, sizes)) is None, program


def plant_fault(monkeypatch, name):
    """Spoils one element of each region that has this op, on either executor."""

    def spoiled(outputs, program):
        if f" {name} " in str(program):
            outputs[0][7, 3] += 1
        return outputs

    execute, interpret = op._execute, reference.run
    monkeypatch.setattr(op, "_execute", lambda: lambda x, sizes, text: spoiled(execute()(x, sizes, text), text))
    monkeypatch.setattr(reference, "run", lambda program, *rest: spoiled(interpret(program, *rest), program))


def test_the_first_wrong_region_is_named_and_its_script_reproduces_it(target, monkeypatch, tmp_path, capsys):
    name = 'second """ {x} # \\'
    model = nn.Sequential(nn.Linear(K, N), nn.ReLU())
    model.add_module(name, nn.Linear(N, K))
    model.extend([nn.Tanh(), nn.Linear(K, K), nn.Tanh()])
    model, x = target.place(model, torch.randn(M, K))
    monkeypatch.setenv("FXFUSE_VERIFY", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    compiled = target.compile_with_inductor(lambda x: model(x))
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        with monkeypatch.context() as patch:
            plant_fault(patch, "tanh")
            with pytest.raises(VerificationError, match=rf"(?s)\(inference\): {M} x {N} x {K}.* at \[7, 3\]") as caught:
                compiled(x)
            (script,) = tmp_path.glob("fxfuse-repro-*/repro.py")
            assert 'second """ {x} #' in str(caught.value) and str(caught.value).endswith(str(script))
            with pytest.raises(SystemExit, match=r"off in 1 of .* at \[7, 3\]"):
                runpy.run_path(str(script))
    runpy.run_path(str(script))
    assert "the results are right" in capsys.readouterr().out


def test_a_fault_in_the_backward(target, monkeypatch, tmp_path):
    model, x = target.place(nn.Sequential(nn.Linear(K, N), nn.GELU(), nn.Linear(N, K)), torch.randn(M, K))
    compiled, _ = target.compile(lambda x: model(x), verify=True, dump_dir=tmp_path)
    compiled(x).sum().backward()
    plant_fault(monkeypatch, "gelu_slope")
    with pytest.raises(VerificationError, match=r"\(backward\)"):
        compiled(x).sum().backward()
    assert len(list(tmp_path.glob("fxfuse-repro-*/inputs.pt"))) == 1


def test_a_reference_that_does_not_fit_is_a_warning(target, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(verify, "output_ranges", too_large)
    with pytest.warns(FxfuseWarning, match="is not verified"):
        target.check(F.linear, *linear(), verify=True)


def test_inductor_makes_no_cuda_graphs_whose_replays_would_skip_the_check():
    _, settings = configure(torch.fx.symbolic_trace(nn.ReLU()), "reduce-overhead", {"verify": True})
    assert settings["triton.cudagraphs"] is False


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "precision"),
    [
        ("softmax", F32, "split"),
        ("extremes", F32, "tf32"),
        ("algebra", F32, "split"),
        ("batch_norm_softmax", BF16, None),
        ("cross_entropy", BF16, None),
        ("gelu_backward", torch.float16, None),
    ],
)
def test_the_kernels_pass(name, dtype, precision, matmul_settings):
    matmul_settings(fp32_precision="tf32" if precision == "tf32" else "ieee")
    program, inputs, sizes = call(name, dtype, (300, 2048, 1000), "cuda", precision)
    positive = [inputs[0].abs(), inputs[1].abs() / 32, *inputs[2:]]  # sums of one sign show how tensor cores truncate
    for tensors in (inputs, positive):
        assert fault_in(program, tensors, sizes, op.fused(tensors, sizes, program.line)) is None


@pytest.mark.gpu
def test_a_capture_by_the_user_runs_unverified_with_a_warning():
    program, inputs, sizes = call("gelu", BF16, device="cuda")
    arguments, graph = (inputs, sizes, program.line, "fused", "layer", ""), torch.cuda.CUDAGraph()
    (want,) = verify.verified(*arguments)
    with pytest.warns(FxfuseWarning, match="CUDA graph"), torch.cuda.graph(graph):
        (got,) = verify.verified(*arguments)
    graph.replay()
    assert torch.equal(got, want)


def test_the_low_memory_head_is_checked_too(target, monkeypatch, tmp_path):
    options = {"memory": "low", "verify": True, "dump_dir": str(tmp_path)}
    model = with_head(lambda logits, labels, _: F.cross_entropy(logits.float(), labels))
    target.check(model, *head(BF16), train=True, **options)
    for name, run in dict(op.IMPLEMENTATIONS).items():
        monkeypatch.setitem(op.IMPLEMENTATIONS, name, lambda *call, run=run: [output + 1 for output in run(*call)])
    with pytest.raises(VerificationError, match="a chunk of the low-memory head"):
        target.check(model, *head(BF16), train=True, **options)
    assert list(tmp_path.glob("fxfuse-repro-*/repro.py"))
