"""One entry of a report: what became of a matmul, in the user's terms."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import fx

from fxfuse.host import dynamo, provenance
from fxfuse.ir import halves
from fxfuse.ir.baseline import Baseline
from fxfuse.ir.extent import TILE, ProgramError
from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.kernels.cost.choice import choose
from fxfuse.kernels.plan import Kernel
from fxfuse.kernels.planner import plan
from fxfuse.kernels.schedule.lowering import lower
from fxfuse.kernels.target import H100, Gpu, Layout
from fxfuse.patterns import nodes
from fxfuse.patterns.matcher import Match
from fxfuse.patterns.region import Region
from fxfuse.patterns.sizes import product, shape_of
from fxfuse.reasons import Why, code_of, is_loss
from fxfuse.report import advice, sites, times
from fxfuse.runtime import device

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?:[ \t]+(?!File ")(\S.*))?')
_TORCH_LAYERS = re.compile(r"[/\\]torch[/\\]")
_STOPS_SHOWN = 3


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo ended one graph. No region crosses it."""

    source: str  # "file:line"
    reason: str

    def __str__(self) -> str:
        return f"{self.source} ({self.reason})"

    @property
    def cure(self) -> str:
        return advice.cure_for(self.reason)

    @staticmethod
    def of(file: str, line: int, message: str) -> GraphBreak:
        """Keeps one line of Dynamo's message, which is many."""
        found = re.search(r"Explanation: (.+)", message) or re.search(r"(.+)", message)
        return GraphBreak(printable(f"{file}:{line}"), printable(found[1].strip().rstrip(".")) if found else "")

    @staticmethod
    def ending(gm: fx.GraphModule) -> GraphBreak | None:
        """The one at the end of a graph from Dynamo."""
        found = dynamo.break_after(gm)
        return GraphBreak.of(*found) if found else None


@dataclass(frozen=True)
class Stop:
    """A consumer that a region did not take in."""

    op: str
    source: str
    reason: str
    code: str = "other"  # the reason's row in reasons.py


