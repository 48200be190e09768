"""Has small tables of sines and cosines saved for the backward. This works on the joint graph.

The partitioner would save only the angles of a rotary embedding. Each kernel of the backward would then compute the
sine and the cosine again for every head of every sample, which takes three times as long as its loads and stores.
"""

from __future__ import annotations

import contextlib

from torch import fx

from fxfuse.host import partitioner
from fxfuse.ir.extent import ProgramError
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import Symbols, shape_of

_RATIO = 8  # by which a reader must be larger than the table


def run(joint: fx.Graph, job: Job) -> int:
    found = [node for node in joint.nodes if nodes.name(node) in ("aten.sin", "aten.cos")]
    if not found or not (backward := nodes.backward_of(joint)):
        return 0
    outside, symbols, saved = nodes.outside_forward(joint), Symbols(joint), 0
    for table in map(_finished, found):
        readers = (reader for reader in nodes.readers(table) if reader in backward and nodes.is_pointwise(reader))
        with contextlib.suppress(ProgramError):  # a size depends on the data
            repeated = any(symbols.bytes(reader) >= _RATIO * symbols.bytes(table) for reader in readers)
            if repeated and table not in outside and not partitioner.is_checkpointed(table):
                partitioner.save_for_backward(table)
                saved += 1
    return saved


def _finished(table: fx.Node) -> fx.Node:
    """After any scaling and casts. With dynamic sizes, a scale may be a tensor with no axes."""
    while len(users := [user for user in table.users if nodes.is_tensor(user)]) == 1:
        operands = [arg for arg in users[0].all_input_nodes if nodes.is_tensor(arg) and shape_of(arg)]
        if not nodes.is_pointwise(users[0]) or operands != [table]:
            break
        table = users[0]
    return table
