"""Small powers, and the activations that PyTorch spells out."""

from __future__ import annotations

from collections.abc import Callable

from fxfuse.ir import gelu
from fxfuse.ir import value as ir
from fxfuse.ir.idioms.rules import (
    apply,
    either_way,
    is_constant,
    rule,
)
from fxfuse.ir.value import Value


@rule("pow")
def _small_power(value: Value) -> Value | None:
    x, exponent = value.args
    powers: dict[float | None, Callable[[], Value]] = {
        1: lambda: x,
        2: lambda: apply("mul", x, x),
        3: lambda: apply("mul", apply("mul", x, x), x),
        4: lambda: apply("pow", apply("mul", x, x), 2.0),
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: apply("rsqrt", x),
        -1: lambda: apply("reciprocal", x),
        -2: lambda: apply("reciprocal", apply("mul", x, x)),
    }
    return powers[exponent.literal]() if exponent.op == "constant" and exponent.literal in powers else None


@rule("reciprocal", "div")
def _sigmoid(value: Value) -> Value | None:
    """Also x / (1 + exp(-x)), which is SiLU."""
    numerator = value.args[0] if value.op == "div" else ir.constant(1.0)
    for one, term in either_way(value.args[-1], "add"):
        if is_constant(one, 1) and term.op == "exp" and term.args[0].op == "neg":
            (x,) = term.args[0].args
            if numerator is x or is_constant(numerator, 1):
                return apply("silu" if numerator is x else "sigmoid", x, dtype=value.dtype)
    return None


@rule("mul")
def _silu(value: Value) -> Value | None:
    for x, gate in either_way(value, "mul"):
        if gate.op == "sigmoid" and gate.args[0] is x:
            return apply("silu", x, dtype=value.dtype)
    return None


@rule("mul")
def _gelu(value: Value) -> Value | None:
    found = gelu.activation(value)
    return found and apply(*found, dtype=value.dtype)


@rule("add")
def _gelu_slope(value: Value) -> Value | None:
    """Where the incoming gradient is infinite, autograd's sum of terms may give NaN, and this an infinity."""
    if (found := gelu.slope(value)) is None:
        return None
    name, x, gradient = found
    return apply(name, x) if gradient is None else apply("mul", gradient, apply(name, x), dtype=value.dtype)
