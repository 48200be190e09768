"""Describes a CUDA device to the planner."""

from __future__ import annotations

import functools

import torch

from fxfuse.kernels.target import Gpu


@functools.cache
def gpu_of(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    capability = (properties.major, properties.minor)
    return Gpu(properties.name, capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)
