"""Programs that between them reach every part of the kernels, built without the matcher."""

import torch

from fxfuse.ir import halves
from fxfuse.ir import value as v
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, SCALAR, TILE, Extent, group
from fxfuse.ir.ops import FLOAT, POINTWISE
from fxfuse.ir.program import Output, Program

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Builder:
    def __init__(self, dtype, batched=lambda extent, position: False, operands=(None, None)):
        """`batched` says whether an input is, given its extent and its position. `operands` may overrule `dtype`."""
        self.dtype, self.operands, self.batched, self.inputs = dtype, operands, batched, []
        self.left = self.input(LEFT, operands[0])

    def input(self, extent, dtype=None, period=0):
        position = len(self.inputs)
        self.inputs.append(v.tensor(position, extent, dtype or self.dtype, self.batched(extent, position), period))
        return self.inputs[-1]

    def dot(self):
        return v.dot(self.left, self.input(RIGHT, self.operands[1]))

    def sum_of_products(self, *lefts):
        operands = (operand for left in (self.left, *lefts) for operand in (left, self.input(RIGHT)))
        return v.rounded(v.dot(*operands), self.dtype)

    def rotated(self, x, half, dtype=None):
        cos, sin = (self.input(TILE, dtype, 2 * half) for _ in range(2))
        partner = halves.swap(x, half)
        turned = halves.join(self.op("neg", partner), partner, half)
        return self.op("add", self.op("mul", x, cos), self.op("mul", turned, sin))

    def linear(self, bias=True):
        product = self.dot()
        return v.rounded(v.pointwise("add", product, self.input(COLUMN)) if bias else product, self.dtype)

    def op(self, name, *args):
        args = (arg if isinstance(arg, v.Value) else v.constant(arg) for arg in args)
        return v.pointwise(name, *args, dtype=self.dtype)

    def reduce(self, name, x, to, *index):
        return v.reduce(name, x, to, *index, dtype=self.dtype)

    def lse(self, x, to):
        return self.op("add", v.pointwise("log", v.reduce("sumexp", x, to)), v.reduce("max", x, to))

    def softmax(self, x, to):
        return self.op(
            "div", v.pointwise("exp", v.pointwise("sub", x, v.reduce("max", x, to))), v.reduce("sumexp", x, to)
        )

    def normalize(self, x, to, length):
        variance = v.pointwise("div", v.reduce("deviation", x, to), v.cast(length, torch.float32))
        scale = v.pointwise("rsqrt", v.pointwise("add", variance, v.constant(1e-2)))
        return self.op("mul", v.pointwise("sub", x, v.reduce("mean", x, to)), scale)


def build(name, dtype, precision=None, **keywords):
    builder = Builder(dtype, **keywords)
    results = (PROGRAMS[name] if isinstance(name, str) else name)(builder)
    outputs = tuple(each if isinstance(each, Output) else Output(each) for each in results)
    return Program(outputs, precision or ("split" if dtype == torch.float32 else "native")), builder.inputs


@program
def bare(b):
    return [b.linear(bias=False)]


@program
def gelu(b):
    return [b.op("gelu", b.linear())]


@program
def saved_gelu(b):
    product = b.linear()
    return [Output(product, padded=True), b.op("gelu_tanh", product)]


@program
def saved_relu(b):
    result = b.op("relu", b.linear())
    return [result, Output(b.op("le", result, 0.0), padded=True)]


@program
def side_inputs(b):
    scaled = b.op("mul", b.op("add", b.linear(), b.input(ROW)), b.op("exp", b.input(COLUMN)))
    masked = b.op("where", b.input(TILE, torch.bool), b.op("mul", scaled, b.input(SCALAR)), b.input(TILE))
    total = b.op("add", b.op("add", masked, b.input(TILE)), b.input(TILE, torch.float32))
    return [total, b.op("gt", masked, 0.0), v.cast(scaled, torch.float32)]


@program
def swiglu(b):
    return [b.op("mul", b.op("silu", b.linear(bias=False)), b.linear(bias=False))]


