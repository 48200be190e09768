"""Values, the text form and the table of ops."""

import math

import pytest
import torch
import torch._inductor.inductor_prims  # defines prims.fma

from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, SCALAR, TILE, ProgramError, group
from fxfuse.ir.ops import POINTWISE
from fxfuse.ir.program import Output, Program, parse

PRODUCT = ir.dot(ir.tensor(0, LEFT, torch.bfloat16), ir.tensor(1, RIGHT, torch.bfloat16))


def test_the_text_form_loses_nothing():
    values = [ir.pointwise("mul", PRODUCT, ir.constant(number)) for number in (-0.0, 0.1, -math.inf, math.nan, 1e300)]
    pooled = ir.reduce("argmax", ir.rounded(PRODUCT, torch.bfloat16), group(4))
    values += [ir.pointwise("where", ir.constant(True), pooled, ir.size(2)), ir.dot_sum(PRODUCT, ir.constant(1.0), ROW)]
    program = Program(tuple(Output(value, padded=i == 0) for i, value in enumerate(values)), "tf32")
    assert parse(str(program)) == program == parse(program.line)
    assert "\n" not in program.line


@pytest.mark.parametrize(
    "text", ["", "program split\n  v0 = launch 0 : float32[M,N]\n  return v0", "program fast\nreturn"]
)
def test_other_text_is_refused(text):
    with pytest.raises(ProgramError):
        parse(text)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ir.reduce("sum", PRODUCT, SCALAR),
        lambda: ir.reduce("sum", ir.tensor(2, ROW, torch.float32), COLUMN),
        lambda: ir.reduce("pick", PRODUCT, ROW, ir.tensor(2, TILE, torch.int64)),
        lambda: ir.pointwise("add", PRODUCT, ir.constant(1)),
        lambda: ir.pointwise("add", *(ir.reduce("max", PRODUCT, group(size)) for size in (2, 3))),
        lambda: ir.tensor(2, TILE, torch.float64),
    ],
)
def test_an_illegal_value_cannot_be_built(build):
    with pytest.raises(ProgramError):
        build()


@pytest.mark.parametrize("name", [name for name, op in POINTWISE.items() if op.targets])
def test_a_rows_reference_is_what_its_targets_compute(name):
    op = POINTWISE[name]
    args = [torch.randn(64).round(decimals=1) for _ in range(op.arity)]
    args[0][:2] = torch.tensor([math.nan, math.inf])
    args = [arg > 0 if op.kinds == "b" or (name, i) == ("where", 0) else arg for i, arg in enumerate(args)]
    for target in op.targets.split():
        namespace, function = target.split(".")
        want = getattr(getattr(torch.ops, namespace), function)(*args)
        torch.testing.assert_close(op.reference(*args), want, rtol=0, atol=0, equal_nan=True)
