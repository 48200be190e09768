"""The operator of the low-memory head: runs a Program on a few thousand tokens, or `by_class` classes, at a time.

It returns the Program's outputs that are smaller than the product. Those that do not vary along the chunked axis are
summed over the chunks. An output of the product's size is never returned. Each chunk of it is used and dropped:

- For the i-th factor, output `tiles[i]` gives `tile @ factor`, or with `summed[i]`, `tile.T @ factor`. A product that
  sums along the chunked axis is float32.
- Any further entry of `tiles` gives that output's sum over the tokens, in float32.

If there is a second Program, `before`, it takes the first of the `inputs`. Its one output is input 0 of the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.debug.verify import verified
from fxfuse.ir import value as ir
from fxfuse.ir.extent import LEFT, RIGHT, TILE, Extent
from fxfuse.ir.program import Output, Program, parse
from fxfuse.runtime import op

_TILE = 128  # parts of a matrix start at multiples of this, so that they stay aligned

_Run = Callable[[Sequence[Tensor], Sequence[int], str], list[Tensor]]


class Chunking(NamedTuple):
    by_class: bool
    longest: int  # the most tokens or classes in a chunk

    def step(self, total: int) -> int:
        """Chunks are about equal, and there are at least two."""
        return _part(total, max(2, -(-total // self.longest)))

    def parts(self, extent: Extent) -> bool:
        """Whether each chunk has its own part of a value."""
        return extent == RIGHT or extent.span > 0 if self.by_class else extent.rows

    def shape(self, m: int, n: int) -> tuple[int, int]:
        return (m, self.step(n)) if self.by_class else (self.step(m), n)

    @property
    def slabs(self) -> int:
        """A Program cannot add in place, so its sum is kept in this many parts, one of which exists twice.

        The input's gradient is the smaller, and a quarter of it would not fill the GPU.
        """
        return 2 if self.by_class else 4


def _part(total: int, parts: int) -> int:
    size = max(1, -(-total // parts))
    return size if size < _TILE else -(-size // _TILE) * _TILE


def _allocate(
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    program: str,
    factors: Sequence[Tensor],
    tiles: Sequence[int],
    summed: Sequence[int],
    kernels: bool,
    verify: str | None,
    by_class: bool = False,
    *_: object,
) -> list[Tensor]:
    (m, n), like = sizes[:2], inputs[0]
    kept = [like.new_empty(x.extent.shape(m, n), dtype=x.dtype) for x in parse(program).results if x.extent != TILE]
    products = [
        like.new_empty((n if sums else m, factor.shape[1]), dtype=torch.float32 if sums != by_class else factor.dtype)
        for factor, sums in zip(factors, summed, strict=True)
    ]
    return [*kept, *products, *(like.new_empty((1, n), dtype=torch.float32) for _ in tiles[len(factors) :])]


def _run(
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    program: str,
    factors: Sequence[Tensor],
    tiles: Sequence[int],
    summed: Sequence[int],
    kernels: bool,
    verify: str | None,
    by_class: bool = False,
    longest: int = 4096,
    before: str | None = None,
) -> list[Tensor]:
    if sizes[0] == 0:
        return [x.zero_() for x in _allocate(inputs, sizes, program, factors, tiles, summed, kernels, verify, by_class)]
    parsed, run = parse(program), _runner("fused" if kernels else "reference", verify)
    chunking, axis = Chunking(by_class, longest), int(by_class)
    total, first = sizes[axis], parse(before).inputs if before else ()
    parted = [chunking.parts(value.extent) for value in (*first, *parsed.inputs[bool(before) :])]

    sources = [i for i, value in enumerate(parsed.results) if value.extent != TILE]
    results = [_Parts(total, axis) if chunking.parts(parsed.results[i].extent) else _Sum() for i in sources]
    for factor, sums in zip(factors, summed, strict=True):
        multiply = _Multiplier(run, parsed.precision, transposes=bool(sums))
        adds = sums != by_class
        results.append(_SummedProduct(chunking.slabs, multiply, factor) if adds else _Product(total, multiply, factor))
    results += [_SumOfRows() for _ in tiles[len(factors) :]]

    for start in range(0, total, step := chunking.step(total)):
        part = slice(start, min(start + step, total))
        chunk = [x.narrow(axis, start, part.stop - start) if cut else x for x, cut in zip(inputs, parted, strict=True)]
        shape = [*sizes[:axis], part.stop - start, *sizes[axis + 1 :]]
        if before:
            chunk[: len(first)] = run(chunk[: len(first)], shape, before)
        outputs = run(chunk, shape, program)
        for result, source in zip(results, [*sources, *tiles], strict=True):
            result.add(outputs[source], part)
        del chunk, outputs  # before the next chunk's are made
    return [result.finish() for result in results]


def _runner(name: str, verify: str | None) -> _Run:
    """With `verify`, each call is checked, and a failure is saved in that folder."""
    if verify is None:
        return op.IMPLEMENTATIONS[name]
    return lambda *call: verified(*call, name, "a chunk of the low-memory head", verify)


class _Sum:
    total: Tensor | None = None

    def add(self, chunk: Tensor, part: slice) -> None:
        self.total = chunk if self.total is None else self.total.add_(chunk)

    def finish(self) -> Tensor:
        assert self.total is not None
        return self.total


class _SumOfRows(_Sum):
    def add(self, chunk: Tensor, part: slice) -> None:
        super().add(chunk.sum(0, keepdim=True, dtype=torch.float32), part)


class _Parts(_Sum):
    def __init__(self, length: int, axis: int) -> None:
        self.length, self.axis = length, axis

    def add(self, chunk: Tensor, part: slice) -> None:
        self.place(part, chunk).copy_(chunk)

    def place(self, part: slice, like: Tensor) -> Tensor:
        if self.total is None:
            self.total = like.new_empty([self.length if i == self.axis else n for i, n in enumerate(like.shape)])
        return self.total.narrow(self.axis, part.start, part.stop - part.start)


class _Multiplier(NamedTuple):
    run: _Run
    precision: str
    transposes: bool

    def left(self, tile: Tensor) -> Tensor:
        return tile.T if self.transposes else tile

    def __call__(self, *inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """inputs[0] @ inputs[1], plus a float32 inputs[2] if there is one."""
        program = product_program(inputs[0].dtype, dtype, len(inputs) > 2, self.precision)
        return self.run(inputs, [inputs[0].shape[0], inputs[1].shape[1]], program)[0]


class _Product(_Parts):
    def __init__(self, length: int, multiply: _Multiplier, factor: Tensor) -> None:
        super().__init__(length, axis=0)
        self.multiply, self.factor = multiply, factor

    def add(self, chunk: Tensor, part: slice) -> None:
        left = self.multiply.left(chunk)
        if self.multiply.transposes and _suits_cublas(left, self.factor):  # a weight's gradient is too large to copy
            torch.mm(left, self.factor, out=self.place(part, self.factor))
        else:
            super().add(self.multiply(left, self.factor, dtype=chunk.dtype), part)


class _SummedProduct(_Sum):
    def __init__(self, count: int, multiply: _Multiplier, factor: Tensor) -> None:
        self.count, self.multiply, self.factor = count, multiply, factor
        self.slabs: dict[int, Tensor] = {}

    def add(self, chunk: Tensor, part: slice) -> None:
        left = self.multiply.left(chunk)
        if left.is_cuda and _suits_cublas(left, self.factor):
            if self.total is None:
                self.total = torch.mm(left, self.factor[part], out_dtype=torch.float32)
            else:
                torch.addmm(self.total, left, self.factor[part], out_dtype=torch.float32, out=self.total)
            return
        for i, rows in enumerate(left.split(_part(len(left), self.count))):
            so_far = [self.slabs.pop(i)] if i in self.slabs else []
            self.slabs[i] = self.multiply(rows, self.factor[part], *so_far, dtype=torch.float32)

    def finish(self) -> Tensor:
        return torch.cat([self.slabs.pop(i) for i in sorted(self.slabs)]) if self.slabs else super().finish()


def _suits_cublas(left: Tensor, right: Tensor) -> bool:
    """It can write in place, but is slow in float32 and at odd sizes."""
    return left.itemsize == 2 and len(left) % 8 == right.shape[1] % 8 == 0


@functools.cache
def product_program(operands: torch.dtype, result: torch.dtype, adds: bool, precision: str) -> str:
    value = ir.dot(ir.tensor(0, LEFT, operands), ir.tensor(1, RIGHT, operands))
    if adds:
        value = ir.pointwise("add", value, ir.tensor(2, TILE, torch.float32))
    return Program((Output(ir.rounded(value, result)),), precision, frugal=True).line


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(
    "chunked(Tensor[] inputs, SymInt[] sizes, str program, Tensor[] factors, int[] tiles, int[] summed, bool kernels,"
    " str? verify, bool by_class=False, int longest=4096, str? before=None) -> Tensor[]",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
_library.impl("chunked", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fxfuse::chunked", _allocate, lib=_library)
chunked = torch.ops.fxfuse.chunked.default
