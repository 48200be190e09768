"""Sums of products share one accumulator, and a constant factor costs no pass over a large tensor."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from tests.support.fake import trace_on_cuda
from tests.support.graphs import regions_of
from tests.support.target import compare

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WIDTH, OUT, RANK = 136, 200, 8


def tensors(dtype, *shapes):
    return [(torch.randn(shape) * shape[-1] ** -0.5).to(dtype) for shape in shapes]


def adapter(dtype, tokens=(3, 45)):
    return tensors(dtype, (*tokens, WIDTH), (OUT, WIDTH), (OUT,), (RANK, WIDTH), (OUT, RANK))


def adapted(x, w, bias, a, b, scale=0.3):
    return F.linear(x, w, bias) + F.linear(F.linear(x, a), b) * scale


def terms(tracer, graph=None):
    """How many terms each sum has."""
    programs = {id(r.program): r.program for r in tracer.report.regions if r.fused and graph in (None, r.graph)}
    return sorted(len(dot.terms) for program in programs.values() for dot in program.products if len(dot.terms) > 1)


@pytest.mark.parametrize(("dtype", "scale", "sums"), [(BF16, 0.3, [2]), (F32, -4, [2]), (F16, 1, [2]), (F16, 2, [])])
def test_an_adapter_joins_its_layer(target, dtype, scale, sums):
    tracer = target.check(lambda *args: adapted(*args, scale).relu(), *adapter(dtype), whole=False)
    assert terms(tracer) == sums and tracer.report.regions[-1].program.results[0].op == "relu"


def test_the_gradient_of_a_shared_input_is_one_sum(target):
    def three(x, w, bias, a, b):
        return [adapted(x, w * i, bias, a * i, b).sin() for i in (1, 2, 3)]

    tracer = target.check(three, *adapter(BF16), train=True, whole=False)
    assert terms(tracer, "forward") == [2] * 3 and 6 in terms(tracer, "backward")


@pytest.mark.parametrize("stream", [BF16, F32])
def test_a_sum_takes_all_of_a_norms_backward_or_none_of_it(stream):
    def backward(a, b, c, w, x, gain):
        incoming = sum((y @ (w * i)).to(stream) for i, y in enumerate((a, b, c), 1))
        return incoming * gain - x * (incoming * gain * x).sum(-1, True), (incoming * x).sum(0)

    class Choosy(Judge):
        def refusal(self, region):
            return "no rows" if any(value.axes == "[M,1]" for value in region.program.values) else None

    inputs = *tensors(BF16, *[(45, WIDTH)] * 3, (WIDTH, OUT)), *tensors(stream, (45, OUT), (OUT,))
    region, *_ = regions_of(backward, *inputs, judge=Choosy(Options(executor="reference")))
    assert region.fused and len(region.program.terms) == 3 and "sum" not in region.ops


SUMS = {
    "among other tensors": (lambda x, y, u, v, z: (x @ u + z) + (y @ v + z.exp()), [2]),
    "in float32": (lambda x, y, u, v, z: ((x @ u).float() + (y @ v).float()).softmax(-1), [2]),
    "through float32": (lambda x, y, u, v, z: x @ u + (y @ v).float().bfloat16(), [2]),
    "of one operand": (lambda x, y, u, v, z: x @ u + x @ u.flip(0), [2]),
    "then sliced": (lambda x, y, u, v, z: (x @ u + y @ v)[:, 1:].tanh(), [2]),
    "gated on halves": (lambda x, y, u, v, z: F.glu(x @ u + y @ v), [2, 2]),
    "pooled over each sample": (lambda x, y, u, v, z: (x @ u + y @ v).amax(1), [2]),
    "summed": (lambda x, y, u, v, z: (x @ u + y @ v).sum(-1), [2]),
    "of samples": (lambda x, y, u, v, z: x @ x.mT + y @ y.mT, [2]),
    "too many": (lambda x, y, u, v, z: sum((x @ (u * i) for i in range(2, 9)), y @ v), [6]),
    "a term that is returned": (lambda x, y, u, v, z: (first := x @ u, first + y @ v), []),
    "a term that is transposed": (lambda x, y, u, v, z: x @ x.mT + (y @ y.flip(1).mT).mT, []),
    "a term that is broadcast": (lambda x, y, u, v, z: x @ u + y[0] @ v, []),
    "a difference": (lambda x, y, u, v, z: torch.add(x @ u, y @ v, alpha=-2), []),
    "a scale of 0": (lambda x, y, u, v, z: x @ u + y @ v * 0, []),
}


@pytest.mark.parametrize("name", SUMS)
def test_spellings(target, name):
    function, sums = SUMS[name]
    inputs = tensors(BF16, (3, 45, WIDTH), (3, 45, 24), (WIDTH, OUT), (24, OUT), (3, 45, OUT))
    assert terms(target.check(function, *inputs, whole=False)) == sums


def test_an_operand_that_is_changed_between_the_terms(target):
    def function(x, w, bias, a, b):
        first = F.linear(x, w)
        return first + F.linear(x.mul_(2), w.flip(0))

    target.check(function, *adapter(BF16), whole=False)


def factors_moved(tracer):
    return sum(each.count for each in tracer.report.passes if each.name == "scales")


@pytest.mark.parametrize(("dtype", "tokens", "moved"), [(BF16, 11000, 1), (F16, 11000, 0), (BF16, 100, 0)])
def test_the_backward_scales_the_narrow_products(target, dtype, tokens, moved):
    assert factors_moved(target.check(adapted, *adapter(dtype, (tokens,)), train=True, whole=False)) == moved


@pytest.mark.parametrize(
    ("function", "moved"),
    [
        (lambda x, a: (x @ a, x * 3 @ a), 1),
        (lambda x, a: (x @ a, (y := x * 3) @ a, y.sin()), 0),
        (lambda x, a: (x @ a, (y := x * 3).T @ y), 0),
        (lambda x, a: (x @ a, (x * 3)[1:] @ a), 0),
        (lambda x, a: x.sin() * 3 @ a, 0),
    ],
    ids=["stored", "read by another op", "read twice", "sliced", "computed"],
)
def test_a_factor_moves_only_if_that_spares_a_pass(target, function, moved):
    assert factors_moved(target.check(function, *tensors(F32, (8192, WIDTH), (WIDTH, RANK)), whole=False)) == moved


def test_a_scaled_copy_that_the_backward_reads_stays(target):
    """Its source may have changed by then."""

    def function(a):
        x = whole[0]
        results = x @ a.detach(), x * 3 @ a
        whole.add_(1)
        return results[0] + results[1]

    whole, a = target.place(*tensors(F32, (2, 8192, WIDTH), (WIDTH, RANK)))
    wanted, (compiled, tracer) = 3 * whole[0].sum(0)[:, None].expand_as(a), target.compile(function)
    compiled(a.requires_grad_()).sum().backward()
    torch.testing.assert_close(a.grad, wanted, atol=1e-3, rtol=1e-4)
    assert not factors_moved(tracer)


def test_training_at_any_size_under_inductor(target):
    compiled = target.compile_with_inductor(adapted, dynamic=True)
    for tokens in ((3, 45), (5, 64)):
        compare(adapted, compiled, target.place(*adapter(BF16, tokens)), train=True)


@pytest.mark.parametrize("dynamic_rows", [None, 2])
def test_an_adapter_pays(dynamic_rows):
    shapes = (8, 1024, 2048), (2048, 2048), (2048,), (16, 2048), (2048, 16)
    like = (torch.empty(shape, dtype=BF16, device="meta") for shape in shapes)
    assert terms(trace_on_cuda(adapted, *like, dynamic_rows=dynamic_rows)) == [2]
