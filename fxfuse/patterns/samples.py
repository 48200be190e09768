"""Cuts a plain product into samples, so that a region can tell the sequences of a batch apart.

Cut along M, each sample has its own rows of the left operand and shares the right one. Along N it is the other way
round. The operands are only viewed anew, never copied.
"""

from __future__ import annotations

from fxfuse.ir import value as ir
from fxfuse.ir.extent import Extent
from fxfuse.ir.value import Value
from fxfuse.patterns.frame import ROWS, Cut
from fxfuse.patterns.operand import Operand, varies
from fxfuse.patterns.scope import Placed, Scope


def begin(scope: Scope, cut: Cut | None) -> bool:
    """Makes the scope a batched one, if its product has the size that the cut is for."""
    if cut is None or scope.batched or scope.total(cut.along) != cut.total:
        return False
    scope.sizes[0 if cut.along == ROWS else 1] = cut.length
    scope.sizes.insert(2, cut.count)
    scope.batched = True
    return True


def cut_operand(operand: Operand, extent: Extent, cut: Cut) -> Operand:
    if not varies(extent, cut.along):
        return operand
    rows, columns = operand.shape
    if cut.along == ROWS:
        return operand.reshape((cut.count, cut.length, columns))
    return operand.reshape((rows, cut.count, cut.length)).permute((1, 0, 2))


def cut_placed(scope: Scope, placed: Placed, cut: Cut) -> Placed:
    """A pointwise function of the product that was lifted before the cut began."""
    operands = scope.operands()

    def change(old: Value) -> Value:
        return scope.input(cut_operand(operands[old], old.extent, cut), old.extent) if old.op == "input" else old

    return Placed(ir.transform([placed.value], change)[0], placed.frame.cut(cut))