@program
def saved_swiglu(b):
    gate, up = b.linear(bias=False), b.linear(bias=False)
    return [gate, up, b.op("mul", b.op("silu", gate), up)]


@program
def gated_sum(b):
    x = b.op("add", b.op("mul", b.linear(), b.linear(bias=False)), b.input(TILE))
    return [x, b.reduce("max", x, ROW), b.reduce("sum", x, COLUMN), b.reduce("max", x, group(8))]


@program
def gate_backward(b):
    gradient, gate = b.linear(bias=False), b.input(TILE)
    first = b.op("mul", gradient, b.input(TILE))
    return [first, b.op("mul", gradient, gate), b.reduce("sum", first, COLUMN)]


@program
def swiglu_backward(b):
    gradient, gate, up = b.linear(bias=False), b.input(TILE), b.input(TILE)
    opening = v.pointwise("sigmoid", gate)
    slope = b.op("mul", opening, b.op("add", b.op("mul", gate, b.op("sub", 1.0, opening)), 1.0))
    return [b.op("mul", gradient, b.op("silu", gate)), b.op("mul", b.op("mul", gradient, up), slope)]


@program
def dropout_add(b):
    return [b.op("add", b.op("where", b.input(TILE, torch.bool), b.op("mul", b.linear(), 2.0), 0.0), b.input(TILE))]


@program
def gelu_backward(b):
    result = b.op("mul", b.linear(bias=False), b.op("gelu_slope", b.input(TILE)))
    return [result, b.reduce("sum", result, COLUMN)]


@program
def logsumexp(b):
    return [b.op("gelu", b.lse(b.linear(), ROW))]


@program
def softmax(b):
    return [b.softmax(b.op("gelu", b.linear()), ROW)]


@program
def column_softmax(b):
    return [b.softmax(b.linear(), COLUMN)]


@program
def extremes(b):
    x = b.linear()
    return [b.reduce(name, x, to) for name, to in (("argmax", ROW), ("max", ROW), ("argmin", COLUMN), ("min", ROW))]


@program
def argmax(b):
    return [b.reduce("argmax", b.linear(), ROW)]


@program
def cross_entropy(b):
    x = b.linear()
    losses = b.op("sub", b.lse(x, ROW), v.reduce("pick", x, ROW, b.input(ROW, torch.int64)))
    return [b.reduce("mean", losses, SCALAR)]


@program
def contrastive(b):
    x = b.op("mul", b.linear(bias=False), 0.5)
    losses = (b.op("sub", b.lse(x, to), v.reduce("pick", x, to, b.input(to, torch.int64))) for to in (ROW, COLUMN))
    return [b.op("add", *(b.reduce("mean", each, SCALAR) for each in losses))]


@program
def add_norm(b):
    normalized = b.normalize(b.op("add", b.linear(), b.input(TILE)), ROW, v.size(1))
    return [b.op("add", b.op("mul", normalized, b.input(COLUMN)), b.input(COLUMN))]


@program
def gated_norm(b):
    skip = b.input(TILE)
    x = b.op("add", b.linear(), skip)
    gated = b.op("mul", b.normalize(x, ROW, v.size(1)), b.op("add", skip, b.input(ROW)))
    return [x, gated, b.reduce("max", x, ROW), v.reduce("mean", x, ROW)]


@program
def modulated_norm(b):
    x = b.op("add", b.op("mul", b.linear(), b.input(COLUMN)), b.input(TILE))
    return [x, b.op("add", b.op("mul", b.normalize(x, ROW, v.size(1)), b.input(COLUMN)), b.input(COLUMN))]


@program
def sum_of_maxima(b):
    return [b.reduce("sum", b.reduce("max", b.linear(bias=False), ROW), SCALAR)]


@program
def squared_error(b):
    error = b.op("sub", b.linear(), b.input(TILE))
    return [b.reduce("mean", v.reduce("mean", b.op("mul", error, error), ROW), SCALAR)]


