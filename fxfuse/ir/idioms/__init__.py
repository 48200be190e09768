"""Rules that turn decomposed idioms back into their stable, one-pass forms.

A rule takes a value whose operands are already simplified, and returns an equal value or None. Equal includes NaNs
and infinities, so every node of the graph keeps its meaning, and any of them may still become an output.
"""

from fxfuse.ir.idioms import activations, divergences, moments, softmax  # noqa: F401 (they add their rules)
from fxfuse.ir.idioms.rules import apply, length, reduce, simplify, uncast, widened

__all__ = ["apply", "length", "reduce", "simplify", "uncast", "widened"]