@dataclass(frozen=True)
class RegionReport:
    """One matmul. If it is not fused, `ops`, `stops` and `program` describe the largest region that was offered."""

    graph: str  # "inference", "forward" or "backward"
    module: str  # the module's path in the model, such as "layers.0.mlp.up"; empty outside any submodule
    source: str  # the innermost line of the user's code, as "file:line: code"
    shape: tuple[int | str, ...]  # M, K and N; a size that changes between calls is an expression
    dtype: str
    fused: bool
    reason: str  # why it is not fused, or else why the region ends where it does
    ops: tuple[str, ...]  # the Program's pointwise ops and reductions, in order
    program: Program | None
    paired: bool = False  # whether it is a further product, or a further term, of another entry's Program
    batch: int | str = 1  # how many products of that shape, if the matmul is a batch that does not fold into M
    stops: tuple[Stop, ...] = ()
    graph_break: GraphBreak | None = None  # one that the product, or a pointwise function of it, has to cross
    advice: tuple[str, ...] = ()
    layouts: tuple[Layout, ...] = field(default=(), repr=False)  # with `sizes` and `gpu`, what a Plan is made from
    sizes: tuple[int, ...] = field(default=(), repr=False)
    gpu: Gpu = field(default=H100, repr=False)
    spared_bytes: int = field(default=0, repr=False)  # Inductor's writes and reads of the product that do not happen
    code: str = "other"  # of `reason`: that of the refusal, or else of the first stop
    baseline: Baseline = field(default=Baseline(), repr=False)  # what Inductor would do around the region
    example: tuple[int, ...] = field(default=(), repr=False)  # `batch` and `shape` in the call that was traced
    experts: int | str = 0  # among which a grouped matmul divides one of its axes
    pass_us: float = field(default=0, repr=False)  # in a head's backward, its share of the pass that is spared

    @property
    def site(self) -> str:
        """What the Program computes, in the words of layers."""
        if self.pass_us:
            return "cross-entropy"
        return sites.name_of(self.program, self.graph == "backward") if self.program else "matmul"

    @property
    def inductor_us(self) -> float | None:
        """Predicted for `gpu`: the whole region's time if it is fused, and otherwise that of the product alone."""
        return self._times.inductor_us if self._times else None

    @property
    def fxfuse_us(self) -> float | None:
        return self._times.fxfuse_us if self._times else None

    @property
    def gain(self) -> str:
        """Where it comes from, or why there is none."""
        if not self.fused or self.program is None:
            tied = self.site == sites.BARE and not is_loss(self.code)
            return f"none: {'cuBLAS is as fast' if tied else self.code.replace('_', ' ')}"
        if not self.layouts:  # only a low-memory head has no layouts of its own
            return "memory: it works in chunks"
        if self._region_times and self._region_times.fxfuse_us >= self._region_times.inductor_us:
            return "none predicted"
        return "fusion" if self.pass_us else times.source_of_gain(self.program, self.baseline)

    @property
    def _times(self) -> times.Times | None:
        """The first entry of a pair counts for both."""
        if self.fused:
            return None if self.paired else self._region_times
        if self.program is None or not self.example or 0 in self.example:
            return None
        dtype = getattr(torch, self.dtype)
        return times.of_product(self.example, dtype, self.program.precision, self.gpu, self.baseline)

    @property
    def _region_times(self) -> times.Times | None:
        if self.program is None or not self.layouts:
            return None
        found = times.of_region(self.program, self.layouts, self.sizes, self.gpu, self.baseline)
        return found and times.Times(found.inductor_us + self.pass_us, found.fxfuse_us)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """In the order of their launches. With the reference executor, those that `gpu` would run."""
        if not self.fused or self.program is None or not self.layouts or 0 in self.sizes[:2]:
            return ()
        return _kernels(self.program, self.layouts, self.sizes, self.gpu)

    @property
    def stages(self) -> tuple[str, ...]:
        """The kernels' names, as a profile shows them."""
        return tuple(kernel.name for kernel in self.kernels)

    @functools.cached_property
    def saved_bytes(self) -> int:
        """Memory traffic saved in each call. The first entry of a pair counts for both."""
        if not self.kernels or not self.spared_bytes or self.program is None:
            return 0
        lowered, sums = lower(self.program, len(self.layouts))
        if sums:
            return self.spared_bytes
        stages = choose(lowered, self.layouts, self.gpu).stages
        assert stages.epilogue is not None
        moved = [value for value in stages.epilogue.stores if value not in lowered.results]
        moved += [value for sweep in stages.sweeps for value in sweep.loads if value.op != "input"]
        ours = sum(value.dtype.itemsize for value in moved if value.extent == TILE) * _elements(
            self.program, self.sizes
        )
        return max(0, self.spared_bytes - ours)

    @property
    def title(self) -> str:
        return f"{self.module or 'matmul'} ({self.graph})"

    @property
    def dimensions(self) -> str:
        batch = f"a batch of {self.batch}, each " * (self.batch != 1)
        experts = f" among {self.experts} experts" * bool(self.experts)
        return f"{batch}{' x '.join(map(str, self.shape))}{experts}, {self.dtype}"

    def details(self) -> list[str]:
        """The lines under the title."""
        lines = [f"at {self.source}"] if self.source else []
        if self.program is not None:
            count = len(self.program.terms) if self.program.products else 0
            products = {0: "no matmul", 1: "matmul", 2: "two matmuls"}.get(count, f"{count} matmuls")
            lines.append(f"{'fused' if self.fused else 'found'}: {' > '.join([products, *self.ops])}")
            if self.program.batched and self.batch == 1:
                lines.append("cut into {2} samples, each {0} x {1}".format(*self.sizes))
        if self.paired and self.fused:
            return [*lines, "shares the region of another matmul"]
        if self.stages:
            lines.append(f"stages: {', '.join(self.stages)}")
        if self.saved_bytes:
            lines.append(f"saves {in_units(self.saved_bytes)} of memory traffic")
        lines.append(self.reason if self.fused else f"not fused: {self.reason}")
        if not self.fused and self.stops:
            lines.append(f"the region found {_ending(self.stops)}")
        losses = (stop for stop in self.stops[:_STOPS_SHOWN] if is_loss(stop.code))
        elsewhere = (stop for stop in losses if stop.source not in ("", self.source))
        lines += dict.fromkeys(f"{stop.op} is at {stop.source}" for stop in elsewhere)
        if self.graph_break:
            lines.append(f"a graph break parts it from its consumers, at {self.graph_break}")
        return [*lines, *(f"advice: {text}" for text in self.advice)]

    def __str__(self) -> str:
        return "\n    ".join([f"{self.title}: {self.dimensions}", *self.details()])

    def to_dict(self) -> dict[str, Any]:
        shown = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        return shown | {
            "program": self.program and str(self.program),
            "stops": [vars(stop) for stop in self.stops],
            "graph_break": self.graph_break and vars(self.graph_break),
            "stages": self.stages,
            **{name: getattr(self, name) for name in ("saved_bytes", "site", "inductor_us", "fxfuse_us", "gain")},
        }


