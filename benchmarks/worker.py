"""A worker process: it holds one case at a time, and touches the GPU only between a request and its answer."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks import inductor
from benchmarks.cases import CASES
from benchmarks.result import Result
from benchmarks.trial import Settings, Trial


class Bench:
    """The three requests of `pool.run`, for cases known by name."""

    def __init__(self, settings: Settings, lock: Path) -> None:
        self.settings, self.lock = settings, lock
        self.trial: Trial | None = None
        warnings.filterwarnings("ignore", "TensorFloat32")  # Inductor's advice on every fp32 case, from every worker
        warnings.filterwarnings("error", "fxfuse")  # or a fallback would be timed as if it were the kernels

    def prepare(self, name: str) -> None:
        with self._leaving_the_gpu_idle(), inductor.autotuning_in_turn(self.lock):
            self.trial = Trial(CASES[name], self.settings)

    def measure(self) -> Result:
        assert self.trial is not None
        with self._leaving_the_gpu_idle():
            return self.trial.measure()

    def release(self) -> None:
        with self._leaving_the_gpu_idle():
            self.trial = None
            torch.compiler.reset()
            gc.collect()

    @contextmanager
    def _leaving_the_gpu_idle(self) -> Iterator[None]:
        yield
        if self.settings.device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
