"""Writes the matmul kernel: its operands and template arguments, around the Program's epilogue.

The tensor cores' operands are called A and B. They are the left and the right one, or the reverse in a swapped tiling.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fxfuse.ir.ops import STATES
from fxfuse.kernels.codegen.epilogue import EpilogueWriter
from fxfuse.kernels.codegen.ledger import Ledger
from fxfuse.kernels.codegen.pack import clear, list_routes, prepare, prescale, scale
from fxfuse.kernels.codegen.source import ELEMENT_TYPES, Source, kernel_name, size_check
from fxfuse.kernels.plan import Address, Launch, Struct, TensorMap, View, divisor
from fxfuse.kernels.schedule.budget import Budget
from fxfuse.kernels.schedule.sides import Side, operands_of, sides
from fxfuse.kernels.schedule.tiling import ROW_BYTES, Schedule
from fxfuse.kernels.target import LINE_BYTES, Layout

_EVICT_NORMAL, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48  # what PTX's `createpolicy` would return
_CACHE_BYTES = 50 << 20  # of an H100's L2
_SMALL_BYTES, _HUGE_BYTES = 4 << 20, 3 * _CACHE_BYTES  # of an operand
_STEADY_ROWS = 4  # of tiles
_MAX_TRIMMED = 2  # operands on each side, so that their second tensor maps still fit 4 KB of arguments
_WORD_BYTES = 16  # the least that `clear` zeroes
_EXTRAS = ("Verdict", "Relief", "Routes", "Pace")  # the types of the optional arguments of `gemm`, in their order


def gemm_launches(ledger: Ledger, schedule: Schedule, budget: Budget) -> list[Launch]:
    """The kernels that pack operands, if any must be, then the matmul. A scaled one is followed by its redo."""
    lefts, rights = operands_of(ledger.program, ledger.inputs)
    (a, b), workspace, gpu = sides(schedule), ledger.workspace, ledger.gpu
    a_views, b_views = (rights, lefts) if schedule.tiling.swapped else (lefts, rights)
    failed = workspace.reserve(4) if schedule.scaled else None
    a_packs, a_matrices = prepare(a, a_views, workspace, gpu)
    b_packs, b_matrices = prepare(b, b_views, workspace, gpu, failed)
    extras = {"Relief": _relief(ledger, schedule)} if schedule.tiling.helped else {}
    if schedule.matmul.experts:
        listing, extras["Routes"] = list_routes(ledger.inputs[-1], schedule, workspace)
        b_packs.append(listing)
    elif schedule.matmul.live == "depth":
        extras["Routes"] = Struct("QQQ", (0, 0, ledger.inputs[-1].address))
    zeroed = []
    if schedule.pace:
        arrivals = workspace.reserve(_WORD_BYTES)
        extras["Pace"], zeroed = Struct("Q", (arrivals,)), [(arrivals, 1)]
    if not (failed and budget.redo):
        before, matmuls = b_packs, [_matmul(ledger, schedule, budget, a_matrices, b_matrices, extras)]
    else:
        # The scaled copy is dead by the time that the split one is made, which is never smaller.
        pairs = zip(b_views, b_matrices, strict=True)
        copies = [scale(view, split.address, workspace, failed) for view, split in pairs]
        before, a_copy = [launch for launch, _, _ in copies], a_matrices[0]
        tops: tuple[Address | int, ...] = (0, 0, 0, 0)
        if schedule.prescaled:  # last, so that L2 still has its first rows
            launch, a_copy, stored = prescale(a_copy, workspace)
            before, tops = [*before, launch], (stored.address, *stored.layout.strides, stored.layout.sample_stride)
        extras["Verdict"] = Struct("QQqQqQqqq", (failed, *copies[0][2].fields, *copies[-1][2].fields, *tops))
        first = _matmul(ledger, schedule, budget, [a_copy], [matrix for _, matrix, _ in copies], extras)
        redo = _matmul(ledger, replace(schedule, redoes=True), budget.redo, a_matrices, b_matrices, extras)
        matmuls = [first, *b_packs, redo]
    zeroed += [ledger.mailboxes] if ledger.mailboxes else []
    clearing = [clear(zeroed, gpu)] if zeroed else []
    return [*a_packs, *before, *clearing, *matmuls]


def _matmul(
    ledger: Ledger,
    schedule: Schedule,
    budget: Budget,
    a_matrices: list[View],
    b_matrices: list[View],
    extras: dict[str, Struct],
) -> Launch:
    tiling, matmul, (a, b) = schedule.tiling, schedule.matmul, sides(schedule)
    source = Source("portable.cuh" if tiling.portable else "gemm.cuh", ledger.precise, "tile.sample")
    source.parameter("problem", "Problem", _problem(schedule, [ledger.view(value).layout for value in budget.streams]))
    a_sides = _operand_parameters(source, "a", a, a_matrices, schedule)
    b_sides = _operand_parameters(source, "b", b, b_matrices, schedule)
    ends = ["0", *(source.integer(f"end{i}", end) for i, end in enumerate(matmul.ends[:-1])), "problem.blocks"]
    with source.braces("const auto terms = [&](auto term) INLINE", "};"):
        for arguments in zip(a_sides, b_sides, ends, ends[1:], strict=False):
            source.line(f"term({', '.join(arguments)});")
    epilogue = EpilogueWriter(ledger, source, schedule, budget)
    head = "gemm<G, Scratch>(problem, terms, [&](Tile<G>& tile, Scratch& scratch, auto multiply) INLINE"
    last = [source.parameter(kind.lower(), kind, extras[kind]) if kind in extras else "{}" for kind in _EXTRAS]
    if recalled := _recalled(epilogue):
        last.append(f"&{recalled}")
    while last and last[-1] == "{}":
        last.pop()
    with source.braces(head, ", ".join(["}", *last]) + ");"):
        epilogue.write()
    states = dict.fromkeys(each.state for each in epilogue.epilogue.accumulators)
    source.preamble += [
        "",
        "struct Tiling {",
        f"  using Operand = {_operand_type(schedule, a, b)};",
        f"  using Narrow = {ELEMENT_TYPES[matmul.rights[0].dtype] if matmul.widened else 'void'};",
        _constants(SLABS=tiling.slabs, WIDTH=tiling.width, PRODUCTS=tiling.products, MULTICAST=tiling.multicast),
        _constants(SWAPPED=tiling.swapped, PINGPONG=tiling.pingpong, DIVIDED_K=tiling.k_ctas > 1),
        _constants(ROW_CTAS=max(tiling.row_ctas, 1), STRIP_J=tiling.strip_j, PROMOTE_EVERY=matmul.promote_every),
        _constants(HELPED=tiling.helped, RELAYED=tiling.relayed, REDOES=schedule.redoes, PRESCALED=schedule.prescaled),
        _constants(A_K_MAJOR=a.k_major, B_K_MAJOR=b.k_major, LIVE_DEPTH=matmul.live == "depth"),
        _constants(BATCHED=matmul.samples > 1, SIDE_BY_SIDE=schedule.side_by_side, ROUTED=matmul.experts > 0),
        _constants(SPARE_STRIPS=schedule.spare_strips, UNROLLED_SLABS=budget.unrolled),
        _constants(BAYS=budget.bays, PATCHES=budget.patches, STORE_PATCHES=budget.store_patches),
        _constants(PACE=schedule.pace),
        _constants(LETTERS=tiling.letters_at_once, STREAMS=len(budget.streams), STREAM_DEPTH=budget.stream_depth),
        "};",
        "using G = Geometry<Tiling>;",
        "constexpr int SIZE = Tile<G>::STRIP_SIZE;",
        "",
        "struct Scratch {",
        *(f"  {member};" for member in epilogue.scratch),
        "};",
        f"static_assert(sizeof(SharedMemory<G, Scratch>) <= {budget.bytes});",
        *(size_check(state, STATES[state].bytes) for state in states),
    ]
    name = kernel_name("redo" if schedule.redoes else "linear", epilogue.named)
    threads = 256 if tiling.portable else 384  # two warpgroups that multiply, and on Hopper a third that loads
    launch = source.launch(name, schedule.clusters * tiling.cluster, threads, budget.bytes, tiling.launched_cluster)
    # Only the driver knows how many such clusters run at once. As they hold whole rows, fewer will do.
    return replace(launch, crew=tiling.cluster if tiling.row_ctas > 2 or tiling.relayed else 0)


def _operand_type(schedule: Schedule, *both: Side) -> str:
    if schedule.matmul.dtype.itemsize == 1:
        return "Bytes<{}, {}>".format(*(ELEMENT_TYPES[side.layouts[0].dtype] for side in both))
    return "scaled_f32" if schedule.scaled else schedule.matmul.operand


def _problem(schedule: Schedule, streams: list[Layout]) -> Struct:
    """The Problem of `scheduler.cuh`."""
    (down, across), band = schedule.whole_grid, schedule.band
    sample_length = schedule.grid[1 if schedule.side_by_side else 0]
    divisors = (field for each in (band * across, band, down % band or band, sample_length) for field in divisor(each))
    sizes = (*schedule.matmul.shape, schedule.blocks, schedule.tiles)
    jobs = (schedule.tiles - schedule.jobs.tiles, schedule.jobs.each, schedule.jobs.blocks, 0)  # with padding
    return Struct("4Q3i14I3i", (*_policies(schedule, streams), *sizes, *divisors, *jobs))


def _relief(ledger: Ledger, schedule: Schedule) -> Struct:
    """The Relief of `relief.cuh`. The eight flags of a CTA take the room of two letters."""
    tiling = schedule.tiling
    places = max(1, schedule.jobs.tiles * schedule.jobs.each) * tiling.multicast
    sums = ledger.workspace.reserve(places * 2 * tiling.slabs * 64 * tiling.width * 4)
    return Struct("QQ", (sums, ledger.mailbox(0, 1, 2 * places)))


def _has_two_long_waves(schedule: Schedule) -> bool:
    """Whether there are just two, in step, between which the operands push all else out of L2."""
    matmul = schedule.matmul
    overflow = sum(each.bytes for each in (*matmul.lefts, *matmul.rights)) > _CACHE_BYTES
    return schedule.waves == 2 and overflow and not (schedule.tiling.helped or matmul.experts)


def _recalled(writer: EpilogueWriter) -> str | None:
    """The map of a tile that the next sweep reads, if L2 could hold the tile but would lose its first half."""
    schedule, sweeps = writer.schedule, writer.ledger.stages.sweeps
    if not (sweeps and _has_two_long_waves(schedule) and schedule.matmul.samples == 1):
        return None
    maps = (writer.store_map(value) for value in writer.epilogue.all_stores if value in sweeps[0].loads)
    return next(filter(None, maps), None)


def _policies(schedule: Schedule, streams: list[Layout]) -> tuple[int, ...]:
    """How soon L2 may evict A, B, the streams and the stores. What is used only once goes first."""
    (down, across), tiling, matmul = schedule.grid, schedule.tiling, schedule.matmul
    m, n = matmul.shape

    def unshared(layouts: Sequence[Layout]) -> bool:
        return all(layout.copies == matmul.samples for layout in layouts)

    # The tiles of a wave read each block of K at the same time, unless they are so few that memory limits them. If L2
    # then kept one large operand, it would drop the other's lines before all had read them.
    in_step = schedule.waves == 1 or _has_two_long_waves(schedule)
    in_step &= tiling.cluster == tiling.multicast and matmul.dtype.itemsize == 2
    in_step &= down >= _STEADY_ROWS and all(each.bytes < _HUGE_BYTES for each in (*matmul.lefts, *matmul.rights))

    def read_once(operands: Sequence[Layout], readers: int) -> bool:
        # An operand far larger than L2 is left alone: its lines would evict each other before they were fully read.
        # A small one displaces little, and the next layer may read it too.
        size = sum(each.bytes for each in operands)
        return (readers == 1 or (in_step and size >= _SMALL_BYTES)) and unshared(operands) and size < _HUGE_BYTES

    left, right = read_once(matmul.lefts, across * max(tiling.row_ctas, 1)), read_once(matmul.rights, down)
    # Unless rows of 16-bit elements are whole lines, neighbouring tiles share a line, which is then used twice.
    whole_lines = n * 2 % LINE_BYTES == 0
    # An output that L2 could hold much of is kept there for the next kernel.
    stores = whole_lines and matmul.samples * m * n * max(matmul.dtype.itemsize, 2) > 2 * _CACHE_BYTES
    streamed = whole_lines and unshared(streams) and all(layout.shape[1] == n for layout in streams)
    once = (*((right, left) if tiling.swapped else (left, right)), streamed, stores)
    return tuple(_EVICT_FIRST if flag else _EVICT_NORMAL for flag in once)


def _operand_parameters(source: Source, letter: str, side: Side, matrices: list[View], schedule: Schedule) -> list[str]:
    """Adds a parameter for each of a side's matrices, and returns the expression of each term's Side."""
    tiling, operands = schedule.tiling, []
    # A CTA needs `length` positions of this side. The CTAs that multicast B each load a share of its rows for all.
    length, sharers = (tiling.i * tiling.warpgroups, 1) if letter == "a" else (tiling.j, tiling.multicast)
    axis = int((letter == "a") == tiling.swapped)  # of the product, along which this side runs
    for number, view in enumerate(matrices):
        name, layout = f"{letter}{number}", view.layout
        if tiling.portable:
            cuda_type = f"Matrix<{ELEMENT_TYPES[layout.dtype]}, {str(side.aligned).lower()}>"
            argument = Struct("Qqqii", (view.address, *layout.strides, *layout.shape))
            source.of_sample(name, cuda_type, argument, layout.sample_stride)
        else:
            # A box has one row for each position if K-major, and else one for each k.
            rows = (length if side.k_major else ROW_BYTES // layout.dtype.itemsize) // sharers
            row_bytes = schedule.matmul.a_row_bytes if letter == "a" else ROW_BYTES
            last = source.tensor_map(name, whole := TensorMap(view, rows, schedule.matmul.tf32, row_bytes))
            if schedule.trims(axis) and number < _MAX_TRIMMED:
                if side.k_major:
                    last = source.tensor_map(f"{name}_last", replace(whole, box_rows=layout.shape[0] % rows or rows))
                name = f"trim({name}, {last}, problem.{'mn'[axis]})"
        operands.append(name)
    count = len(operands) // len(schedule.matmul.lefts)
    return [f"side({operands[first]}, {operands[first + count - 1]})" for first in range(0, len(operands), count)]


def _constants(**values: int) -> str:
    cuda_type = "bool" if all(isinstance(value, bool) for value in values.values()) else "int"
    return f"  static constexpr {cuda_type} {', '.join(f'{k} = {str(v).lower()}' for k, v in values.items())};"
