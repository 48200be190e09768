"""The `masks` contender: Inductor with fxfuse's rewrites of attention masks, and nothing fused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxfuse import inductor
from fxfuse.fusion import fingerprint
from fxfuse.options import Options
from fxfuse.patterns.attention import mend_masks
from fxfuse.patterns.causal import drop_causal_masks


def masks_alone(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    if mend_masks(gm.graph):
        gm.recompile()
    patches = inductor.settings(None, {}, {"joint_custom_pre_pass": drop_causal_masks}, lambda: fingerprint(Options()))
    return inductor.compile_graph(gm, example_inputs, patches)
