"""Runs a Program on CUDA tensors: finds or makes the Executable for the layouts that arrive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from fxfuse.failure import warn_once
from fxfuse.ir import reference
from fxfuse.ir.extent import LEFT, RIGHT
from fxfuse.ir.program import Program, parse
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import VECTOR_BYTES, Layout, is_empty
from fxfuse.kernels.tiling import Tiling
from fxfuse.runtime.device import gpu_of
from fxfuse.runtime.executable import Pending
from fxfuse.runtime.tuning import tuned_tiling

_REMEMBERED_SIGNATURES = 8192

_Runner = Callable[[Sequence[Tensor]], list[Tensor]]
_runners: dict[tuple[object, ...], _Runner] = {}


def prepare(
    program: Program, layouts: Sequence[Layout], sizes: Sequence[int], device_index: int, tiling: Tiling | None = None
) -> Pending:
    """Starts to compile the kernels for these layouts. `result()` waits for them, and raises if one failed."""
    return Pending(program, plan(program, layouts, sizes, gpu_of(device_index), tiling), sizes, device_index)


def execute(inputs: Sequence[Tensor], sizes: Sequence[int], program: str, tune: bool = False) -> list[Tensor]:
    """This is on every call's path, where a microsecond counts."""
    signature = [(t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() % VECTOR_BYTES == 0) for t in inputs]
    key = (program, tune, *sizes, *signature)
    if (runner := _runners.get(key)) is None:
        if len(_runners) >= _REMEMBERED_SIGNATURES:
            _runners.clear()
        runner = _runners[key] = _runner(parse(program), inputs, tuple(sizes), tune)
    return runner(inputs)


def _runner(program: Program, inputs: Sequence[Tensor], sizes: tuple[int, ...], tune: bool) -> _Runner:
    layouts = [Layout.of(tensor) for tensor in inputs]
    check_inputs(program, layouts, sizes)
    if len({tensor.device for tensor in inputs}) > 1 or not inputs[0].is_cuda:
        raise ValueError("the inputs of a fused region must all be on one GPU")
    if not is_empty(layouts, sizes):
        try:
            tiling = _tuned(program, inputs, sizes) if tune else None
            return prepare(program, layouts, sizes, inputs[0].get_device(), tiling).result()
        except Exception as error:  # the graph is compiled, so it is too late to leave this region to Inductor
            warn_once(f"a region runs unfused, because its kernels failed: {error}")
    return lambda tensors: reference.run(program, tensors, sizes)


def _tuned(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]) -> Tiling | None:
    try:
        return tuned_tiling(program, inputs, sizes)
    except Exception as error:  # such as no memory left to time in
        warn_once(f"a region takes the cost model's tiling, because timing the others failed: {error}")
        return None


def check_inputs(program: Program, layouts: Sequence[Layout], sizes: Sequence[int]) -> None:
    """The kernels trust the Program, so a tensor that belies it would be read out of bounds."""
    operands = [value for value in program.values if value.op == "input" and value.extent == LEFT]
    depth = layouts[operands[0].position].shape[1] if operands else 0
    for value in (value for value in program.values if value.op == "input"):
        shapes = {LEFT: (sizes[0], depth), RIGHT: (depth, sizes[1])}
        wanted, got = shapes.get(value.extent) or value.extent.shape(*sizes[:2]), layouts[value.position]
        if (got.shape, got.dtype) != (wanted, value.dtype):
            raise ValueError(f"input {value.position} is {got.dtype}{got.shape}, and must be {value.dtype}{wanted}")
