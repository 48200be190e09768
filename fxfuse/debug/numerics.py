"""The numerics test: a result's error against float64 may be at most twice eager PyTorch's.

Errors are norms, because an elementwise tolerance passes a tensor of zeros for a wide softmax.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxfuse.host.dispatch import changing_results

SPLIT_ERROR = 2.0**-19  # the relative error that a split float32 product may have

_MATMULS = {"aten.linear", "aten.matmul", "aten.addmm", "aten.mm", "aten.bmm", "aten.baddbmm"}
_NEAR_TIES = 1e-3  # the share of indices that may tip even where none of eager's does
_PORTION = 1 << 24  # elements converted to float64 at a time
_FEW = 64  # with this many elements, two equally good results differ by 2x less than once in a million


def relative_error(got: Tensor, want: Tensor) -> float:
    """The norm of `got - want` over the norm of `want`, in float64, over the elements that are finite in both."""
    if got.shape != want.shape:
        raise ValueError(f"cannot compare shape {tuple(got.shape)} with {tuple(want.shape)}")
    return _ratio(*_norms(got, want))


def share_differing(got: Tensor, want: Tensor) -> float:
    """The error of integers and bools."""
    return int((got != want).sum()) / max(got.numel(), 1)


def check_indices(got: Tensor, eager: Tensor, exact: Tensor) -> None:
    """For results that rounding may tip, such as an argmax: twice as many as eager's may differ from float64's."""
    _check_shapes(got, eager, exact)
    ours, theirs = share_differing(got, exact), share_differing(eager, exact)
    if ours > 2 * theirs + _NEAR_TIES:
        raise AssertionError(f"{ours:.2%} of the elements differ from float64's, against eager's {theirs:.2%}")


def check_numerics(got: Tensor, eager: Tensor, exact: Tensor, *, allowance: float = 0.0) -> None:
    """Raises AssertionError unless `got` is as good an answer as `eager`; `exact` is the float64 answer.

    Shape, dtype, NaNs and infinities must be eager's. The relative error may be twice eager's, or `allowance`, or
    one rounding of the dtype, whichever is largest. Integers and bools must equal eager's.
    """
    _check_shapes(got, eager, exact)
    if not got.is_floating_point():
        _check_same(got, eager, "values", got, eager)
        return
    if got.itemsize == 1:  # PyTorch has few ops for 8-bit floats
        got, eager = got.float(), eager.float()
    for name, test in (("NaNs", torch.isnan), ("+inf", torch.isposinf), ("-inf", torch.isneginf)):
        _check_same(test(got), test(eager), f"places of {name}", got, eager)

    # A mask value such as finfo.min would swamp the norm, and one rounding of it would excuse any other error.
    counted = (got != eager) | (eager.abs() < torch.finfo(eager.dtype).max / 2)
    error, size = _norms(got, exact, counted)
    eager_error, _ = _norms(eager, exact, counted)
    # Absolute norms still compare where the exact result is zero.
    limit = max(2 * eager_error, max(allowance, _floor(got)) * size)
    if error > limit:
        raise AssertionError(
            f"the relative error against float64 is {_ratio(error, size):.3g}, over the limit of "
            f"{_ratio(limit, size):.3g}: eager's is {_ratio(eager_error, size):.3g}, the allowance is {allowance:.3g}, "
            f"and the exact {list(got.shape)} result has norm {size:.3g}"
        )


def split_allowance(run_exact: Callable[[], Tensor]) -> float:
    """The relative error of a float64 call when each of its products is off by SPLIT_ERROR: float32's `allowance`."""
    seeds = itertools.count(1)  # of each product's noise, so that the caller's generator is left alone

    def disturb(name: str, args: Any, result: Any) -> Any:
        if name not in _MATMULS:
            return result
        generator = torch.Generator(result.device).manual_seed(next(seeds))
        noise = torch.randn(result.shape, generator=generator, dtype=result.dtype, device=result.device)
        return result * (1 + SPLIT_ERROR * noise)

    with changing_results(disturb):
        disturbed = run_exact()
    return relative_error(disturbed, run_exact())


def _floor(result: Tensor) -> float:
    """The relative error that is allowed however small eager's is."""
    rounding = torch.finfo(result.dtype).eps / 2
    if result.numel() >= _FEW:
        return rounding
    # On a few elements eager's error is one draw, and may be near zero by luck. Take it as no less than what is
    # typical: one rounding of the result, or a few in the float32 arithmetic that leads to it.
    return 2 * max(rounding, 2 * torch.finfo(torch.float32).eps)


def _check_shapes(got: Tensor, eager: Tensor, exact: Tensor) -> None:
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        raise AssertionError(f"got {got.dtype}{list(got.shape)}, but eager gives {eager.dtype}{list(eager.shape)}")
    if exact.shape != eager.shape:
        raise ValueError(f"the exact result has shape {tuple(exact.shape)}, not {tuple(eager.shape)}")


def _check_same(ours: Tensor, theirs: Tensor, what: str, got: Tensor, eager: Tensor) -> None:
    differ = ours != theirs
    if differ.any():
        first = tuple(differ.nonzero()[0].tolist())
        raise AssertionError(
            f"the {what} differ from eager's in {int(differ.sum())} of {got.numel()} elements: "
            f"at {list(first)} got {got[first].item()}, but eager gives {eager[first].item()}"
        )


def _norms(got: Tensor, want: Tensor, counted: Tensor | None = None) -> tuple[float, float]:
    """The norms of the error and of `want`."""
    got, want = got.detach().reshape(-1), want.detach().reshape(-1)
    counted = None if counted is None else counted.reshape(-1)
    error = size = 0.0
    for start in range(0, got.numel(), _PORTION):
        part = slice(start, start + _PORTION)
        ours, theirs = got[part].double(), want[part].to(got.device, torch.float64)
        keep = ours.isfinite() & theirs.isfinite()
        if counted is not None:
            keep &= counted[part]
        error = math.hypot(error, _norm((ours - theirs).where(keep, 0)))
        size = math.hypot(size, _norm(theirs.where(keep, 0)))
    return error, size


def _norm(values: Tensor) -> float:
    """Scaled by the largest element, so that the squares neither overflow nor vanish."""
    largest = values.abs().max().item()
    return largest * (values / largest).norm().item() if 0 < largest < math.inf else largest


def _ratio(error: float, size: float) -> float:
    if size == 0:
        return math.inf if error else 0.0
    return error / size
