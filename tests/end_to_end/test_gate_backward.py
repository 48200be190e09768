"""The backward of a gate on the halves of one product writes both gradients into one tensor."""

import dataclasses
import functools
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from fxfuse.debug.verify import fault_in
from fxfuse.ir import reference
from fxfuse.ir.extent import COLUMN, ROW, ProgramError
from fxfuse.ir.program import FIRST, SECOND, Output, parse
from fxfuse.ir.unfused import unfuse
from fxfuse.kernels.plan import Address, Struct, TensorMap
from fxfuse.patterns import nodes
from tests.kernels.cases import BF16, F16, F32, PINGPONG
from tests.kernels.harness import Case
from tests.support.data import linear
from tests.support.fake import trace_on_cuda
from tests.support.target import CPU, Target, compare

ON_GPU = Target("cuda", {"force": True})


def chunked(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def sliced(y):
    half = y.shape[-1] // 2
    return y[..., :half] * F.gelu(y[..., half:])


def mlp(gate):
    return lambda x, w, bias, down: F.linear(gate(F.linear(x, w, bias)), down)


def operands(dtype, n):
    x, w, bias = linear(dtype, n=2 * n)
    return x.view(3, 50, -1), w, bias, linear(dtype, k=n, n=72)[1]


def shared_tensors(tracer):
    """The extent of each tensor that a region fills with two outputs."""
    programs = (region.program for region in tracer.report.regions if region.fused)
    return [str(output.value.extent) for program in programs for output in program.outputs if output.half == FIRST]


def operators(tracer):
    return {nodes.name(node) for gm in tracer.graphs for node in gm.graph.nodes}


@pytest.mark.parametrize(("gate", "dtype", "n"), [(chunked, BF16, 264), (sliced, F16, 100), (F.glu, F32, 132)])
def test_the_gradients_of_the_gate_and_its_bias_are_fused(target, gate, dtype, n):
    tracer = target.check(mlp(gate), *operands(dtype, n), train=True)
    assert shared_tensors(tracer) == ["[M,N]", "[1,N]"] and len(tracer.report.regions[0].program.products) == 2
    assert not operators(tracer) & {"aten.cat", "aten.slice_scatter", "aten.sum", "aten.clone", "aten.glu"}


def test_a_float32_cat_is_stored_as_its_cast():
    tracer = CPU.check(mlp(F.glu), *operands(BF16, 24), train=True)
    assert shared_tensors(tracer) == ["[M,N]", "[1,N]"]
    assert not operators(tracer) & {"aten.cat", nodes.CAST}


@pytest.mark.gpu
def test_through_inductor_with_dynamic_rows(target=ON_GPU):
    function, (x, *weights) = mlp(chunked), target.place(*operands(BF16, 264))
    compiled = target.compile_with_inductor(function, {"shape_padding": False})  # which Inductor decides by timing
    for rows in (x, x[:2]):  # the second call makes them dynamic
        _, sources = run_and_get_code(compare, function, compiled, [rows, *weights], train=True)
        assert any(re.search(r"v\d+ first, v\d+ second", code) for code in sources)


def scattered(part, start, fill=0):
    return torch.slice_scatter(part.new_full((len(part), 48), fill), part, -1, start, start + 24)


NEAR_MISSES = {
    "along rows": lambda a, b: torch.cat([a, b], 0),
    "unequal parts": lambda a, b: torch.cat([a, b.amax(-1, keepdim=True)], -1),
    "a part that is used again": lambda a, b: (torch.cat([a, b], -1), a),
    "a part that is computed twice": lambda a, b: (torch.cat([a.exp(), b], -1), a.exp()),
    "one part twice": lambda a, b: torch.cat([a, a], -1),
    "two dtypes": lambda a, b: torch.cat([a, b > 0], -1),
    "transposed parts": lambda a, b: torch.cat([a.T, b.T], -1),
    "within groups": lambda a, b: torch.cat([a.view(-1, 3, 8), b.view(-1, 3, 8)], -1),
    "slices that overlap": lambda a, b: scattered(a, 0) + scattered(b, 23),
    "slices on ones": lambda a, b: scattered(a, 0) + scattered(b, 24, fill=1),
    "a scaled slice": lambda a, b: torch.add(scattered(a, 0), scattered(b, 24), alpha=2),
}


def joining(join):
    def function(x, w, bias):
        y = F.linear(x, w, bias)
        return join(y.relu(), y.tanh())

    return function


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_own_tensors(name):
    assert not shared_tensors(CPU.check(joining(NEAR_MISSES[name]), *linear(BF16, m=24, n=24), whole=False))


def test_only_a_sum_of_all_rows_is_taken_in():
    def join(a, b):
        y = torch.cat([a, b], -1)
        return y, y.sum(1), y.view(4, 6, 48).sum(0), y.view(-1, 24).sum(0), y.T.sum(0), y[1:].sum(0)

    assert shared_tensors(CPU.check(joining(join), *linear(BF16, m=24, n=24), whole=False)) == ["[M,N]"]


def test_samples_keep_their_halves_together():
    def function(x, w):
        y = x @ w
        return torch.cat([y.relu(), y.tanh()], -1)

    assert shared_tensors(CPU.check(function, torch.randn(3, 20, 16), torch.randn(3, 16, 24))) == ["[M,N]"]


def test_with_dynamic_rows_it_pays_on_an_h100_and_leaves_the_sum():
    def backward(rows, down):
        hidden, (gate, up) = rows[:, :3072] @ down, rows[:, 3072:].chunk(2, -1)
        both = torch.cat([hidden * up * gate.sigmoid(), hidden * F.silu(gate)], -1)
        return both, both.sum(0)

    like = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(4096, 3072 + 2 * 8192), (3072, 8192)])
    assert shared_tensors(trace_on_cuda(backward, *like, dynamic_rows=2)) == ["[M,N]"]


