"""One case in one process: compile its contenders, then measure them."""

from __future__ import annotations

import copy
import gc
import math
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import fxfuse
from benchmarks import accuracy, inductor
from benchmarks.case import Case, Workload
from benchmarks.masks import MASKS_ALONE
from benchmarks.result import Kernel, Result
from fxfuse.backend import backend
from fxfuse.runtime import timing

Step = Callable[[], list[Tensor]]  # returns the output and, when training, the gradients

SMALL = 64  # the cap on dimensions under which every case can still be built
_PROFILED_CALLS = 3


@dataclass(frozen=True)
class Settings:
    eager: bool = True
    masks: bool = True
    error: bool = True
    max_autotune: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # fxfuse's
    profile: bool = False
    explain: bool = False
    seconds: float = 0.4  # of device timing for each case
    # The rest lets the harness itself be tested with no GPU.
    device: str = "cuda"
    cap: int | None = None


class Trial:
    """Constructing one does all that can share the GPU with other processes. `measure` needs it alone."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self.case, self.settings, self.result = case, settings, Result()
        self.workload = case.build(settings.device, settings.cap)
        options = {**settings.options, **({"force": True} if case.force else {})}
        options |= {"memory": "low"} if case.low_memory else {}
        with case.settings():
            if settings.explain:
                self.result.explanation = str(self.workload.call(fxfuse.explain(self.workload.model, options=options)))
            # The backend is passed as a function, so that a checkout which is not installed can be measured.
            if case.loss_only:
                ours = step(with_loss_only(self.workload, options), case.train)
            else:
                ours = self._compiled(backend=backend, options=options)
            self.steps = {"fxfuse": ours, "inductor": self._compiled()}
            if case.whole_model and settings.masks:
                self.steps["masks"] = self._compiled(backend=backend, options=MASKS_ALONE)
            if settings.max_autotune:
                self.steps["max-autotune"] = self._compiled(mode="max-autotune-no-cudagraphs")
            self.result.regions = inductor.count_regions(self.steps["fxfuse"])
            for compiled in self.steps.values():
                compiled()
                compiled()
            self._load_libraries()
        gc.collect()

    def measure(self) -> Result:
        steps, result = dict(self.steps), self.result
        if self.settings.eager and not self.case.low_memory:  # eager would need over half the GPU
            steps["eager"] = step(self.workload, self.case.train)
        if rival := self.workload.rival:
            steps["cublaslt"] = lambda: [rival()]
        with self.case.settings():
            if self.settings.error:
                result.error = self._errors(steps)
            gradients = sum(leaf.nbytes for leaf in self.workload.leaves) if self.case.train else 0
            for name, call in steps.items():
                call()  # a library's first call may allocate a workspace that it keeps
                result.peak_mib[name] = (timing.peak_memory(call) - gradients) / 2**20
            if self.case.wall:
                times = timing.wall_times(steps)
                result.wall_us = {name: time.wall for name, time in times.items()}
                result.host_us = {name: time.host for name, time in times.items()}
            calls: dict[str, timing.Call] = {**steps, **self._cublas()}
            result.device_us = timing.device_times(calls, self.settings.seconds)
            if self.settings.profile:
                result.kernels = {name: kernels_of(call) for name, call in calls.items() if name != "eager"}
        return result

    def _compiled(self, **arguments: Any) -> Step:
        return step(self.workload, self.case.train, compiled_apart(dynamic=False, **arguments))

    def _load_libraries(self) -> None:
        """Runs a small copy of the case, so that CUDA loads kernels now and not while other workers wait."""
        small = self.case.build(self.settings.device, SMALL)
        call = step(small, self.case.train)
        if self.settings.error:
            accuracy.worst_error(call(), accuracy.exact_results(small, self.case.train))
        if self.settings.profile:
            kernels_of(call)

    def _errors(self, steps: dict[str, Step]) -> dict[str, float]:
        if self.case.dropout:  # whatever masks were drawn, a NaN or an infinity is wrong
            return {name: math.inf for name, call in steps.items() if not all(x.isfinite().all() for x in call())}
        exact = accuracy.exact_results(self.workload, self.case.train)
        return {name: accuracy.worst_error(call(), exact) for name, call in steps.items()}

    def _cublas(self) -> dict[str, timing.Call]:
        products = inductor.bare_matmuls(self.steps["inductor"])

        @torch.no_grad()
        def call() -> None:
            for product in products:
                product()

        if not products:
            return {}
        call()
        return {"cublas": call}


def compiled_apart(**arguments: Any) -> Callable[..., Any]:
    """`forward(model, ...)`, compiled with these arguments."""

    def forward(model: torch.nn.Module, *inputs: Tensor, **keywords: Any) -> Any:
        return model(*inputs, **keywords)

    # Dynamo keeps its cache on the code object, so with a shared one a call would check its rivals' entries.
    return torch.compile(types.FunctionType(forward.__code__.replace(), forward.__globals__), **arguments)


def with_loss_only(workload: Workload, options: Mapping[str, Any]) -> Workload:
    """`fxfuse.compile` works in place, so it gets a copy of the model that shares its weights."""
    twin = copy.deepcopy(workload.model, {id(weight): weight for weight in workload.model.parameters()})
    return replace(workload, model=fxfuse.compile(twin, options=options, dynamic=False, loss_only=True))


def step(workload: Workload, train: bool, forward: Callable[..., Any] = torch.nn.Module.__call__) -> Step:
    """`forward(model, ...)`, and then the backward pass if training."""
    leaves = workload.leaves

    def run() -> list[Tensor]:
        output = workload.output(forward)
        return [output.detach(), *torch.autograd.grad(output, leaves, workload.upstream)] if train else [output]

    return run


def kernels_of(call: timing.Call) -> list[Kernel]:
    """The device time of each kernel in one call, longest first. L2 is not flushed."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(_PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    kernels = [
        Kernel(event.key, event.count / _PROFILED_CALLS, event.self_device_time_total / _PROFILED_CALLS)
        for event in profiler.key_averages()
        if event.device_type == DeviceType.CUDA
    ]
    return sorted(kernels, key=lambda kernel: -kernel.microseconds)
