"""Moves a mask of whole rows from a `cat` onto its parts, where a matmul reads the result.

A region can write two tiles as the halves of one tensor, but can take in nothing after that. Experts mask the rows that
none of them has, so in the backward of their gate such a mask stands between the `cat` and the next matmuls.
"""

from __future__ import annotations

import torch
from torch import fx

from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import replace
from fxfuse.patterns.sizes import shape_of, strides_of

aten = torch.ops.aten


def run(joint: fx.Graph, job: Job) -> int:
    cats = [cat for cat in joint.find_nodes(op="call_function", target=aten.cat.default) if _is_masked(cat)]
    for cat in cats:
        (where,) = cat.users
        with joint.inserting_before(where):
            arguments = (
                [part if arg is cat else arg for arg in where.args] for part in nodes.arguments(cat)["tensors"]
            )
            parts = [nodes.emit_beside(where, aten.where.self, *each) for each in arguments]
            replace(joint, {where: nodes.emit_beside(where, aten.cat.default, parts, -1)})
    return len(cats)


def _is_masked(cat: fx.Node) -> bool:
    if [user.target for user in cat.users] != [aten.where.self]:
        return False
    (where,), named, shape = cat.users, nodes.arguments(cat), shape_of(cat)
    of_rows = all(shape_of(arg)[-1:] in ((), (1,)) for arg in where.all_input_nodes if arg is not cat)
    alike = all(
        (shape_of(part)[:-1], nodes.dtype_of(part)) == (shape[:-1], nodes.dtype_of(where)) for part in named["tensors"]
    )
    in_place = (shape_of(where), strides_of(where)) == (shape, strides_of(cat)) and named["dim"] in (-1, len(shape) - 1)
    return of_rows and alike and in_place and all(map(nodes.is_product, nodes.readers(where)))
