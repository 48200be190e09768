"""Decides which regions to take: can they run here, and do they pay?"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxfuse.failure import Topic, warn_once
from fxfuse.host import config, inductor
from fxfuse.ir.extent import LEFT, ProgramError
from fxfuse.ir.program import Program
from fxfuse.kernels.cost.estimate import estimate, may_be_optional
from fxfuse.kernels.cost.rival import is_bare
from fxfuse.kernels.target import Gpu, Layout
from fxfuse.options import Options
from fxfuse.patterns.region import Region
from fxfuse.reasons import Why
from fxfuse.runtime import device, op
from fxfuse.runtime.settings import MIN_SPLIT_DEPTH, Settings


def layouts(region: Region) -> tuple[Layout, ...]:
    return tuple(map(Layout.of_example, region.example_inputs))


class Judge:
    """With `gpu`, it judges as if every tensor were on that GPU, and prepares nothing."""

    def __init__(self, options: Options, may_pad: bool = True, gpu: Gpu | None = None) -> None:
        self.options, self.gpu = options, gpu
        self.uses_kernels = options.executor != "reference"
        # A backward is compiled later, but is cached under its forward's key. So it is judged by the same settings.
        self.settings = Settings.now()
        self.may_pad = may_pad and not self.settings.offloads
        # Equal layers ask the same questions. That of other sizes takes about 0.1 s.
        self._estimate = functools.cache(estimate)
        self._losses: dict[object, str | None] = {}

    @property
    def operator(self) -> Callable[..., Any]:
        """What stands for a region in the graph."""
        return op.interpreted if not self.uses_kernels else op.tuned if config.autotunes() else op.fused

    def precision(self, matmul: fx.Node) -> str:
        """Raises ProgramError if a setting of PyTorch's or of Inductor's rules out every region of this matmul."""
        if option := config.exacting_option():
            raise ProgramError(Why.EXACT_BITS(option=option))
        return self.settings.precision(matmul.meta["val"].dtype)

    def gpu_for(self, program: Program | None, where: torch.device) -> Gpu | None:
        """None for the reference executor. Raises ProgramError if the options or the device rule the Program out."""
        if (
            program
            and program.products
            and program.precision in ("split", "promoted")
            and self.options.fp32 == "native"
        ):
            raise ProgramError(Why.FP32_NATIVE())
        return (self.gpu or _gpu_of(where)) if self.uses_kernels else None

    def refusal(self, region: Region) -> str | None:
        program = region.program
        try:
            if (gpu := self.gpu_for(program, region.device)) is None:
                return None
            cost = self._estimate(program, layouts(region), region.example_sizes, gpu, region.baseline)
        except ProgramError as error:
            return error.reason
        if self.options.force:
            return None
        depth = region.example_inputs[program.products[0].args[0].position].shape[-1] if program.products else None
        if program.precision == "split" and depth is not None and depth < MIN_SPLIT_DEPTH:
            return Why.SHORT_K(k=depth)
        unaligned = not region.baseline.aligned or any(region.baseline.padding)  # we may win on the product itself
        if not region.saves_traffic and program.precision != "split" and not unaligned:
            return Why.SAVES_NO_TRAFFIC()
        if not cost.pays and is_bare(program):
            return Why.BARE_PRODUCT()
        if cost.slow_sweeps:
            return Why.SLOW_SWEEPS()
        if not cost.pays:
            return Why.DOES_NOT_PAY(ours=cost.ours_us, inductor=cost.inductor_us)
        key = (program, layouts(region), region.baseline, tuple(operand.shape for operand in region.inputs))
        if key not in self._losses:
            self._losses[key] = _loss_at_other_sizes(self.as_taken(region), gpu)
        return self._losses[key]

    def as_taken(self, region: Region) -> Region:
        """With dynamic sizes a region meets calls at which it would lose, and may leave those to cuBLAS."""
        dynamic = any(not isinstance(size, int) for operand in region.inputs for size in operand.shape)
        if not dynamic or self.options.force or not self.uses_kernels:
            return region
        optional = may_be_optional(region.program, layouts(region), region.example_sizes, region.baseline)
        return dataclasses.replace(region, program=dataclasses.replace(region.program, optional=optional))

    def start_building(
        self, program: Program, inputs: Sequence[Layout], sizes: Sequence[int], where: torch.device
    ) -> None:
        """For a call that is no region. Its first run waits for the kernels, and reports any failure."""
        if self.uses_kernels and self.gpu is None:
            from fxfuse.runtime import executor

            executor.prepare(program, inputs, sizes, _index(where))

    def prepare(self, regions: Sequence[Region], wait: bool = True) -> list[str | None]:
        """Compiles the regions' kernels side by side. Returns, for each region, why it cannot run, or None.

        Without `wait` they may go on compiling while Inductor works. If one then fails, the pass is run again.
        """
        if not self.uses_kernels or self.gpu is not None or not regions:
            return [None] * len(regions)
        from fxfuse.runtime import executor  # it needs the CUDA bindings, which only a GPU calls for

        failures: list[str | None] = [None] * len(regions)
        jobs = {}
        for i, region in enumerate(regions):
            with _noting_failure(failures, i):
                jobs[i] = executor.prepare(region.program, layouts(region), region.example_sizes, _index(region.device))
        if not wait and not any(failures) and inductor.postpone([job.result for job in jobs.values()]):
            return failures
        for i, job in jobs.items():
            with _noting_failure(failures, i):
                job.result()
        if first := next(filter(None, failures), None):
            inductor.keep_out_of_cache()
            warn_once(Topic("build", f"a region stays with Inductor, because {first}"))
        return failures


class AsIfOn(Judge):
    """Takes the regions that a GPU would, and runs them on the reference executor, wherever the tensors are."""

    def __init__(self, options: Options, gpu: Gpu) -> None:
        super().__init__(dataclasses.replace(options, executor="reference"), gpu=gpu)
        self._judge = Judge(options, gpu=gpu)

    def refusal(self, region: Region) -> str | None:
        return self._judge.refusal(region)


def _loss_at_other_sizes(region: Region, gpu: Gpu) -> str | None:
    """A region with dynamic sizes stays in the graph for all of them, so it must not lose at any."""
    left = next(value.position for value in region.program.values if value.extent == LEFT)
    for inputs, sizes in region.other_calls():
        with contextlib.suppress(ProgramError):  # past the kernels' limits
            cost = estimate(region.program, tuple(map(Layout.of_example, inputs)), sizes, gpu, region.baseline)
            if cost.may_lose:
                shape = " x ".join(map(str, (sizes[0], inputs[left].shape[-1], sizes[1])))
                return Why.MIGHT_LOSE(shape=shape, ours=cost.ours_us, inductor=cost.inductor_us)
    return None


@contextlib.contextmanager
def _noting_failure(failures: list[str | None], index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures[index] = Why.BUILD_FAILED(error=error)


def _index(where: torch.device) -> int:
    return torch.cuda.current_device() if where.index is None else where.index


def _gpu_of(where: torch.device) -> Gpu:
    if where.type != "cuda" or torch.version.hip:
        raise ProgramError(Why.NOT_ON_GPU(device=where))
    gpu = device.gpu_of(_index(where))
    if gpu.refusal:
        raise ProgramError(gpu.refusal)
    if missing := device.unavailable():
        warn_once(f"everything stays with Inductor: {missing}")
        raise ProgramError(missing)
    return gpu
