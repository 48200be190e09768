"""Runs a Program on CUDA tensors: finds or makes the Executable for the layouts that arrive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfuse.failure import warn_once
from fxfuse.host.cuda import fp32_precision, reserved_multiprocessors
from fxfuse.ir import reference
from fxfuse.ir.program import Program, parse
from fxfuse.ir.unfused import unfuse
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.planner import plan
from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.kernels.target import VECTOR_BYTES, Layout, is_empty
from fxfuse.runtime import settings
from fxfuse.runtime.device import gpu_of
from fxfuse.runtime.driver import DriverError
from fxfuse.runtime.executable import Pending
from fxfuse.runtime.tuning import tuned_tiling

_REMEMBERED_SIGNATURES = 8192

_Runner = Callable[..., list[Tensor]]  # of the inputs, and perhaps of the outputs to write over
_runners: dict[tuple[object, ...], _Runner] = {}


def prepare(
    program: Program, layouts: Sequence[Layout], sizes: Sequence[int], device_index: int, tiling: Tiling | None = None
) -> Pending:
    """Starts to compile the kernels for these layouts. `result()` waits for them, and raises if one failed."""
    gpu = settings.carved_out(gpu_of(device_index))
    return Pending(program, plan(program, layouts, sizes, gpu, tiling), sizes, device_index)


def execute(
    inputs: Sequence[Tensor], sizes: Sequence[int], program: str, tune: bool = False, into: list[Tensor] | None = None
) -> list[Tensor]:
    """This is on every call's path, where a microsecond counts. An optional Program takes no `into`."""
    signature = [(t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() % VECTOR_BYTES == 0) for t in inputs]
    key = (program, tune, fp32_precision(), reserved_multiprocessors(), *sizes, *signature)
    if (runner := _runners.get(key)) is None:
        if len(_runners) >= _REMEMBERED_SIGNATURES:
            _runners.clear()
        runner = _runners[key] = _runner(parse(program), inputs, tuple(sizes), tune)
    try:
        return runner(inputs, into) if into else runner(inputs)
    except DriverError as error:  # such as a context with too few multiprocessors for a cluster
        warn_once(f"a region runs unfused, because its launch failed: {error}")
        return reference.run(parse(program), inputs, sizes, into)


def _runner(program: Program, inputs: Sequence[Tensor], sizes: tuple[int, ...], tune: bool) -> _Runner:
    layouts = [Layout.of(tensor) for tensor in inputs]
    program.check_inputs(inputs, sizes)  # the kernels trust the Program, and would read out of bounds
    if len({tensor.device for tensor in inputs}) > 1 or not inputs[0].is_cuda:
        raise ValueError("the inputs of a fused region must all be on one GPU")
    if not is_empty(layouts, sizes) and (current := settings.at_call(program, inputs)):
        try:
            if current.optional and estimate(current, layouts, sizes, gpu_of(inputs[0].get_device())).unfused:
                return unfused_runner(current, inputs, sizes)
            tiling = _tuned(current, inputs, sizes) if tune else None
            return prepare(current, layouts, sizes, inputs[0].get_device(), tiling).result()
        except Exception as error:  # the graph is compiled, so it is too late to leave this region to Inductor
            warn_once(f"a region runs unfused, because its kernels failed: {error}")
    return lambda tensors, into=None: reference.run(program, tensors, sizes, into)


def unfused_runner(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]) -> _Runner:
    """cuBLAS for the products, and sweeps for the rest."""
    parts, device = unfuse(program, len(inputs)), inputs[0].device
    assert parts is not None
    stored = [product.output.layout(sizes) for product in parts.products]
    layouts = [*map(Layout.of, inputs), *(Layout.strided(*each) for each in stored)]
    rest = parts.rest and prepare(parts.rest, layouts, sizes, device.index).result()

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.empty_strided(shape, strides, dtype=t, device=device) for shape, strides, t in stored]
        for product, out in zip(parts.products, results, strict=True):
            operands, *more = ((tensors[left], tensors[right]) for left, right in product.terms)
            if product.bias is None:
                torch.mm(*operands, out=out)
            else:  # only a bias of one axis is added in cuBLAS's own epilogue
                torch.addmm(tensors[product.bias][0].to(out.dtype), *operands, out=out)
            for operands in more:
                out.addmm_(*operands)
        results += rest([*tensors, *results]) if rest else []
        return [results[position] for position in parts.returned]

    return run


def _tuned(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]) -> Tiling | None:
    try:
        return tuned_tiling(program, inputs, sizes)
    except Exception as error:  # such as no memory left to time in
        warn_once(f"a region takes the cost model's tiling, because timing the others failed: {error}")
        return None
