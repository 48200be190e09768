"""Writes a Program's own lines: the epilogue that the matmul kernel calls for each tile.

An epilogue has these parts, in this order:

    1. Ask for the inputs, so that they arrive during the main loop.
    2. `multiply()`, which is the main loop.
    3. Compute the scalars, and the vectors: values that vary along one axis only, such as a bias. Each position of a
       vector is computed by one thread, which publishes it in shared memory.
    4. Pass over the tile a strip at a time: compute the elements, store them, and add them to the reductions.
    5. Only where a cluster holds whole rows: merge the rows' states, and pass over the tile again to use them.
    6. Leave the partial states of the other reductions in global memory, for a sweep.

`tile.cuh` says what a strip is. In a pass, each value is an array of a thread's SIZE elements of the strip.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager

from fxfuse.ir.extent import ROW, SCALAR, TILE
from fxfuse.ir.ops import REDUCTIONS, STATES
from fxfuse.ir.value import Value, ancestry
from fxfuse.kernels.codegen.ledger import Ledger
from fxfuse.kernels.codegen.source import COMPUTE_TYPES, ELEMENT_TYPES, Source
from fxfuse.kernels.plan import TensorMap, View
from fxfuse.kernels.schedule.budget import Budget, is_element, is_vector, shared_vectors, uses_patches
from fxfuse.kernels.schedule.stages import Accumulator, Finish
from fxfuse.kernels.schedule.tiling import Schedule

_PATCH_ROWS = 16


def _axis(vector: Value) -> str:
    return "ROWS" if vector.extent.rows else "COLUMNS"


class EpilogueWriter:
    def __init__(self, ledger: Ledger, source: Source, schedule: Schedule, budget: Budget) -> None:
        assert ledger.stages.epilogue is not None
        self.ledger, self.source, self.schedule, self.budget = ledger, source, schedule, budget
        self.epilogue, self.name = ledger.stages.epilogue, ledger.name
        self.vectors = shared_vectors(self.epilogue)
        self.finish = self.epilogue.finish or Finish(None, (), frozenset(), ())
        accumulators = (*self.epilogue.reductions, *self.finish.reductions)
        self.reductions = {each: f"reduction{number}" for number, each in enumerate(accumulators)}
        self.scalars = [value for value in self.epilogue.values if value.extent == SCALAR]
        strip, states = schedule.tiling.strip_columns, ledger.stages.accumulators
        wide = (
            states[v] for v in self.epilogue.values if v.op in REDUCTIONS and is_element(v) and v.extent.span > strip
        )
        self.wide = {each: f"wide{number}" for number, each in enumerate(dict.fromkeys(wide))}
        self.scratch: list[str] = []  # the members of struct Scratch
        answered = [value for value, each in ledger.stages.accumulators.items() if each in self.epilogue.partials]
        self.named = [*self.epilogue.values, *answered]  # what the kernel is named after
        # These describe the pass over the strips that is being written.
        self.known: set[Value] = set()  # the values that already have a line in it
        self.groups: dict[Accumulator, str] = {}  # the names of the states of reductions of groups
        self.accumulated = ledger.program.products  # the values that it finds in the accumulators
        self.streams = budget.streams

    def write(self) -> None:
        line = self.source.line
        self._request_inputs()
        self._open_reductions()
        line("if (!multiply()) return;")
        self._define(self.scalars, "0")
        for axis in ("ROWS", "COLUMNS"):
            self._publish(axis)
        # The first barrier follows the writes of the vectors, and the second those of the partial states. Each also
        # keeps a fast warp from overwriting the other kind while a slow warp is still reading it.
        synchronized = bool(self.vectors or self.reductions)
        if synchronized:
            line("tile.sync();")
        for accumulator, name in self.wide.items():
            line(f"WideGroups<G, {accumulator.state}, {accumulator.to.span}> {name};")
        with self._pass(self._edges() + ", true" * bool(self.finish.kept)):
            self._strip()
        if self.finish.reductions:
            self._finish_rows()
        if synchronized:
            line("tile.sync();")
        for accumulator in self.epilogue.reductions:
            line(f"{self.reductions[accumulator]}.finish();")

    def _edges(self) -> str:
        """Those that a reduction must mask. M may change, so the source does not depend on it."""
        ragged = self.schedule.ragged and not self.schedule.spare_strips
        axes = {each.axis for each in self.reductions}
        edges = ["BOTTOM_EDGE"] * ("ROWS" in axes) + ["RIGHT_EDGE"] * bool("COLUMNS" in axes and ragged)
        return " | ".join(edges) or "0"

    def _pass(self, flags: str = "") -> AbstractContextManager[None]:
        """Opens a pass over the strips. `flags` are EDGES and KEEPS."""
        self.known = set(self.scalars)
        return self.source.braces(f"tile.each_strip<{flags}>([&](auto strip) INLINE", "});")

    def _finish_rows(self) -> None:
        """Part 5. What follows from the rows' states is computed and published as any other vector is."""
        source, finish = self.source, self.finish
        if not self.schedule.tiling.relayed:
            source.line(f"await_rows(tile, {', '.join(self.reductions[each] for each in finish.reductions)});")
        shared = [value for value in self.vectors if value in finish.values]
        stored = [value for value in finish.stores if value.extent == ROW]
        with source.braces("/* Each thread finishes a row. */"):
            for accumulator in finish.reductions:
                source.line(f"const auto {self.reductions[accumulator]}_row = {self.reductions[accumulator]}.whole();")
            needed = ancestry([*shared, *stored], {*self.scalars, *self.ledger.stages.accumulators})
            self._define([value for value in needed if value.extent == ROW], "0")
            for value in shared:
                self._share(value, "0")
            for value in stored:
                tensor = source.tensor(f"{self.name(value)}_out", self.ledger.destination(value))
                source.line(f"store_row(tile, {tensor}, {self.name(value)});")
        if elements := [value for value in finish.stores if value not in stored]:
            source.line("__syncwarp();")
            self.accumulated, self.streams = (finish.kept,) if finish.kept else (), ()
            with self._pass():
                for value in elements:
                    self._compute([value])
                    self._store(value)

    def _input(self, value: Value) -> str:
        view = self.ledger.view(value)
        aligned = value.extent == TILE and view.layout.vectorizable
        return self.source.tensor(f"{self.name(value)}_in", view, aligned, value)

    def _request_inputs(self) -> None:
        """These loads are in flight during the main loop."""
        for value in (value for value in self.epilogue.values if value.op == "input"):
            name = self.name(value)
            if value.extent == SCALAR:
                self.source.line(f"const auto {name}_fetched = fetch({self._input(value)});")
            elif is_vector(value):
                arguments = _axis(value) + f", {value.extent.span}" * (value.extent.span > 1)
                self.source.line(f"const auto {name}_fetched = fetch<{arguments}>(tile, {self._input(value)});")
            elif value in self.budget.streams:
                tensor_map, number = self._patch_map(self.ledger.view(value)), self.budget.streams.index(value)
                stream = f"Stream<G, {ELEMENT_TYPES[value.dtype]}, {number}, {tensor_map.rank}, {value.columns.period}>"
                parameter = self.source.tensor_map(f"{name}_map", tensor_map)
                self.source.line(f"const {stream} {name}_stream(tile, {parameter});")
            elif value.extent == TILE and self.ledger.view(value).layout.vectorizable:
                self.source.line(f"prefetch(tile, {self._input(value)});")

    def _open_reductions(self) -> None:
        tiling = self.schedule.tiling
        for number, accumulator in enumerate(self.finish.reductions):
            name, arguments = self.reductions[accumulator], f"<G, {accumulator.state}>"
            if tiling.relayed:  # each warpgroup has a letter for each of its rows, in each of two mailboxes
                letters = self.schedule.clusters * tiling.cluster * 2 * 2 * tiling.i
                address = self.ledger.mailbox(number, len(self.finish.reductions), letters)
                mailboxes = self.source.pointer(f"mailboxes{number}", "uint4", address)
                self.source.line(f"RelayedReduction{arguments} {name}(tile, {mailboxes});")
            else:
                self.scratch.append(f"ClusterReduction{arguments}::Shared {name}")
                self.source.line(f"ClusterReduction{arguments} {name}(tile, scratch.{name});")
        for accumulator in self.epilogue.reductions:
            name = self.reductions[accumulator]
            self.ledger.reserve_partials(accumulator, self.schedule.slots(accumulator.axis))
            cuda_type = f"TileReduction<G, {accumulator.axis}, {accumulator.state}, {accumulator.source.span}>"
            partials = self.ledger.partials_parameter(self.source, accumulator)
            self.scratch.append(f"{cuda_type}::Shared {name}")
            self.source.line(f"{cuda_type} {name}(tile, {partials}, scratch.{name});")

    def _define(self, values: list[Value], index: str) -> None:
        """Writes scalars, or the `index`th of a thread's positions of some vectors."""
        for value in values:
            if value.op == "input":
                text = f"{self.name(value)}_fetched[{index}]"
            elif value.op in REDUCTIONS:
                state = f"{self.reductions[self.ledger.stages.accumulators[value]]}_row"
                text = self.ledger.as_read(value, f"{state}.{value.op}(problem.n)")
            else:
                text = self.ledger.computed(self.source, value, [*map(self.name, value.args)])
            self.source.line(f"const {COMPUTE_TYPES[value.kind]} {self.name(value)} = {text};")

    def _publish(self, axis: str) -> None:
        """Part 3, for the vectors along this axis that wait for no reduction."""
        early = [v for v in self.epilogue.values if is_vector(v) and _axis(v) == axis and v not in self.finish.values]
        shared = [value for value in early if value in self.vectors]
        if not shared:
            return
        with self.source.braces(f"UNROLL for (int e = 0; e < Direction<G, {axis}>::PER_THREAD; ++e)"):
            self._define([value for value in ancestry(shared, self.scalars) if value in early], "e")
            for value in shared:
                self._share(value, "e")

    def _share(self, vector: Value, index: str) -> None:
        self.scratch.append(f"SharedVector<G, {_axis(vector)}, {COMPUTE_TYPES[vector.kind]}> {self.name(vector)}")
        self.source.line(f"scratch.{self.name(vector)}.publish({index}, {self.name(vector)});")

    def _strip(self) -> None:
        """Part 4. Registers are scarce, so a result leaves once it is known, and an input is read at its first use."""
        for accumulator, name in self.wide.items():
            with self.source.braces(f"{name}.reduce(strip, [&](Strip strip, auto add) INLINE", "});"):
                self._compute(accumulator.operands)
                self.source.line(f"add({self.name(accumulator.operands[0])});")
            self.known = set(self.scalars)
        self.groups = dict(self.wide)
        for value in self.epilogue.stores:
            self._compute([value])
            self._store(value)
        for accumulator in self.epilogue.picks:
            self._pick(accumulator)
        for accumulator in sorted(self.reductions, key=lambda each: STATES[each.state].cost):  # to free registers
            self._compute(accumulator.operands)
            self.source.line(f"{self.reductions[accumulator]}.add(strip, {self.name(accumulator.operands[0])});")
        if kept := self.finish.kept:
            self._compute([kept])
            self.source.line(f"tile.keep(strip, {self.name(kept)});")

    def _pick(self, accumulator: Accumulator) -> None:
        value, index = accumulator.operands
        self._compute([value])
        self.ledger.reserve_partials(accumulator, slots=1)
        picked = self.ledger.partials_parameter(self.source, accumulator)
        arguments = f"tile, strip, {picked}, scratch.{self.name(index)}, {self.name(value)}"
        self.source.line(f"pick<{accumulator.axis}, {value.extent.span}>({arguments});")

    def _compute(self, roots: Sequence[Value]) -> None:
        """Writes these values for the strip, with whatever they need that this pass has not yet computed."""
        leaves = {*self.known, *self.vectors, *self.accumulated}
        ready = (
            v for v in self.epilogue.values if v.op == "swap" or self.ledger.stages.accumulators.get(v) in self.wide
        )
        missing = [value for value in ancestry(roots, leaves.union(ready)) if value not in self.known]
        self.known.update(missing)
        loads = [value for value in missing if value.op == "input" and is_element(value)]
        for value in loads:
            if value in self.streams:
                load = f"{self.name(value)}_stream.next(strip)"
            else:
                load = f"load_direct<{self._access(value, self.ledger.view(value))}>(tile, strip, {self._input(value)})"
            self.source.line(f"const auto {self.name(value)} = {load};")
        computed = [value for value in missing if value not in loads]
        self.source.declare_arrays(computed, self.name, "SIZE")
        # Pointwise values share one loop. A reduction of groups needs its whole operand, so it starts a new loop.
        for reduces, run in itertools.groupby(computed, lambda value: value.op in REDUCTIONS and value not in leaves):
            values = list(run)
            for value in values if reduces else ():
                self._reduce_groups(self.ledger.stages.accumulators[value])
            with self.source.braces("UNROLL for (int e = 0; e < SIZE; ++e)"):
                for value in values:
                    self.source.line(f"{self.name(value)}[e] = {self._element(value)};")

    def _reduce_groups(self, accumulator: Accumulator) -> None:
        if accumulator not in self.groups:
            name = self.groups[accumulator] = f"groups{len(self.groups)}"
            spans = f"{accumulator.source.span}, {accumulator.to.span}"
            self.source.line(f"{accumulator.state} {name}[SIZE];")
            self.source.line(f"reduce_groups<G, {spans}>({name}, {self.name(accumulator.operands[0])});")

    def _element(self, value: Value) -> str:
        """The expression of element `e` of the strip."""
        if value in self.vectors:
            return f"scratch.{self.name(value)}.at(tile, strip, e)"
        if value in self.accumulated:
            return f"tile.product({self.accumulated.index(value)}, strip, e)"
        if value.op in REDUCTIONS:
            states = self.groups[self.ledger.stages.accumulators[value]]
            return self.ledger.as_read(
                value, f"{states}[e].{value.op}({value.extent.span // value.args[0].extent.span})"
            )
        args = [self.name(v) + "[e]" * (v.extent != SCALAR) for v in value.args]
        if value.op == "swap":
            return f"tile.partner<{args[1]}>({self.accumulated.index(value.args[0])}, strip, e)"
        if value.op == "join":
            return self.ledger.as_read(value, f"tile.in_first_half<{args[2]}>(strip, e) ? {args[0]} : {args[1]}")
        return self.ledger.computed(self.source, value, args)

    def _patch_map(self, view: View) -> TensorMap:
        return TensorMap(view, _PATCH_ROWS, box_bytes=view.layout.dtype.itemsize * self.schedule.tiling.strip_columns)

    def _access(self, value: Value, view: View) -> str:
        """COUNT and SPAN, of `direct.cuh`."""
        paired = value.extent == TILE and view.layout.vectorizable and view.layout.shape[1] % 2 == 0
        return f"{2 if paired and not self.schedule.tiling.swapped else 1}, {value.extent.span}"

    def store_map(self, value: Value) -> str | None:
        """The name of the tensor map through which a value is stored, if TMA stores it."""
        by_tma = uses_patches(value, self.schedule.tiling) and self.ledger.destination(value).layout.vectorizable
        return f"{self.name(value)}_out" if by_tma else None

    def _store(self, value: Value) -> None:
        name, view = self.name(value), self.ledger.destination(value)
        patches = uses_patches(value, self.schedule.tiling)
        if store_map := self.store_map(value):
            to = self.source.tensor_map(store_map, self._patch_map(view))
            to += f", {self.source.tensor(f'{name}_rows', view)}" if self.schedule.matmul.experts else ""
        else:
            to = self.source.tensor(f"{name}_out", view)
        store = (
            f"store_patch<{ELEMENT_TYPES[value.dtype]}>" if patches else f"store_direct<{self._access(value, view)}>"
        )
        self.source.line(f"{store}(tile, strip, {to}, {name});")
