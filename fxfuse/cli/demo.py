"""`fxfuse demo`: four unmodified models, what is fused in each, its error and, on a GPU, its speed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxfuse.cli.console import field, progress, say, show_errors, showing_fallbacks, why_no_gpu
from fxfuse.explainer import explain
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import H100
from fxfuse.report.entry import RegionReport
from fxfuse.runtime import device, timing

_GPU_WIDTH, _CPU_WIDTH = 8192, 1024
_REFERENCE: dict[str, Any] = {"executor": "reference", "force": True}


class _Model(nn.Module):
    width_per_row = 8  # the batch is this many times smaller than the width

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)


class LseChain(_Model):
    """linear > logsumexp > leaky_relu twice > gelu twice"""

    def forward(self, x: Tensor) -> Tensor:
        y = torch.logsumexp(self.linear(x), dim=1, keepdim=True)
        return F.gelu(F.gelu(F.leaky_relu(F.leaky_relu(y))))


class GeluSoftmax(_Model):
    """linear > gelu > softmax"""

    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(F.gelu(self.linear(x)), dim=1)


class MeanResidual(_Model):
    """linear > minus a vector > mean > logsumexp > gelu > plus the input"""

    width_per_row = 4

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.offset = nn.Parameter(torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        y = (self.linear(x) - self.offset).mean(dim=1, keepdim=True)
        return F.gelu(torch.logsumexp(y, dim=1, keepdim=True)) + x.clone().detach()


class MaxCenter(_Model):
    """linear > max > minus its mean over the batch > gelu"""

    def forward(self, x: Tensor) -> Tensor:
        y = torch.max(self.linear(x), dim=1, keepdim=True).values
        return F.gelu(y - y.mean(dim=0, keepdim=True))


MODELS = {"lse-chain": LseChain, "gelu-softmax": GeluSoftmax, "mean-residual": MeanResidual, "max-center": MaxCenter}


def run(dtypes: Sequence[str], use_gpu: bool = True) -> bool:
    """Prints the demo. Returns whether every check passed."""
    no_gpu = why_no_gpu() if use_gpu else "The GPU is not used."
    if no_gpu is None:
        say(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Errors are relative, against float64.")
    else:
        say(f"{no_gpu} The regions run on the reference executor, on the CPU, with torch {torch.__version__}.")
        if missing := device.unavailable():
            say(f"No kernel is compiled: {missing}.")
    failed = []
    cases = {f"{name}, {dtype}": (name, dtype) for name, dtype in itertools.product(MODELS, dtypes)}
    for title, (name, dtype) in progress(cases):
        say(f"\n{title}: {MODELS[name].__doc__}")
        with torch.no_grad(), showing_fallbacks() as fallbacks:
            passed = _show(MODELS[name], getattr(torch, dtype), on_gpu=no_gpu is None)
        if fallbacks or not passed:
            failed.append(f"{name} in {dtype}")
    say(f"\nFAILED: {', '.join(failed)}." if failed else "\nEvery result passes the numerics test.")
    if no_gpu:
        say("Nothing was timed, and no kernel was run: that needs an NVIDIA GPU from sm_80 on.")
    return not failed


def _show(make: type[_Model], dtype: torch.dtype, on_gpu: bool) -> bool:
    width, options = (_GPU_WIDTH, {}) if on_gpu else (_CPU_WIDTH, _REFERENCE)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model, x = make(width).to(dtype), torch.rand(width // make.width_per_row, width, dtype=dtype)

    regions = explain(model, options=options)(x).regions
    if not regions:
        field("FAILED", "the matmul was not found")
        return False
    (region,) = regions
    field("M x K x N", " x ".join(map(str, region.shape)))
    if region.fused and region.program is not None:
        start = "matmul" if region.program.products else "no matmul (by algebra)"
        field("fused", " > ".join([start, *region.ops]))
    else:
        field("not fused", region.reason)
    built = not region.fused or device.unavailable() is not None or _show_kernels(region, on_gpu)

    contenders: dict[str, Callable[[Tensor], Tensor]] = {"eager": model}
    if on_gpu:
        contenders["Inductor"] = torch.compile(model)
    contenders["fxfuse"] = torch.compile(model, backend="fxfuse", options=options)
    calls = {name: functools.partial(contender, x) for name, contender in contenders.items()}
    accurate = show_errors({name: call() for name, call in calls.items()}, model, [x])
    if on_gpu:
        _show_times(calls, region)
    return built and accurate


def _show_kernels(region: RegionReport, on_gpu: bool) -> bool:
    from fxfuse.runtime import compiler  # it needs NVRTC

    assert region.program is not None
    gpu = device.gpu_of(torch.cuda.current_device()) if on_gpu else H100
    for launch in plan(region.program, region.layouts, region.sizes, gpu).launches:
        try:
            binary = compiler.build(launch.kernel, gpu.architecture)
        except compiler.CompileError as error:
            field("FAILED", str(error))
            return False
        spills = f", {binary.spill_bytes} bytes spilled" if binary.spill_bytes else ""
        field("compiled", f"{launch.kernel.name} ({gpu.architecture}, {binary.registers} registers{spills})")
    return True


def _show_times(calls: dict[str, functools.partial[Tensor]], region: RegionReport) -> None:
    times = timing.device_times(calls)
    field("time", ", ".join(f"{name} {microseconds:.0f} us" for name, microseconds in times.items()))
    ratios = ", ".join(f"{times[name] / times['fxfuse']:.2f}x over {name}" for name in ("eager", "Inductor"))
    if region.fused and region.program is not None:
        split = region.program.precision == "split"
        source = "algebra" if not region.program.products else "float32 on tensor cores" if split else "fusion"
        ratios += f" ({source})"
    field("speedup", ratios)
