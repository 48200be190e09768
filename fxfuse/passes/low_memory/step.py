"""The `low_memory` pass."""

from __future__ import annotations

from torch import fx

from fxfuse.passes.job import Job
from fxfuse.passes.low_memory.chunks import chunked
from fxfuse.passes.low_memory.rewrite import chunk_heads


def run(joint: fx.Graph, job: Job) -> int:
    if job.options.memory != "low":
        return 0
    chunk_heads(joint, job.judge)
    return len(joint.find_nodes(op="call_function", target=chunked))
