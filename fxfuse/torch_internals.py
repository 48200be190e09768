"""The private PyTorch APIs outside the compiler: symbolic sizes, fake tensors, operator schemas, streams, settings.

Those of the compiler itself are in `inductor.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def expression(size: torch.SymInt) -> Any:
    return size.node.expr


def examples(size: Any) -> dict[Any, Any]:
    """The value of each of a SymInt's symbols in the call that is being compiled.

    One that depends on data has none, and nor has the ragged length of a jagged tensor.
    """
    import sympy  # slow to import, and a saved program runs without it

    known = size.node.shape_env.backed_var_to_val
    values = {symbol: known.get(symbol) for symbol in expression(size).free_symbols}
    return {symbol: sympy.Integer(value) for symbol, value in values.items() if isinstance(value, int | sympy.Integer)}


def bounds(size: Any) -> dict[Any, tuple[Any, Any]]:
    """The least and the most that each of a SymInt's symbols may be, by the guards so far. The most may be infinite."""
    ranges = size.node.shape_env.var_to_range
    return {symbol: (ranges[symbol].lower, ranges[symbol].upper) for symbol in expression(size).free_symbols}


def guarded_equations(size: Any) -> list[Any]:
    """The two sides of each equation between sizes that the graph of this SymInt already depends on."""
    env = size.node.shape_env
    return [fact.args for fact in (env.replace(each.expr) for each in env.guards) if fact.is_Equality]


def guard(size: Any, fact: Any) -> None:
    """Makes the graph of this SymInt depend on a fact that holds in the call that is being compiled."""
    size.node.shape_env.evaluate_expr(fact)


def example_offset(tensor: Tensor) -> int:
    offset = tensor.storage_offset()
    return (offset.node.hint or 0) if isinstance(offset, torch.SymInt) else offset


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Steps out of the compiler's tracing modes."""
    with _disable_current_modes(), no_python_dispatcher():
        yield


@contextlib.contextmanager
def fake_tensors(like: Any) -> Iterator[None]:
    """Computes the metadata of new nodes, in the mode of the fake tensor `like`, without adding shape guards."""
    mode = like.fake_mode
    with (
        mode,
        enable_python_dispatcher(),
        mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext(),
    ):
        yield


class _ChangingResults(TorchDispatchMode):
    def __init__(self, change: Callable[[str, Any, Any], Any]) -> None:
        super().__init__()
        self.change = change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.change(str(func.overloadpacket), args, func(*args, **(kwargs or {})))


def changing_results(change: Callable[[str, Any, Any], Any]) -> contextlib.AbstractContextManager[object]:
    """Passes each operator's name, such as "aten.mm", its arguments and its result through `change`."""
    return _ChangingResults(change)


def rounded(number: float, dtype: torch.dtype) -> float:
    with real_tensors():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


@functools.cache
def parameters(op: Any) -> dict[str, Any]:
    """The names of an operator's parameters, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def is_mutation(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return is_higher_order(node.target) and "mutation" in node.target.__name__  # type: ignore[union-attr]


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def current_stream(device_index: int) -> int:
    """The stream's handle. The public way builds a Stream object, which costs more than a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def fp32_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, in a third of the time."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


def reserved_multiprocessors() -> int | None:
    return torch._C._get_sm_carveout_experimental()


def keep_busy(cycles: int) -> None:
    """Queues a kernel that does nothing for so long."""
    torch.cuda._sleep(cycles)
