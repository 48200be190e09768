"""A Plan with its kernels loaded on one device, ready to run."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from fxfuse.host.cuda import current_stream
from fxfuse.ir.program import Program
from fxfuse.kernels.plan import Kernel, Plan
from fxfuse.runtime import compiler, driver
from fxfuse.runtime.device import gpu_of

_REMEMBERED_CALLS = 256
_CAPTURES_OVERLAP = (12, 3)  # the first driver whose CUDA graphs can hold an overlapped launch


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a fork inherits no threads. NVRTC releases the interpreter's lock."""
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="fxfuse")


@functools.cache
def _binary(kernel: Kernel, architecture: str) -> Future[compiler.Binary]:
    try:
        return _pool(os.getpid()).submit(compiler.build, kernel, architecture)
    except RuntimeError:  # Python closes every pool once the main thread has returned, though other threads go on
        built: Future[compiler.Binary] = Future()
        built.set_result(compiler.build(kernel, architecture))
        return built


@functools.cache
def _function(kernel: Kernel, shared_bytes: int, device_index: int, context: object) -> object:
    """A function belongs to the context that it was loaded in."""
    cubin = _binary(kernel, gpu_of(device_index).architecture).result().cubin
    return driver.load(cubin, kernel.name, shared_bytes, device_index)


class Pending:
    """An Executable whose kernels are compiling, in parallel with any others."""

    def __init__(self, program: Program, plan: Plan, sizes: Sequence[int], device_index: int) -> None:
        self._arguments = (program, plan, sizes, device_index)
        for launch in plan.launches:
            _binary(launch.kernel, gpu_of(device_index).architecture)

    def result(self) -> Executable:
        return Executable(*self._arguments)


class Executable:
    def __init__(self, program: Program, plan: Plan, sizes: Sequence[int], device_index: int) -> None:
        self._plan, self._index, self._device = plan, device_index, torch.device("cuda", device_index)
        self._functions(driver.context(device_index))  # so that a kernel that cannot be loaded fails now
        self._outputs = program.layouts(sizes)
        # PyTorch's allocator hands out the same addresses step after step, so most calls encode nothing.
        self._encoded: dict[tuple[int, ...], list[driver.Arguments]] = {}
        self._configured: dict[tuple[driver.Context, int], list[driver.Configured]] = {}

    def __call__(self, inputs: Sequence[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
        """`into` are outputs to write over. The caller vouches for their layouts."""
        device, plan = self._device, self._plan
        outputs = into or [torch.empty_strided(*layout, dtype=t, device=device) for *layout, t in self._outputs]
        buffers = [*inputs, *outputs]
        if plan.workspace_bytes:
            buffers.append(torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device))
        pointers, stream = tuple(map(Tensor.data_ptr, buffers)), current_stream(self._index)
        with (context := driver.context(self._index)):
            launches = self._configured.get((context, stream)) or self._configure(context, stream)
            for launch, arguments in zip(launches, self._encoded.get(pointers) or self._encode(pointers), strict=True):
                launch(arguments)
        return outputs

    def _functions(self, context: driver.Context) -> list[object]:
        return [_function(x.kernel, x.shared_bytes, self._index, context.identity) for x in self._plan.launches]

    def _configure(self, context: driver.Context, stream: int) -> list[driver.Configured]:
        pairs = zip(self._plan.launches, self._functions(context), strict=True)
        overlapped = gpu_of(self._index).hopper and driver.version() >= _CAPTURES_OVERLAP
        configured = [driver.Configured(*pair, stream, overlapped) for pair in pairs]
        self._configured[context, stream] = configured
        return configured

    def _encode(self, pointers: tuple[int, ...]) -> list[driver.Arguments]:
        if len(self._encoded) >= _REMEMBERED_CALLS:
            self._encoded.clear()
        encoded = self._encoded[pointers] = [driver.Arguments(launch, pointers) for launch in self._plan.launches]
        return encoded
