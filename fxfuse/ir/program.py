"""The Program, and its text form: what a user reads, what the op carries and what the caches hash.

    program split
      v0 = input 0 : float32[M,K]
      v1 = input 1 : float32[K,N]
      v2 = dot v0 v1 : float32[M,N]
      v3 = max v2 : float32[M,1]
      return v3

A call passes a list of 2-D tensors and a list of sizes that starts with M and N, and gets one new 2-D tensor for
each output. Two outputs that are spelt `return v7 first, v9 second` are instead the halves of one [M,2N] tensor.

A batched Program is the same computation on each of B samples, as `torch.vmap` would do it. Nothing is reduced across
samples. Its sizes start with M, N and B. A value that differs between samples is spelt [B,M,N], [B,1,N] and so on; such
an input is a 3-D tensor, as is every output. An input that all samples share stays 2-D.

An input that is spelt [M,N%128] has 128 columns, which repeat along the product's.

In a Program that is marked `routed`, each run of rows has a matrix of its own, as in `torch._grouped_mm`. A [K,N] input
is then a 3-D tensor of E such, one for each expert. One more input comes last: the int32 [1,E] rows at which the runs
end. Each end is taken as at least the one before and at most M, and past the last one the products are zero.

A Program may instead be marked `live rows` or `live depth`. Its last input is then an int32 [1,1] count. With `rows`,
only so many rows of its outputs are defined. With `depth`, the product sums only the start of K: the count, rounded up
to a positive multiple of LIVE_STEP.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fxfuse.ir import halves
from fxfuse.ir.dtypes import PRECISIONS
from fxfuse.ir.extent import DEPTH, LEFT, RIGHT, WHOLE, Extent, ProgramError
from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.value import Columns, Value, ancestry, intern
from fxfuse.reasons import Why

ROW_PADDING = 64  # elements
LIVE_STEP = 64  # one block of a 16-bit K
FIRST, SECOND = "first", "second"  # the halves of a tensor that two outputs share

Strided = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a shape, its strides and a dtype

_OPS = {"input", "size", "constant", "dot", "dot_sum", "cast", "round", "expand", *halves.OPS, *POINTWISE, *REDUCTIONS}
_HEAD = re.compile(r"program (\w+)( routed)?(?: live (rows|depth))?( optional)?( frugal)?")
_LINE = re.compile(r"(v\d+) = (\w+) (.+) : (\w+)(\[(?:B,)?(\w,[\w/]+)(?:%(\d+))?\])")


@dataclass(frozen=True)
class Output:
    value: Value
    padded: bool = False  # rows are a multiple of ROW_PADDING apart, so that an odd width stays aligned
    half: str | None = None  # FIRST or SECOND, if it fills only that half of each row of its tensor

    def layout(self, sizes: Sequence[int]) -> Strided:
        """The shape, strides and dtype that every executor gives it."""
        rows, columns = self.value.extent.shape(*sizes[:2])
        pitch = -(-columns // ROW_PADDING) * ROW_PADDING if self.padded else 2 * columns if self.half else columns
        if self.value.batched:
            return (sizes[2], rows, columns), (rows * pitch, pitch, 1), self.value.dtype
        return (rows, columns), (pitch, 1), self.value.dtype

    def offset(self, sizes: Sequence[int]) -> int:
        """The elements of its tensor that come before its first."""
        return self.value.extent.shape(*sizes[:2])[1] if self.half == SECOND else 0


@dataclass(frozen=True)
class Program:
    """Up to two products that share their left operands, then pointwise ops and reductions."""

    outputs: tuple[Output, ...]
    precision: str = "native"
    optional: bool = False  # whether a call may leave the products to cuBLAS, at sizes where that is faster
    routed: bool = False
    live: str | None = None  # "rows" or "depth"
    frugal: bool = False  # whether the kernels must not spend memory for speed

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ProgramError(f"unknown precision {self.precision!r}")
        if len(self.products) > 2 or len({product.args[::2] for product in self.products}) > 1:
            raise ProgramError(Why.TOO_MANY_PRODUCTS())
        if len(set(self.results)) != len(self.outputs):
            raise ProgramError("a value is returned twice")
        firsts = [(i + 1, x.value.extent, x.value.dtype) for i, x in enumerate(self.outputs) if x.half == FIRST]
        seconds = [(i, x.value.extent, x.value.dtype) for i, x in enumerate(self.outputs) if x.half == SECOND]
        if firsts != seconds or any(output.half and output.padded for output in self.outputs):
            raise ProgramError("a first half must be followed by a second of its extent and dtype, and neither padded")
        if self.batched and not all(result.batched for result in self.results):
            raise ProgramError(Why.SHARED_RESULT())
        if self.batched and any(value.op == "dot_sum" for value in self.values):
            raise ProgramError("a batched Program holds no dot_sum")
        if self.live and (self.routed or self.optional or len(self.terms) != 1):
            raise ProgramError("a live Program has one product of one term, and is neither routed nor optional")
        if self.routed or self.live:
            operands = {(self.precision, x.dtype.itemsize) for product in self.products for x in product.args}
            across_rows = any(x.op == "dot_sum" or (x.op in REDUCTIONS and not x.extent.rows) for x in self.values)
            if operands != {("native", 2)} or self.batched or across_rows:
                raise ProgramError("a routed or live Program has 16-bit operands, no samples, and no reduction of rows")

    def check_inputs(self, inputs: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        if self.batched and len(sizes) < 3:
            raise ValueError("the sizes of a batched Program must start with M, N and B")
        if sizes[1] % self.period:
            raise ValueError(f"N is {sizes[1]}, and must be a multiple of {self.period}")
        sides = (x for x in self.values if x.op == "input" and x.extent.span != DEPTH)
        shapes: list[tuple[Value, tuple[int, ...]]] = [(x, x.shape(*sizes[:2])) for x in sides]
        experts = inputs[-1].shape[1:] if self.routed else ()
        if self.routed and (inputs[-1].shape[:-1], inputs[-1].dtype) != ((1,), torch.int32):
            raise ValueError("the last input of a routed Program must be torch.int32 of shape [1,E]")
        if self.live and (inputs[-1].shape, inputs[-1].dtype) != ((1, 1), torch.int32):
            raise ValueError("the last input of a live Program must be torch.int32 of shape [1,1]")
        for left, right in self.terms:
            depth = inputs[left.position].shape[-1]
            shapes += [(left, (sizes[0], depth)), (right, (*experts, depth, sizes[1]))]
        for value, matrix in shapes:
            wanted, got = (sizes[2], *matrix) if value.batched else matrix, inputs[value.position]
            if (got.shape, got.dtype) != (wanted, value.dtype):
                raise ValueError(
                    f"input {value.position} is {got.dtype}{tuple(got.shape)}, and must be {value.dtype}{wanted}"
                )

    def live_part(
        self, inputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> tuple[Program, list[torch.Tensor], list[int]]:
        """The plain call that a live one amounts to. This reads the count on the host."""
        if not self.live:
            return self, [*inputs], [*sizes]
        (*tensors, count), (m, *others) = inputs, sizes
        if self.live == "rows":
            m = min(max(int(count), 0), m)
            for x in self.inputs:
                tensors[x.position] = tensors[x.position][: m if x.extent.rows else None]
        else:
            k, (left, right) = max(1, -(-int(count) // LIVE_STEP)) * LIVE_STEP, (x.position for x in self.terms[0])
            tensors[left], tensors[right] = tensors[left][:, :k], tensors[right][:k]
        return replace(self, live=None), tensors, [m, *others]

    def layouts(self, sizes: Sequence[int]) -> list[Strided]:
        """Of the tensors that a call returns."""
        layouts = ((output.half, *output.layout(sizes)) for output in self.outputs if output.half != SECOND)
        return [((*shape[:-1], shape[-1] * (2 if half else 1)), strides, t) for half, shape, strides, t in layouts]

    def outputs_in(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each output, as a view of the tensors that a call has returned."""
        pairs = ((output.half, tensors[place]) for output, place in zip(self.outputs, self.places, strict=True))
        return [tensor.tensor_split(2, -1)[half == SECOND] if half else tensor for half, tensor in pairs]

    @functools.cached_property
    def places(self) -> tuple[int, ...]:
        """For each output, the position of its tensor among those that a call returns."""
        return tuple(count - 1 for count in itertools.accumulate(int(x.half != SECOND) for x in self.outputs))

    @functools.cached_property
    def results(self) -> tuple[Value, ...]:
        return tuple(output.value for output in self.outputs)

    @functools.cached_property
    def batched(self) -> bool:
        return any(result.batched for result in self.results)

    @functools.cached_property
    def values(self) -> tuple[Value, ...]:
        return tuple(ancestry(self.results))

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        """Those that it reads, in the order of a call's tensors."""
        return tuple(sorted((value for value in self.values if value.op == "input"), key=lambda value: value.position))

    @functools.cached_property
    def products(self) -> tuple[Value, ...]:
        return tuple(value for value in self.values if value.op == "dot")

    @functools.cached_property
    def terms(self) -> tuple[tuple[Value, Value], ...]:
        """Each pair of operands, which the graph had a matmul for."""
        return tuple(dict.fromkeys(term for x in self.values if x.op in ("dot", "dot_sum") for term in x.terms))

    def depth(self, inputs: Sequence[torch.Tensor]) -> int:
        """The K of all a product's terms together, or 0 if there is no product."""
        return sum(inputs[left.position].shape[-1] for product in self.products[:1] for left, _ in product.terms)

    @functools.cached_property
    def period(self) -> int:
        """The columns after which all its halves and repeating inputs start again."""
        groups = (2 * halves.half_of(value) for value in self.values if value.op in halves.OPS)
        return math.lcm(*groups, *(value.columns.period or 1 for value in self.values))

    @functools.cached_property
    def consumed(self) -> Counter[Value]:
        """How many times each value is an operand."""
        return Counter(arg for value in self.values for arg in value.args)

    @functools.cached_property
    def names(self) -> dict[Value, str]:
        return {value: f"v{i}" for i, value in enumerate(self.values)}

    @property
    def line(self) -> str:
        """The text on one line, as the op carries it: Inductor quotes an op's arguments in comments of its code."""
        return "; ".join(map(str.strip, str(self).splitlines()))

    def __str__(self) -> str:
        marks = " routed" * self.routed + f" live {self.live}" * bool(self.live) + " optional" * self.optional
        marks += " frugal" * self.frugal
        lines = [f"program {self.precision}{marks}"]
        for value, name in self.names.items():
            operands = " ".join(self.names[arg] for arg in value.args) or repr(value.literal)
            dtype = str(value.dtype).removeprefix("torch.")
            lines.append(f"  {name} = {value.op} {operands} : {dtype}{value.axes}")
        returned = (self.names[x.value] + (f" {x.half}" if x.half else " padded" * x.padded) for x in self.outputs)
        return "\n".join([*lines, f"  return {', '.join(returned)}"])


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """The inverse of `str(program)`, and of `program.line`."""
    try:
        head, *body, tail = (line.strip() for line in re.split("[;\n]", text.strip()))
        values: dict[str, Value] = {}
        for line in body:
            match = _LINE.fullmatch(line)
            if not match or match[2] not in _OPS:
                raise ValueError(line)
            name, op, operands, dtype, axes, extent, period = match.groups()
            leaf = op in ("input", "size", "constant")
            args = () if leaf else tuple(values[arg] for arg in operands.split())
            literal, batched = _number(operands) if leaf else None, op == "input" and axes.startswith("[B,")
            columns = Columns(int(period or 0) * (op == "input"))
            values[name] = intern(op, args, _extent(extent), getattr(torch, dtype), literal, batched, columns)
            if values[name].axes != axes:
                raise ValueError(line)
        returned = (item.split() for item in tail.removeprefix("return").split(","))
        outputs = tuple(_output(values[name], " ".join(words)) for name, *words in returned)
        if not (marks := _HEAD.fullmatch(head)):
            raise ValueError(head)
        return Program(outputs, marks[1], bool(marks[4]), routed=bool(marks[2]), live=marks[3], frugal=bool(marks[5]))
    except (ValueError, KeyError, AttributeError) as error:
        raise ProgramError(f"not a Program: {error}") from error


def _output(value: Value, word: str) -> Output:
    if word not in ("", "padded", FIRST, SECOND):
        raise ValueError(word)
    return Output(value, word == "padded", word if word in (FIRST, SECOND) else None)


def _number(text: str) -> float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _extent(text: str) -> Extent:
    if "K" in text:
        return {"M,K": LEFT, "K,N": RIGHT}[text]
    rows, columns = text.split(",")
    return Extent(rows == "M", WHOLE if columns == "1" else 1 if columns == "N" else int(columns.removeprefix("N/")))
