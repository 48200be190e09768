"""The `masks` contender: Inductor with fxfuse's rewrites around attention, and nothing fused."""

from fxfuse.passes.table import NAMES

MASKS_ALONE = {"disable": [name for name in NAMES if name not in ("attention", "causal", "padded", "key_heads")]}
