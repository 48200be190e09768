"""Tensor sizes as ints or sympy expressions.

Comparing SymInts adds shape guards, and so recompiles. Comparing their expressions never does: sizes that are not
provably equal count as different.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

from fxfuse.host import symbolic
from fxfuse.ir.extent import ProgramError
from fxfuse.reasons import Why

Size: TypeAlias = Any  # an int, or an expanded sympy expression
Shape: TypeAlias = tuple[Size, ...]

# Not round, so that some leave the last wave of tiles nearly empty, as real sizes will.
_PROBES = sorted({round(1.5**power) for power in range(2, 52)})
_LARGEST_PROBE = 60_000


def size_of(number: object) -> Size:
    """The size that an int, a SymInt or a node that holds one stands for."""
    if isinstance(number, fx.Node):
        number = number.meta["val"]
    return normal(symbolic.expression(number) if isinstance(number, torch.SymInt) else number)


def shape_of(node: fx.Node) -> Shape:
    return tuple(map(size_of, node.meta["val"].shape))


def strides_of(node: fx.Node) -> Shape:
    return tuple(map(size_of, node.meta["val"].stride()))


def is_contiguous(node: fx.Node) -> bool:
    shape, strides = shape_of(node), strides_of(node)
    return all(size == 1 or strides[axis] == product(shape[axis + 1 :]) for axis, size in enumerate(shape))


def normal(size: Size) -> Size:
    """The one spelling of a size, so that `==` compares sizes."""
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else sympy.expand(size)


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


@functools.lru_cache(maxsize=4096)
def quotient(a: Size, b: Size) -> Size | None:
    """a / b, if b divides a whatever the symbols stand for."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if b == 0:
        return None
    result = sympy.cancel(sympy.sympify(a) / b)
    return normal(result) if sympy.denom(sympy.together(result)) == 1 else None


class Symbols:
    """What one graph knows about its sizes: an example value for each, and where to read it at run time.

    No size is read from the inputs in `late`: a joint graph's gradients do not exist yet when its forward runs.
    """

    def __init__(self, graph: fx.Graph, late: Container[fx.Node] = ()) -> None:
        self.sources: dict[Size, tuple[fx.Node, int | None]] = {}  # an integer input, or an axis of a tensor input
        self._examples: dict[Size, int] = {}
        self._bounds: dict[Size, tuple[Size, Size]] = {}
        inputs = [node for node in graph.find_nodes(op="placeholder") if node not in late]
        for node in inputs:
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt):
                self._record(value, node, None)
        for node in inputs:
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                for axis, size in enumerate(value.shape):
                    self._record(size, node, axis)

    def _record(self, number: int | torch.SymInt, node: fx.Node, axis: int | None) -> None:
        if not isinstance(size := size_of(number), int):
            self.sources.setdefault(size, (node, axis))
            self._examples.update(symbolic.examples(number))
            self._bounds.update(symbolic.bounds(number))

    def example(self, size: Size) -> int:
        """The size in the call that is being compiled."""
        value = size if isinstance(size, int) else size.xreplace(self._examples)
        if not isinstance(value, int) and not value.is_Integer:
            raise ProgramError(Why.DATA_DEPENDENT_SIZE())
        return int(value)

    def other_calls(self, sizes: Iterable[Size]) -> Iterator[Symbols]:
        """Examples of the other calls that this graph will serve: each symbol of `sizes` in turn, small to large."""
        varying = [size for size in sizes if not isinstance(size, int)]
        largest = max([_LARGEST_PROBE, *map(self.example, varying)])
        for symbol in sorted({symbol for size in varying for symbol in size.free_symbols}, key=str):
            least, most = self._bounds[symbol]
            for value in _PROBES:
                other = copy.copy(self)
                other._examples = self._examples | {symbol: sympy.Integer(value)}
                if least <= value <= most and all(0 < other.example(size) <= largest for size in varying):
                    yield other

    def bytes(self, node: fx.Node) -> int:
        """How much memory a tensor's distinct elements take."""
        sizes = (size for size, stride in zip(shape_of(node), strides_of(node), strict=True) if stride != 0)
        return math.prod(map(self.example, sizes)) * int(node.meta["val"].dtype.itemsize)
