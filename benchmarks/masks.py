"""The `masks` contender: Inductor with fxfuse's rewrites of attention masks, and nothing fused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxfuse.host import config, inductor
from fxfuse.options import Options
from fxfuse.passes.attention import mend_masks
from fxfuse.passes.causal import drop_causal_masks
from fxfuse.passes.fusion import fingerprint


def masks_alone(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    if mend_masks(gm.graph):
        gm.recompile()
    patches = config.settings(None, {})
    config.hang(patches, "joint_custom_pre_pass", drop_causal_masks, lambda: fingerprint(Options()))
    return inductor.compile_graph(gm, example_inputs, patches)