def halves(first, second):
    return [Output(first, half=FIRST), Output(second, half=SECOND)]


def summed(b):
    first, second = (b.op(name, b.linear(bias=False)) for name in ("relu", "tanh"))
    return halves(first, second) + halves(*(b.reduce("sum", x, COLUMN) for x in (first, second)))


def swept(b):
    """A sweep finishes one half in place."""
    y = b.linear()
    return [*halves(b.op("relu", y), b.softmax(y, ROW)), b.reduce("max", y, ROW)]


def test_the_text_keeps_the_halves_and_checks_them():
    program, _ = Case(swept, BF16, (8, 8, 8)).build("meta")
    assert parse(program.line) == program
    for old, new in ((" first", ""), (" second", " first"), (" first", " first padded")):
        with pytest.raises(ProgramError):
            parse(program.line.replace(old, new))
    with pytest.raises(ProgramError):
        dataclasses.replace(program, outputs=tuple(halves(*program.results[1:])))


@pytest.mark.parametrize(("n", "samples"), [(264, None), (264, 3), (100, None), (101, 3)])
def test_the_kernels_write_where_the_reference_does(n, samples):
    case = Case(summed, BF16, (150, 72, n), PINGPONG, samples=samples)
    program, inputs = case.build("meta")
    arguments = [x for launch in case.plan(program, inputs).launches for x in launch.arguments]
    maps = {x.view.address: (x.shape[0], x.pitches[0]) for x in arguments if isinstance(x, TensorMap)}
    plain = {x.fields[0]: x.fields[1:3] for x in arguments if isinstance(x, Struct)}
    outputs = program.outputs_in(reference.allocate(program, case.sizes, "meta"))
    addresses = [Address(len(inputs) + i // 2, 2 * x.storage_offset()) for i, x in enumerate(outputs)]
    assert [address.offset for address in addresses] == [0, 2 * n] * 2
    for address in addresses[:2]:
        assert maps[address] == (n, 4 * n) if n % 8 == 0 else plain[address] == (2 * n, 1)
    assert set(addresses[2:]) <= plain.keys()


def test_cublas_and_sweeps_fill_the_halves_too(target, monkeypatch):
    executor, case = pytest.importorskip("fxfuse.runtime.executor"), Case(swept, BF16, (70, 40, 264))
    program, inputs = case.build(target.device)
    if target.device == "cpu":
        sweeps = functools.partial(reference.run, unfuse(program, len(inputs)).rest, sizes=case.sizes)
        monkeypatch.setattr(executor, "prepare", lambda *_: SimpleNamespace(result=lambda: sweeps))
    tensors = executor.unfused_runner(program, inputs, case.sizes)(inputs)
    assert [x.shape for x in tensors] == [(70, 528), (70, 1)] and not fault_in(program, inputs, case.sizes, tensors)
    tensors[0][5, 264] += 1
    assert "output 1" in fault_in(program, inputs, case.sizes, tensors)


@pytest.mark.gpu
def test_the_kernels_write_each_element_once():
    Case(swept, BF16, (300, 72, 520), PINGPONG).check()
    Case(summed, BF16, (300, 72, 101), samples=3).check()
