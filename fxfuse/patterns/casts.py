"""Has a region read its operands from before the casts that widen them, so that no wide copy is made.

linear(x, w.to(x.dtype) * scale)    a 16-bit product with 8-bit weights; the scale moves after it
linear(x.float(), w.float())        a float32 product of 16-bit values, which needs no split
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.program import Program
from fxfuse.ir.value import KINDS, QUANTISED, Value
from fxfuse.patterns import nodes
from fxfuse.patterns.alignment import before_padding
from fxfuse.patterns.matmul import Matmul
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.order import Order
from fxfuse.patterns.region import Region
from fxfuse.patterns.sizes import Symbols, shape_of
from fxfuse.patterns.spaced import SPACED

_HALVES = (torch.bfloat16, torch.float16)


class _Source(NamedTuple):
    """A tensor is `narrow`, cast and multiplied by `scale`. Both have its shape."""

    narrow: Operand
    scale: Operand | None = None
    through: tuple[fx.Node, ...] = ()  # the casts and the multiplication


def is_widened(matmul: Matmul) -> bool:
    return not matmul.ends and _before_padding_and_cast(matmul.right) is not None


def widenings(matmul: Matmul, precision: str) -> list[fx.Node]:
    """The nodes that a region of this matmul would read past.

    No earlier region may take one in. It would store only the wide tensor, and Inductor would repeat its product to
    get the narrow one.
    """
    promoted = matmul.right.dtype == torch.float32
    operands = (matmul.left, matmul.right) if promoted else (matmul.right,)
    found = [source for x in operands if (source := _before_padding_and_cast(x, scaled=not promoted))]
    alike = len(found) == len(operands) and len({source.narrow.dtype for source in found}) == 1
    if matmul.ends or not alike or (promoted and precision != "split"):
        return []
    return [node for source in found for node in source.through]


def narrowed(region: Region, order: Order) -> Region | None:
    """The same region on the narrow tensors, or None if its operands are not all such casts.

    One that algebra has left with no matmul is better still, and is returned as it is.
    """
    program, inputs = region.program, list(region.inputs)
    if not program.products:
        return region
    wide = program.terms[0][0].dtype
    promoted = wide == torch.float32
    if any(len(x.terms) > 1 for x in program.products) or (promoted and program.precision != "split"):
        return None
    changed: dict[Value, Value] = {}
    scales: dict[Value, Value] = {}
    for value in dict.fromkeys(x for term in program.terms for x in term if promoted or x.extent != LEFT):
        source = _source_of(inputs[value.position], _narrower_than(wide), region.symbols)
        if source is None or (source.scale and promoted):
            return None
        if not all(order.undisturbed(each.node, region.matmuls[0]) for each in source[:2] if each):
            return None
        inputs[value.position] = source.narrow
        changed[value] = ir.tensor(value.position, value.extent, source.narrow.dtype, value.batched)
        if source.scale:
            scales[changed[value]] = ir.tensor(len(inputs), COLUMN, source.scale.dtype, value.batched)
            inputs.append(source.scale)
    if len({value.dtype for value in changed.values()}) > 1:
        return None

    def change(value: Value) -> Value:
        scale = scales.get(value.args[1]) if value.op == "dot" else None
        return apply("mul", value, scale) if scale else changed.get(value, value)

    results = zip(program.outputs, ir.transform(program.results, change), strict=True)
    outputs = tuple(replace(output, value=value) for output, value in results)
    casts = {x.position: nodes.under_views(region.inputs[x.position].node) for x in changed}
    spared = tuple(position for position, cast in casts.items() if set(nodes.readers(cast)) <= set(region.members))
    return replace(
        region,
        program=Program(outputs, "promoted" if promoted else program.precision),
        inputs=tuple(inputs),
        example_inputs=tuple(operand.example(region.symbols)[0] for operand in inputs),
        baseline=replace(region.baseline, widened=spared),
        saves_traffic=True,
    )


def _narrower_than(dtype: torch.dtype) -> Container[torch.dtype]:
    return QUANTISED if dtype in _HALVES else _HALVES


def _source_of(operand: Operand, dtypes: Container[torch.dtype], symbols: Symbols) -> _Source | None:
    """With the scale as one row. None if either would have to be copied, or if the scale varies along K."""
    source = _before_cast(operand.node, dtypes)
    if source is None or operand.is_scaled or any(step[0] is SPACED for step in operand.steps):
        return None
    narrow, scale = (each and Operand(each.node, operand.shape, each.steps + operand.steps) for each in source[:2])
    assert narrow is not None
    if any(each.example(symbols)[1] for each in (narrow, scale) if each):
        return None
    if scale and scale.example(symbols)[0].stride(-2):
        return None
    return _Source(narrow, scale and scale.slice(len(scale.shape) - 2, 0, 1))


def _before_padding_and_cast(operand: Operand, scaled: bool = True) -> _Source | None:
    """Inductor pads the wide tensor of an odd matmul, and a region reads from before that too."""
    return _before_cast(before_padding(operand.node) or operand.node, _narrower_than(operand.dtype), scaled)


def _before_cast(node: fx.Node, dtypes: Container[torch.dtype], scaled: bool = True) -> _Source | None:
    """`scaled` says whether a scale may lie on the way."""
    name = nodes.name(node)
    if nodes.dtype_of(node) in dtypes:
        return _Source(Operand.of(node))
    if KINDS.get(nodes.dtype_of(node)) != FLOAT:
        return None
    if name == nodes.CAST and (inner := _before_cast(nodes.source(node), dtypes, scaled)):
        return inner._replace(through=(*inner.through, node))
    if nodes.is_view(node) and (inner := _before_cast(nodes.source(node), dtypes, scaled)):
        return _Source(_viewed(inner.narrow, node), inner.scale and _viewed(inner.scale, node), inner.through)
    tensors = [arg for arg in node.all_input_nodes if nodes.is_tensor(arg)] if scaled and name == "aten.mul" else []
    for weight, scale in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
        fits = scale.meta["val"].device == node.meta["val"].device and KINDS.get(nodes.dtype_of(scale)) == FLOAT
        if fits and shape_of(weight) == shape_of(node) and (inner := _before_cast(weight, dtypes, scaled=False)):
            return _Source(inner.narrow, Operand.of(scale).expand(shape_of(node)), (*inner.through, node))
    return None


def _viewed(operand: Operand, view: fx.Node) -> Operand:
    if nodes.name(view) == "aten.permute":
        return operand.permute([axis % len(operand.shape) for axis in nodes.arguments(view)["dims"]])
    return operand.expand(shape_of(view)) if nodes.name(view) == "aten.expand" else operand.reshape(shape_of(view))
