"""Cuts a Program into kernels, at each reduction that crosses tiles. Nothing here depends on sizes.

The matmul's epilogue computes all that follows from a tile alone, and leaves partial states of the reductions that
cross tiles. Each later kernel is a sweep: it owns segments of one extent, finishes every reduction to that extent
that it can, and writes the outputs that these complete.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import networkx as nx

from fxfuse.ir.extent import DEPTH, ROW, SCALAR, TILE, WHOLE, Extent
from fxfuse.ir.ops import FLOAT, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.ir.value import Value, ancestry


@dataclass(frozen=True)
class Accumulator:
    """One state of `states.cuh`, which may answer several reductions."""

    state: str
    operands: tuple[Value, ...]  # what is reduced, then the index of a pick
    to: Extent

    @property
    def source(self) -> Extent:
        return self.operands[0].extent

    @property
    def axis(self) -> str:
        return "ROWS" if self.source.rows != self.to.rows else "COLUMNS"


@dataclass(frozen=True)
class Finish:
    """A sweep along rows that the epilogue does itself, in a second pass over a tile that is still in registers."""

    kept: Value | None  # what that pass starts from
    reductions: tuple[Accumulator, ...]
    values: frozenset[Value]  # those that wait for the reductions
    stores: tuple[Value, ...]


@dataclass(frozen=True)
class Epilogue:
    values: tuple[Value, ...]  # operands first, down to the products and the inputs
    stores: tuple[Value, ...]  # outputs, and what the sweeps read; all are rounded to their dtype
    partials: tuple[Accumulator, ...]
    finish: Finish | None = None

    @property
    def all_stores(self) -> tuple[Value, ...]:
        return self.stores + (self.finish.stores if self.finish else ())

    @property
    def accumulators(self) -> tuple[Accumulator, ...]:
        """Those that leave partial states, and those that are finished here."""
        return self.partials + (self.finish.reductions if self.finish else ())

    @property
    def kept(self) -> Value | None:
        return self.finish.kept if self.finish else None

    @property
    def picks(self) -> list[Accumulator]:
        return [each for each in self.partials if each.state == "Pick"]

    @property
    def reductions(self) -> list[Accumulator]:
        """The partial states that every element adds to."""
        return [each for each in self.partials if each.state != "Pick"]


@dataclass(frozen=True)
class Sweep:
    segment: Extent
    values: tuple[Value, ...]  # operands first, down to `loads` and `merges`
    loads: frozenset[Value]
    merges: frozenset[Value]  # reductions that are answered from the epilogue's partial states
    stores: tuple[Value, ...]

    @property
    def reductions(self) -> list[Value]:
        """Those that take a pass over the segment's elements."""
        return [v for v in self.values if v.op in REDUCTIONS and v not in self.loads and v not in self.merges]


@dataclass(frozen=True)
class Stages:
    epilogue: Epilogue | None
    sweeps: tuple[Sweep, ...]
    accumulators: dict[Value, Accumulator]  # for every reduction
    in_place: dict[Value, Value]  # a tile that the epilogue stores, and the output that a sweep writes over it


@functools.lru_cache(maxsize=1024)
def cut(
    program: Program, strip_columns: int, wide: tuple[int, ...] = (), sweep_rows: bool = False, kept: bool = False
) -> Stages:
    """Groups of columns that divide `strip_columns` are reduced in registers, and so may those of the sizes in `wide`.

    `sweep_rows` moves the reductions along rows from the epilogue to a sweep. Where a sweep reads the tile anyway it
    is waiting for memory, and has the arithmetic to spare. `kept` says that the tile will stay in registers.
    """
    local, merged = _local_values(program, strip_columns, wide)
    merged = [value for value in merged if not (sweep_rows and value.extent == ROW and value.op != "pick")]
    later = ancestry([*(v for v in program.results if v not in local), *_indices(merged)], {*local, *merged})
    spills = _cheapest_spills(program, local, [v for v in later if v in local], later, kept) if local else []
    stores = tuple(dict.fromkeys([*(v for v in program.results if v in local), *spills]))
    accumulators = _share_states(v for v in program.values if v.op in REDUCTIONS)
    partials = tuple(dict.fromkeys(accumulators[v] for v in merged))
    roots = [*stores, *(operand for accumulator in partials for operand in accumulator.operands)]
    epilogue = Epilogue(tuple(ancestry(roots, program.products)), stores, partials) if local else None
    sweeps = _sweeps(program, set(stores), local, merged)
    return Stages(epilogue, sweeps, accumulators, _in_place(program, spills, sweeps))


@functools.lru_cache(maxsize=1024)
def cut_whole_rows(program: Program, strip_columns: int, wide: tuple[int, ...]) -> Stages | None:
    """As `cut`, for a cluster that holds whole rows: the epilogue takes over the first sweep. None if it cannot."""
    stages = _with_finish(program, cut(program, strip_columns, wide, kept=True))
    if stages and stages.epilogue and set(stages.epilogue.stores) <= set(program.results):
        return stages
    # A tile goes through memory, so its dtype counts. With `sweep_rows` spelt out, the cache has this cut already.
    return _with_finish(program, cut(program, strip_columns, wide, False))


