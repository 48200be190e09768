"""The operator of the low-memory head: runs a Program on a few thousand tokens at a time.

It returns the Program's outputs for each row, and its sums over rows. An output of the product's size is never
returned. Each chunk of it is multiplied by `factors` and dropped: for the i-th factor, output `tiles[i]` gives
`tile @ factor`, or with `summed[i]`, `tile.T @ factor` in float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfuse.debug.verify import verified
from fxfuse.ir import value as ir
from fxfuse.ir.extent import LEFT, RIGHT, TILE
from fxfuse.ir.program import Output, Program, parse
from fxfuse.runtime import op

# Each chunk reads and writes the whole float32 sum, which takes as long as its product with about 1000 tokens.
_TOKENS = 4096
_TILE = 128  # rows; parts of a matrix start at multiples of this, so that they stay aligned
_SLABS = 4  # a Program cannot add in place, so the sum is kept in parts, and one of them exists twice
SUM_BYTES = 4 + 4 / _SLABS  # for each element of the weight

_Run = Callable[[Sequence[Tensor], Sequence[int], str], list[Tensor]]


def tokens_at_once(tokens: int) -> int:
    return _part(tokens, max(2, -(-tokens // _TOKENS)))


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
    *_: object,
) -> list[Tensor]:
    (m, n), like = sizes[:2], inputs[0]
    kept = [like.new_empty(x.extent.shape(m, n), dtype=x.dtype) for x in parse(program).results if x.extent != TILE]
    return kept + [
        factor.new_empty((n if sums else m, factor.shape[1]), dtype=torch.float32 if sums else factor.dtype)
        for factor, sums in zip(factors, summed, strict=True)
    ]


def _run(
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    program: str,
    factors: Sequence[Tensor],
    tiles: Sequence[int],
    summed: Sequence[int],
    kernels: bool,
    verify: str | None,
) -> list[Tensor]:
    parsed, run, tokens = parse(program), _runner("fused" if kernels else "reference", verify), sizes[0]
    if tokens == 0:
        return [x.zero_() for x in _allocate(inputs, sizes, program, factors, tiles, summed)]
    by_token = {value.position for value in parsed.values if value.op == "input" and value.extent.rows}
    results: list[_Rows | _Sum | _SummedProduct] = []
    sources = [i for i, value in enumerate(parsed.results) if value.extent != TILE]
    results += [_Rows(tokens) if parsed.results[i].extent.rows else _Sum() for i in sources]
    for factor, sums in zip(factors, summed, strict=True):
        multiply = functools.partial(_multiply, run, parsed.precision)
        results.append(_SummedProduct(multiply, factor) if sums else _Product(tokens, multiply, factor))

    step = tokens_at_once(tokens)
    for start in range(0, tokens, step):
        rows = slice(start, min(start + step, tokens))
        chunk = [x[rows] if i in by_token else x for i, x in enumerate(inputs)]
        outputs = run(chunk, [rows.stop - start, *sizes[1:]], program)
        for result, source in zip(results, [*sources, *tiles], strict=True):
            result.add(outputs[source], rows)
        del outputs  # before the next chunk's are made
    return [result.finish() for result in results]


def _runner(name: str, verify: str | None) -> _Run:
    """With `verify`, each call is checked, and a failure is saved in that folder."""
    if verify is None:
        return op.IMPLEMENTATIONS[name]
    return lambda *call: verified(*call, name, "a chunk of the low-memory head", verify)


class _Sum:
    total: Tensor | None = None

    def add(self, part: Tensor, rows: slice) -> None:
        self.total = part if self.total is None else self.total.add_(part)

    def finish(self) -> Tensor:
        assert self.total is not None
        return self.total


class _Rows(_Sum):
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def add(self, part: Tensor, rows: slice) -> None:
        if self.total is None:
            self.total = part.new_empty(self.tokens, part.shape[1])
        self.total[rows] = part


class _Product(_Rows):
    def __init__(self, tokens: int, multiply: Callable[..., Tensor], factor: Tensor) -> None:
        self.tokens, self.multiply, self.factor = tokens, multiply, factor

    def add(self, part: Tensor, rows: slice) -> None:
        super().add(self.multiply(part, self.factor, dtype=part.dtype), rows)


class _SummedProduct:
    def __init__(self, multiply: Callable[..., Tensor], factor: Tensor) -> None:
        self.multiply, self.factor = multiply, factor
        self.slabs: dict[int, Tensor] = {}

    def add(self, part: Tensor, rows: slice) -> None:
        for i, classes in enumerate(part.T.split(_part(part.shape[1], _SLABS))):
            so_far = [self.slabs.pop(i)] if i in self.slabs else []
            self.slabs[i] = self.multiply(classes, self.factor[rows], *so_far, dtype=torch.float32)

    def finish(self) -> Tensor:
        return torch.cat([self.slabs.pop(i) for i in sorted(self.slabs)])


def _multiply(run: _Run, precision: str, *inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """inputs[0] @ inputs[1], plus a float32 inputs[2] if there is one."""
    program = product_program(inputs[0].dtype, dtype, len(inputs) > 2, precision)
    return run(inputs, [inputs[0].shape[0], inputs[1].shape[1]], program)[0]


@functools.cache
def product_program(operands: torch.dtype, result: torch.dtype, adds: bool, precision: str) -> str:
    value = ir.dot(ir.tensor(0, LEFT, operands), ir.tensor(1, RIGHT, operands))
    if adds:
        value = ir.pointwise("add", value, ir.tensor(2, TILE, torch.float32))
    return Program((Output(ir.rounded(value, result)),), precision).line


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(
    "chunked(Tensor[] inputs, SymInt[] sizes, str program, Tensor[] factors, int[] tiles, int[] summed, bool kernels,"
    " str? verify) -> Tensor[]",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
_library.impl("chunked", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fxfuse::chunked", _allocate, lib=_library)
chunked = torch.ops.fxfuse.chunked.default
