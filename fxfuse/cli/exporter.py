"""Exports a model file, and loads the result again."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxfuse.cli.model_file import SEED, ModelFile
from fxfuse.export.trace import trace
from fxfuse.export.writer import write
from fxfuse.failure import UsageError
from fxfuse.kernels.target import Gpu
from fxfuse.options import Options
from fxfuse.passes.judge import Judge

_FORCIBLE = ("does_not_pay", "slow_sweeps", "saves_no_traffic")  # the refusals that --force is worth overruling


def export(file: ModelFile, model: nn.Module, inputs: Sequence[Any], options: Options, gpu: Gpu) -> tuple[str, str]:
    """The exported file's text, and a summary of what is fused. It needs no GPU, and computes nothing."""
    judge = Judge(dataclasses.replace(options, executor="auto"), may_pad=False, gpu=gpu)
    with file.blamed("tracing Model as one graph"):
        traced = trace(model, inputs, judge)
    if not any(region.fused for region in traced.report.regions):
        forcible = any(region.code in _FORCIBLE for region in traced.report.regions)
        hint = "\n\n--force takes regions that would not pay." * forcible
        raise UsageError(f"nothing is fused, so there is nothing to export.\n\n{traced.report.details()}{hint}")
    return write(file.source, model, inputs, traced, gpu), str(traced.report)


def load(text: str) -> types.ModuleType:
    """Runs an exported file's text as a module. Its kernels are built at their first call."""
    module = types.ModuleType("fxfuse_exported")
    exec(compile(text, "<exported>", "exec", dont_inherit=True), vars(module))
    return module


def instantiate(exported: types.ModuleType, like: nn.Module, device: str, dtype: torch.dtype | None) -> nn.Module:
    """Its ModelNew, with the weights and the mode of `like`, which `ModelFile.instantiate` made."""
    torch.manual_seed(SEED)  # for the tensors that are not in the state dict
    model: nn.Module = exported.ModelNew(*exported.get_init_inputs()).to(device=device, dtype=dtype)
    model.load_state_dict(like.state_dict())
    return model if like.training else model.eval()
