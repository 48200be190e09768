"""The table of dtypes, and the table of the precisions in which a product can be computed."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxfuse.ir.ops import BOOLEAN, FLOAT, INTEGER


@dataclass(frozen=True)
class Dtype:
    kind: str
    cuda: str  # its type in `types.cuh`, which `widen` and `narrow` convert to and from the type of its kind
    quantised: bool = False  # it can be a product's operand, or what a value is rounded to, but nothing computes in it


@dataclass(frozen=True)
class Precision:
    """How the tensor cores multiply. Half-precision and int8 products are "native", unless they are "promoted"."""

    operand: str  # what the main loop takes a float32 operand for: a type of `geometry.cuh`
    precise: bool  # whether a float32 product is good to its last bits, so that the math after it must be too
    # Bounds on the error, as shares of the sum of the terms' magnitudes. Tensor cores truncate their sums, so it grows.
    error: float
    error_for_each_term: float
    promote_every: int = 0  # blocks of K, after which the tensor cores' sum moves to other registers


DTYPES = {
    torch.float32: Dtype(FLOAT, "float"),
    torch.bfloat16: Dtype(FLOAT, "bf16"),
    torch.float16: Dtype(FLOAT, "f16"),
    torch.int8: Dtype(FLOAT, "i8", quantised=True),
    torch.float8_e4m3fn: Dtype(FLOAT, "e4m3", quantised=True),
    torch.float8_e5m2: Dtype(FLOAT, "e5m2", quantised=True),
    torch.int64: Dtype(INTEGER, "i64"),
    torch.bool: Dtype(BOOLEAN, "bool"),
}

PRECISIONS = {
    "native": Precision("split_f32", True, 2.0**-20, 2.0**-26),  # the runtime leaves such a float32 product to cuBLAS
    "tf32": Precision("tf32", False, 2.0**-9, 2.0**-25),
    "split": Precision("split_f32", True, 2.0**-17, 2.0**-30),
    "promoted": Precision("split_f32", True, 2.0**-17, 2.0**-30, 4),  # 16-bit operands of a float32 product
    "fp8": Precision("split_f32", False, 2.0**-7, 2.0**-30, 1),
    "fp8_fast": Precision("split_f32", False, 2.0**-11, 2.0**-14),  # as under `use_fast_accum`
}
