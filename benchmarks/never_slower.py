"""Times Inductor and fxfuse on models drawn at random. The exit status is 1 if fxfuse is slower on any, or wrong."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import json
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor, nn

from benchmarks import inductor
from benchmarks.draws import Draw, draw
from benchmarks.trial import Step, compiled_apart
from benchmarks.turns import side_by_side
from fxfuse.backend import backend
from fxfuse.debug.numerics import relative_error
from fxfuse.runtime import timing

# A draw is slower if it is past both of these. Less is within the noise of timing.
_LEAST_SPEEDUP, _LEAST_LOSS_US = 0.97, 1.5
_WRONG = 0.05  # a coarse guard, so that a wrong answer does not count as a fast one
_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Outcome:
    seed: int
    inductor_us: float
    fxfuse_us: float
    regions: int
    difference: float  # between the two outputs, relative to Inductor's

    @property
    def speedup(self) -> float:
        return self.inductor_us / self.fxfuse_us

    @property
    def slower(self) -> bool:
        return self.speedup < _LEAST_SPEEDUP and self.fxfuse_us - self.inductor_us > _LEAST_LOSS_US

    @property
    def wrong(self) -> bool:
        return self.difference > _WRONG

    def __str__(self) -> str:
        times = f"{self.speedup:.2f}x, {self.fxfuse_us:.1f} us against {self.inductor_us:.1f}, {self.regions} fused"
        return f"{self.seed}: {draw(self.seed)}: {times}" + ", SLOWER" * self.slower + ", WRONG" * self.wrong


def contenders(drawn: Draw, device: str = "cuda", **options: Any) -> tuple[dict[str, Step], int]:
    """Inductor's step and fxfuse's, both compiled and warm, and the number of regions in fxfuse's."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = drawn.model().train(drawn.train), drawn.inputs(drawn.shape[0])
        first = drawn.inputs(drawn.compiled_at) if drawn.compiled_at else inputs
    for tensor in [*first, *inputs] if drawn.compiled_at else ():
        inductor.mark_dynamic(tensor, 0)
    ours, theirs = compiled_apart(backend=backend, options=options), compiled_apart()
    regions = inductor.count_regions(_step(drawn, ours, model, first))
    _step(drawn, theirs, model, first)()
    steps = {"inductor": _step(drawn, theirs, model, inputs), "fxfuse": _step(drawn, ours, model, inputs)}
    for step in [*steps.values()] * 2:
        step()
    return steps, regions


def _step(drawn: Draw, forward: Callable[..., Tensor], model: nn.Module, inputs: Sequence[Tensor]) -> Step:
    leaves, device = [inputs[0], *model.parameters()], inputs[0].device

    def run() -> list[Tensor]:
        with drawn.mode(device.type):
            output = forward(model, *inputs)
        if not drawn.train:
            return [output]
        return [output.detach(), *torch.autograd.grad(output, leaves, _upstream(output.shape, output.dtype, device))]

    return run


@functools.lru_cache(maxsize=1)
def _upstream(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The output's gradient. Both contenders read the same tensor, as they do their inputs."""
    return torch.randn(shape, dtype=dtype, device=device)


def measure(seed: int, lock: Path) -> Outcome:
    warnings.filterwarnings("ignore", "TensorFloat32|Mismatch dtype")
    warnings.filterwarnings("error", "fxfuse")  # or a fallback would be timed as if it were the kernels
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    with inductor.autotuning_in_turn(lock):
        steps, regions = contenders(draw(seed))
    with inductor.turn(lock):
        difference = relative_error(steps["fxfuse"]()[0], steps["inductor"]()[0])
        times = timing.device_times(steps, _SECONDS)
    return Outcome(seed, times["inductor"], times["fxfuse"], regions, difference)


def _run(seeds: Sequence[int], workers: int, file: TextIO) -> dict[int, Outcome]:
    """Prints each outcome, and writes it to the file. A draw that fails has none."""
    outcomes = {}
    for done, (seed, job) in enumerate(side_by_side(measure, seeds, workers), 1):
        if error := job.exception():
            print(f"{done}/{len(seeds)} {seed}: {draw(seed)}: FAILED with {error!r}", flush=True)
        else:
            outcomes[seed] = job.result()
            print(json.dumps(dataclasses.asdict(outcomes[seed])), file=file, flush=True)
            print(f"{done}/{len(seeds)} {outcomes[seed]}", flush=True)
    return outcomes


def summary(outcomes: Sequence[Outcome]) -> str:
    fused = [each.speedup for each in outcomes if each.regions]
    lines = [
        f"{sum(each.slower for each in outcomes)} of {len(outcomes)} draws are slower, "
        f"and {sum(each.wrong for each in outcomes)} wrong. {len(fused)} have a region. The speedup's geometric mean "
        f"is {statistics.geometric_mean(each.speedup for each in outcomes):.2f}, "
        f"and {statistics.geometric_mean(fused or [1]):.2f} over those. The lowest:",
        *map(str, sorted(outcomes, key=lambda each: each.speedup)[:10]),
    ]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.never_slower", description=__doc__)
    add = parser.add_argument
    add("--first", type=int, default=0, metavar="SEED", help="the first seed (default: %(default)s)")
    add("--count", type=int, default=300, help="how many draws (default: %(default)s)")
    add("--workers", type=int, default=max(1, len(os.sched_getaffinity(0)) - 1), help="draws compiled at once")
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for draws.jsonl")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU, and PyTorch sees none")
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "draws.jsonl").open("w") as file:
        outcomes = _run(range(args.first, args.first + args.count), args.workers, file)
        # A worker's first calls cannot wait for their turn, and now and then disturb another's long kernel.
        if suspects := [seed for seed, outcome in outcomes.items() if outcome.slower]:
            print(f"\nTiming {len(suspects)} again, with the GPU to itself:")
            outcomes |= _run(suspects, 1, file)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}. {summary([*outcomes.values()])}")
    return int(len(outcomes) < args.count or any(each.slower or each.wrong for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
