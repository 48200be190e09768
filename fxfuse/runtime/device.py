"""Describes a CUDA device to the planner, and says whether kernels can run at all."""

from __future__ import annotations

import dataclasses
import functools
import os

import torch

from fxfuse.kernels.target import SMALLEST_SHARED_MEMORY, Gpu
from fxfuse.reasons import Why


@functools.cache
def gpu_of(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    capability = (properties.major, properties.minor)
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    gpu = Gpu(properties.name, capability, properties.multi_processor_count, shared_memory)
    if os.environ.get("FXFUSE_PORTABLE") == "1":
        return dataclasses.replace(gpu, portable=True, shared_memory=min(gpu.shared_memory, SMALLEST_SHARED_MEMORY))
    return gpu


@functools.cache
def unavailable() -> str | None:
    """Why kernels cannot be compiled, or not loaded on the GPUs that are present, if they cannot."""
    try:
        from fxfuse.runtime import compiler, driver

        nvrtc = compiler.version()
    except (ImportError, RuntimeError) as error:
        return Why.NO_NVRTC(error=str(error).splitlines()[0])
    if nvrtc < (12, 0):
        return Why.OLD_NVRTC(nvrtc=nvrtc)
    if not torch.cuda.is_available():
        return None
    if (supported := driver.version())[0] < nvrtc[0]:
        return Why.OLD_DRIVER(cuda=supported, nvrtc=nvrtc)
    gpus = [gpu for gpu in map(gpu_of, range(torch.cuda.device_count())) if not gpu.refusal]
    if gpus and not any(compiler.target_for(gpu.architecture) for gpu in gpus):
        return Why.OLD_NVRTC_FOR_GPU(nvrtc=nvrtc, gpu=gpus[0].name, architecture=gpus[0].architecture)
    return None
