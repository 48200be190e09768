"""Has the values that must be computed only once saved for the backward. `patterns/ties.py` says which, and why."""

from __future__ import annotations

from torch import fx

from fxfuse.host import partitioner
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.ties import Tie, find_ties


def run(joint: fx.Graph, job: Job) -> int:
    tied = {tie.value for tie in find_ties(joint, nodes.outside_forward(joint)) if not _is_recomputed_once(tie)}
    for value in tied:
        for node in (value, *filter(nodes.is_item, value.users)):  # a tuple can only be saved through its items
            partitioner.save_for_backward(node)
    return len(tied) if partitioner.tangents(joint) else 0  # an inference graph saves nothing


def _is_recomputed_once(tie: Tie) -> bool:
    """Whether checkpointing runs both ops again, on one tensor in memory. A custom attention kernel is such a case."""
    in_memory = not nodes.fuses_producers(tie.test) and tie.value in map(nodes.under_views, tie.test.all_input_nodes)
    return in_memory and partitioner.is_recomputed(tie.result)