def describe(match: Match, graph: str, gpu: Gpu | None = None, ended_by: GraphBreak | None = None) -> RegionReport:
    """The graph must still have its old nodes. `ended_by` is the break at the graph's end, if there is one."""
    node, region, fused = match.matmul, match.region, match.refusal is None
    left, right = map(shape_of, nodes.operands(node))
    batch, m = (1, product(left[:-1])) if len(left) == 2 or (region and region.batch == 1) else left[:2]
    ends = nodes.arguments(node).get("offs")
    experts = shape_of(ends)[0] if ends else 0
    found = region.stops.items() if region else ()
    # A report holds plain strings, so that any serialiser takes them.
    stops = tuple(
        dict.fromkeys(Stop(nodes.name(user), source_of(user), str(text), code_of(text)) for user, text in found)
    )
    backward = graph == "backward"
    returned, gathered = (False, False) if backward else advice.fate(node, region.members if region else ())
    graph_break = ended_by if returned else None
    hints = [graph_break.cure] if graph_break and advice.is_unfinished(region) else []
    hints += [advice.LOGITS] * (returned and gathered and not graph_break)
    hints += advice.for_obstacles(match, backward)
    passed_over = f" ({match.passed_over})" if match.passed_over else ""
    paired = region is not None and node is not region.matmuls[0]
    values = region.program.values if region else ()
    return RegionReport(
        graph=graph,
        module=module_of(node),
        source=source_of(node),
        shape=tuple(size if isinstance(size, int) else str(size) for size in (m, left[-1], right[-1])),
        dtype=str(nodes.dtype_of(nodes.operands(node)[0])).removeprefix("torch."),
        fused=fused,
        reason=str(match.refusal or _ending(stops) + passed_over),
        code=code_of(match.refusal or next((text for _, text in found), Why.END_OF_GRAPH())),
        ops=tuple(value.op for value in values if value.op in (*POINTWISE, *REDUCTIONS, *halves.OPS, "dot_sum")),
        program=region.program if region else None,
        paired=paired,
        batch=batch if isinstance(batch, int) else str(batch),
        stops=stops,
        graph_break=graph_break,
        advice=tuple(dict.fromkeys(hints)),
        layouts=tuple(map(Layout.of_example, region.example_inputs)) if region else (),
        sizes=region.example_sizes if region else (),
        gpu=gpu or gpu_for(node.meta["val"].device),
        spared_bytes=_spared_bytes(region) if region and not paired else 0,
        baseline=region.baseline if region else Baseline(),
        example=tuple(map(region.symbols.example, (batch, m, left[-1], right[-1]))) if region else (),
        experts=experts if isinstance(experts, int) else str(experts),
    )


def in_units(count: int) -> str:
    unit, size = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / size:.1f} {unit}"


def printable(text: str) -> str:
    """The user's text on one line, with nothing in it that a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@functools.lru_cache(maxsize=256)
def _kernels(program: Program, layouts: tuple[Layout, ...], sizes: tuple[int, ...], gpu: Gpu) -> tuple[Kernel, ...]:
    try:
        return tuple(launch.kernel for launch in plan(program, layouts, sizes, gpu).launches)
    except ProgramError:  # the reference executor takes regions that are past the kernels' limits
        return ()


def gpu_for(where: torch.device) -> Gpu:
    if where.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return H100
    gpu = device.gpu_of(torch.cuda.current_device() if where.index is None else where.index)
    return H100 if gpu.refusal else gpu


def _elements(program: Program, sizes: tuple[int, ...]) -> int:
    """Of the product, in all samples."""
    return math.prod(sizes[: 3 if program.batched else 2])


def _spared_bytes(region: Region) -> int:
    """Inductor writes each product and reads it back at least once. One that the region stores is still written."""
    stored = sum(nodes.name(result.node) in (*nodes.SEEDS, *nodes.SLICES, "getitem") for result in region.results)
    if stored == len(region.results) or not region.saves_traffic:
        return 0
    size = _elements(region.program, region.example_sizes) * nodes.dtype_of(region.matmuls[0]).itemsize
    return max(0, 2 * (len(region.program.products) or 1) - stored) * size


def _ending(stops: tuple[Stop, ...]) -> str:
    shown = list(dict.fromkeys(f"{stop.op}: {stop.reason}" for stop in stops))[:_STOPS_SHOWN]
    return f"stops at {'; at '.join(shown)}" if shown else Why.END_OF_GRAPH()


def module_of(node: fx.Node) -> str:
    return printable(provenance.module_path(node))


def source_of(node: fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not _TORCH_LAYERS.search(frame[0])]
    return printable("{}:{}: {}".format(*frames[-1]).removesuffix(": ")) if frames else ""
