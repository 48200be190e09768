"""Gives one name to sizes that are equal. This works on Dynamo's graph.

When batch and length both vary, Dynamo calls the hidden states [B, T, K] and the labels [B2, T2]. Once both are
flattened it learns that B * T == B2 * T2, but cannot use that to rename anything. To every later pass the labels would
then seem not to line up with the logits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from fxfuse.host import dynamo, symbolic
from fxfuse.passes.job import Job
from fxfuse.patterns.sizes import size_of


def run(graph: fx.Graph, job: Job) -> int:
    """Where two products of sizes are meant to be equal, and are so factor by factor in this call, guards on that.

    A later call with labels of [T, B] compiles once more, and is left with two names.
    """
    inputs = map(dynamo.dynamo_example, graph.find_nodes(op="placeholder"))
    sizes = [size for x in inputs if isinstance(x, torch.Tensor) for size in x.shape if isinstance(size, torch.SymInt)]
    examples = {symbol: value for size in sizes for symbol, value in symbolic.examples(size).items()}
    order = list(examples)
    found: set[frozenset[Any]] = set()

    def factors(product: Any) -> list[Any]:
        """In the order of the inputs' axes, which tells batch from length where they happen to be equal."""
        varying = (factor for factor in sympy.Mul.make_args(sympy.factor(product)) if factor.free_symbols)
        return sorted(varying, key=lambda factor: min(map(order.index, factor.free_symbols)))

    for sides in [*symbolic.guarded_equations(sizes[0]), *_gathered_axes(graph)] if examples else ():
        if not all(side.free_symbols <= examples.keys() and side.is_polynomial() for side in sides):
            continue
        left, right = map(factors, sides)
        pairs = list(zip(left, right, strict=True)) if len(left) == len(right) else []
        if all(a.xreplace(examples) == b.xreplace(examples) for a, b in pairs):
            for a, b in pairs:
                symbolic.guard(sizes[0], sympy.Eq(a, b))
            found.update(frozenset(pair) for pair in pairs if pair[0] != pair[1])
    return len(found)


def _gathered_axes(root: fx.Graph) -> Iterator[tuple[Any, Any]]:
    """A `gather` of one label for each token only requires that there are no more labels than tokens."""
    for node in (
        node for graph in dynamo.graphs_in(root) for node in graph.nodes if node.target in ("gather", torch.gather)
    ):
        whole, picked = map(dynamo.dynamo_example, (node.all_input_nodes[0], node))
        if isinstance(whole, torch.Tensor) and isinstance(picked, torch.Tensor) and picked.dim() == whole.dim() > 0:
            axes = zip(whole.shape[:-1], picked.shape[:-1], strict=True) if size_of(picked.shape[-1]) == 1 else ()
            yield from ((sympy.sympify(size_of(a)), sympy.sympify(size_of(b))) for a, b in axes)
