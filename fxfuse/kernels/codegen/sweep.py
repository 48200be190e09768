"""Writes a kernel that follows the matmul, from the parts in `sweep.cuh`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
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
_HELD_BYTES = 192  # the same, with what it keeps from earlier passes, where one step takes a whole segment
_MAX_PIECES = 8


@dataclass(frozen=True)
class _Team:
    size: int
    threads: int
    interleaved: bool = False


@dataclass(frozen=True)
class _Pass:
    """Over a segment's elements of one extent."""

    extent: Extent
    accumulators: Sequence[Accumulator] = ()
    stores: Sequence[Value] = ()

    @property
    def roots(self) -> list[Value]:
        return [*self.stores, *(accumulator.operands[0] for accumulator in self.accumulators)]


@dataclass(frozen=True)
class _Step:
    """What a thread takes at a time: so many pieces, each of `vector` adjacent elements."""

    vector: int
    pieces: int

    @property
    def size(self) -> int:
        return self.vector * self.pieces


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
        self.passes = self._passes()
        self.held = self._held_step()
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
        for each in self.passes:
            self._write(each)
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

    def _passes(self) -> list[_Pass]:
        """Reductions share a pass if their operands have one extent and neither waits for the other. Stores go last."""
        reductions, depth = self.sweep.reductions, dict.fromkeys(self.sweep.values, 0)
        passes: dict[tuple[int, Extent], dict[Accumulator, None]] = {}
        for value in self.sweep.values:
            if value not in self.sweep.loads and value not in self.sweep.merges:
                depth[value] = max((depth[arg] for arg in value.args), default=0) + (value in reductions)
            if value in reductions:
                accumulator = self.ledger.stages.accumulators[value]
                passes.setdefault((depth[value], accumulator.source), {})[accumulator] = None
        reducing = [_Pass(key[1], list(passes[key])) for key in sorted(passes, key=lambda key: key[0])]
        extents = dict.fromkeys(value.extent for value in self.swept)
        return reducing + [_Pass(each, stores=[v for v in self.swept if v.extent == each]) for each in extents]

    def _held_step(self) -> _Step | None:
        """One step that takes the whole segment, if what later passes need of earlier ones then fits in registers."""
        extents = {each.extent for each in self.passes}
        if len(self.passes) < 2 or len(extents) > 1 or (extent := extents.pop()).rows != self.segment.rows:
            return None
        vector = self._vector(extent, self.passes)
        step = _Step(vector, ceil_div(self._length(extent), vector * self.team.size))
        if step.pieces > _MAX_PIECES or step.size > _ELEMENTS_PER_THREAD:
            return None
        known: set[Value] = set()
        for number, each in enumerate(self.passes):
            kept = known.intersection(self._values(self.passes[number:], known)) - self.shared
            new = set(self._values([each], known)) - known
            if 4 * len(kept) * step.size + step.pieces * self._piece_bytes(extent, vector, new) > _HELD_BYTES:
                return None
            known |= new
        return step

    def _values(self, passes: Sequence[_Pass], known: Iterable[Value] = ()) -> list[Value]:
        """What these passes compute, and what they start from."""
        return ancestry([root for each in passes for root in each.roots], self.shared.union(self.sweep.loads, known))

    def _streamed(self, extent: Extent, values: Iterable[Value]) -> list[Value]:
        """The loads of which each element is read once. The others are shared, so likely in L1."""
        return [value for value in values if value in self.sweep.loads and value.extent == extent]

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

    def _write(self, each: _Pass) -> None:
        """A pass is a loop of steps. In a segment that is held it is one step, whose values serve the later passes."""
        ledger, source, extent = self.ledger, self.source, each.extent
        for accumulator in each.accumulators:
            self._define(accumulator.operands[1:])
            self.states[accumulator] = f"state{len(self.states)}"
            source.line(f"{accumulator.state} {self.states[accumulator]};")
        values = [value for value in self._values([each], self.written) if value not in self.written]
        loads = [value for value in values if value in self.sweep.loads and value not in self.shared]
        computed = [value for value in values if value not in self.shared and value not in loads]
        streamed = self._streamed(extent, loads)
        step = self.held or self._step(each)
        run = self._run(extent, step)

        def tensor(value: Value, suffix: str, view: View) -> str:
            aligned = step.vector > 1 and value.extent.span == extent.span and view.layout.vectorizable
            return source.tensor(f"{ledger.name(value)}_{suffix}", view, aligned, value if suffix == "in" else None)

        def load(value: Value) -> str:
            method = f"load{_ratio(value, extent)}" if self.waited else "load_early"
            return f"{run}.{method}({tensor(value, 'in', ledger.view(value))})"

        # The first step's loads are in flight while the previous kernel ends, and while partial states are merged.
        early = [value for value in streamed if self._is_settled(value)]
        for value in dict.fromkeys(early + streamed):
            if value not in early:
                self._wait()
            source.line(f"auto {run}_{ledger.name(value)} = {load(value)};")
        self._define([value for value in values if value in self.shared])
        if each.stores or len(early) < len(loads):
            self._wait()
        with nullcontext() if self.held else source.braces(f"ROLLED while ({run})"):
            for value in loads:
                name = ledger.name(value)
                source.line(f"const auto {name} = {f'{run}_{name}' if value in streamed else load(value)};")
            if computed:
                self._compute(computed, run, step)
            for value in each.stores:
                source.line(f"{run}.store({tensor(value, 'out', ledger.destination(value))}, {ledger.name(value)});")
            for accumulator in each.accumulators:
                state, operands = self.states[accumulator], ", ".join(map(ledger.name, accumulator.operands))
                reduced = f"{state} = team.reduce<{accumulator.state}>({run}, {operands});"
                source.line(reduced if self.held else f"{run}.add({state}, {operands});")
            if self.held:
                self.written.update(values)
                return
            source.line(f"if (!{run}.advance()) break;")
            for value in streamed:
                source.line(f"{run}_{ledger.name(value)} = {load(value)};")
        for accumulator in each.accumulators:
            source.line(f"{self.states[accumulator]} = team.combine({self.states[accumulator]});")

    def _run(self, extent: Extent, step: _Step) -> str:
        """Starts a pass, and returns the name of its Run."""
        run, self.runs = f"run{self.runs}", self.runs + 1
        length, axis = self._length(extent), "ROWS" if extent.rows != self.segment.rows else "COLUMNS"
        whole = axis == "COLUMNS" and length % (step.size * self.team.size) == 0  # M may change
        fit = "WHOLE_STEPS" if whole else "ELEMENTS" if length % step.vector else "VECTORS"
        arguments = f"<{axis}, {step.vector}, {step.pieces}, {fit}>({self._length_parameter(extent)})"
        self.source.line(f"auto {run} = team.sweep{arguments};")
        return run

    def _compute(self, values: list[Value], run: str, step: _Step) -> None:
        """Writes pointwise values for the elements of one step."""
        ledger, source = self.ledger, self.source
        source.declare_arrays(values, ledger.name, str(step.size))
        with source.braces(f"UNROLL for (int e = 0; e < {step.size}; ++e)"):
            if self.segment == SCALAR and step.vector == 1 and step.pieces > 2:  # spare the few threads the rest
                source.line(f"if (!{run}.valid(e)) break;")
            for value in values:
                args = [ledger.name(arg) + "[e]" * (arg not in self.shared) for arg in value.args]
                if value.op == "join":
                    chosen = f"in_first_half<{args[2]}>({run}.column_of(e)) ? {args[0]} : {args[1]}"
                    source.line(f"{ledger.name(value)}[e] = {ledger.as_read(value, chosen)};")
                else:
                    source.line(f"{ledger.name(value)}[e] = {ledger.computed(source, value, args)};")

    def _step(self, each: _Pass) -> _Step:
        extent, vector = each.extent, self._vector(each.extent, [each])
        piece_bytes = self._piece_bytes(extent, vector, self._values([each]))
        pieces = max(1, min(_BYTES_IN_FLIGHT // max(piece_bytes, 1), _ELEMENTS_PER_THREAD // vector, _MAX_PIECES))
        needed = ceil_div(self._length(extent), vector * self.team.size)
        if extent.rows != self.segment.rows:  # M may change
            needed = 1 << (needed - 1).bit_length() if self.segment == SCALAR else pieces
        return _Step(vector, min(pieces, needed))

    def _piece_bytes(self, extent: Extent, vector: int, values: Iterable[Value]) -> int:
        """Of registers, for the loads of one piece."""
        views = map(self.ledger.view, self._streamed(extent, values))
        return sum(max(4, vector * view.layout.dtype.itemsize) for view in views)

    def _vector(self, extent: Extent, passes: Sequence[_Pass]) -> int:
        """How many adjacent elements a thread takes. Where rows are not aligned, neighbours take neighbours."""
        views = [self.ledger.view(value) for value in self._streamed(extent, self._values(passes))]
        views += [self.ledger.destination(value) for each in passes for value in each.stores]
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
