"""The table of dtypes, and the table of the precisions in which a product can be computed."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxfuse.ir.ops import BOOLEAN, FLOAT, INTEGER


@dataclass(frozen=True)
class Dtype:
    kind: str
    cuda: str  # its type in `types.cuh`, which `widen` and `narrow` convert to and from the type of its kind
    weights_only: bool = False  # it can only be the right operand of a 16-bit product, whose main loop widens it


@dataclass(frozen=True)
class Precision:
    """How float32 operands reach the tensor cores. Half-precision products are "native", or else "promoted"."""

    operand: str  # what the main loop takes a float32 operand for: a type of `geometry.cuh`
    precise: bool  # whether a float32 product is good to its last bits, so that the math after it must be too
    # Bounds on the error, as shares of the sum of the terms' magnitudes. Tensor cores truncate their sums, so it grows.
    error: float
    error_for_each_term: float


DTYPES = {
    torch.float32: Dtype(FLOAT, "float"),
    torch.bfloat16: Dtype(FLOAT, "bf16"),
    torch.float16: Dtype(FLOAT, "f16"),
    torch.int8: Dtype(FLOAT, "i8", weights_only=True),
    torch.float8_e4m3fn: Dtype(FLOAT, "e4m3", weights_only=True),
    torch.float8_e5m2: Dtype(FLOAT, "e5m2", weights_only=True),
    torch.int64: Dtype(INTEGER, "i64"),
    torch.bool: Dtype(BOOLEAN, "bool"),
}

PRECISIONS = {
    "native": Precision("split_f32", True, 2.0**-20, 2.0**-26),  # the runtime leaves such a float32 product to cuBLAS
    "tf32": Precision("tf32", False, 2.0**-9, 2.0**-25),
    "split": Precision("split_f32", True, 2.0**-17, 2.0**-30),
    "promoted": Precision("split_f32", True, 2.0**-17, 2.0**-30),  # 16-bit operands, summed as well as float32 ones
}
