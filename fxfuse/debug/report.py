"""What `explain` returns: one entry for each matmul, as text or as JSON."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, fields
from typing import Any

from torch import fx

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.judge import layouts
from fxfuse.kernels.target import Layout
from fxfuse.patterns import nodes
from fxfuse.patterns.matcher import Match
from fxfuse.patterns.sizes import shape_of

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
_TORCH_LAYERS = re.compile(r"[/\\]torch[/\\]")


@dataclass(frozen=True)
class RegionReport:
    """One matmul. If it is not fused, `ops` and `program` describe the largest region that was offered."""

    graph: str  # "inference", "forward" or "backward"
    module: str  # the module's path in the model, such as "layers.0.mlp.up"; empty outside any submodule
    source: str  # the innermost line of the user's code, as "file:line: code"
    shape: tuple[int | str, ...]  # M, K and N; a size that changes between calls is an expression
    dtype: str
    fused: bool
    reason: str  # why it is not fused, or else why the region ends where it does
    ops: tuple[str, ...]  # the Program's pointwise ops and reductions, in order
    program: Program | None
    paired: bool = False  # whether it is the second product of an earlier entry's Program
    layouts: tuple[Layout, ...] = field(default=(), repr=False)  # with `sizes`, what a Plan is made from
    sizes: tuple[int, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        title = f"{self.module or 'matmul'} ({self.graph}): {' x '.join(map(str, self.shape))}, {self.dtype}"
        lines = [title, *([f"at {self.source}"] if self.source else [])]
        if self.program is not None:
            products = {0: "no matmul", 1: "matmul", 2: "two matmuls"}[len(self.program.products)]
            lines.append(f"{'fused' if self.fused else 'found'}: {' > '.join([products, *self.ops])}")
        lines.append(self.reason if self.fused else f"not fused: {self.reason}")
        return "\n    ".join(lines)

    def to_dict(self) -> dict[str, Any]:
        shown = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        return shown | {"program": self.program and str(self.program)}


@dataclass
class Report:
    regions: list[RegionReport] = field(default_factory=list)

    def __str__(self) -> str:
        fused = sum(region.fused for region in self.regions)
        summary = f"fxfuse: {fused} of {len(self.regions)} matmul{'s' * (len(self.regions) != 1)} fused"
        return "\n\n".join([summary, *map(str, self.regions)])

    __repr__ = __str__

    def to_json(self) -> str:
        return json.dumps({"regions": [region.to_dict() for region in self.regions]}, indent=2)


def describe(match: Match, graph: str) -> RegionReport:
    node, region = match.matmul, match.region
    left, right = [shape_of(arg) for arg in node.args if isinstance(arg, fx.Node) and nodes.is_tensor(arg)][-2:]
    values = region.program.values if region else ()
    return RegionReport(
        graph=graph,
        module=_module(node),
        source=_source(node),
        shape=tuple(size if isinstance(size, int) else str(size) for size in (*left, right[-1])),
        dtype=str(nodes.dtype_of(node)).removeprefix("torch."),
        fused=match.refusal is None,
        reason=match.refusal or _ending(match),
        ops=tuple(value.op for value in values if value.op in (*POINTWISE, *REDUCTIONS, "dot_sum")),
        program=region.program if region else None,
        paired=region is not None and node is not region.matmuls[0],
        layouts=layouts(region) if region else (),
        sizes=region.example_sizes if region else (),
    )


def _ending(match: Match) -> str:
    assert match.region is not None
    stops = dict.fromkeys(f"{nodes.name(node)}: {reason}" for node, reason in match.region.stops.items())
    ending = f"stops at {'; at '.join(list(stops)[:3])}" if stops else "runs to the end of the graph"
    return ending + (f" ({match.passed_over})" if match.passed_over else "")


def _module(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = list(stack.values())[-1][0]  # Dynamo's spelling, such as L['self']._modules['layers'][0].mlp
    path = re.sub(r"^[LG]\[[^\]]*\]|\._modules|\._orig_mod", "", path)
    return re.sub(r"\['?([^'\]]*)'?\]", r".\1", path).lstrip(".")


def _source(node: fx.Node) -> str:
    frames = [
        frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if not _TORCH_LAYERS.search(frame[0])
    ]
    return "{}:{}: {}".format(*frames[-1]) if frames else ""
