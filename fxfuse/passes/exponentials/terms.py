"""Takes the logits' gradient apart. Away from the label it must be

    scale[m] * exp(z[m, n] - top[m]) * slope[m, n]  +  sum of  share[m] * weights[n]

where z is what the softmax takes, and `top` its maximum. The forward can compute `slope`, as that of a soft cap. Each
further term, as label smoothing adds, is a product of a row's value and a class's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from fxfuse.ir import idioms
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, ROW, TILE, ProgramError
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.value import Value

ONE, ZERO = ir.constant(1.0), ir.constant(0.0)


class _Term(NamedTuple):
    row: Value
    factor: Value = ONE  # varies along the classes, and is known in the forward
    exponential: bool = False  # whether exp(z - top) is a factor too


class Parts(NamedTuple):
    """All but `slope` and the weights are rows' values. They read `top` and picks, which the forward must compute."""

    scale: Value
    slope: Value
    shares: dict[Value, Value]  # for each input of weights, or for ONE
    at_label: Value  # the gradient there, less those shares


@dataclass(frozen=True)
class Gradient:
    top: Value
    product: Value
    label: Value
    hits: Container[Value]  # the tests of whether a class is the label
    late: Container[Value]  # the inputs that the forward's call cannot read
    at_labels: Callable[[Value], Value]  # from an input for each class, one with each token's
    total: Callable[[Value], Value]  # from an input for each class, or ONE, the sum over the classes

    def parts(self, gradient: Value) -> Parts:
        """Raises ProgramError if the gradient has another form."""
        (gradient,) = ir.transform([gradient], self._without_sum)
        terms = self._terms(gradient)
        slopes = {term.factor for term in terms if term.exponential}
        if len(slopes) != 1:
            raise ProgramError("its gradient is not one softmax")
        shares = _shares([term for term in terms if not term.exponential])
        scale = _sum([term.row for term in terms if term.exponential])
        return Parts(scale, slopes.pop(), shares, self._left_at_label(gradient, shares))

    def _without_sum(self, value: Value) -> Value:
        """Log-softmax's backward sums the incoming gradient over the classes."""
        if value.op not in REDUCTIONS:
            return value
        terms = self._terms(value.args[0])
        if value.op != "sum" or value.extent != ROW or any(term.exponential for term in terms):
            raise ProgramError("its backward needs whole rows")
        shares = _shares(terms)
        totals = (apply("mul", share, self.total(weights)) for weights, share in shares.items())
        return ir.expand(_sum([self._left_at_label(value.args[0], shares), *totals]), ROW)

    def _left_at_label(self, value: Value, shares: dict[Value, Value]) -> Value:
        @functools.cache
        def there(x: Value) -> Value:
            if ROW.covers(x.extent):
                return x
            if x in self.hits:
                return ir.constant(True)
            if x in (self.top.args[0], self.product):
                return idioms.reduce("pick", x, ROW, self.label)
            if x.op == "input" and x.extent == COLUMN:
                return self.at_labels(x)
            if x.op in POINTWISE:
                return ir.pointwise(x.op, *map(there, x.args), dtype=x.dtype)
            if x.op not in ("cast", "expand"):
                raise ProgramError("its gradient reads another tensor of its size")
            return ir.cast(there(x.args[0]), x.dtype)

        return _sum([there(value), *(apply("neg", _times(share, there(x))) for x, share in shares.items())])

    def _terms(self, value: Value) -> list[_Term]:
        """Those whose sum is the value, away from the label."""
        value = idioms.uncast(value)
        op, args = value.op, value.args
        if ROW.covers(value.extent):
            return [] if value.op == "constant" and value.literal == 0 else [_Term(value)]
        if op == "expand":
            return self._terms(args[0])
        if self._is_early(value):
            return [_Term(ONE, value)]
        if op == "where" and args[0] in self.hits:
            return self._terms(args[2])
        if op == "where":
            chosen = (
                self._changed(x, lambda y: apply("where", args[0], y, 0.0), args[0]) for x in self._terms(args[1])
            )
            others = (
                self._changed(x, lambda y: apply("where", args[0], 0.0, y), args[0]) for x in self._terms(args[2])
            )
            return [*chosen, *others]
        if op == "div":
            return [self._changed(x, lambda y: apply("div", y, args[1]), args[1]) for x in self._terms(args[0])]
        if op == "add":
            return self._terms(args[0]) + self._terms(args[1])
        if op in ("neg", "sub"):
            negated = [term._replace(row=apply("neg", term.row)) for term in self._terms(args[-1])]
            return [*self._terms(args[0]), *negated] if op == "sub" else negated
        if op == "mul":
            return [_product(a, b) for a in self._terms(args[0]) for b in self._terms(args[1])]
        if op == "exp":
            return [_Term(apply("exp", self._at_top(args[0])), exponential=True)]
        raise ProgramError(f"its gradient is not linear in a softmax: it has {op}")

    def _changed(self, term: _Term, change: Callable[[Value], Value], by: Value) -> _Term:
        """`change` scales its argument, by something that follows from `by`."""
        if ROW.covers(by.extent):
            return term._replace(row=change(term.row))
        if not self._is_early(by):
            raise ProgramError("its gradient varies along the classes in a way that the forward cannot know")
        return term._replace(factor=change(term.factor))

    def _at_top(self, exponent: Value) -> Value:
        """z less some rows' values, with the maximum in place of z."""
        exponent = idioms.uncast(exponent)
        if exponent is idioms.uncast(self.top.args[0]):
            return self.top
        if exponent.op != "sub" or not ROW.covers(exponent.args[1].extent):
            raise ProgramError("its gradient has the softmax of other logits")
        return apply("sub", self._at_top(exponent.args[0]), exponent.args[1])

    def _is_early(self, value: Value) -> bool:
        needed = ir.ancestry([value])
        return not any(x in self.late or x in self.hits or x.op in REDUCTIONS for x in needed)


def _shares(terms: list[_Term]) -> dict[Value, Value]:
    factors = dict.fromkeys(term.factor for term in terms)
    if any(x is not ONE and (x.op != "input" or x.extent == TILE) for x in factors):
        raise ProgramError("its gradient has a term that is neither a softmax nor a weight for each class")
    return {x: _sum([term.row for term in terms if term.factor is x]) for x in factors}


def _product(a: _Term, b: _Term) -> _Term:
    if a.exponential and b.exponential:
        raise ProgramError("its gradient has a product of two softmaxes")
    return _Term(_times(a.row, b.row), _times(a.factor, b.factor), a.exponential or b.exponential)


def _times(a: Value, b: Value) -> Value:
    return a if b is ONE else b if a is ONE else apply("mul", a, b)


def _sum(values: list[Value]) -> Value:
    return functools.reduce(functools.partial(apply, "add"), values)
