"""Overrules how Inductor writes or launches some of its own kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch import fx

from fxfuse.failure import tolerated

_WIDE, _UNROLLED = "fxfuse_wide", "fxfuse_unrolled"
_WIDE_LAUNCH = {"XBLOCK": 1024, "num_warps": 4, "num_stages": 1}  # eight elements for each thread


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
        if any(_WIDE in node.meta for node in graph.nodes):
            from torch._inductor.virtualized import V

            stack.enter_context(V.set_choices_handler(cast(Any, _WideChoices(V.choices))))
        if terms := max(node.meta.get(_UNROLLED, 0) for node in graph.nodes):
            from torch._inductor import config

            threshold = max(terms + 1, config.unroll_reductions_threshold)
            stack.enter_context(config.patch(unroll_reductions_threshold=threshold))
        yield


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
