"""Frames: how the axes of a tensor in the graph lie on the samples, rows and columns of the product.

Each axis of the tensor is a list of factors, outermost first, like the digits of a number. One step along a factor
moves `step` samples, rows or columns. A [B*S, G*g] product viewed as [B, S, G, g] has the frame

    [M: size B, step S]  [M: size S, step 1]  [N: size G, step g]  [N: size g, step 1]

Views only regroup and reorder factors, so any chain of them can be followed. Only a batched region has factors
along the samples. There, M and N are those of one sample.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfuse.ir.extent import WHOLE, Extent, ProgramError
from fxfuse.patterns.sizes import Shape, Size, product, quotient
from fxfuse.reasons import Why

SAMPLES, ROWS, COLUMNS = "B", "M", "N"
REPEAT = ""  # along such a factor, which `expand` makes, the value does not change


class Factor(NamedTuple):
    along: str
    size: Size
    step: Size

    @property
    def reach(self) -> Size:
        """The step of the next factor outward."""
        return product((self.size, self.step))

    def factored(self, outer: Size, inner: Size) -> tuple[Factor, Factor]:
        return Factor(self.along, outer, product((self.step, inner))), Factor(self.along, inner, self.step)


Axis = tuple[Factor, ...]


class Uncuttable(Exception):
    """A cut does not fit the views of the product. This ends the whole attempt, where a ProgramError stops one node."""


class Cut(NamedTuple):
    """Takes each run of `length` adjacent rows, or columns, of a plain product for one of `count` samples."""

    along: str
    count: Size
    length: Size

    @property
    def total(self) -> Size:
        return product((self.count, self.length))

    def apply(self, factor: Factor) -> Axis:
        if factor.along != self.along or quotient(self.length, factor.reach) is not None:
            return (factor,)
        if (step := quotient(factor.step, self.length)) is not None:
            return (Factor(SAMPLES, factor.size, step),)
        inner = quotient(self.length, factor.step)
        if inner is None or (outer := quotient(factor.size, inner)) is None:
            raise Uncuttable("it regroups elements across the samples of the product")
        return Factor(SAMPLES, outer, 1), factor._replace(size=inner)


def merged(factors: Iterable[Factor]) -> Axis:
    """The shortest spelling of an axis: neighbours that continue each other are one factor, and size 1 is none."""
    result: list[Factor] = []
    for factor in factors:
        if factor.size == 1:
            continue
        if result and result[-1].along == factor.along and result[-1].step == factor.reach:
            factor = factor._replace(size=product((result.pop().size, factor.size)))
        result.append(factor)
    return tuple(result)


@dataclass(frozen=True)
class Frame:
    axes: tuple[Axis, ...]

    @staticmethod
    def of_product(m: Size, n: Size, b: Size = 1) -> Frame:
        return Frame((merged([Factor(SAMPLES, b, 1), Factor(ROWS, m, 1)]), merged([Factor(COLUMNS, n, 1)])))

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def stored(self) -> list[Factor]:
        """The factors as they lie in a region's output, outermost first."""
        return self.along(SAMPLES) + self.along(ROWS) + self.along(COLUMNS)

    @property
    def shape(self) -> Shape:
        return tuple(product(factor.size for factor in axis) for axis in self.axes)

    def reshape(self, shape: Shape) -> Frame:
        rest, axes = list(merged(self.factors)), []
        for size in shape:
            axis = []
            while size != 1:
                if rest and (remainder := quotient(size, rest[0].size)) is not None:
                    axis.append(rest.pop(0))
                    size = remainder
                elif rest and (inner := quotient(rest[0].size, size)) is not None:
                    outer, rest[0] = rest[0].factored(size, inner)
                    axis.append(outer)
                    size = 1
                else:
                    raise ProgramError(Why.REGROUPS())
            axes.append(tuple(axis))
        return Frame(tuple(axes))

    def cut(self, cut: Cut) -> Frame:
        return Frame(tuple(merged(part for factor in axis for part in cut.apply(factor)) for axis in self.axes))

    def permute(self, order: Iterable[int]) -> Frame:
        return Frame(tuple(self.axes[axis] for axis in order))

    def expand(self, shape: Shape) -> Frame:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return Frame(tuple(axis or merged([Factor(REPEAT, size, 0)]) for axis, size in zip(axes, shape, strict=True)))

    def narrow(self, shape: Shape) -> Frame:
        """The frame of a tensor of this shape that broadcasts to ours."""
        axes = self.axes[len(self.axes) - len(shape) :]
        return Frame(tuple(() if size == 1 else axis for axis, size in zip(axes, shape, strict=True)))

    def join(self, other: Frame) -> Frame:
        """The frame of a pointwise op on two tensors of one shape."""
        return Frame(tuple(merged(_join(a, b)) for a, b in zip(self.axes, other.axes, strict=True)))

    def spread(self, m: Size, n: Size) -> Frame:
        """Takes the repeats for the columns or the rows that the value was reduced over, if there are as many."""
        extent, repeats = self.extent(), [factor.size for factor in self.factors if factor.along == REPEAT]
        if extent.span != 1 and product(repeats) == (extent.span or n):
            along = COLUMNS
        elif not extent.rows and product(repeats) == m:
            along = ROWS
        else:
            return self
        taken = (Factor(along, size, product(repeats[i + 1 :])) for i, size in enumerate(repeats))
        return Frame(tuple(merged(next(taken) if f.along == REPEAT else f for f in axis) for axis in self.axes))

    def fills(self, extent: Extent, m: Size, n: Size, b: Size = 1) -> bool:
        """Whether the tensor meets each element of the extent once in each sample, repeats aside."""
        samples, rows, columns = (self.along(name) for name in (SAMPLES, ROWS, COLUMNS))
        in_a_sample = _spans(rows, 1 if extent.rows else m, m) and _spans(columns, extent.span or n, n)
        return in_a_sample and _spans(samples, 1, b)

    def along(self, name: str) -> list[Factor]:
        return outermost_first(factor for factor in self.factors if factor.along == name)

    def extent(self) -> Extent:
        """The smallest extent that varies wherever this frame does."""
        columns = self.along(COLUMNS)
        span = WHOLE if not columns else columns[-1].step if isinstance(columns[-1].step, int) else 1
        return Extent(bool(self.along(ROWS)), span)


def outermost_first(factors: Iterable[Factor]) -> list[Factor]:
    """Sorts factors that lie along one axis of the product. Of any two, one's step divides the other's."""
    factors = list(factors)
    return sorted(factors, key=lambda a: -sum(quotient(a.step, b.step) is not None for b in factors))


def _spans(factors: Sequence[Factor], step: Size, total: Size) -> bool:
    whole = merged(factors)
    return (len(whole) == 1 and (whole[0].step, whole[0].reach) == (step, total)) if whole else step == total


def _join(first: Axis, second: Axis) -> Iterator[Factor]:
    a, b = list(first), list(second)
    while a and b:
        x, y = a.pop(0), b.pop(0)
        if x.size != y.size:
            if (inner := quotient(x.size, y.size)) is not None:
                x, rest = x.factored(y.size, inner)
                a.insert(0, rest)
            elif (inner := quotient(y.size, x.size)) is not None:
                y, rest = y.factored(x.size, inner)
                b.insert(0, rest)
        if x.size != y.size or (x != y and REPEAT not in (x.along, y.along)):
            raise ProgramError(Why.DIFFERENT_PLACES())
        yield y if x.along == REPEAT else x