@program
def autocast_residual(b):
    product = b.linear()
    return [product, v.pointwise("add", product, b.input(TILE, torch.float32))]


@program
def autocast_norm(b):
    return [v.cast(b.normalize(b.linear(), ROW, v.size(1)), torch.float32)]


@program
def norm_backward(b):
    gradient, scale = b.linear(bias=False), b.input(ROW, torch.float32)
    x = v.pointwise("mul", v.pointwise("sub", b.input(TILE), b.input(ROW, torch.float32)), scale)
    scaled, moment = v.pointwise("mul", gradient, b.input(COLUMN)), v.pointwise("mul", gradient, x)
    along = v.pointwise("mul", x, v.reduce("mean", v.pointwise("mul", scaled, x), ROW))
    result = b.op("mul", v.pointwise("sub", v.pointwise("sub", scaled, v.reduce("mean", scaled, ROW)), along), scale)
    return [result, b.reduce("sum", moment, COLUMN), b.reduce("sum", gradient, COLUMN)]


@program
def batch_norm(b):
    x = b.linear()
    return [x, b.op("mul", b.normalize(x, COLUMN, v.size(0)), b.input(COLUMN)), v.reduce("mean", x, COLUMN)]


@program
def batch_norm_softmax(b):
    x = b.linear()
    return [b.softmax(b.normalize(x, COLUMN, v.size(0)), ROW), v.reduce("mean", x, COLUMN)]


@program
def center(b):
    x = b.linear()
    rows, columns = b.reduce("max", x, ROW), b.reduce("max", x, COLUMN)
    return [b.op("sub", each, v.reduce("mean", each, SCALAR)) for each in (rows, columns)]


@program
def stacked(b):
    x = b.linear()
    probabilities = b.softmax(x, ROW)
    count = v.reduce("sum", v.cast(b.op("gt", x, 0.0), torch.int64), ROW)
    return [b.reduce("max", probabilities, ROW), b.reduce("sum", probabilities, COLUMN), count]


@program
def mask_and_share(b):
    """The mask would be smaller as a bool, but it is an output already."""
    mask = v.cast(b.op("gt", b.linear(), 0.0), torch.float32)
    return [mask, b.op("div", mask, b.op("add", v.reduce("sum", mask, ROW), 1.0))]


@program
def pools(b):
    x = b.linear()
    pairs = b.op("add", b.reduce("max", x, group(2)), b.input(group(2)))
    return [pairs, b.reduce("argmax", x, group(8)), b.reduce("mean", pairs, group(16)), b.reduce("sum", pairs, ROW)]


@program
def group_norm(b):
    x = b.op("mul", b.normalize(b.linear(), group(32), v.constant(32)), b.input(Extent(False, 32)))
    return [x, b.reduce("max", b.reduce("sum", x, group(4)), Extent(False, 4))]


@program
def wide_groups(b):
    x = b.linear()
    return [b.normalize(x, group(96), v.constant(96)), b.reduce("max", x, group(3))]


@program
def algebra(b):
    product = b.dot()
    rows = b.op("add", v.dot_sum(product, v.constant(0.5), ROW), v.reduce("sum", b.input(COLUMN), SCALAR))
    return [rows, v.dot_sum(product, b.input(ROW), COLUMN), v.dot_sum(product, b.input(COLUMN), ROW)]


@program
def algebra_residual(b):
    product, bias = b.dot(), v.reduce("sum", b.input(COLUMN), SCALAR)
    rows = b.op("add", v.dot_sum(product, v.constant(0.5), ROW), bias)
    return [b.op("add", b.op("mul", rows, v.dot_sum(product, b.input(COLUMN), ROW)), b.input(TILE)), rows]


@program
def algebra_weighted_by_a_sum(b):
    product = b.dot()
    rows = v.dot_sum(product, v.constant(0.125), ROW)
    return [b.op("add", rows, b.input(TILE)), v.dot_sum(product, rows, COLUMN)]


