"""Writes CUDA source: a kernel's parameters with their arguments, its lines, and the expression of a value."""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence

from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.ops import BOOLEAN, FLOAT, INTEGER, POINTWISE, REDUCTIONS
from fxfuse.ir.value import Value
from fxfuse.kernels.plan import Address, Argument, Kernel, Launch, Struct, TensorMap, View

ELEMENT_TYPES = {dtype: row.cuda for dtype, row in DTYPES.items()}
COMPUTE_TYPES = {FLOAT: "float", INTEGER: "i64", BOOLEAN: "bool"}
_NAMED_OPS = 5


class Source:
    """One kernel, as it is being written. `sample` is the expression that tells a thread which sample it works on."""

    def __init__(self, header: str, precise: bool = True, sample: str = "0") -> None:
        self._sample = sample
        self.preamble = [f"#define FXFUSE_PRECISE {int(precise)}", f'#include "{header}"', "using namespace fxfuse;"]
        self._parameters: dict[str, tuple[str, Argument]] = {}
        self._lines: list[str] = []
        self._depth = 1

    def parameter(self, name: str, cuda_type: str, argument: Argument) -> str:
        self._parameters[name] = (cuda_type, argument)
        return name

    def of_sample(self, name: str, cuda_type: str, argument: Struct, stride: int) -> str:
        """Adds a 2-D parameter, or with a `stride` a Batched one. Returns the expression of the thread's 2-D one."""
        if not stride:
            return self.parameter(name, cuda_type, argument)
        self.parameter(name, f"Batched<{cuda_type}>", Struct(argument.format + "q", (*argument.fields, stride)))
        return f"{name}.of({self._sample})"

    def integer(self, name: str, number: int, wide: bool = False) -> str:
        return self.parameter(name, "i64" if wide else "int", Struct("q" if wide else "i", (number,)))

    def pointer(self, name: str, element: str, address: Address) -> str:
        return self.parameter(name, f"Pointer<{element}>", Struct("Q", (address,)))

    def tensor(self, name: str, view: View, aligned: bool = False, read_as: Value | None = None) -> str:
        """`read_as` is the value that is loaded from it, which may repeat or be swapped."""
        layout, flags = view.layout, ", true" * aligned
        if read_as and any(read_as.columns):
            period, half = read_as.columns
            flags = f", {str(aligned).lower()}, {period // read_as.extent.span}, {half}"
        strides = (stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides, strict=True))
        cuda_type = f"Tensor<{ELEMENT_TYPES[layout.dtype]}{flags}>"
        argument = Struct("Qqq", (view.address, *strides))
        return self.of_sample(name + "_aligned" * aligned, cuda_type, argument, layout.sample_stride)

    def tensor_map(self, name: str, tensor_map: TensorMap) -> str:
        return self.parameter(name, f"TensorMap<{tensor_map.rank}>", tensor_map)

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def braces(self, head: str, tail: str = "}") -> Iterator[None]:
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(tail)

    def declare_arrays(self, values: Iterable[Value], name: Callable[[Value], str], size: str) -> None:
        values = list(values)
        for kind, cuda_type in COMPUTE_TYPES.items():
            if arrays := [f"{name(value)}[{size}]" for value in values if value.kind == kind]:
                self.line(f"{cuda_type} {', '.join(arrays)};")

    def launch(
        self, name: str, ctas: int, threads: int, shared_bytes: int = 0, cluster: int = 1, alone: bool = False
    ) -> Launch:
        """A CTA that is `alone` on its multiprocessor may have all the registers. So may one with `shared_bytes`."""
        parameters = (f"    const __grid_constant__ {kind} {name}" for name, (kind, _) in self._parameters.items())
        bounds = f"{threads}, 1" if alone or shared_bytes else str(threads)
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(\n' + ",\n".join(parameters) + ") {"
        structs = {kind: each for kind, each in self._parameters.values() if isinstance(each, Struct)}
        sizes = [size_check(kind, struct.calcsize(x.format)) for kind, x in structs.items() if len(x.fields) > 1]
        source = "\n".join([*self.preamble, *sizes, "", head, *self._lines, "}", ""])
        arguments = tuple(argument for _, argument in self._parameters.values())
        return Launch(Kernel(name, source), arguments, ctas, threads, shared_bytes, cluster)


def size_check(cuda_type: str, size: int) -> str:
    """Python lays out arguments and reserves memory by these sizes, so the compiler is made to confirm them."""
    return f"static_assert(sizeof({cuda_type}) == {size});"


def kernel_name(role: str, values: Iterable[Value]) -> str:
    """Names a kernel after its costliest ops, in their order, so that a profile can be read."""
    ops = list(dict.fromkeys(value.op for value in values if value.op in POINTWISE or value.op in REDUCTIONS))
    chosen = sorted(ops, key=lambda op: -POINTWISE[op].cost if op in POINTWISE else -math.inf)[:_NAMED_OPS]
    return "_".join(["fxfuse", role, *(op for op in ops if op in chosen)])


def expression(value: Value, args: Sequence[str]) -> str:
    """A pointwise value before any rounding, given the names of its operands."""
    if value.op == "constant":
        return literal(value)
    if value.op == "div" and value.args[1].op == "constant" and 1e-30 < abs(value.args[1].literal or 0) < 1e30:
        return f"{args[0]} * (1.f / {args[1]})"  # as PyTorch divides by a number
    if value.op in POINTWISE:
        return POINTWISE[value.op].cuda.format(*args)
    return args[0] if value.kind == value.args[0].kind else f"{COMPUTE_TYPES[value.kind]}({args[0]})"


def rounding(value: Value, text: str) -> str:
    """`text` as it would be read back after a store in the value's dtype."""
    return (
        f"round_to<{ELEMENT_TYPES[value.dtype]}>({text})" if value.kind == FLOAT and value.dtype.itemsize < 4 else text
    )


def literal(value: Value) -> str:
    if value.kind == BOOLEAN:
        return str(value.literal).lower()
    if value.kind == INTEGER:
        return f"i64({value.literal}ull)"
    number = ctypes.c_float(typing.cast(float, value.literal)).value
    return {"inf": "INF", "-inf": "-INF", "nan": "NOT_A_NUMBER"}.get(repr(number), f"{number:#.9g}f")
