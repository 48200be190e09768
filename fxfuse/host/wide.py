"""Overrules how Inductor writes or launches some of its own kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, cast
from unittest import mock

from torch import Tensor, fx

from fxfuse.failure import tolerated

_WIDE, _UNROLLED = "fxfuse_wide", "fxfuse_unrolled"
_WIDE_LAUNCH = {"XBLOCK": 1024, "num_warps": 4, "num_stages": 1}  # eight elements for each thread
_LONG_EXPRESSIONS = {"realize_opcount_threshold": 100, "realize_acc_reads_threshold": 16}


def launch_wide(node: fx.Node) -> None:
    """Settles the launch of the flat pointwise kernel that will compute a node, so that Inductor times no other.

    When a kernel overwrites a large input, each timed run includes restoring that input from the host. The copy
    takes tens of times as long as the kernel, so its noise picks the winner.
    """
    node.meta[_WIDE] = True


def unroll(reduction: fx.Node, terms: int) -> None:
    """Has a reduction written as a pointwise op. So are any others in its graph that have no more terms."""
    reduction.meta[_UNROLLED] = terms


@contextlib.contextmanager
def applied(graph: fx.Graph) -> Iterator[None]:
    """Inductor must compile the graph within this."""
    with contextlib.ExitStack() as stack:
        if sizes := {_size_of(node) for node in graph.nodes if _WIDE in node.meta}:
            from torch._inductor.virtualized import V

            stack.enter_context(V.set_choices_handler(cast(Any, _WideChoices(V.choices))))
            stack.enter_context(_in_one_expression(sizes))
        if terms := max(node.meta.get(_UNROLLED, 0) for node in graph.nodes):
            from torch._inductor import config

            threshold = max(terms + 1, config.unroll_reductions_threshold)
            stack.enter_context(config.patch(unroll_reductions_threshold=threshold))
        yield


def _size_of(node: fx.Node) -> str | None:
    example = node.meta.get("val")
    return str(example.numel()) if isinstance(example, Tensor) else None


def _in_one_expression(sizes: Container[str | None]) -> contextlib.AbstractContextManager[object]:
    """Inductor cuts a long expression at a float32 value. The rest reads no logits, so it cannot take their memory."""
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering

    run_node = GraphLowering.run_node

    def run(lowering: Any, node: fx.Node) -> object:
        with config.patch(_LONG_EXPRESSIONS if _size_of(node) in sizes else {}):
            return run_node(lowering, node)

    return mock.patch.object(GraphLowering, "run_node", run)


@dataclass
class _WideChoices:
    """Inductor's heuristics, or the user's own, with `launch_wide` applied."""

    theirs: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.theirs, name)

    def triton_kernel_kwargs(self, kind: Any, features: Any, groups: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = self.theirs.triton_kernel_kwargs(kind, features, groups, arguments)
        with tolerated("Inductor picks the launch of a loss's gradient"):
            from torch._inductor.codegen.triton import FixedTritonConfig

            origins = [origin for each in features.scheduler_nodes() for origin in each.node.get_origins()]
            flat = not features.is_reduction() and "y" not in groups[0]
            if flat and any(_WIDE in origin.meta for origin in origins):
                return {"fixed_config": FixedTritonConfig(dict(_WIDE_LAUNCH)), **arguments}
        return arguments
