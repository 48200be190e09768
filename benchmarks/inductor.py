"""Every use of Inductor's private API that the benchmark makes."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import select_algorithm, utils
from torch._inductor.runtime.benchmarking import benchmarker

from fxfuse.ir.dtypes import PRECISIONS

_REGION = re.compile(rf"^\s*[^#\s].*['\"]program (?:{'|'.join(PRECISIONS)})[ ;]", re.MULTILINE)


def count_regions(first_call: Callable[[], object]) -> int:
    """Compiles a call and counts the Programs in the code that it runs. Dynamo forgets all earlier compiles."""
    _, sources = utils.run_and_get_code(first_call)
    return sum(len(_REGION.findall(source)) for source in sources)


def bare_matmuls(call: Callable[[], object]) -> list[Callable[[], object]]:
    """The cuBLAS products that a call compiled by Inductor makes, with no bias, on copies of the same operands.

    Taken from Inductor's run and not from eager's, because Inductor pads the odd widths that cuBLAS is slow on.
    """
    products: list[Callable[[], object]] = []

    def record(kernel: Callable[..., Tensor], *args: Tensor, **kwargs: Any) -> Tensor:
        # Inductor reuses its buffers, and the data decides the power draw. A deep copy keeps strides and offset.
        left, right = (copy.deepcopy(operand.detach()) for operand in args[-2:])
        result = kernel(*args, **kwargs)
        products.append(functools.partial(torch.mm if left.dim() == 2 else torch.bmm, left, right, out=result))
        return result

    kernels = select_algorithm.extern_kernels
    with contextlib.ExitStack() as stack:
        for name in ("mm", "addmm", "bias_addmm", "bmm", "baddbmm"):
            stack.enter_context(mock.patch.object(kernels, name, functools.partial(record, getattr(kernels, name))))
        call()
    return products


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


@contextlib.contextmanager
def turn(lock: Path) -> Iterator[None]:
    """Waits until no other process is timing anything. The kernel releases a file lock when its holder dies."""
    torch.cuda.synchronize()  # a kernel that hangs must do so before the lock is taken, or it stops every worker
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def autotuning_in_turn(lock: Path) -> contextlib.AbstractContextManager[object]:
    """Makes Inductor's compile-time measurements wait for those of other processes.

    It chooses launch configurations and padding by timing them. If all the workers did so at once it would choose
    badly, which would flatter fxfuse.
    """
    return mock.patch.object(benchmarker, "benchmark_gpu", turn(lock)(benchmarker.benchmark_gpu))
