"""Draws a small model at random: a linear layer and what follows it, at any size, in any dtype."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Model

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "autocast": torch.float32}
_ROWS = (2, 8, 32, 128, 512, 1024, 3000, 4096, 8192, 12608, 20000, 50000)
_WIDTHS = (10, 64, 128, 192, 256, 384, 512, 768, 1000, 1024, 1152, 1280, 2048, 2560, 3072, 3584, 4096, 5120)


@dataclass(frozen=True)
class _Tail:
    function: Callable[..., Tensor]  # of the layers, the first linear layer's result, and `other` if there is one
    layers: Callable[[int, int], nn.Module] = lambda k, n: nn.Identity()
    other: Callable[[int, int], Tensor] | None = None  # a second input, for this many rows and columns


def _layers(layers: Callable[[int, int], nn.Module]) -> _Tail:
    return _Tail(lambda layers, y: layers(y), layers)


def _scale(k: int, n: int) -> nn.Module:
    return Model(lambda p, y: y * p.scale, scale=nn.Parameter(torch.randn(n)))


TAILS = {
    "relu": _layers(lambda k, n: nn.ReLU()),
    "gelu > linear": _layers(lambda k, n: nn.Sequential(nn.GELU(), nn.Linear(n, k))),
    "scale + residual": _Tail(lambda scale, y, skip: scale(y) + skip, _scale, torch.randn),
    "layer norm": _layers(lambda k, n: nn.LayerNorm(n)),
    "layer norm > linear": _layers(lambda k, n: nn.Sequential(nn.LayerNorm(n), nn.Linear(n, k))),
    "rms norm": _layers(lambda k, n: nn.RMSNorm(n)),
    "batch norm": _layers(lambda k, n: nn.BatchNorm1d(n)),
    "softmax": _layers(lambda k, n: nn.Softmax(-1)),
    "cross-entropy": _Tail(lambda _, y, labels: F.cross_entropy(y, labels), other=lambda m, n: torch.randint(n, (m,))),
    "mse": _Tail(lambda _, y, wanted: F.mse_loss(y, wanted), other=torch.randn),
    "normalize": _Tail(lambda _, y: F.normalize(y)),
}


@dataclass(frozen=True)
class Draw:
    tail: str  # a key of TAILS
    precision: str  # a key of DTYPES; under "autocast" weights and inputs are float32, and products bfloat16
    shape: tuple[int, int, int]  # M, K, N
    train: bool
    compiled_at: int | None = None  # if set, the rows are dynamic, and the first call has this many

    def __str__(self) -> str:
        parts = [self.tail, self.precision, " x ".join(map(str, self.shape)), *["training"] * self.train]
        return ", ".join(parts) + f", compiled at {self.compiled_at} rows" * bool(self.compiled_at)

    def model(self) -> nn.Module:
        tail, (_, k, n) = TAILS[self.tail], self.shape

        def forward(p: Model, x: Tensor, *other: Tensor) -> Tensor:
            return tail.function(p.tail, p.linear(x), *other)

        return Model(forward, linear=nn.Linear(k, n), tail=tail.layers(k, n)).to(DTYPES[self.precision])

    def inputs(self, rows: int) -> list[Tensor]:
        """Inside a network the first needs its gradient too."""
        other, (_, k, n), dtype = TAILS[self.tail].other, self.shape, DTYPES[self.precision]
        rest = [other(rows, n)] if other else []
        x = torch.randn(rows, k, dtype=dtype, requires_grad=self.train)
        return [x, *(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in rest)]

    @contextlib.contextmanager
    def mode(self, device: str) -> Iterator[None]:
        """For the forward pass."""
        autocast = torch.autocast(device, torch.bfloat16, enabled=self.precision == "autocast")
        with torch.set_grad_enabled(self.train), autocast:
            yield


def draw(seed: int) -> Draw:
    rng = random.Random(seed)
    shape = draw_shape(rng)
    compiled_at = _size(rng, _ROWS) if rng.random() < 0.25 else None
    return Draw(rng.choice([*TAILS]), rng.choice([*DTYPES]), shape, rng.random() < 0.5, compiled_at)


def draw_shape(rng: random.Random) -> tuple[int, int, int]:
    return _size(rng, _ROWS), _size(rng, _WIDTHS), _size(rng, _WIDTHS)


def _size(rng: random.Random, usual: tuple[int, ...]) -> int:
    """Half are usual sizes. The rest lie anywhere between two of those, and half of them are multiples of 8."""
    if rng.random() < 0.5:
        return rng.choice(usual)
    index = rng.randrange(len(usual) - 1)
    size = round(math.exp(rng.uniform(math.log(usual[index]), math.log(usual[index + 1]))))
    return size if rng.random() < 0.5 else -(-size // 8) * 8
