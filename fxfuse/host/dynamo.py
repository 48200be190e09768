"""Dynamo's graphs, its graph breaks, and what it remembers between compiles."""

from __future__ import annotations

import collections
import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    """For a compile that is thrown away: it neither sees nor changes what Dynamo has learnt about dynamic sizes.

    Dynamo's entries count against a function's limit on recompiles, and cannot be dropped one by one. So a function
    that was compiled before keeps its entries and ours, until they fill half of that limit.
    """
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo import config as dynamo_config
    from torch._dynamo import convert_frame, pgo

    def entries() -> dict[int, tuple[Any, int]]:
        codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
        return {id(code): (code, len(_debug_get_cache_entry_list(code))) for code in codes}

    before, sizes, limit = entries(), pgo._CODE_STATE, dynamo_config.recompile_limit
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        with dynamo_config.patch(recompile_limit=limit + max((count for _, count in before.values()), default=0)):
            yield
    finally:
        pgo._CODE_STATE = sizes
        for key, (code, count) in entries().items():
            theirs = before[key][1] if key in before else 0
            if not theirs or count > max(theirs, limit // 2):
                reset_code(code)


@contextlib.contextmanager
def watching_breaks(seen: Callable[[str, int, str], None]) -> Iterator[None]:
    """Calls `seen` with the file, line and message of each graph break. Only Dynamo's log has those in loops."""
    from torch._dynamo import symbolic_convert

    log = symbolic_convert.graph_break_log
    level, shown = log.level, log.isEnabledFor(logging.DEBUG)

    def note(record: logging.LogRecord) -> bool:
        if found := re.search(r"in user code at (.+):(\d+)\nGraph Break Reason: ((?s:.*))", record.getMessage()):
            seen(found[1], int(found[2]), found[3])
        return shown

    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    try:
        yield
    finally:
        log.removeFilter(note)
        log.setLevel(level)


def break_after(gm: fx.GraphModule) -> tuple[str, int, str] | None:
    """The file, line and message of the graph break that ended a graph from Dynamo, if one did."""
    why = getattr(gm, "compile_subgraph_reason", None)
    if why is None or not why.graph_break or not why.user_stack:
        return None
    return why.user_stack[-1].filename, why.user_stack[-1].lineno, why.reason


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module inside one that `torch.compile` returned. Anything else comes back as it is."""
    return getattr(model, "_orig_mod", model)


def dynamo_example(node: fx.Node) -> object:
    """The fake result of a node in Dynamo's graph."""
    return node.meta.get("example_value")


def has_backward(graph: fx.Graph) -> bool:
    """Whether any tensor that Dynamo's graph computes or changes needs a gradient."""
    calls = (node for node in graph.nodes if node.op.startswith("call"))
    return any(getattr(dynamo_example(node), "requires_grad", False) for node in calls)


def graphs_in(root: fx.Graph) -> list[fx.Graph]:
    """A graph from Dynamo, and the bodies of its checkpoints, conditions and other higher-order operators."""
    modules = root.owning_module.modules() if root.owning_module else ()
    return [module.graph for module in modules if isinstance(module, fx.GraphModule)]
