"""The operators that stand in a graph for a fused region.

Each takes the Program as text, which survives Inductor's disk cache into a new process.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfuse.ir import reference
from fxfuse.ir.program import parse

_SCHEMA = "(Tensor[] inputs, SymInt[] sizes, str program) -> Tensor[]"
_library = torch.library.Library("fxfuse", "DEF")


@functools.cache
def _execute() -> Callable[..., list[Tensor]]:
    from fxfuse.runtime.executor import execute  # it needs the CUDA bindings, which only a GPU calls for

    return execute


def _launch(inputs: Sequence[Tensor], sizes: Sequence[int], program: str) -> list[Tensor]:
    return _execute()(inputs, sizes, program)


def _launch_tuned(inputs: Sequence[Tensor], sizes: Sequence[int], program: str) -> list[Tensor]:
    return _execute()(inputs, sizes, program, tune=not torch.are_deterministic_algorithms_enabled())


def _interpret(inputs: Sequence[Tensor], sizes: Sequence[int], program: str) -> list[Tensor]:
    parsed = parse(program)
    parsed.check_inputs(inputs, sizes)
    return reference.run(parsed, inputs, sizes)


def _allocate(inputs: Sequence[Tensor], sizes: Sequence[int], program: str) -> list[Tensor]:
    return reference.allocate(parse(program), sizes, inputs[0].device)


IMPLEMENTATIONS = {"fused": _launch, "tuned": _launch_tuned, "reference": _interpret}

for _name, _function in IMPLEMENTATIONS.items():
    # The Plan is made for the strides that arrive, so Inductor need not copy an input into any given layout.
    _library.define(_name + _SCHEMA, tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag))
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxfuse::{_name}", _allocate, lib=_library)

fused = torch.ops.fxfuse.fused.default  # runs the CUDA kernels
tuned = torch.ops.fxfuse.tuned.default  # the same, with the tiling that was timed to be fastest
interpreted = torch.ops.fxfuse.reference.default  # runs the reference interpreter, on any device
