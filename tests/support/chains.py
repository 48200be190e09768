"""Draws random members of the family: a matmul, then a chain of steps, at a random shape, dtype and layout."""

import functools
import random
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from benchmarks.cases.quantised import scaled_mm

# Each step maps a matrix y, or a batch of them, to another. `side(y, kind)` gives an input shaped like its "row",
# "column" or "tile".
# None has a pole or a jump, so a small error in y stays small and the numerics test means something.
POINTWISE = {
    "relu": lambda y, side: F.relu(y),
    "leaky_relu": lambda y, side: F.leaky_relu(y, 0.1),
    "gelu": lambda y, side: F.gelu(y),
    "gelu_tanh": lambda y, side: F.gelu(y, approximate="tanh"),
    "silu": lambda y, side: F.silu(y),
    "sigmoid": lambda y, side: torch.sigmoid(y),
    "tanh": lambda y, side: torch.tanh(y),
    "mish": lambda y, side: F.mish(y),
    "softplus": lambda y, side: F.softplus(y),
    "elu": lambda y, side: F.elu(y),
    "hardswish": lambda y, side: F.hardswish(y),
    "clamp": lambda y, side: y.clamp(-1.5, 2),
    "affine": lambda y, side: 0.5 - y / 1.7,
    "root": lambda y, side: (y.abs() + 1).sqrt(),
    "log": lambda y, side: (y.abs() + 0.5).log(),
    "bell": lambda y, side: (-y.clamp(-2, 2).pow(2)).exp(),
    "twice": lambda y, side: y * torch.tanh(y) + y,
    "add_row": lambda y, side: y + side(y, "row"),
    "times_row": lambda y, side: side(y, "row") * y,
    "minus_column": lambda y, side: y - side(y, "column"),
    "over_column": lambda y, side: y / (side(y, "column").abs() + 1),
    "add_tile": lambda y, side: side(y, "tile") + y,
    "max_tile": lambda y, side: torch.maximum(y, side(y, "tile")),
    "mask": lambda y, side: y.masked_fill(side(y, "tile") > 1, -2),
    "where": lambda y, side: torch.where(side(y, "column") > 0, y, -y),
    "float": lambda y, side: y.float(),
    "transpose": lambda y, side: y.mT,
}
ALONG_AN_AXIS = {
    "sum": lambda y, dim: y.sum(dim, keepdim=True) / y.shape[dim] ** 0.5,
    "mean": lambda y, dim: y.mean(dim, keepdim=True),
    "amax": lambda y, dim: y.amax(dim, keepdim=True),
    "min": lambda y, dim: y.min(dim, keepdim=True).values,
    "logsumexp": lambda y, dim: y.logsumexp(dim, keepdim=True),
    "var": lambda y, dim: y.var(dim, correction=0, keepdim=True),
    "norm": lambda y, dim: torch.linalg.vector_norm(y, dim=dim, keepdim=True) / y.shape[dim] ** 0.5,
    "softmax": lambda y, dim: y.softmax(dim),
    "scaled_softmax": lambda y, dim: (y / 0.8).softmax(dim),
    "log_softmax": lambda y, dim: y.log_softmax(dim),
    "normalize": lambda y, dim: F.normalize(y, dim=dim, eps=0.1),
    "centre": lambda y, dim: y - y.mean(dim, keepdim=True),
    "layer_norm": lambda y, dim: F.layer_norm(y.transpose(dim, -1), [y.shape[dim]], eps=0.1).transpose(dim, -1),
    "rms_norm": lambda y, dim: F.rms_norm(y.transpose(dim, -1), [y.shape[dim]], eps=0.1).transpose(dim, -1),
}
IN_GROUPS = {
    "max_pool": lambda y, size: F.max_pool1d(y, size),
    "avg_pool": lambda y, size: F.avg_pool1d(y, size),
    "group_norm": lambda y, size: F.group_norm(y.flatten(0, -2), y.shape[-1] // size, eps=0.1).view_as(y),
    "group_softmax": lambda y, size: y.unflatten(-1, (-1, size)).softmax(-1).flatten(-2),
}
ACROSS_SAMPLES = {
    "total": lambda y, dim: y.sum((0, dim)) / (len(y) * y.shape[dim]) ** 0.5,
    "mean_of_all": lambda y, dim: y.abs().mean(),
    "largest": lambda y, dim: y.amax((0, dim), keepdim=True),
}
# Each gives the [B,M,N] product of x and the transpose of w, and says which of the two differ between samples.
BATCHES = {
    "both": ("xw", lambda x, w: x @ w.mT),
    "shared_left": ("w", lambda x, w: torch.bmm(x.expand(len(w), -1, -1), w.mT)),
    "segments_of_rows": ("x", lambda x, w: F.linear(x, w)),
    "segments_of_columns": ("w", lambda x, w: F.linear(x, w.flatten(0, 1)).unflatten(1, w.shape[:2]).transpose(0, 1)),
}
E4M3 = torch.float8_e4m3fn
# Each gives the product of x and the transpose of w, which hold small int8 values, times a scale for each column.
EIGHT_BITS = {
    "int8_weights": lambda x, w, s: F.linear(x.to(s.dtype), w.to(s.dtype)) * s,
    "fp8_weights": lambda x, w, s: F.linear(x.to(s.dtype), w.to(E4M3).to(s.dtype) * s[:, None]),
    "int8": lambda x, w, s: torch._int_mm(x, w.T) * s,
    "fp8": lambda x, w, s: _in_fp8(x, w, s, fast=False),
    "fp8_fast": lambda x, w, s: _in_fp8(x, w, s, fast=True),
}
# The turn in a rotary embedding of the product, whose heads have HEAD columns.
ROTATIONS = {
    "rotated_halves": lambda q: torch.cat((-q[..., HEAD // 2 :], q[..., : HEAD // 2]), -1),
    "rotated_pairs": lambda q: torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2),
}
HEAD = 32
_REDUCING = ALONG_AN_AXIS | IN_GROUPS | ACROSS_SAMPLES
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "padded": lambda x: F.pad(x, (0, 8))[..., :-8],
    "misaligned": lambda x: F.pad(x, (1, 0))[..., 1:],
}


@dataclass(frozen=True)
class Chain:
    shape: tuple[int, int, int]  # M, K, N
    dtype: torch.dtype
    product: str
    layouts: tuple[str, str]
    steps: tuple[tuple[str, int], ...]  # a name, and an axis or the size of a group
    escapes: int  # the index of a step whose input is returned too, or -1
    batch: str | None = None  # a key of BATCHES
    samples: int = 1
    eight_bits: str | None = None  # a key of EIGHT_BITS
    ends: tuple[int, ...] = ()  # of the experts' rows

    def inputs(self):
        m, k, n = self.shape
        xs, ws = ([self.samples] * bool(self.batch and name in BATCHES[self.batch][0]) for name in "xw")
        ws += [len(self.ends)] * bool(self.ends)
        tensors = (
            torch.randn(*xs, m, k),
            torch.randn(*ws, n, k) / k**0.5,
            torch.randn(n),
            torch.randn(*ws, n, k) / k**0.5,
        )
        x, w, b, v = (tensor.to(self.dtype) for tensor in tensors)
        if self.eight_bits:
            x, w, v = (torch.randint(-4, 5, each.shape, dtype=torch.int8) for each in (x, w, v))
        left, right = (LAYOUTS[name] for name in self.layouts)
        sides = []

        def side(y, kind):
            rows, columns = y.shape[-2:]
            shape = {"row": (rows, 1), "column": (columns,), "tile": (rows, columns), "table": (rows, HEAD)}[kind]
            if self.batch and torch.rand(()) < 0.6:  # each sample has its own
                shape = (len(y), *(1, *shape)[-2:])
            sides.append(torch.randn(shape).to(self.dtype))
            return sides[-1]

        self._run(x, w, b, v, side)
        return [left(x), right(w), b, right(v), *sides]

    def function(self):
        def run(x, w, b, v, *sides):
            waiting = list(sides)
            return self._run(x, w, b, v, lambda y, kind: waiting.pop(0))

        return run

    def _run(self, x, w, b, v, side):
        multiply = BATCHES[self.batch][1] if self.batch else F.linear
        if self.eight_bits:
            scale = b.abs().add(1).div(8 * x.shape[1] ** 0.5)
            multiply = functools.partial(EIGHT_BITS[self.eight_bits], s=scale)
        if self.ends:
            ends = torch.tensor(self.ends, dtype=torch.int32, device=x.device)
            multiply = lambda x, w: torch._grouped_mm(x, w.mT, ends)  # noqa: E731
        apart = self.batch or self.eight_bits or self.ends
        y = multiply(x, w) if self.product == "no_bias" else multiply(x, w) + b if apart else F.linear(x, w, b)
        if self.product == "gated":
            y = F.silu(y) * multiply(x, v)
        elif self.product == "halves":
            y = F.glu(y)
        elif self.product in ROTATIONS:
            q, cos, sin = y.unflatten(-1, (-1, HEAD)), *(side(y, "table").unsqueeze(-2) for _ in range(2))
            y = (q * cos + ROTATIONS[self.product](q) * sin).flatten(-2)
        results = []
        for i, (name, argument) in enumerate(self.steps):
            if i == self.escapes:
                results.append(y)
            y = POINTWISE[name](y, side) if name in POINTWISE else _REDUCING[name](y, argument)
        return [*results, y]


def _in_fp8(x, w, scale, fast):
    rows = torch.ones(len(x), 1, device=x.device)
    return scaled_mm(x.to(E4M3), w.to(E4M3).T, rows, scale[None].float(), scale.dtype, fast)


def draw(seed, train=False, batched=False, eight_bits=None, routed=False):
    """A chain and its inputs. Never one that cancels to zero, such as the mean of a centred row: that is all noise.

    With `train`, no gradient cancels to zero either.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        chain = _batched(rng, _draw(rng)) if batched else _draw(rng)
        if eight_bits:  # in the sizes and the layouts that PyTorch's own kernels take
            m, k, n = chain.shape
            if m <= 16 or n % 16 or chain.product in ROTATIONS:
                continue
            shape, layouts = (m, -(-k // 16) * 16, n), ("plain", "plain")
            chain = replace(chain, shape=shape, dtype=torch.bfloat16, layouts=layouts, eight_bits=eight_bits)
        if routed and not (chain := _routed(rng, chain)):
            continue
        inputs = chain.inputs()
        floats = [x.detach().float().requires_grad_(train) if x.is_floating_point() else x for x in inputs]
        if not _cancels(chain, floats, train):
            return chain, inputs


def _cancels(chain, inputs, train):
    results = chain.function()(*inputs)
    if train:
        results += torch.autograd.grad(results, inputs, [torch.rand_like(y) for y in results], allow_unused=True)
    return any(y is not None and y.abs().max() <= 1e-4 for y in results)


def _batched(rng, chain):
    m, k, n = chain.shape
    grouped = chain.product in ROTATIONS or any(name in IN_GROUPS for name, _ in chain.steps)
    shape = rng.choice([m, m, 180]) if m < 300 else 200, k, n if grouped or n < 520 else rng.choice([180, 200])
    batch, steps = rng.choice(list(BATCHES)), chain.steps
    if batch == "segments_of_columns":  # they are cut only if no tile is stored
        steps += ((rng.choice(["amax", "logsumexp", "norm"]), -1),)
    if rng.random() < 0.25:
        steps += ((rng.choice(list(ACROSS_SAMPLES)), rng.choice([-2, -1])),)
    return replace(chain, shape=shape, steps=steps, batch=batch, samples=rng.choice([2, 3, 5]))


def _routed(rng, chain):
    """None unless PyTorch's own kernel takes its sizes."""
    m, k, n = chain.shape
    ends = (*sorted(rng.choices(range(m + 1), k=rng.choice([0, 2, 7, 40]))), m)
    layouts = tuple(rng.choices(["plain", "padded"], k=2))
    routed = replace(chain, shape=(m, -(-k // 8) * 8, n), dtype=torch.bfloat16, layouts=layouts, ends=ends)
    return routed if n % 16 == 0 else None


def _draw(rng):
    m = rng.choice([1, 2, 7, 64, 129, 300, 520])
    k = rng.choice([2, 2, 3, 5, 8, 15, 50, 64, 136, 777])  # half of them are shorter than one step of the tensor cores
    n = rng.choice([64, 96, 257, 520, 1024, 1536, *([1, 10] if m > 1 else [])])  # Inductor unrolls tiny matmuls
    rotation = list(ROTATIONS)[k % 2] if n % HEAD == 0 else "bias"
    product = rng.choice(["bias", rotation, "no_bias", "gated", "halves" if n % 2 == 0 and n > 2 else "bias"])
    shape, transposed, steps = [m, n // 2 if product == "halves" else n], False, []
    for _ in range(rng.randint(1, 6)):
        kind = rng.random()
        sizes = [size for size in (2, 3, 8, 16, 64, 256) if shape[1] % size == 0 and shape[1] > size]
        if kind < 0.12 and sizes and not transposed:
            step = rng.choice(list(IN_GROUPS)), rng.choice(sizes)
            shape[1] //= step[1] if "pool" in step[0] else 1
        elif kind < 0.45:
            step = rng.choice(list(ALONG_AN_AXIS)), rng.choice([-2, -1, -1])
            shape = list(ALONG_AN_AXIS[step[0]](torch.ones(shape), step[1]).shape)
        else:
            step = rng.choice(list(POINTWISE)), 0
            if step[0] == "transpose":
                shape, transposed = shape[::-1], not transposed
        steps.append(step)
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    layouts = tuple(rng.choices(list(LAYOUTS), weights=[4, 2, 1, 1], k=2))
    escapes = rng.randrange(len(steps)) if rng.random() < 0.25 else -1
    return Chain((m, k, n), dtype, product, layouts, tuple(steps), escapes)
