"""What a benchmark case is: a model, its inputs, and the target that it is held to."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

# What weights and inputs are made in.
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "autocast": torch.float32}

# Every dimension of a case goes through one of these, so that the same case can be built small.
Size = Callable[[int], int]


class Model(nn.Module):
    """Named parts and a function of them: `Model(lambda m, x: m.linear(x).relu(), linear=nn.Linear(8, 8))`."""

    def __init__(self, function: Callable[..., Tensor], **parts: nn.Module | nn.Parameter) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self, *inputs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Caller:
    """The user's own code around a call of the model. It is timed, but not compiled."""

    keywords: Callable[..., dict[str, Any]]  # from the inputs, the model's arguments
    result: Callable[..., Tensor]  # from all that the model returns, and then the inputs, the tensor that is wanted
    autocast: bool = False  # to bf16, around the forward pass only


@dataclass
class Workload:
    model: nn.Module
    inputs: tuple[Tensor, ...]
    upstream: Tensor | None = None  # the gradient of the output, when training on one that is not a scalar
    pieces: int = 1  # the float64 answer is put together from this many slices of the batch, to fit
    terms: Tensor | None = None  # how many terms of a mean loss each row of the batch has, if they differ
    rival: Callable[[], Tensor] | None = None  # the same function by cuBLASLt's own epilogue
    caller: Caller | None = None  # without one, the model takes the inputs in order and returns a tensor

    def call(self, function: Callable[..., Any], *first: Any) -> Any:
        """`function(*first, ...)`, with the model's arguments in place of the dots."""
        if self.caller is None:
            return function(*first, *self.inputs)
        # Entered anew for each call, or eager would keep its bf16 copies of the weights from one step to the next.
        with torch.autocast(self.inputs[0].device.type, torch.bfloat16, enabled=self.caller.autocast):
            return function(*first, **self.caller.keywords(*self.inputs))

    def output(self, forward: Callable[..., Any] = nn.Module.__call__) -> Tensor:
        """The result of the forward pass, which `forward(model, ...)` runs."""
        returned = self.call(forward, self.model)
        return self.caller.result(returned, *self.inputs) if self.caller else returned

    @property
    def leaves(self) -> list[Tensor]:
        """What a training step differentiates by."""
        return [tensor for tensor in (*self.inputs, *self.model.parameters()) if tensor.requires_grad]


@dataclass(frozen=True)
class Must:
    """The least that fxfuse has to reach."""

    speedup: float
    over: str = "inductor"
    peak_mib: int | None = None


@dataclass(frozen=True)
class Case:
    group: str
    label: str
    precision: str  # a key of DTYPES
    shape: str
    make: Callable[[Size], Workload]
    gib: float  # a generous guess at the GPU memory that compiling and warming up need
    must: Must | None = None
    train: bool = False
    algebra: bool = False  # whether the matmul can be removed altogether
    force: bool = False
    low_memory: bool = False
    loss_only: bool = False  # whether fxfuse's contender is `fxfuse.compile(model, loss_only=True)`
    wall: bool = False  # whether wall time is measured and held to the must too
    whole_model: bool = False  # it has attention, and compiles several times more slowly than a block
    dropout: bool = False  # each contender draws its own masks, so there is no one right answer to compare with

    @property
    def name(self) -> str:
        return f"{self.group}/{self.label}/{self.precision}"

    @property
    def source(self) -> str:
        """Where a speedup would mostly come from."""
        return "algebra" if self.algebra else "fp32 splitting" if self.precision == "fp32" else "fusion"

    def build(self, device: str, cap: int | None = None) -> Workload:
        """Creates weights and inputs directly on the device, with no dimension over `cap`."""
        torch.manual_seed(0)
        default = torch.get_default_dtype()
        torch.set_default_dtype(DTYPES[self.precision])
        try:
            with torch.device(device):
                return self.make(lambda size: min(size, cap or size))
        finally:
            torch.set_default_dtype(default)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """PyTorch's global state for this case, set outside the calls so that none of them pays for it."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")
        try:
            with torch.set_grad_enabled(self.train):
                yield
        finally:
            torch.set_float32_matmul_precision(before)


def shape_text(shape: tuple[int, int, int]) -> str:
    return " x ".join(map(str, shape))


def footprint(shape: tuple[int, int, int], precision: str) -> float:
    """GiB for an M x K x N layer: its operands, a few products, and the copies that Inductor's autotuning makes."""
    m, k, n = shape
    elements = 2 * m * k + 2 * k * n + 3 * m * n
    return 0.5 + math.ceil(elements * DTYPES[precision].itemsize / 2**28) / 4


def upcast(tensor: Tensor) -> Tensor:
    """`tensor.float()`, except that the float64 reference stays float64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
