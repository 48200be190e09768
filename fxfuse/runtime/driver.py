"""The CUDA driver: loads cubins, encodes a launch's arguments, and launches."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from fxfuse.kernels.plan import Address, Launch, Struct, TensorMap

_SUCCESS = cu.CUresult.CUDA_SUCCESS


class DriverError(RuntimeError):
    """The driver refused a call."""


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = _checked(cu.cuDriverGetVersion())
    return number // 1000, number % 1000 // 10


class Context:
    """The context that a launch belongs in. Entering it makes it current, unless it is the caller's own."""

    def __init__(self, handle: cu.CUcontext, is_callers: bool) -> None:
        self.identity, self._handle, self._is_callers = _identity(handle), handle, is_callers

    def __enter__(self) -> None:
        if not self._is_callers:
            _checked(cu.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        if not self._is_callers:
            cu.cuCtxPopCurrent()


def context(device_index: int) -> Context:
    """The one in which PyTorch would launch on this device: the thread's current one, or else the primary one.

    Each context has its own default stream, so a launch in any other would race with the caller's kernels.
    """
    return _context(_identity(cu.cuCtxGetCurrent()[1]), device_index)


@functools.cache
def _context(current: object, device_index: int) -> Context:
    _checked(cu.cuInit(0))
    device = _checked(cu.cuDeviceGet(device_index))
    status, current_device = cu.cuCtxGetDevice()  # a new thread has no context
    if status == _SUCCESS and int(current_device) == int(device):
        return Context(_checked(cu.cuCtxGetCurrent()), is_callers=True)
    return Context(_checked(cu.cuDevicePrimaryCtxRetain(device)), is_callers=False)


def _identity(handle: cu.CUcontext | None) -> object:
    """A handle is an address, which a later context may get again. An id is never used twice."""
    return int(handle or 0), cu.cuCtxGetId(handle)[1]


def load(cubin: bytes, name: str, shared_bytes: int, device_index: int) -> cu.CUfunction:
    """Into `context(device_index)`, and for good: a captured CUDA graph may launch it at any time."""
    with context(device_index):
        function = _checked(cu.cuModuleGetFunction(_checked(cu.cuModuleLoadData(cubin)), name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class Configured:
    """A launch on one stream."""

    def __init__(self, launch: Launch, function: cu.CUfunction, stream: int, overlapped: bool) -> None:
        self.launch, self._function = launch, function
        # On Hopper a kernel waits for the one before it by itself, so its start-up can overlap that one's end.
        overlap, cluster = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
        crew = max(launch.crew, launch.cluster)
        attributes = [overlap] * overlapped + [cluster] * (crew > 1)
        config = self._config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.ctas, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, stream
        config.attrs, config.numAttrs = attributes, len(attributes)
        if crew > 1:
            resident = _checked(cu.cuOccupancyMaxActiveClusters(function, config)) * launch.cluster // crew
            if not resident:
                raise DriverError(f"this share of the GPU has no room for a cluster of {crew} CTAs")
            if launch.crew:
                config.gridDimX = min(launch.ctas, resident * crew)

    def __call__(self, arguments: Arguments) -> None:
        (status,) = cu.cuLaunchKernelEx(self._config, self._function, arguments.address, 0)
        if status != _SUCCESS:
            raise DriverError(f"{self.launch.kernel.name} could not be launched: {status.name}")


class Arguments:
    """A launch's arguments for buffers at these addresses, as the table of pointers that the driver copies from."""

    def __init__(self, launch: Launch, pointers: Sequence[int]) -> None:
        self._cells = [
            _struct(argument, pointers) if isinstance(argument, Struct) else _tensor_map(argument, pointers)
            for argument in launch.arguments
        ]
        addresses = (cell.getPtr() if isinstance(cell, cu.CUtensorMap) else cell for cell in self._cells)
        self._table = (ctypes.c_char_p * len(self._cells))(*addresses)
        self.address = ctypes.addressof(self._table)


def _struct(argument: Struct, pointers: Sequence[int]) -> bytes:
    fields = (pointers[each.buffer] + each.offset if isinstance(each, Address) else each for each in argument.fields)
    return struct.pack(argument.format, *fields)


def _tensor_map(argument: TensorMap, pointers: Sequence[int]) -> cu.CUtensorMap:
    address = argument.view.address
    return _encode(argument, pointers[address.buffer] + address.offset)


@functools.lru_cache(maxsize=4096)
def _encode(argument: TensorMap, pointer: int) -> cu.CUtensorMap:
    return _checked(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, argument.element),
            argument.rank,
            pointer,
            [*map(cu.cuuint64_t, argument.shape)],
            [*map(cu.cuuint64_t, argument.pitches)],
            [*map(cu.cuuint32_t, argument.box)],
            [cu.cuuint32_t(1)] * argument.rank,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{argument.box_bytes}B"),
            getattr(cu.CUtensorMapL2promotion, argument.promotion),
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        raise DriverError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]
