"""Streams and cuBLAS's settings, where the public way is slow or missing.

Those that run with the model each have a way without the private name.
"""

from __future__ import annotations

import torch


def current_stream(device_index: int) -> int:
    """The stream's handle. The public way builds a Stream object, which costs more than a launch."""
    try:
        return torch._C._cuda_getCurrentRawStream(device_index)
    except AttributeError:
        return torch.cuda.current_stream(device_index).cuda_stream


def fp32_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, in a third of the time."""
    try:
        return torch._C._get_fp32_precision_getter("cuda", "matmul")
    except AttributeError:
        return torch.backends.cuda.matmul.fp32_precision


def reserved_multiprocessors() -> int | None:
    try:
        return torch._C._get_sm_carveout_experimental()
    except AttributeError:
        return None


def keep_busy(cycles: int) -> None:
    """Queues a kernel that does nothing for so long."""
    torch.cuda._sleep(cycles)
