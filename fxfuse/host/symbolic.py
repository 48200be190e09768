"""Symbolic sizes, and the guards on them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx


def expression(size: torch.SymInt) -> Any:
    return size.node.expr


def examples(size: Any) -> dict[Any, Any]:
    """The value of each of a SymInt's symbols in the call that is being compiled.

    One that depends on data has none, and nor has the ragged length of a jagged tensor.
    """
    import sympy  # slow to import, and a saved program runs without it

    known = size.node.shape_env.backed_var_to_val
    values = {symbol: known.get(symbol) for symbol in expression(size).free_symbols}
    return {symbol: sympy.Integer(value) for symbol, value in values.items() if isinstance(value, int | sympy.Integer)}


def bounds(size: Any) -> dict[Any, tuple[Any, Any]]:
    """The least and the most that each of a SymInt's symbols may be, by the guards so far. The most may be infinite."""
    ranges = size.node.shape_env.var_to_range
    symbols = expression(size).free_symbols & ranges.keys()  # the ragged length of a jagged tensor has no range
    return {symbol: (ranges[symbol].lower, ranges[symbol].upper) for symbol in symbols}


def guarded_equations(size: Any) -> list[Any]:
    """The two sides of each equation between sizes that the graph of this SymInt already depends on."""
    env = size.node.shape_env
    return [fact.args for fact in (env.replace(each.expr) for each in env.guards) if fact.is_Equality]


def guard(size: Any, fact: Any) -> None:
    """Makes the graph of this SymInt depend on a fact that holds in the call that is being compiled."""
    size.node.shape_env.evaluate_expr(fact)


def makes_symbols(node: fx.Node) -> bool:
    """Whether a size of its result depends on data, so that each run on fake tensors invents another symbol."""
    return bool(node.meta.get("unbacked_bindings"))


def example_offset(tensor: Tensor) -> int:
    offset = tensor.storage_offset()
    return (offset.node.hint or 0) if isinstance(offset, torch.SymInt) else offset
