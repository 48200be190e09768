"""The operator with which a head's backward makes the stored tile ready for its matmuls.

It runs a Program of live rows into the tile, which is usually none of them. It then writes each token's `values` at its
`labels`. The tile is the head's own, and a second backward writes the same places again, so the graph is not told that
it changes: Inductor would copy a saved tensor first. The operator returns a copy of `gate`, which those matmuls need,
and so they wait for it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.ir import reference
from fxfuse.ir.program import parse


def _run(
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    program: str,
    tile: Tensor,
    labels: Tensor,
    values: Tensor,
    gate: Tensor,
    kernels: bool,
) -> list[Tensor]:
    parsed, tile = parse(program), tile.data  # autograd would take the change for a reason to refuse a second backward
    if parsed.layouts(sizes) != [(tile.shape, tile.stride(), tile.dtype)] or tile.data_ptr() % 16:
        raise ValueError("a head's saved tile must come back to its backward with the strides that it had")
    if kernels:
        from fxfuse.runtime.executor import execute  # it needs the CUDA bindings, which only a GPU calls for

        execute(inputs, sizes, program, into=[tile])
    else:
        reference.run(parsed, inputs, sizes, into=[tile])
    tile.scatter_(1, labels, values)
    return [gate.clone(memory_format=torch.contiguous_format)]


def _allocate(*arguments: Tensor) -> list[Tensor]:
    return [torch.empty_like(arguments[-2], memory_format=torch.contiguous_format)]


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(
    "mend(Tensor[] inputs, SymInt[] sizes, str program, Tensor tile, Tensor labels, Tensor values, Tensor gate,"
    " bool kernels) -> Tensor[]",
    tags=(torch.Tag.flexible_layout,),
)
_library.impl("mend", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fxfuse::mend", _allocate, lib=_library)
mend = torch.ops.fxfuse.mend.default
