"""`mode="max-autotune"`: times the cost model's best tilings on a call's own tensors, and keeps the winner on disk."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.ir.program import Program
from fxfuse.kernels.plan import round_up
from fxfuse.kernels.planner import plan, tilings
from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.kernels.target import Layout
from fxfuse.runtime import cache, compiler, settings
from fxfuse.runtime.device import gpu_of
from fxfuse.runtime.executable import Pending
from fxfuse.runtime.timing import device_times

_CANDIDATES = 8
_SECONDS = 0.1


def tuned_tiling(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]) -> Tiling | None:
    """None leaves the choice to the cost model. Nothing is timed during a capture, which could not wait for it."""
    index = inputs[0].get_device()
    gpu, layouts = settings.carved_out(gpu_of(index)), [Layout.of(tensor) for tensor in inputs]
    options = {json.dumps(dataclasses.asdict(each)): each for each in tilings(program, layouts, sizes, gpu)}
    if len(options) < 2:
        return None
    # Sizes within a sixteenth of each other share a choice, so that a varying batch is not tuned at every step.
    kinds = [([*map(_bucket, (x.samples, *x.shape))], x.batched, x.fits_tma, x.transposed.fits_tma) for x in layouts]
    key = repr(("tiling", program.line, kinds, gpu, compiler.headers()))
    if (stored := (cache.read(key) or b"").decode()) in options:
        return options[stored]
    with torch.cuda.device(index):
        if torch.cuda.is_current_stream_capturing():
            return None
        names = list(options)[:_CANDIDATES]
        pending = [Pending(program, plan(program, layouts, sizes, gpu, options[name]), sizes, index) for name in names]
        calls = {name: functools.partial(each.result(), inputs) for name, each in zip(names, pending, strict=True)}
        times = device_times(calls, _SECONDS)
    best = min(times, key=times.__getitem__)
    cache.write(key, best.encode())
    return options[best]


def _bucket(size: int) -> int:
    shift = max(0, size.bit_length() - 5)
    return round_up(size, 1 << shift)
