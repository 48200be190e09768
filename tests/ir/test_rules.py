"""Each rule fires where it should, and changes no value: not even a NaN or an infinity."""

import math

import pytest
import torch

from fxfuse.ir import algebra, idioms, reference
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, SCALAR, TILE, group
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.program import Output, Program

F32, INF = torch.float32, math.inf
X, W = ir.tensor(0, LEFT, F32), ir.tensor(1, RIGHT, F32)
T, R, C, LABELS = (
    ir.tensor(2, TILE, F32),
    ir.tensor(3, ROW, F32),
    ir.tensor(4, COLUMN, F32),
    ir.tensor(5, ROW, torch.long),
)
Y = ir.dot(X, W)


def op(name, *args):
    """Builds a value with no rule applied. A reduction takes its extent second."""
    if name in REDUCTIONS:
        return ir.reduce(name, *args)
    return ir.pointwise(name, *(ir.constant(float(x)) if isinstance(x, int | float) else x for x in args))


def evaluate(value):
    torch.manual_seed(0)
    tile = torch.randn(8, 12)
    tile[0], tile[1, 3], tile[2, 3], tile[3, 3] = -INF, INF, -INF, math.nan
    inputs = [
        torch.randn(8, 5),
        torch.randn(5, 12),
        tile,
        torch.randn(8, 1),
        torch.randn(1, 12),
        torch.arange(8)[:, None],
    ]
    return reference.evaluate(Program((Output(value),)), inputs, (8, 12), exact=True)[0]


def assert_same(got, want):
    torch.testing.assert_close(evaluate(got), evaluate(want), rtol=1e-7, atol=1e-8, equal_nan=True)


def shifted(x, to=ROW):
    return op("sub", x, op("max", x, to))


def log_softmax(x):
    return op("sub", shifted(x), op("log", op("sum", op("exp", shifted(x)), ROW)))


def guarded(top):
    return op("where", op("eq", op("abs", top), INF), 0, top)


def gelu(x, curve, inner):
    return op("mul", op("mul", 0.5, x), op("add", 1, op(curve, inner)))


def cubic(x, coefficient=0.044715):
    return op("mul", math.sqrt(2 / math.pi), op("add", x, op("mul", coefficient, op("pow", x, 3))))


def erf_slope(x, density=0.3989422804014327):
    gate = op("mul", op("add", op("erf", op("mul", x, math.sqrt(0.5))), 1), 0.5)
    return op("add", gate, op("mul", x, op("mul", op("exp", op("mul", op("mul", x, x), -0.5)), density)))


def spelt_out_slope(x, gradient):
    """As autograd differentiates GPT-2's GELU: the incoming gradient is a factor of each term."""
    curve = op("tanh", cubic(x))
    through = op("mul", op("mul", gradient, op("mul", x, 0.5)), op("sub", 1, op("mul", curve, curve)))
    inner = op("mul", through, math.sqrt(2 / math.pi))
    cube = op("mul", op("mul", inner, 0.044715), op("mul", op("pow", x, 2), 3))
    return op("add", op("add", inner, cube), op("mul", op("mul", gradient, op("add", curve, 1)), 0.5))


SIGN = op("where", op("ge", R, 0), 1, op("neg", 1))

# Each with the ops that must be left.
IDIOMS = {
    "gelu": (gelu(Y, "erf", op("div", Y, math.sqrt(2))), "gelu"),
    "gelu-of-a-product": (gelu(h := op("mul", Y, 0.5), "erf", op("mul", h, math.sqrt(0.5))), "mul gelu"),
    "gpt2-gelu": (gelu(Y, "tanh", cubic(Y)), "gelu_tanh"),
    "nearly-gelu": (gelu(Y, "tanh", cubic(Y, 0.045)), "mul add tanh"),
    "soft-cap": (op("mul", op("tanh", op("div", Y, 3)), 3), "div tanh mul"),
    "gelu-slope": (erf_slope(T), "gelu_slope"),
    "gelu-slope-of-a-sum": (erf_slope(op("add", T, C)), "add gelu_slope"),
    "nearly-gelu-slope": (erf_slope(T, 0.4), "mul add erf exp"),
    "gpt2-gelu-slope": (spelt_out_slope(T, op("add", Y, R)), "add mul gelu_tanh_slope"),
    "sigmoid": (op("reciprocal", op("add", op("exp", op("neg", T)), 1)), "sigmoid"),
    "silu": (op("div", T, op("add", op("exp", op("neg", T)), 1)), "silu"),
    "powers": (op("add", op("pow", T, 4), op("pow", T, -2)), "mul reciprocal add"),
    "softmax": (op("sum", op("exp", shifted(T, COLUMN)), COLUMN), "sumexp max sub add"),
    "logsumexp": (op("sum", op("exp", op("sub", T, guarded(op("max", T, ROW)))), ROW), "sumexp"),
    "sum-over-both": (
        op("sum", op("exp", op("sub", Y, op("max", op("max", Y, ROW), SCALAR))), ROW),
        "sumexp max sub exp mul",
    ),
    "scaled": (op("div", shifted(op("mul", T, -1)), 0.5), "div max sub"),
    "scaled-by-rows": (op("mul", shifted(op("mul", T, SIGN)), op("mul", SIGN, R)), "mul max sub"),
    "smoothing": (op("mean", log_softmax(T), ROW), "mean max sub sumexp add log"),
    "entropy": (
        op("sum", op("mul", op("neg", op("exp", log_softmax(T))), log_softmax(T)), ROW),
        "max sub sumexp sumxexp add log fma exp mul div",
    ),
    "mean-logit": (
        op("sum", op("mul", T, op("div", op("exp", shifted(T)), R)), ROW),
        "max sub sumexp sumxexp fma exp mul div",
    ),
    "softmax-times-another": (op("sum", op("mul", op("exp", shifted(T)), Y), ROW), "max sub exp mul sum"),
    "pick": (op("pick", op("mul", log_softmax(T), C), ROW, LABELS), "pick max sub sumexp add log mul expand"),
    "variance": (op("mean", op("pow", op("sub", T, op("mean", T, group(4))), 2), group(4)), "deviation div"),
    "pooled-max": (op("max", op("max", T, group(3)), ROW), "max"),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name):
    value, ops = IDIOMS[name]
    (simple,) = ir.transform([value], idioms.simplify)
    assert {v.op for v in ir.ancestry([simple])} - {"input", "constant", "dot"} == set(ops.split())
    assert_same(simple, value)


@pytest.mark.parametrize("to", [ROW, COLUMN], ids=str)
@pytest.mark.parametrize(
    "tile",
    [
        Y,
        op("sub", R, op("div", op("mul", op("add", Y, C), R), C)),
        op("neg", op("sub", op("mul", Y, 3), op("add", Y, op("mul", R, C)))),
    ],
)
def test_an_affine_sum_loses_its_matmul(tile, to):
    for value in (op("sum", tile, to), op("tanh", op("mean", tile, to))):
        (collapsed,) = algebra.without_matmul([value])
        assert Y not in ir.ancestry([collapsed])
        assert_same(collapsed, value)


@pytest.mark.parametrize(
    "tile", [op("relu", Y), op("mul", Y, Y), op("mul", Y, T), op("div", C, Y), op("sub", Y, op("max", Y, ROW))]
)
def test_any_other_sum_keeps_it(tile):
    assert algebra.without_matmul([op("sum", tile, ROW)]) is None


def test_a_product_that_is_stored_anyway_is_summed_in_the_epilogue():
    assert algebra.without_matmul([Y, op("sum", Y, ROW)]) is None
