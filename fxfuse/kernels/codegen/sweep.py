"""Writes a kernel that follows the matmul, from the parts in `sweep.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxfuse.ir.extent import SCALAR, WHOLE, Extent
from fxfuse.ir.value import Value, ancestry
from fxfuse.kernels.codegen.ledger import Ledger
from fxfuse.kernels.codegen.source import COMPUTE_TYPES, Source, kernel_name
from fxfuse.kernels.plan import Launch, View, ceil_div
from fxfuse.kernels.schedule.stages import Accumulator, Sweep
from fxfuse.kernels.target import VECTOR_BYTES

_THREADS, _MAX_THREADS = 256, 1024
_ELEMENTS_PER_THREAD = 32
_FEW_SEGMENTS = 1024
_BYTES_IN_FLIGHT = 64  # that one step of a thread loads, at most: they are held in registers


@dataclass(frozen=True)
class _Team:
    size: int
    threads: int
    interleaved: bool = False


def sweep_launch(ledger: Ledger, sweep: Sweep, follows: bool) -> Launch:
    """`follows` says that another of the Plan's kernels is launched just before this one."""
    return _Writer(ledger, sweep, follows).launch()


class _Writer:
    def __init__(self, ledger: Ledger, sweep: Sweep, follows: bool) -> None:
        self.ledger, self.sweep, self.segment, self.follows = ledger, sweep, sweep.segment, follows
        self.source = Source("sweep.cuh", ledger.precise, "team.sample")
        self.shape = self.segment.shape(*ledger.sizes[:2])
        self.segments = ledger.samples * self.shape[0] * self.shape[1]
        self.swept = [value for value in sweep.stores if value.extent != self.segment]
        self.team = self._choose_team()
        self.shared = {value for value in sweep.values if self.segment.covers(value.extent)}  # by the whole team
        self.written: set[Value] = set()
        self.states: dict[Accumulator, str] = {}
        self.runs = 0
        self.waited = False

    def launch(self) -> Launch:
        source, team = self.source, self.team
        rows = source.integer("rows", self.shape[0]) if self.segment.rows else 1
        columns = source.integer("columns", self.shape[1]) if self.segment.span else 1
        counts = f"{rows}, {columns}"
        if self.ledger.samples > 1:
            counts += f", {source.integer('samples', self.ledger.samples)}"
        source.line(f"const Team<{team.size}, {team.threads}, {str(team.interleaved).lower()}> team({counts});")
        for accumulators in self._passes():
            self._reduce(accumulators)
        for extent in dict.fromkeys(value.extent for value in self.swept):
            self._loop(extent, [value for value in self.swept if value.extent == extent], [])
        for value in self.sweep.stores:
            if value.extent == self.segment:
                self._define([value])
                self._wait()
                name = self.ledger.name(value)
                source.line(f"team.store({source.tensor(f'{name}_out', self.ledger.destination(value))}, {name});")
        name = kernel_name("finish", (value for value in self.sweep.values if value not in self.sweep.loads))
        return source.launch(name, ceil_div(self.segments, team.threads // team.size), team.threads)

    def _wait(self) -> None:
        if not self.waited:
            self.source.line("follow_previous_kernel();")
        self.waited = True

    def _is_settled(self, value: Value) -> bool:
        """Whether the value can be read before the previous kernel ends; see `follow_previous_kernel`."""
        ledger = self.ledger
        return self.follows and value.op == "input" and ledger.view(value).address.buffer != ledger.workspace.buffer

    def _choose_team(self) -> _Team:
        """There are few classes, so that a new batch size seldom needs a new kernel."""
        extents = [value.args[0].extent for value in self.sweep.reductions] + [value.extent for value in self.swept]
        resident, batched = self.ledger.gpu.multiprocessors * 512, self.ledger.samples > 1  # threads that fill the GPU
        if not extents:
            accumulators = (self.ledger.stages.accumulators[value] for value in self.sweep.merges)
            slots = max((self.ledger.partials[accumulator][1] for accumulator in accumulators), default=0)
            if slots > 8 and self.segments <= _FEW_SEGMENTS:
                return _Team(16, 32, interleaved=True)  # only the latency counts, and one warp needs no barrier
            alone = slots == 0 or (batched and self.segments >= resident)
            return _Team(1 if alone else 8 if slots <= 64 else 32, _THREADS, interleaved=True)
        if self.segment == SCALAR and not batched:
            return _Team(_MAX_THREADS, _MAX_THREADS)
        if self.segment != SCALAR and any(extent.rows != self.segment.rows for extent in extents):
            return _Team(32, _MAX_THREADS, interleaved=True)
        length = max(map(self._length, extents))
        crowded = self.segments * length >= resident * _ELEMENTS_PER_THREAD
        size = min(1 << (ceil_div(length, _ELEMENTS_PER_THREAD if crowded else 8) - 1).bit_length(), _MAX_THREADS)
        size = max(size, min(length // 8, 4) // 2 * 2)  # neighbours should read whole sectors between them
        return _Team(size, max(size, _THREADS))

    def _length(self, extent: Extent) -> int:
        """How many elements of this extent a segment has."""
        m, n = self.ledger.sizes[:2]
        return m if extent.rows != self.segment.rows else (self.segment.span or n) // extent.span

    def _length_parameter(self, extent: Extent) -> str:
        name = "height" if extent.rows != self.segment.rows else f"width{extent.span}"
        return self.source.integer(name, self._length(extent))

    def _passes(self) -> list[list[Accumulator]]:
        """Reductions share a pass if their operands have one extent and neither waits for the other."""
        reductions, depth = self.sweep.reductions, dict.fromkeys(self.sweep.values, 0)
        passes: dict[tuple[int, Extent], dict[Accumulator, None]] = {}
        for value in self.sweep.values:
            if value not in self.sweep.loads and value not in self.sweep.merges:
                depth[value] = max((depth[arg] for arg in value.args), default=0) + (value in reductions)
            if value in reductions:
                passes.setdefault((depth[value], value.args[0].extent), {})[self.ledger.stages.accumulators[value]] = (
                    None
                )
        return [list(passes[key]) for key in sorted(passes, key=lambda key: key[0])]

    def _reduce(self, accumulators: list[Accumulator]) -> None:
        for accumulator in accumulators:
            self._define(accumulator.operands[1:])
            self.states[accumulator] = f"state{len(self.states)}"
            self.source.line(f"{accumulator.state} {self.states[accumulator]};")
        self._loop(accumulators[0].source, [], accumulators)
        for accumulator in accumulators:
            self.source.line(f"{self.states[accumulator]} = team.combine({self.states[accumulator]});")

    def _define(self, roots: Sequence[Value]) -> None:
        """Writes the values that the whole team shares, each when it is first needed."""
        ledger, source = self.ledger, self.source
        for value in ancestry(roots, {*self.written, *self.sweep.loads, *ledger.stages.accumulators}):
            if value in self.written:
                continue
            name = ledger.name(value)
            if value in self.sweep.loads:
                self._wait()
                tensor = source.tensor(f"{name}_in", ledger.view(value), read_as=value)
                text = f"team.load{_ratio(value, self.segment)}({tensor})"
            elif value in ledger.stages.accumulators:
                text = ledger.as_read(value, self._answer(value))
            else:
                text = ledger.computed(source, value, [ledger.name(arg) for arg in value.args])
            source.line(f"const {COMPUTE_TYPES[value.kind]} {name} = {text};")
            self.written.add(value)

    def _answer(self, value: Value) -> str:
        accumulator = self.ledger.stages.accumulators[value]
        self._define(value.args[1:])
        if accumulator not in self.states:
            self._wait()
            self.states[accumulator] = f"state{len(self.states)}"
            partials = self.ledger.partials_parameter(self.source, accumulator)
            slots = self.ledger.partials[accumulator][1]
            members = self.team.size if self.team.interleaved else min(self.team.size, 4 if slots <= 16 else 32)
            members = 1 if accumulator.state == "Pick" else members
            merge = f"team.merge<{members}, {_slots_at_once(slots, members)}>({partials})"
            self.source.line(f"const auto {self.states[accumulator]} = {merge};")
        operands = [self._length_parameter(accumulator.source), *map(self.ledger.name, value.args[1:])]
        return f"{self.states[accumulator]}.{value.op}({', '.join(operands)})"

    def _loop(self, extent: Extent, stores: list[Value], accumulators: list[Accumulator]) -> None:
        """One pass over the segment's elements of this extent."""
        ledger, source = self.ledger, self.source
        roots = [*stores, *(accumulator.operands[0] for accumulator in accumulators)]
        values = ancestry(roots, self.shared | self.sweep.loads)
        loads = [value for value in values if value in self.sweep.loads and value not in self.shared]
        computed = [value for value in values if value not in self.shared and value not in loads]
        streamed = [value for value in loads if value.extent == extent]  # the rest are shared, so likely in L1
        vector = self._vector(extent, [*map(ledger.view, streamed), *map(ledger.destination, stores)])
        pieces = self._pieces(extent, vector, streamed)
        run, self.runs = f"run{self.runs}", self.runs + 1

        def tensor(value: Value, suffix: str, view: View) -> str:
            aligned = vector > 1 and value.extent.span == extent.span and view.layout.vectorizable
            return source.tensor(f"{ledger.name(value)}_{suffix}", view, aligned, value if suffix == "in" else None)

        def load(value: Value) -> str:
            method = f"load{_ratio(value, extent)}" if self.waited else "load_early"
            return f"{run}.{method}({tensor(value, 'in', ledger.view(value))})"

        def element(value: Value) -> str:
            return ledger.name(value) + "[e]" * (value not in self.shared)

        def expression(value: Value) -> str:
            args = [*map(element, value.args)]
            if value.op == "join":
                return ledger.as_read(value, f"in_first_half<{args[2]}>({run}.column_of(e)) ? {args[0]} : {args[1]}")
            return ledger.computed(source, value, args)

        axis = "ROWS" if extent.rows != self.segment.rows else "COLUMNS"
        ragged = str(self._length(extent) % vector != 0).lower()
        source.line(f"auto {run} = team.sweep<{axis}, {vector}, {pieces}, {ragged}>({self._length_parameter(extent)});")
        # The first step's loads are in flight while the previous kernel ends, and while partial states are merged.
        early = [value for value in streamed if self._is_settled(value)]
        for value in dict.fromkeys(early + streamed):
            if value not in early:
                self._wait()
            source.line(f"auto {run}_{ledger.name(value)} = {load(value)};")
        self._define([value for value in values if value in self.shared])
        if stores or len(early) < len(loads):
            self._wait()
        with source.braces(f"ROLLED while ({run})"):
            for value in loads:
                name = ledger.name(value)
                source.line(f"const auto {name} = {f'{run}_{name}' if value in streamed else load(value)};")
            source.declare_arrays(computed, ledger.name, str(vector * pieces))
            with source.braces(f"UNROLL for (int e = 0; e < {vector * pieces}; ++e)"):
                if self.segment == SCALAR and vector == 1 and pieces > 2:  # few threads do it all: spare them the rest
                    source.line(f"if (!{run}.valid(e)) break;")
                for value in computed:
                    source.line(f"{element(value)} = {expression(value)};")
            for value in stores:
                source.line(f"{run}.store({tensor(value, 'out', ledger.destination(value))}, {ledger.name(value)});")
            for accumulator in accumulators:
                source.line(
                    f"{run}.add({self.states[accumulator]}, {', '.join(map(ledger.name, accumulator.operands))});"
                )
            source.line(f"if (!{run}.advance()) break;")
            for value in streamed:
                source.line(f"{run}_{ledger.name(value)} = {load(value)};")

    def _pieces(self, extent: Extent, vector: int, streamed: list[Value]) -> int:
        """How many vectors a thread takes in one step."""
        piece_bytes = sum(max(4, vector * self.ledger.view(value).layout.dtype.itemsize) for value in streamed)
        pieces = max(1, min(_BYTES_IN_FLIGHT // max(piece_bytes, 1), _ELEMENTS_PER_THREAD // vector, 8))
        needed = ceil_div(self._length(extent), vector * self.team.size)
        if extent.rows == self.segment.rows:
            return min(pieces, needed)
        return min(pieces, 1 << (needed - 1).bit_length()) if self.segment == SCALAR else pieces  # M may change

    def _vector(self, extent: Extent, views: list[View]) -> int:
        """How many adjacent elements a thread takes. Where rows are not aligned, neighbours take neighbours."""
        if extent.rows != self.segment.rows or not all(view.layout.vectorizable for view in views):
            return 1
        vector = max(4, VECTOR_BYTES // max([2, *(view.layout.dtype.itemsize for view in views)]))
        return vector if self.segment.span == WHOLE or self._length(extent) % vector == 0 else 1


def _slots_at_once(slots: int, members: int) -> int:
    return 1 if slots <= members else 4


def _ratio(value: Value, extent: Extent) -> str:
    """The template argument that says how many elements of `extent` share one of the value."""
    ratio = value.extent.span // extent.span if extent.span else 0
    return f"<{ratio}>" if ratio > 1 else ""
