"""Runs a Program on CUDA tensors: finds or makes the Executable for the layouts that arrive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfuse.failure import warn_once
from fxfuse.ir import reference
from fxfuse.ir.extent import LEFT, RIGHT
from fxfuse.ir.program import Program, parse
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import VECTOR_BYTES, Layout
from fxfuse.runtime.device import gpu_of
from fxfuse.runtime.executable import Pending

_Signature = tuple[tuple[torch.Size, tuple[int, ...], torch.dtype, bool], ...]


def prepare(program: Program, layouts: Sequence[Layout], sizes: Sequence[int], device_index: int) -> Pending:
    """Starts to compile the kernels for these layouts. `result()` waits for them, and raises if one failed."""
    return Pending(program, plan(program, layouts, sizes, gpu_of(device_index)), sizes, device_index)


def execute(inputs: Sequence[Tensor], sizes: Sequence[int], program: str) -> list[Tensor]:
    signature = tuple([(t.shape, t.stride(), t.dtype, t.data_ptr() % VECTOR_BYTES == 0) for t in inputs])
    return _runner(program, signature, tuple(sizes), inputs[0].get_device())(inputs)


@functools.lru_cache(maxsize=4096)
def _runner(
    text: str, signature: _Signature, sizes: tuple[int, ...], device_index: int
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    program = parse(text)
    layouts = [Layout((shape[0], shape[1]), (strides[0], strides[1]), t, ok) for shape, strides, t, ok in signature]
    check_inputs(program, layouts, sizes)
    if 0 not in sizes[:2] and all(layout.bytes for layout in layouts):
        try:
            return prepare(program, layouts, sizes, device_index).result()
        except Exception as error:  # the graph is compiled, so it is too late to leave this region to Inductor
            warn_once(f"a region runs unfused, because its kernels failed: {error}")
    return lambda inputs: reference.run(program, inputs, sizes)


def check_inputs(program: Program, layouts: Sequence[Layout], sizes: Sequence[int]) -> None:
    """The kernels trust the Program, so a tensor that belies it would be read out of bounds."""
    operands = [value for value in program.values if value.op == "input" and value.extent == LEFT]
    depth = layouts[operands[0].position].shape[1] if operands else 0
    for value in (value for value in program.values if value.op == "input"):
        shapes = {LEFT: (sizes[0], depth), RIGHT: (depth, sizes[1])}
        wanted, got = shapes.get(value.extent) or value.extent.shape(*sizes[:2]), layouts[value.position]
        if (got.shape, got.dtype) != (wanted, value.dtype):
            raise ValueError(f"input {value.position} is {got.dtype}{got.shape}, and must be {value.dtype}{wanted}")
