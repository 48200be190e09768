"""Writes the matmul kernel: the template arguments of `gemm.cuh`, and the Program's own lines as its epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fxfuse.ir.extent import SCALAR, TILE
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.value import Value, ancestry
from fxfuse.kernels import operands
from fxfuse.kernels.budget import Budget, is_element, is_vector, shared_vectors, uses_patches
from fxfuse.kernels.frame import Frame
from fxfuse.kernels.operands import Side
from fxfuse.kernels.plan import Launch, Struct, TensorMap, View, divisor
from fxfuse.kernels.source import COMPUTE_TYPES, ELEMENT_TYPES, Source, kernel_name
from fxfuse.kernels.stages import Accumulator
from fxfuse.kernels.tiling import ROW_BYTES, Schedule

_PATCH_ROWS = 16


def gemm_launches(frame: Frame, schedule: Schedule, budget: Budget) -> list[Launch]:
    """The kernels that pack operands, if any must be, then the matmul."""
    tiling, matmul, products = schedule.tiling, schedule.matmul, frame.program.products
    left = [frame.view(products[0].args[0])]
    rights = [frame.view(product.args[1]).transposed for product in products]
    a, b = operands.sides(matmul, tiling)
    a_views, b_views = (rights, left) if tiling.swapped else (left, rights)
    a_packs, a_matrices = operands.prepare(a, a_views, frame.workspace)
    b_packs, b_matrices = operands.prepare(b, b_views, frame.workspace)

    source = Source("portable.cuh" if tiling.portable else "gemm.cuh", frame.precise)
    (down, across), band = schedule.grid, schedule.band
    divisors = (*divisor(band * across), *divisor(band), *divisor(down % band or band))
    source.parameter("problem", "Problem", Struct("3i10I", (*matmul.shape, schedule.tiles, *divisors)))
    a_names = _operand_parameters(source, "a", a, a_matrices, schedule)
    b_names = _operand_parameters(source, "b", b, b_matrices, schedule)
    holder = "Operands<decltype(a0), decltype(b0)>" if tiling.portable else "OperandMaps"
    source.line(f"const {holder} operands{{{a_names}, {b_names}}};")
    epilogue = _EpilogueWriter(frame, source, schedule, budget)
    head = "gemm<G, Scratch>(problem, operands, [&](Tile<G>& tile, Scratch& scratch, auto multiply) INLINE"
    with source.block(head, "});"):
        epilogue.write()
    operand = "split_f32" if matmul.split else "tf32" if matmul.tf32 else ELEMENT_TYPES[matmul.dtype]
    source.preamble += [
        "",
        "struct Tiling {",
        f"  using Operand = {operand};",
        _constants(SLABS=tiling.slabs, WIDTH=tiling.width, PRODUCTS=tiling.products, MULTICAST=tiling.multicast),
        _constants(SWAPPED=tiling.swapped, PINGPONG=tiling.pingpong, SPLIT_K=tiling.splits > 1),
        _constants(A_K_MAJOR=a.k_major, B_K_MAJOR=b.k_major),
        _constants(STAGES=budget.stages, STORE_PATCHES=budget.store_patches),
        _constants(STREAMS=len(budget.streams), STREAM_DEPTH=budget.stream_depth),
        "};",
        "using G = Geometry<Tiling>;",
        "constexpr int SIZE = Tile<G>::CHUNK_SIZE;",
        "",
        "struct Scratch {",
        *(f"  {member};" for member in epilogue.scratch),
        "};",
        f"static_assert(sizeof(SharedMemory<G, Scratch>) <= {budget.bytes});",
    ]
    cluster = tiling.multicast * tiling.splits
    name = kernel_name("linear", epilogue.named)
    threads = 256 if tiling.portable else 384
    return [*a_packs, *b_packs, source.launch(name, schedule.clusters * cluster, threads, budget.bytes, cluster)]


def _operand_parameters(source: Source, letter: str, side: Side, matrices: list[View], schedule: Schedule) -> str:
    tiling, names = schedule.tiling, [f"{letter}{number}" for number in range(len(matrices))]
    length, sharers = (tiling.i * tiling.groups, 1) if letter == "a" else (tiling.j, tiling.multicast)
    for name, view in zip(names, matrices, strict=True):
        layout = view.layout
        if tiling.portable:
            cuda_type = f"Matrix<{ELEMENT_TYPES[layout.dtype]}, {str(side.aligned).lower()}>"
            source.parameter(name, cuda_type, Struct("Qqqii", (view.address, *layout.strides, *layout.shape)))
        else:
            rows = length if side.k_major else ROW_BYTES // layout.dtype.itemsize
            source.tensor_map(name, TensorMap(view, rows // sharers, schedule.matmul.tf32))
    return f"{{&{names[0]}, &{names[-1]}}}"


def _constants(**values: int) -> str:
    cuda_type = "bool" if all(isinstance(value, bool) for value in values.values()) else "int"
    return f"  static constexpr {cuda_type} {', '.join(f'{k} = {str(v).lower()}' for k, v in values.items())};"


def _axis(vector: Value) -> str:
    return "ROWS" if vector.extent.rows else "COLUMNS"


class _EpilogueWriter:
    def __init__(self, frame: Frame, source: Source, schedule: Schedule, budget: Budget) -> None:
        assert frame.stages.epilogue is not None
        self.frame, self.source, self.schedule, self.budget = frame, source, schedule, budget
        self.epilogue, self.name = frame.stages.epilogue, frame.name
        self.vectors = shared_vectors(self.epilogue)
        self.reductions = {each: f"reduction{number}" for number, each in enumerate(self.epilogue.reductions)}
        self.known = {value for value in self.epilogue.values if value.extent == SCALAR}  # and, later, a chunk's values
        self.groups: dict[Accumulator, str] = {}
        self.scratch: list[str] = []  # the members of struct Scratch
        answered = [value for value, each in frame.stages.accumulators.items() if each in self.epilogue.partials]
        self.named = [*self.epilogue.values, *answered]

    def write(self) -> None:
        line = self.source.line
        self._request_inputs()
        self._open_reductions()
        line("if (!multiply()) return;")
        self._define([value for value in self.epilogue.values if value.extent == SCALAR], "0")
        for axis in ("ROWS", "COLUMNS"):
            self._publish(axis)
        # The first barrier also parts this tile's partial states from the last one's, and the second its vectors.
        synchronized = bool(self.vectors or self.reductions)
        if synchronized:
            line("tile.sync();")
        masked = str(bool(self.reductions)).lower()
        with self.source.block(f"tile.each_chunk<{masked}>([&](auto chunk) INLINE", "});"):
            self._chunk()
        if synchronized:
            line("tile.sync();")
        for name in self.reductions.values():
            line(f"{name}.finish();")

    def _input(self, value: Value) -> str:
        view = self.frame.view(value)
        return self.source.tensor(f"{self.name(value)}_in", view, value.extent == TILE and view.layout.vectorizable)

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
                stream = f"Stream<G, {ELEMENT_TYPES[value.dtype]}, {self.budget.streams.index(value)}>"
                tensor_map = self.source.tensor_map(f"{name}_in", TensorMap(self.frame.view(value), _PATCH_ROWS))
                self.source.line(f"const {stream} {name}_stream(tile, {tensor_map});")
            elif value.extent == TILE and self.frame.view(value).layout.vectorizable:
                self.source.line(f"prefetch(tile, {self._input(value)});")

    def _open_reductions(self) -> None:
        for accumulator, name in self.reductions.items():
            self.frame.reserve_partials(accumulator, self.schedule.slots(accumulator.axis))
            cuda_type = f"TileReduction<G, {accumulator.axis}, {accumulator.state}, {accumulator.source.span}>"
            partials = self.frame.partials_parameter(self.source, accumulator)
            self.scratch.append(f"{cuda_type}::Shared {name}")
            self.source.line(f"{cuda_type} {name}(tile, {partials}, scratch.{name});")

    def _define(self, values: list[Value], index: str) -> None:
        for value in values:
            if value.op == "input":
                text = f"{self.name(value)}_fetched[{index}]"
            else:
                text = self.frame.computed(self.source, value, [*map(self.name, value.args)])
            self.source.line(f"const {COMPUTE_TYPES[value.kind]} {self.name(value)} = {text};")

    def _publish(self, axis: str) -> None:
        shared = [value for value in self.vectors if _axis(value) == axis]
        if not shared:
            return
        with self.source.block(f"UNROLL for (int e = 0; e < Direction<G, {axis}>::PER_THREAD; ++e)"):
            self._define([value for value in self.epilogue.values if is_vector(value) and _axis(value) == axis], "e")
            for value in shared:
                self.scratch.append(f"SharedVector<G, {axis}, {COMPUTE_TYPES[value.kind]}> {self.name(value)}")
                self.source.line(f"scratch.{self.name(value)}.publish(e, {self.name(value)});")

    def _chunk(self) -> None:
        """Each result leaves as soon as it is known, and each input is read at its first use: registers are scarce."""
        for value in self.epilogue.stores:
            self._compute([value])
            self._store(value)
        for accumulator in self.epilogue.picks:
            self._pick(accumulator)
        for accumulator, name in self.reductions.items():
            self._compute(accumulator.operands)
            self.source.line(f"{name}.add(chunk, {self.name(accumulator.operands[0])});")

    def _pick(self, accumulator: Accumulator) -> None:
        value, index = accumulator.operands
        self._compute([value])
        self.frame.reserve_partials(accumulator, slots=1)
        picked = self.frame.partials_parameter(self.source, accumulator)
        arguments = f"tile, chunk, {picked}, scratch.{self.name(index)}, {self.name(value)}"
        self.source.line(f"pick<{accumulator.axis}, {value.extent.span}>({arguments});")

    def _compute(self, roots: Sequence[Value]) -> None:
        leaves = {*self.known, *self.vectors, *self.frame.program.products}
        missing = [value for value in ancestry(roots, leaves) if value not in self.known]
        self.known.update(missing)
        loads = [value for value in missing if value.op == "input" and is_element(value)]
        for value in loads:
            if value in self.budget.streams:
                load = f"{self.name(value)}_stream.next(chunk)"
            else:
                load = f"load_direct<{self._access(value, self.frame.view(value))}>(tile, chunk, {self._input(value)})"
            self.source.line(f"const auto {self.name(value)} = {load};")
        computed = [value for value in missing if value not in loads]
        self.source.declare_arrays(computed, self.name, "SIZE")
        for reduces, run in itertools.groupby(computed, lambda value: value.op in REDUCTIONS):
            values = list(run)
            for value in values if reduces else ():
                self._reduce_groups(self.frame.stages.accumulators[value])
            with self.source.block("UNROLL for (int e = 0; e < SIZE; ++e)"):
                for value in values:
                    self.source.line(f"{self.name(value)}[e] = {self._element(value)};")

    def _reduce_groups(self, accumulator: Accumulator) -> None:
        if accumulator not in self.groups:
            name = self.groups[accumulator] = f"groups{len(self.groups)}"
            spans = f"{accumulator.source.span}, {accumulator.to.span}"
            self.source.line(f"{accumulator.state} {name}[SIZE];")
            self.source.line(f"reduce_groups<G, {spans}>({name}, {self.name(accumulator.operands[0])});")

    def _element(self, value: Value) -> str:
        if value in self.vectors:
            return f"scratch.{self.name(value)}.at(tile, chunk, e)"
        if value.op == "dot":
            return f"tile.product({self.frame.program.products.index(value)}, chunk, e)"
        if value.op in REDUCTIONS:
            states = self.groups[self.frame.stages.accumulators[value]]
            return self.frame.as_read(
                value, f"{states}[e].{value.op}({value.extent.span // value.args[0].extent.span})"
            )
        return self.frame.computed(
            self.source, value, [self.name(v) + "[e]" * (v.extent != SCALAR) for v in value.args]
        )

    def _access(self, value: Value, view: View) -> str:
        """COUNT and SPAN, of `direct.cuh`."""
        paired = value.extent == TILE and view.layout.vectorizable and view.layout.shape[1] % 2 == 0
        return f"{2 if paired and not self.schedule.tiling.swapped else 1}, {value.extent.span}"

    def _store(self, value: Value) -> None:
        name, view = self.name(value), self.frame.destination(value)
        patches = uses_patches(value, self.schedule.tiling)
        if patches and view.layout.vectorizable:
            to = self.source.tensor_map(f"{name}_out", TensorMap(view, _PATCH_ROWS))
        else:
            to = self.source.tensor(f"{name}_out", view)
        store = (
            f"store_patch<{ELEMENT_TYPES[value.dtype]}>" if patches else f"store_direct<{self._access(value, view)}>"
        )
        self.source.line(f"{store}(tile, chunk, {to}, {name});")
