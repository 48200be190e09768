"""Teaches Inductor our operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxfuse.failure import tolerated


def lower_to_row_stride(op: Any) -> None:
    """Makes `op(matrix, pitch)` no kernel of its own: the one that computes the matrix writes it with that stride."""
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    restride = ir.ExternKernel.require_exact_strides

    def lower(matrix: Any, pitch: int) -> Any:
        matrix.realize()  # or only a copy would get the stride, and a matmul that stays with cuBLAS its odd rows
        spaced = restride(matrix, [pitch, 1])
        # If Triton knows that rows are aligned, it gives each thread 16 bytes of one. At an odd width its mask then has
        # those stored element by element, which doubles the time of a softmax's backward.
        with tolerated("Inductor writes rows of odd width the slow way"):
            if spaced.get_size()[1] % 2:
                V.graph.unaligned_buffers.add(spaced.get_name())
        return spaced

    register_lowering(op, type_promotion_kind=None)(lower)


def lower_to_call(operator: Any, function: Callable[..., Any] | None = None) -> None:
    """Teaches Inductor to call an operator that returns a list of new tensors.

    Its Python code calls `function` instead, if there is one, which saves the dispatcher's round trip through C++.
    """
    from torch._inductor.lowering import add_needs_realized_inputs, fallback_handler, register_lowering
    from torch._inductor.select_algorithm import extern_kernels
    from torch._inductor.virtualized import V

    name = operator.name().replace("::", "_")
    if function:
        setattr(extern_kernels, name, function)
    single = _returning_one(operator)
    # As for the matmul that it replaces. Otherwise another op that reads the transpose of an input may get a copy with
    # other strides, which `torch._grouped_mm` refuses.
    add_needs_realized_inputs(operator)

    @register_lowering(operator, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        # The C++ wrapper of torch 2.11 takes a list of one tensor for the tensor itself, and follows a null pointer.
        if V.graph.cpp_wrapper and not V.graph.aot_mode and len(V.graph.current_node.meta["val"]) == 1:
            outputs = [fallback_handler(single, add_to_fallback_set=False)(*args, **kwargs)]
        else:
            outputs = fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        with tolerated("Inductor calls fxfuse's operators the slow way"):
            for output in outputs:  # they are new tensors, so aligned even where an input is not
                V.graph.unaligned_buffers.discard(output.get_name())
            if function and not (V.graph.cpp_wrapper or V.graph.fx_wrapper):
                outputs[0].data.data.inputs[0].set_python_kernel_name(f"extern_kernels.{name}")
        return outputs


def _returning_one(operator: Any) -> Any:
    """Defines a twin of an operator, for the calls whose list has one tensor. It returns that tensor."""
    name = f"{operator.name()}_one"

    def first(*args: Any, **kwargs: Any) -> Any:
        return operator(*args, **kwargs)[0]

    parameters = str(operator._schema).removeprefix(operator.name()).removesuffix(" -> Tensor[]")
    torch.library.define(name, f"{parameters} -> Tensor", tags=operator.tags)
    torch.library.impl(name, "default", first)
    torch.library.register_fake(name, first)
    return getattr(torch.ops.fxfuse, name.removeprefix("fxfuse::")).default
