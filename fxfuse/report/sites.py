"""Names a Program in the words of layers, from what it computes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fxfuse.ir.extent import COLUMN, ROW, TILE
from fxfuse.ir.ops import FLOAT, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.ir.value import Value, ancestry
from fxfuse.kernels.cost.rival import is_bare

BARE = "bare product"


class Rule(NamedTuple):
    """Its words are ops of a Program, or traits from `_traits`. `a|b` stands for either."""

    name: str
    needs: str
    covers: str = ""  # what else the name accounts for


_GELU = "gelu|gelu_tanh"
_GELU_SLOPE = "gelu_slope|gelu_tanh_slope"

# The first rule to need or cover an op has it. An op that no rule has, and that is not plain, goes by its own name.
_RULES = (
    Rule("sum of products", "terms"),
    Rule("rotary embedding", "swap", "sin cos"),
    Rule("log-probability + entropy", "sumxexp pick", "sumexp max log exp sum mean"),
    Rule("entropy", "sumxexp", "sumexp max log exp"),
    Rule("cross-entropy", "sumexp pick", "max log exp sum mean"),
    Rule("softmax", "sumexp exp spread", "max"),
    Rule("log-softmax", "sumexp log spread", "max"),
    Rule("divergence", "sumexp sum exp", "max log mean"),
    Rule("log-sum-exp", "sumexp log", "max"),
    Rule("group norm", "deviation rsqrt groups", "mean"),
    Rule("batch norm", "deviation rsqrt columns", "mean"),
    Rule("layer norm", "deviation rsqrt", "mean"),
    Rule("RMS norm per head", "mean rsqrt groups"),
    Rule("RMS norm", "mean rsqrt"),
    Rule("softmax", "backward sum spread exp"),
    Rule("cross-entropy", "backward exp labels"),
    Rule("norm", "backward sum spread row_input", "residual"),
    Rule("softmax", "backward sum spread"),
    Rule("SwiGLU", "backward silu sigmoid", "gate"),
    Rule("SiLU", "backward sigmoid", "gate"),
    Rule("GeGLU", f"{_GELU_SLOPE} {_GELU}", "gate"),
    Rule("GELU", _GELU_SLOPE, "gate"),
    Rule("bias", "backward sum columns"),
    Rule("sum of gradients", "backward residual"),
    Rule("SwiGLU", "silu gate"),
    Rule("GeGLU", f"{_GELU} gate"),
    Rule("GLU", "sigmoid gate"),
    Rule("SiLU", "silu"),
    Rule("GELU", _GELU),
    Rule("ReLU", "relu"),
    Rule("argmax", "argmax", "max"),
    Rule("argmin", "argmin", "min"),
    Rule("variance", "deviation", "mean"),
    Rule("sum", "dot_sum", "sum mean"),
    Rule("clamp", "maximum|minimum"),
)
# No rule uses these up, and they name nothing.
_CONTEXT = {"backward", "spread", "groups", "columns", "row_input", "labels"}
_CONVERSIONS = ("cast", "round", "expand")
_PLAIN = {
    *("input", "size", "constant", "dot", *_CONVERSIONS),
    *("add", "sub", "mul", "div", "fma", "neg", "abs", "reciprocal"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "and", "or", "not", "where", "join"),
}
_MOST_PARTS = 4


@functools.lru_cache(maxsize=1024)
def name_of(program: Program, backward: bool = False) -> str:
    """Such as "residual + RMS norm". In a backward graph, it names the layers whose gradient the Program computes."""
    if is_bare(program):
        return BARE
    found = [*["backward"] * backward, *dict.fromkeys(_traits(program))]
    places = {trait: place for place, trait in enumerate(found)}
    parts: dict[str, int] = {}
    for rule in _RULES:
        needs = [places.keys() & word.split("|") for word in rule.needs.split()]
        if all(needs):
            parts.setdefault(rule.name, min(places[trait] for trait in set().union(*needs) - _CONTEXT))
            for trait in set().union(*needs, rule.covers.split()) - _CONTEXT:
                places.pop(trait, None)
    parts |= {trait: place for trait, place in places.items() if trait not in _CONTEXT}
    names = sorted(parts, key=parts.__getitem__)
    return " + ".join(names[:_MOST_PARTS] + ["more"] * (len(names) > _MOST_PARTS)) or "arithmetic"


def _traits(program: Program) -> Iterator[str]:
    """The ops that are not plain, in order, and what their wiring shows."""
    reduced: set[Value] = set()  # the reductions, and the smaller values that follow from them
    for value in program.values:
        operands = [_unconverted(arg) for arg in value.args if arg.extent == TILE]
        if value.op not in _PLAIN:
            yield value.op
        if value.op == "dot" and len(value.terms) > 1:
            yield "terms"
        if value.op in REDUCTIONS and operands and value.extent != ROW:
            yield "groups" if value.extent.rows else "columns"
        if value.op == "input" and value.extent == ROW and value.kind == FLOAT:
            yield "row_input"
        if value.op == "eq" and {arg.extent for arg in value.args} == {ROW, COLUMN}:
            yield "labels"
        if value.op == "add" and len(operands) == 2 and any(map(_is_float_input, operands)):
            yield "residual"
        if value.op == "mul" and len(operands) == 2 and (_gates(*operands) or _gates(*operands[::-1])):
            yield "gate"
        if value.extent != TILE and (value.op in REDUCTIONS or reduced.intersection(value.args)):
            reduced.add(value)
        elif reduced.intersection(value.args):
            yield "spread"  # a reduction's result is used on the tile


def _gates(activation: Value, other: Value) -> bool:
    """Whether an activation of one product scales another, which may come from outside the Program."""
    if activation.op in _PLAIN or _tiles_under(activation) & _tiles_under(other):
        return False
    return other.op in ("dot", "add") or _is_float_input(other)


def _tiles_under(value: Value) -> set[Value]:
    return {each for each in ancestry([value]) if each.op in ("dot", "input") and each.extent == TILE}


def _is_float_input(value: Value) -> bool:
    return value.op == "input" and value.kind == FLOAT


def _unconverted(value: Value) -> Value:
    """Also looks through a mask of whole rows, as experts have for those that are left over."""
    while value.op in _CONVERSIONS or (value.op == "where" and value.args[0].extent == ROW):
        value = value.args[0] if value.op != "where" else max(value.args[1:], key=lambda arg: arg.extent == TILE)
    return value
