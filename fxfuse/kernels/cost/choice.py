"""Picks the tiling that the cost model expects to be fastest. It times nothing, so all ranks decide alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fxfuse.ir import halves
from fxfuse.ir.extent import TILE, ProgramError
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.ir.value import QUANTISED, Value
from fxfuse.kernels.cost.durations import Alignments, Dimensions, gemm_us, sweep_us
from fxfuse.kernels.cost.rates import Rates, rates_of
from fxfuse.kernels.plan import ceil_div, output_view, round_up
from fxfuse.kernels.schedule.budget import Budget, budget, is_element
from fxfuse.kernels.schedule.candidates import MAX_CLUSTER, candidates
from fxfuse.kernels.schedule.lowering import layout_of
from fxfuse.kernels.schedule.sides import operands_of, sides
from fxfuse.kernels.schedule.stages import Stages, cut, cut_whole_rows
from fxfuse.kernels.schedule.tiling import MAX_EXPERTS, ROW_BYTES, Matmul, Schedule, Tiling
from fxfuse.kernels.target import LINE_BYTES, Gpu, Layout, samples_of
from fxfuse.reasons import Why

MAX_DIMENSION = 2**30 - 2**16  # positions are 32-bit, a split operand is twice as deep, and tiles overhang the edge
MAX_ELEMENTS = 2**40  # so that tiles and CTAs can be numbered in 31 bits
_PADDING = 128  # a small sample takes tiles and CTAs as if its M and N were a multiple of this
_RELAYED_DOUBT = (0.01, 0.12)  # the second if a 16-bit product's epilogue also waits for the loads of a tile
_HELPED_DOUBT = 0.005
_DEAD_ROWS = 0.15  # the share that is expected not to be live
MAX_VALUES = 512
MAX_TENSORS = 24  # so that a kernel's arguments fit 4 KB


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    stages: Stages
    budget: Budget
    alignments: Alignments

    def microseconds(self, rates: Rates | None = None) -> float:
        rates = rates or rates_of(self.schedule.gpu)
        assert self.stages.epilogue is not None
        return gemm_us(self.schedule, self.stages.epilogue, self.budget, self.alignments, rates) + self.sweeps_us(rates)

    @property
    def straddles(self) -> bool:
        """Whether an operand or a tile has rows that do not start on lines of L2."""
        operands = (side.row_alignment for side in sides(self.schedule))
        tiles = (alignment for value, alignment in self.alignments.items() if value.extent == TILE)
        return min([*operands, *tiles]) < LINE_BYTES

    @property
    def has_short_odd_rows(self) -> bool:
        matmul = self.schedule.matmul
        short = matmul.dtype.itemsize == 2 and max(left.shape[1] for left in matmul.lefts) * 2 < ROW_BYTES
        return short and any(any(side.packed) or not side.aligned for side in sides(self.schedule))

    @property
    def loads_directly(self) -> bool:
        """Whether the epilogue waits for loads of a wide tile, which a stream would have made ahead of time."""
        assert self.stages.epilogue is not None
        inputs = (value for value in self.stages.epilogue.values if value.op == "input" and value.extent == TILE)
        few_rows = self.schedule.tiling.swapped and not self.schedule.matmul.widened  # which is swapped at any size
        return not (few_rows or set(inputs) <= set(self.budget.streams))

    @property
    def doubt(self) -> float:
        """The share by which it may be slower, beside other tilings, than estimated. It must win by that much."""
        if self.schedule.matmul.live and self.schedule.tiling.shares_k:
            return _DEAD_ROWS
        if self.schedule.tiling.relayed:
            return _RELAYED_DOUBT[self.loads_directly and not self.schedule.matmul.split]
        return _HELPED_DOUBT * self.schedule.tiling.helped

    def sweeps_us(self, rates: Rates) -> float:
        sizes = Dimensions.of(self.schedule.matmul)
        return sum(sweep_us(sweep, sizes, self.alignments, rates) for sweep in self.stages.sweeps)


def check_limits(program: Program, layouts: Sequence[Layout], sizes: Sequence[int]) -> None:
    shapes = [(samples_of(program, layouts), *sizes[:2]), *((layout.copies, *layout.shape) for layout in layouts)]
    for samples, rows, columns in shapes:
        elements = samples * round_up(rows, _PADDING) * round_up(columns, _PADDING)
        if max(rows, columns) > MAX_DIMENSION or elements > MAX_ELEMENTS:
            raise ProgramError(Why.TOO_LARGE(limit=MAX_DIMENSION))
    if len(program.values) > MAX_VALUES or len(layouts) + len(program.outputs) > MAX_TENSORS:
        raise ProgramError(Why.TOO_MANY_VALUES(values=MAX_VALUES, tensors=MAX_TENSORS))
    if program.routed and layouts[-1].shape[1] > MAX_EXPERTS:
        raise ProgramError(Why.TOO_MANY_EXPERTS(experts=MAX_EXPERTS))


def matmul_of(program: Program, layouts: Sequence[Layout]) -> Matmul:
    experts = layouts[-1].shape[1] if program.routed else int(program.live == "rows")
    samples = samples_of(program, layouts)
    return Matmul(*operands_of(program, layouts), program.precision, samples, experts, program.live, program.frugal)


def ranked(program: Program, layouts: tuple[Layout, ...], gpu: Gpu, only: Tiling | None = None) -> list[Choice]:
    """The ways to run a lowered Program, fastest first."""
    matmul, choices = matmul_of(program, layouts), []
    alignments = alignments_of(program, layouts, matmul.shape)
    for tiling in [only] if only else _variants(program, matmul, gpu, _with_narrow(program, candidates(matmul, gpu))):
        schedule, stages = Schedule(tiling, matmul.under(tiling), gpu), _stages(program, tiling)
        if stages and stages.epilogue and (fit := budget(schedule, stages.epilogue, layouts)):
            choices.append(Choice(schedule, stages, fit, _in_place(alignments, stages)))
    return sorted(choices, key=lambda choice: choice.microseconds() * (1 + choice.doubt))


def alignments_of(program: Program, layouts: Sequence[Layout], sizes: Sequence[int]) -> Alignments:
    """Of the inputs and the outputs. One whose rows are not contiguous counts as unaligned."""
    placed = {value: layout_of(value, layouts[value.position]) for value in program.values if value.op == "input"}
    sizes = (*sizes[:2], samples_of(program, layouts))
    placed |= {output.value: output_view(output, 0, sizes).layout for output in program.outputs}
    return {
        value: each.row_alignment if each.vectorizable else 1 for value, each in placed.items() if is_element(value)
    }


def _in_place(alignments: Alignments, stages: Stages) -> Alignments:
    """Adds the tiles that are stored where an output will be."""
    return {**alignments, **{spill: alignments[output] for spill, output in stages.in_place.items()}}


def _stages(program: Program, tiling: Tiling) -> Stages | None:
    """None if the tiling cannot run the Program."""
    halved, reduced = _groups(program)
    if not all(map(tiling.holds, halved)):
        return None
    strip = tiling.strip_columns
    wide = tuple(size for size in reduced if size > strip and size % strip == 0 and tiling.holds(size))
    return cut_whole_rows(program, strip, wide) if tiling.row_ctas else cut(program, strip, wide, tiling.sweep_rows)


@functools.lru_cache(maxsize=1024)
def _groups(program: Program) -> tuple[set[int], set[int]]:
    """The sizes of the groups of columns that have halves, and of those that are reduced."""
    halved = {2 * halves.half_of(value) for value in program.values if value.op in halves.OPS}
    return halved, {value.extent.span for value in program.values if value.op in REDUCTIONS}


def _with_narrow(program: Program, tilings: Iterable[Tiling]) -> Iterator[Tiling]:
    """Narrow strips are worth costing where an epilogue reads tiles beside a large one of its own."""
    reads_tiles = any(value.op == "input" and is_element(value) for value in program.values)
    for tiling in tilings:
        yield tiling
        if reads_tiles and tiling.has_patches and tiling.strip_j == 64 and tiling.slabs * tiling.width >= 256:
            yield replace(tiling, max_strip=32)


def _variants(program: Program, matmul: Matmul, gpu: Gpu, tilings: Iterable[Tiling]) -> Iterator[Tiling]:
    """Rows may also be finished by CTAs that lie side by side, or left to a sweep that reads the tile anyway."""
    for tiling in tilings:
        yield tiling
        row_ctas = ceil_div(matmul.shape[1], tiling.j)
        if tiling.k_ctas == 1 and not (tiling.swapped or tiling.portable or tiling.helped or matmul.experts):
            if row_ctas <= MAX_CLUSTER and tiling.multicast == 1:
                yield replace(tiling, row_ctas=row_ctas)
            relayed = replace(tiling, row_ctas=row_ctas, relayed=True)
            spills = tiling.crowded and Schedule(relayed, matmul, gpu).masks_rows
            if not spills and 2 < relayed.cluster <= gpu.multiprocessors // 3:  # `rows.cuh` says why a third
                yield relayed
        early, late = _stages(program, tiling), _stages(program, swept := replace(tiling, sweep_rows=True))
        if early and late and early.epilogue != late.epilogue and _tiles_read(early) == _tiles_read(late):
            yield swept


def _tiles_read(stages: Stages) -> list[Value]:
    return [value for sweep in stages.sweeps for value in sweep.values if value in sweep.loads and is_element(value)]


def choose(program: Program, layouts: tuple[Layout, ...], gpu: Gpu, only: Tiling | None = None) -> Choice:
    return _choose(program, layouts, gpu, only)  # a cache would tell an omitted `only` from None


@functools.lru_cache(maxsize=1024)  # equal layers ask the same question, and the planner repeats the judge's
def _choose(program: Program, layouts: tuple[Layout, ...], gpu: Gpu, only: Tiling | None) -> Choice:
    if gpu.capability < (8, 9) and any(x.dtype in QUANTISED and x.dtype.is_floating_point for x in program.values):
        raise ProgramError(Why.NO_FLOAT8(gpu=gpu.name))
    choices = ranked(program, layouts, gpu, only)
    if not choices:
        columns = math.lcm(*_groups(program)[0])
        fits = any(tiling.holds(columns) for tiling in candidates(matmul_of(program, layouts), gpu))
        raise ProgramError(Why.SHARED_MEMORY() if fits else Why.HALVES_WIDTH(columns=columns))
    return choices[0]