def _with_finish(program: Program, stages: Stages) -> Stages | None:
    # What is kept of one strip takes the place of its product, which a swap may need for a later one.
    if stages.epilogue is None or not stages.sweeps or any(value.op == "swap" for value in program.values):
        return None
    epilogue, (sweep, *rest) = stages.epilogue, stages.sweeps
    reductions = tuple(each for each in epilogue.partials if each.to == ROW)
    kept = [value for value in sweep.values if value in sweep.loads and value.op != "input"]
    if sweep.segment != ROW or sweep.reductions or not sweep.merges or len(kept) > 1:
        return None
    if any(each.state == "Pick" or each.source != TILE for each in reductions):
        return None
    if any((value.extent, value.kind) != (TILE, FLOAT) for value in kept):
        return None
    if any(value.op == "input" or value.extent not in (TILE, ROW) for value in sweep.stores):
        return None
    needed = {*program.results, *(value for later in rest for value in later.loads)}
    waiting = set(sweep.merges)
    for value in sweep.values:
        if value not in sweep.loads and not waiting.isdisjoint(value.args):
            waiting.add(value)
    finish = Finish(next(iter(kept), None), reductions, frozenset(waiting), sweep.stores)
    values = tuple(dict.fromkeys([*epilogue.values, *sweep.values]))
    partials = tuple(each for each in epilogue.partials if each not in reductions)
    merged = Epilogue(values, tuple(value for value in epilogue.stores if value in needed), partials, finish)
    in_place = {spill: output for spill, output in stages.in_place.items() if output not in sweep.stores}
    return Stages(merged, tuple(rest), stages.accumulators, in_place)


def _indices(reductions: Iterable[Value]) -> list[Value]:
    return [index for reduction in reductions for index in reduction.args[1:]]


def _local_values(program: Program, strip_columns: int, wide: tuple[int, ...]) -> tuple[set[Value], list[Value]]:
    """The values that a tile of the product determines, and their reductions along a whole axis."""
    local: set[Value] = set()
    plain: set[Value] = set()  # pointwise functions of the inputs, which any kernel can compute
    merged = []
    for value in program.values:
        if not all(arg in local or arg in plain for arg in value.args):
            continue
        if value.op not in REDUCTIONS:
            (local if value.op == "dot" or not local.isdisjoint(value.args) else plain).add(value)
        elif (
            (operand := value.args[0]) in local
            and plain.issuperset(value.args[1:])
            and strip_columns % max(operand.extent.span, 1) == 0
        ):
            if value.extent.span == WHOLE or not value.extent.rows:
                merged.append(value)
            elif len(value.args) == 1 and (strip_columns % value.extent.span == 0 or _is_wide(value, wide)):
                local.add(value)
    return local, merged + _in_hand(program, plain, set(ancestry(merged)))


def _in_hand(program: Program, plain: set[Value], read: set[Value]) -> list[Value]:
    """The row sums of tiles that follow from inputs which the epilogue reads anyway. It cannot sum a bare input."""

    def is_in_hand(tile: Value) -> bool:
        inputs = {value for value in ancestry([tile]) if value.op == "input"}
        return tile in plain and tile.extent == TILE and tile.op != "input" and bool(read) and inputs <= read

    return [v for v in program.values if v.op in ("sum", "mean") and v.extent == ROW and is_in_hand(v.args[0])]


def _is_wide(reduction: Value, wide: tuple[int, ...]) -> bool:
    """The operand of a wide group is computed ahead of its strips, so only from the products and from vectors."""
    tiles = (value for value in ancestry(reduction.args) if value.extent.rows and value.extent.span > 0)
    return reduction.extent.span in wide and not any(value.op == "input" or value.op in REDUCTIONS for value in tiles)


def _cheapest_spills(
    program: Program, local: set[Value], wanted: list[Value], later: list[Value], kept: bool
) -> list[Value]:
    """The values to store so that sweeps can recompute `wanted` with the least memory traffic: a minimum cut.

    A float that is `kept` in a register costs the same in any dtype, so then the least is recomputed.
    """
    if not wanted:
        return []
    stored = local.intersection(program.results)  # a sweep reads these in any case, and looks no further
    values = ancestry(wanted, {*program.products, *stored})
    graph = nx.DiGraph()  # an edge with no capacity cannot be cut
    for number, value in enumerate(values):
        itemsize = 2 if kept and value in local and value.kind == FLOAT else value.dtype.itemsize
        size = itemsize * 4096 // value.extent.span if value.extent.rows and value.extent.span > 0 else 0
        if value in local:
            graph.add_edge((number, "in"), (number, "out"), capacity=size * (1 if value in program.results else 2))
        elif value.op == "input":
            graph.add_edge((number, "in"), (number, "out"), capacity=0 if value in later else size)
        else:
            graph.add_edge((number, "in"), (number, "out"))
        if value.op in ("dot", "swap", "input") or value.op in REDUCTIONS or value in stored:
            graph.add_edge("source", (number, "in"))
        else:
            graph.add_edges_from(((values.index(arg), "out"), (number, "in")) for arg in value.args)
        if value in wanted:
            graph.add_edge((number, "out"), "sink")
    _, (before, after) = nx.minimum_cut(graph, "source", "sink")  # of equal cuts, the one nearest the sink
    return [
        v for number, v in enumerate(values) if v in local and (number, "in") in before and (number, "out") in after
    ]


