"""Extents: how a value's shape relates to the [M,N] product."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fxfuse.reasons import Why

WHOLE = 0  # the span of a value that has one element for all N columns
DEPTH = -1  # the span of a matmul operand, which has the K axis


class ProgramError(ValueError):
    """An operation that no Program can express. If a report can show it, `reason` comes from a row of `Why`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Extent:
    """`rows` is whether the value varies along M; `span` is how many columns share an element."""

    rows: bool
    span: int

    def covers(self, other: Extent) -> bool:
        """Whether `other` broadcasts to this extent."""
        if other.rows and not self.rows:
            return False
        return other.span == WHOLE or (self.span > 0 and other.span > 0 and other.span % self.span == 0)

    def shape(self, m: int, n: int) -> tuple[int, int]:
        return (m if self.rows else 1, n // self.span if self.span else 1)

    def __str__(self) -> str:
        if self.span == DEPTH:
            return "[M,K]" if self.rows else "[K,N]"
        columns = {WHOLE: "1", 1: "N"}.get(self.span, f"N/{self.span}")
        return f"[{'M' if self.rows else '1'},{columns}]"


TILE = Extent(True, 1)
ROW = Extent(True, WHOLE)
COLUMN = Extent(False, 1)
SCALAR = Extent(False, WHOLE)
LEFT = Extent(True, DEPTH)
RIGHT = Extent(False, DEPTH)


def group(size: int) -> Extent:
    """One element for each run of `size` adjacent columns. `size` must divide N."""
    return Extent(True, size)


def broadcast(extents: Iterable[Extent]) -> Extent:
    """The extent of a pointwise op on values of these extents."""
    extents = list(extents)
    spans = [extent.span for extent in extents if extent.span != WHOLE]
    joined = Extent(any(extent.rows for extent in extents), min(spans, default=WHOLE))
    if not all(joined.covers(extent) for extent in extents):
        raise ProgramError(Why.NO_COMMON_EXTENT(extents=" and ".join(map(str, extents))))
    return joined
