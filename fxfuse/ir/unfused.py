"""Parts a Program into the products that cuBLAS can compute, and a Program with no matmul for the rest."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, TILE
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.program import SECOND, Output, Program
from fxfuse.ir.value import Value


@dataclass(frozen=True)
class Product:
    """The bias plus each left @ right, rounded after each. Inputs are named by their positions in the call."""

    output: Output
    terms: tuple[tuple[int, int], ...]
    bias: int | None


@dataclass(frozen=True)
class Unfused:
    products: tuple[Product, ...]
    rest: Program | None  # it reads the call's inputs, and then the products; None if they are all that is returned
    returned: tuple[int, ...]  # the call's tensors, as positions among the products and then the rest's tensors


@functools.lru_cache(maxsize=1024)
def unfuse(program: Program, inputs: int) -> Unfused | None:
    """None if `torch.mm` has no such product, or if a tile is reduced down its columns, which sweeps do slowly."""
    found = [_as_cublas(program, dot) for dot in program.products]
    products = [product for product in found if product]
    down = any(v.op in REDUCTIONS and not v.extent.rows and v.args[0].extent.span > 0 for v in program.values)
    if not products or len(products) < len(found) or down or program.batched or program.routed:
        return None
    stored = {
        each.output.value: ir.tensor(inputs + i, TILE, each.output.value.dtype) for i, each in enumerate(products)
    }
    others = [output for output in program.outputs if output.value not in stored]
    values = ir.transform([output.value for output in others], lambda value: stored.get(value, value))
    rest = tuple(replace(output, value=value) for value, output in zip(values, others, strict=True))
    order = [*stored, *(output.value for output in others if output.half != SECOND)]
    returned = tuple(order.index(output.value) for output in program.outputs if output.half != SECOND)
    return Unfused(tuple(products), Program(rest) if rest else None, returned)


def _as_cublas(program: Program, dot: Value) -> Product | None:
    def only_user(value: Value) -> Value | None:
        single = program.consumed[value] == 1 and value not in program.results
        return next(user for user in program.values if value in user.args) if single else None

    left, top, bias = dot.args[0], dot, None
    if (user := only_user(top)) and user.op == "add" and user.args[0] is top:
        term = user.args[1]
        term = term.args[0] if term.op == "cast" and term.dtype == left.dtype else term  # as autocast passes a bias
        if term.op == "input" and term.axes == str(COLUMN) and user.args[1].dtype == left.dtype:
            top, bias = (top, None) if _is_added_later(program, user, left) else (user, term.position)
    if dot.args[1].dtype in ir.QUANTISED:
        return None
    if top.dtype != left.dtype:
        if (user := only_user(top)) is None or (user.op, user.dtype) != ("round", left.dtype):
            return None
        top = user
    output = next((output for output in program.outputs if output.value is top), Output(top))
    return None if output.half else Product(output, tuple((a.position, b.position) for a, b in dot.terms), bias)


def _is_added_later(program: Program, biased: Value, left: Value) -> bool:
    """Whether Inductor would call `mm`, and add the bias itself. So must we: for a float32 `addmm` cuBLAS picks other
    kernels, which may take half as long, or twice."""
    reduced = any(value.op in REDUCTIONS and biased in value.args for value in program.values)
    return left.dtype == torch.float32 and not reduced and biased not in program.results