def _share_states(reductions: Iterable[Value]) -> dict[Value, Accumulator]:
    """Gives each reduction a state, reusing one that another reduction of the same operand needs anyway."""

    def states(value: Value) -> list[str]:
        return [state.name for state in REDUCTIONS[value.op].states if state.kind == value.args[0].kind]

    chosen: dict[Value, Accumulator] = {}
    for value in sorted(reductions, key=lambda value: len(states(value))):  # those with the least choice go first
        options = [Accumulator(state, value.args, value.extent) for state in states(value)]
        chosen[value] = next((option for option in options if option in chosen.values()), options[0])
    return chosen


def _sweeps(program: Program, stored: set[Value], local: set[Value], merged: list[Value]) -> tuple[Sweep, ...]:
    """The kernels that compute what the epilogue leaves: the reductions that cross tiles, and all that needs them.

    `local` is what the epilogue can compute, `stored` what it stores, and `merged` the reductions of which it leaves
    partial states. Going forwards deals the work out to sweeps; going backwards finds what each loads and stores.
    """
    # For each value, the nearest reductions among its ancestors that a sweep has to finish first.
    waits: dict[Value, frozenset[Value]] = {}
    pending: list[Value] = []
    for value in program.values:
        args = () if value in local or value in merged else value.args
        waits[value] = frozenset().union(*({arg} if arg in pending else waits[arg] for arg in args))
        if value.op in REDUCTIONS and value not in local:
            pending.append(value)
    outputs = [value for value in program.results if value not in local]
    done: set[Value] = set()
    available = stored | {value for value in program.values if value.op == "input" and value.extent.span != DEPTH}
    drafts: list[tuple[Extent, list[Value], set[Value], set[Value]]] = []
    while pending or outputs:
        # A sweep has one segment: the extent of a reduction that can start now, or else one that suits an output.
        ready = [value.extent for value in pending if waits[value] <= done]
        if not local and any(v.extent == SCALAR and not v.args[0].extent.rows and not waits[v] for v in pending):
            ready = [SCALAR]  # such as the sum of a bias: once it is known, one sweep can reduce rows and finish them
        segment = min(ready, key=_urgency) if ready else ROW if outputs[0].extent.rows else outputs[0].extent
        # It finishes each reduction to that extent, even one that waits for another that it finishes itself.
        finished = set()
        for value in pending:
            if value.extent == segment and waits[value] <= done:
                finished.add(value)
                done.add(value)
        pending = [value for value in pending if value not in done]
        # It writes the outputs that no longer wait for anything, if its threads can write them efficiently.
        complete = {value for value in program.values if waits[value] <= done and value not in pending}
        written = [value for value in outputs if value in complete and _writes(segment, value.extent)]
        outputs = [value for value in outputs if value not in written]
        # It owns the new values that have one element for each segment. Later sweeps load these, not compute them.
        owned = {v for v in complete if v.extent == segment and (v in finished or waits[v] & finished)}
        drafts.append((segment, written, owned, set(available)))
        available |= owned

    # A sweep stores a value that it owns only if a later one reads it, so the last sweep is settled first.
    sweeps: list[Sweep] = []
    read_later: set[Value] = set()
    for segment, written, owned, loadable in reversed(drafts):
        stores = tuple(value for value in program.values if value in written or value in owned & read_later)
        reached = ancestry(stores, {*loadable, *merged})
        merges = [value for value in reached if value in merged and value not in loadable]
        values = ancestry([*_indices(merges), *stores], {*loadable, *merged})
        loads = frozenset(loadable.intersection(values))
        read_later |= loads
        sweeps.insert(0, Sweep(segment, tuple(values), loads, frozenset(merges), stores))
    return tuple(sweeps)


def _urgency(segment: Extent) -> tuple[bool, bool, bool, int]:
    """Columns go first and scalars last, so that tiles can be written by a sweep that also reduces their rows."""
    return segment == SCALAR, segment.rows, segment.span == WHOLE, segment.span


def _writes(segment: Extent, extent: Extent) -> bool:
    """Tiles are written only along their rows, where they are contiguous."""
    return extent.covers(segment) and (extent.rows == segment.rows or (segment, extent) == (SCALAR, ROW))


def _in_place(program: Program, spills: list[Value], sweeps: tuple[Sweep, ...]) -> dict[Value, Value]:
    """Outputs are written after a sweep's reductions, each element by the thread that has just read it."""
    pairs: dict[Value, Value] = {}
    for spill in spills:
        if spill.extent != TILE or spill in program.results:
            continue
        last_read = max(number for number, sweep in enumerate(sweeps) if spill in sweep.loads)
        for value in (value for sweep in sweeps[last_read:] for value in sweep.stores):
            if (value.extent, value.dtype) == (TILE, spill.dtype) and value not in pairs.values():
                pairs.setdefault(spill, value)
    return pairs
