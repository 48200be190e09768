"""The float64 answer of a workload, and a contender's error against it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Workload
from fxfuse.debug.numerics import relative_error, share_differing


class WideExperts(torch.overrides.TorchFunctionMode):
    """Gives `torch._grouped_mm` the float64 that it lacks, for rows that are divided among experts."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch._grouped_mm or args[0].dtype != torch.float64:
            return function(*args, **kwargs or {})
        rows, weights, ends = args[0], args[1], args[2] if len(args) > 2 else kwargs["offs"]
        *runs, left_over = rows.tensor_split(ends.tolist())
        return torch.cat([*map(torch.mm, runs, weights), rows.new_zeros(len(left_over), weights.shape[-1])])


def exact_results(workload: Workload, train: bool) -> list[Tensor]:
    """The output and, when training, the gradients of the leaves, from the same rounded weights and inputs."""
    inputs = tuple(
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in workload.inputs
    )
    caller = workload.caller and replace(workload.caller, autocast=False)
    wide = Workload(copy.deepcopy(workload.model).double(), inputs, caller=caller)
    pieces, upstream = workload.pieces, workload.upstream
    terms = torch.ones(pieces) if workload.terms is None else workload.terms
    outputs = []
    for index in range(pieces):
        with WideExperts():
            output = replace(wide, inputs=tuple(x.chunk(pieces)[index] for x in inputs)).output()
        if pieces > 1 and output.dim() == 0:  # a mean
            output = output * (terms.chunk(pieces)[index].sum().item() / terms.sum().item())
        if train:
            output.backward(None if upstream is None else upstream.chunk(pieces)[index].double())
        outputs.append(output.detach())
    gradients = [leaf.grad for leaf in wide.leaves if leaf.grad is not None]
    return [torch.cat(outputs) if outputs[0].dim() else sum(outputs[1:], outputs[0]), *gradients]


def worst_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest relative error among the results. For indices it is the share that differ."""
    return max(_error(got, want) for got, want in zip(results, exact, strict=True))


def _error(got: Tensor, want: Tensor) -> float:
    if not got.is_floating_point():
        return share_differing(got, want)
    # relative_error skips what is not finite, so a result full of NaNs would look perfect.
    return relative_error(got, want) if (got.isfinite() == want.isfinite()).all() else float("inf")
