"""The table of ops. One row adds a pointwise op; one row and a struct in `states.cuh` add a reduction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Kinds of value, one letter each. They are computed in float32, int64 and bool.
FLOAT, INTEGER, BOOLEAN = "f", "i", "b"
EXACT_IN_FLOAT = 1 << 24  # float32 holds every integer up to this one


@dataclass(frozen=True)
class Pointwise:
    name: str
    targets: str  # the ATen and prims operators that mean this op, separated by spaces
    reference: Callable[..., Tensor]
    cuda: str  # an expression of {0}, {1}, ...; helpers are in `math.cuh`
    cost: int = 1  # instructions for each element, roughly
    kinds: str = FLOAT  # the kinds it takes; all operands have the same one
    predicate: bool = False  # whether the result is a bool whatever the operands are

    @property
    def arity(self) -> int:
        return sum(f"{{{i}}}" in self.cuda for i in range(3))


@dataclass(frozen=True)
class State:
    """A struct of `states.cuh`, in which a reduction accumulates."""

    name: str
    bytes: int
    cost: float = 1  # instructions to add an element, roughly
    kind: str = FLOAT  # of the elements


@dataclass(frozen=True)
class Reduction:
    name: str
    reference: Callable[..., Tensor]  # (tensor, dim) -> tensor, with the dimension kept
    states: tuple[State, ...]  # those that can answer it through a method of its name, cheapest first
    cost: int = 1
    index: bool = False  # whether the result is a position along the reduced axis
    targets: str = ""  # the operators that mean just this, over any axes; `patterns/reductions.py` has the others

    @property
    def kinds(self) -> str:
        return "".join(dict.fromkeys(state.kind for state in self.states))


def _kept(reduce: Callable[..., Tensor]) -> Callable[[Tensor, int], Tensor]:
    return lambda x, dim: reduce(x, dim, keepdim=True)


def _sumexp(x: Tensor, dim: int) -> Tensor:
    top = x.amax(dim, keepdim=True)
    return (x - top.masked_fill(top.isinf(), 0)).exp().sum(dim, keepdim=True)


def _sumxexp(x: Tensor, dim: int) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return (shifted * shifted.exp()).sum(dim, keepdim=True)


def _deviation(x: Tensor, dim: int) -> Tensor:
    return (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=True)


def _gelu_slope(x: Tensor, form: str) -> Tensor:
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=form)


_POINTWISE = (
    Pointwise("add", "aten.add", torch.add, "{0} + {1}", kinds="fi"),
    Pointwise("sub", "aten.sub", torch.sub, "{0} - {1}", kinds="fi"),
    Pointwise("mul", "aten.mul", torch.mul, "{0} * {1}", kinds="fi"),
    Pointwise("div", "aten.div aten.true_divide", torch.div, "divide({0}, {1})", 3),
    Pointwise("fma", "prims.fma", lambda a, b, c: a * b + c, "fmaf({0}, {1}, {2})"),
    Pointwise("pow", "aten.pow", torch.pow, "powf({0}, {1})", 60),
    Pointwise("neg", "aten.neg", torch.neg, "-{0}", 0, "fi"),
    Pointwise("abs", "aten.abs", torch.abs, "fabsf({0})", 0),
    Pointwise("sign", "aten.sign", torch.sign, "float({0} > 0) - float({0} < 0)", 3),
    Pointwise("floor", "aten.floor", torch.floor, "floorf({0})", 4),
    Pointwise("ceil", "aten.ceil", torch.ceil, "ceilf({0})", 4),
    Pointwise("rint", "aten.round", torch.round, "rintf({0})", 4),
    Pointwise("reciprocal", "aten.reciprocal", torch.reciprocal, "divide(1.f, {0})", 5),
    Pointwise("sqrt", "aten.sqrt", torch.sqrt, "square_root({0})", 5),
    Pointwise("rsqrt", "aten.rsqrt", torch.rsqrt, "rsqrtf({0})", 5),
    Pointwise("exp", "aten.exp", torch.exp, "exponential({0})", 4),
    Pointwise("exp2", "aten.exp2", torch.exp2, "exp2f({0})", 5),
    Pointwise("expm1", "aten.expm1", torch.expm1, "exp_minus_one({0})", 12),
    Pointwise("log", "aten.log", torch.log, "logf({0})", 22),
    Pointwise("log2", "aten.log2", torch.log2, "log2f({0})", 24),
    Pointwise("log1p", "aten.log1p", torch.log1p, "log_one_plus({0})", 14),
    Pointwise("sin", "aten.sin", torch.sin, "sinf({0})", 60),
    Pointwise("cos", "aten.cos", torch.cos, "cosf({0})", 60),
    Pointwise("tanh", "aten.tanh", torch.tanh, "hyperbolic_tangent({0})", 12),
    Pointwise("erf", "aten.erf", torch.erf, "error_function({0})", 14),
    Pointwise("sigmoid", "aten.sigmoid", torch.sigmoid, "sigmoid({0})", 7),
    Pointwise("relu", "aten.relu", torch.relu, "maximum({0}, 0.f)"),
    Pointwise("silu", "aten.silu", F.silu, "{0} * sigmoid({0})", 8),
    Pointwise("gelu", "", F.gelu, "gelu({0})", 10),
    Pointwise("gelu_tanh", "", lambda x: F.gelu(x, approximate="tanh"), "gelu_tanh({0})", 10),
    Pointwise("gelu_slope", "", lambda x: _gelu_slope(x, "none"), "gelu_slope({0})", 14),
    Pointwise("gelu_tanh_slope", "", lambda x: _gelu_slope(x, "tanh"), "gelu_tanh_slope({0})", 12),
    Pointwise("maximum", "aten.maximum aten.clamp_min", torch.maximum, "maximum({0}, {1})", kinds="fi"),
    Pointwise("minimum", "aten.minimum aten.clamp_max", torch.minimum, "minimum({0}, {1})", kinds="fi"),
    Pointwise("eq", "aten.eq", torch.eq, "{0} == {1}", kinds="fib", predicate=True),
    Pointwise("ne", "aten.ne", torch.ne, "{0} != {1}", kinds="fib", predicate=True),
    Pointwise("lt", "aten.lt", torch.lt, "{0} < {1}", kinds="fi", predicate=True),
    Pointwise("le", "aten.le", torch.le, "{0} <= {1}", kinds="fi", predicate=True),
    Pointwise("gt", "aten.gt", torch.gt, "{0} > {1}", kinds="fi", predicate=True),
    Pointwise("ge", "aten.ge", torch.ge, "{0} >= {1}", kinds="fi", predicate=True),
    Pointwise("isnan", "aten.isnan", torch.isnan, "{0} != {0}", predicate=True),
    Pointwise("isinf", "aten.isinf", torch.isinf, "fabsf({0}) == INF", predicate=True),
    Pointwise("and", "aten.logical_and aten.bitwise_and", torch.logical_and, "{0} && {1}", kinds="b"),
    Pointwise("or", "aten.logical_or aten.bitwise_or", torch.logical_or, "{0} || {1}", kinds="b"),
    Pointwise("not", "aten.logical_not aten.bitwise_not", torch.logical_not, "!{0}", 0, "b"),
    # The first operand of `where` is a bool; `kinds` is about the other two.
    Pointwise("where", "aten.where", torch.where, "{0} ? {1} : {2}", kinds="fib"),
)

# The states that answer more than one reduction.
_ARG_MAX, _ARG_MIN = State("ArgMax", 8, 5), State("ArgMin", 8, 5)
_MAX_SUM_EXP, _ENTROPY, _MOMENTS = State("MaxSumExp", 8, 7), State("Entropy", 12, 8), State("Moments", 12, 4)

_REDUCTIONS = (
    Reduction("sum", _kept(torch.sum), (State("Sum", 4), State("IntegerSum", 8, 3, INTEGER))),
    Reduction("max", _kept(torch.amax), (State("Max", 4), _ARG_MAX, _MAX_SUM_EXP, _ENTROPY), targets="aten.amax"),
    Reduction("min", _kept(torch.amin), (State("Min", 4), _ARG_MIN), targets="aten.amin"),
    Reduction("argmax", _kept(torch.argmax), (_ARG_MAX,), 3, index=True),
    Reduction("argmin", _kept(torch.argmin), (_ARG_MIN,), 3, index=True),
    # sum(exp(x - shift)) in one pass, where shift is max(x), or 0 if that is infinite.
    Reduction("sumexp", _sumexp, (_MAX_SUM_EXP, _ENTROPY), 7),
    # sum(d * exp(d)) in one pass, where d = x - max(x).
    Reduction("sumxexp", _sumxexp, (_ENTROPY,), 2),
    Reduction("mean", _kept(torch.mean), (State("Mean", 4), _MOMENTS)),
    # sum((x - mean(x))²) in one pass.
    Reduction("deviation", _deviation, (_MOMENTS,), 4),
    # The element at an index, which is the second operand. An index out of range is an error.
    Reduction("pick", lambda x, dim, index: x.gather(dim, index), (State("Pick", 4, 0.5),), 0),
)

POINTWISE = {op.name: op for op in _POINTWISE}
REDUCTIONS = {op.name: op for op in _REDUCTIONS}
STATES = {state.name: state for op in _REDUCTIONS for state in op.states}
