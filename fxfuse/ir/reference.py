"""The reference interpreter: a Program's meaning, in plain PyTorch on any device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.ir.extent import ROW, WHOLE, Extent
from fxfuse.ir.ops import FLOAT, POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.ir.value import Value


def allocate(program: Program, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    """Uninitialised outputs."""
    layouts = (output.layout(sizes) for output in program.outputs)
    return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]


def run(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    """Computes as the kernels do: in float32, rounding the product and each output."""
    outputs = allocate(program, sizes, inputs[0].device)
    for output, result in zip(outputs, evaluate(program, inputs, sizes), strict=True):
        output.copy_(result)
    return outputs


def evaluate(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], exact: bool = False) -> list[Tensor]:
    """The outputs in their compute dtype. `exact` computes in float64 and rounds nothing."""
    interpreter = _Interpreter(inputs, sizes, torch.float64 if exact else torch.float32)
    last_use = {arg: value for value in program.values for arg in value.args}
    known: dict[Value, Tensor] = {}
    with torch.autocast(inputs[0].device.type, enabled=False):
        for value in program.values:
            result = interpreter.apply(value, [known[arg] for arg in value.args])
            if not exact and (value.op == "round" or value in program.results):
                result = result.to(value.dtype).to(result.dtype)
            known[value] = result
            for arg in set(value.args).difference(program.results):
                if last_use[arg] is value:
                    del known[arg]
    return [known[value] for value in program.results]


class _Interpreter:
    def __init__(self, inputs: Sequence[Tensor], sizes: Sequence[int], floats: torch.dtype) -> None:
        self.inputs, self.sizes, self.floats = inputs, sizes, floats

    def apply(self, value: Value, args: list[Tensor]) -> Tensor:
        dtype = self.floats if value.kind == FLOAT else value.dtype
        if value.op == "input":
            return self.inputs[value.position].to(dtype)
        if value.op in ("constant", "size"):
            number = self.sizes[value.position] if value.op == "size" else value.literal
            wide = torch.float64 if value.kind == FLOAT else dtype  # a constant may overflow float32, to infinity
            return torch.full((1, 1), number, dtype=wide, device=self.inputs[0].device).to(dtype)  # type: ignore[arg-type]
        if value.op == "dot":
            return args[0] @ args[1]
        if value.op == "dot_sum":
            left, right, weights = args
            if value.extent == ROW:
                return left @ (right * weights).sum(1, keepdim=True)
            return (left * weights).sum(0, keepdim=True) @ right
        if value.op in REDUCTIONS:
            return self._reduce(value, args)
        spread = [self._spread(tensor, arg.extent, value.extent) for tensor, arg in zip(args, value.args, strict=True)]
        return POINTWISE[value.op].reference(*spread) if value.op in POINTWISE else spread[0].to(dtype)

    def _spread(self, tensor: Tensor, source: Extent, to: Extent) -> Tensor:
        if source.span not in (WHOLE, to.span):
            tensor = tensor.repeat_interleave(source.span // to.span, dim=1)
        return tensor.expand(to.shape(*self.sizes[:2]))

    def _reduce(self, value: Value, args: list[Tensor]) -> Tensor:
        source, to = value.args[0].extent, value.extent
        index = [self._spread(tensor, arg.extent, to) for tensor, arg in zip(args[1:], value.args[1:], strict=True)]
        reference = REDUCTIONS[value.op].reference
        if source.rows != to.rows or to.span == WHOLE:
            return reference(args[0], 0 if source.rows != to.rows else 1, *index)
        groups = args[0].unflatten(1, (-1, to.span // source.span))
        return reference(groups, 2, *(tensor[..., None] for tensor in index))[..., 0]