@program
def four_terms(b):
    x = b.sum_of_products(*(b.input(LEFT) for _ in range(3)))
    return [b.op("add", x, b.input(TILE)), b.reduce("max", x, ROW)]


@program
def gated_adapter(b):
    low = b.input(LEFT)
    return [b.op("mul", b.op("silu", b.sum_of_products(low)), b.sum_of_products(low))]


@program
def heads(b):
    x = b.op("mul", b.linear(), b.input(COLUMN, period=128))
    best = b.reduce("max", x, group(128))
    first = b.reduce("argmax", v.rounded(x, b.dtype), group(128))  # unrounded, it could break ties that eager has
    return [b.softmax(x, group(128)), first, b.reduce("sum", best, ROW)]


def groups_across_strips(b):
    """Its groups of 24 columns are known in the epilogue, but some lie in two strips."""
    x = b.op("add", b.reduce("max", b.linear(), group(192)), b.input(group(24)))
    return [b.reduce("sum", x, ROW)]


@program
def rotary(b):
    return [b.rotated(b.linear(), 32)]


@program
def normed_rotary(b, dtype=None):
    x = b.sum_of_products(b.input(LEFT))
    scale = v.pointwise("rsqrt", b.op("add", v.reduce("mean", v.pointwise("mul", x, x), group(128)), 1e-2))
    return [x, scale, b.rotated(b.op("mul", b.op("mul", x, scale), b.input(COLUMN, period=128)), 64, dtype)]


@program
def autocast_rotary(b):
    return normed_rotary(b, torch.float32)


@program
def rotary_pairs(b):
    """Its tile input is swapped too, and its angles are shared by the columns of a pair."""
    x, cos, sin = b.op("add", b.linear(), b.input(TILE)), *(b.input(group(2), period=20) for _ in range(2))
    own, other = b.op("mul", x, cos), b.op("mul", halves.swap(x, 1), sin)
    return [halves.join(b.op("sub", own, other), b.op("add", own, other), 1)]


@program
def rotary_softmax(b):
    """Sweeps swap and join too."""
    x = b.rotated(b.op("add", b.linear(), b.input(TILE)), 8)
    shares = b.softmax(x, ROW)
    return [halves.join(shares, x, 8), b.reduce("max", halves.join(shares, b.input(COLUMN), 8), COLUMN)]


@program
def entropy(b):
    x = b.linear()
    total = v.reduce("sumexp", x, ROW)
    return [b.op("sub", v.pointwise("log", total), v.pointwise("div", v.reduce("sumxexp", x, ROW), total))]


def quantised(b):
    """Tiles of each 8-bit dtype, one of which is reduced, and is read again once that is known."""
    x = b.linear()
    small = v.rounded(b.op("mul", x, 4.0), torch.float8_e4m3fn)
    scaled = b.op("mul", small, b.reduce("max", b.op("abs", small), ROW))
    return [v.rounded(x, torch.int8), Output(small, padded=True), v.rounded(scaled, torch.float8_e5m2)]


# What N must be a multiple of.
COLUMN_MULTIPLE = {"gated_sum": 8, "pools": 16, "group_norm": 32, "wide_groups": 96, "heads": 128}
HALVED = {"rotary": 64, "normed_rotary": 128, "autocast_rotary": 128, "rotary_pairs": 20, "rotary_softmax": 16}
COLUMN_MULTIPLE |= HALVED


def applying(*names):
    """A Program with one output for each of these rows of the table, on the product and on further inputs."""

    def ops(b):
        floats = [b.op("add", b.linear(bias=False), b.input(TILE)), b.input(TILE), b.input(TILE)]
        bools = [b.op("lt", x, 0.0) for x in floats]
        results = []
        for op in map(POINTWISE.get, names):
            operands = [bools[2], *floats] if op.name == "where" else floats if FLOAT in op.kinds else bools
            results.append(b.op(op.name, *operands[: op.arity]))
        return results

    ops.__name__ = "_".join(names)
    return ops
