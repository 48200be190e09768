"""Writes the matmul kernel: its operands and template arguments, around the Program's epilogue."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.kernels import operands
from fxfuse.kernels.budget import Budget
from fxfuse.kernels.epilogue import EpilogueWriter
from fxfuse.kernels.frame import Frame
from fxfuse.kernels.operands import Side
from fxfuse.kernels.plan import Launch, Struct, TensorMap, View, divisor
from fxfuse.kernels.source import ELEMENT_TYPES, Source, kernel_name
from fxfuse.kernels.target import LINE_BYTES
from fxfuse.kernels.tiling import ROW_BYTES, Schedule

_EVICT_NORMAL, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48
_CACHE_BYTES = 50 << 20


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
    source.parameter(
        "problem", "Problem", Struct("4Q3i11I", (*_policies(schedule), *matmul.shape, schedule.tiles, *divisors, 0))
    )
    a_names = _operand_parameters(source, "a", a, a_matrices, schedule)
    b_names = _operand_parameters(source, "b", b, b_matrices, schedule)
    holder = "Operands<decltype(a0), decltype(b0)>" if tiling.portable else "OperandMaps"
    source.line(f"const {holder} operands{{{a_names}, {b_names}}};")
    epilogue = EpilogueWriter(frame, source, schedule, budget)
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
        _constants(ROW_CTAS=max(tiling.row_ctas, 1), CHUNK_J=tiling.chunk_j),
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
    name = kernel_name("linear", epilogue.named)
    threads = 256 if tiling.portable else 384
    launch = source.launch(name, schedule.clusters * tiling.cluster, threads, budget.bytes, tiling.cluster)
    return [*a_packs, *b_packs, replace(launch, elastic=tiling.row_ctas > 2)]


def _policies(schedule: Schedule) -> tuple[int, ...]:
    """For A, B, the streams and the stores. What is used only once should not push anything else out of L2."""
    (down, across), tiling, matmul = schedule.grid, schedule.tiling, schedule.matmul
    m, n, _ = matmul.shape
    # A far larger operand is left alone: its lines would evict each other before their second halves were read.
    left = across == 1 and tiling.row_ctas <= 1 and matmul.left.bytes < 3 * _CACHE_BYTES
    right = down == 1 and sum(each.bytes for each in matmul.rights) < 3 * _CACHE_BYTES
    whole_lines = n * 2 % LINE_BYTES == 0  # otherwise neighbouring tiles share a line of each row
    stores = whole_lines and m * n * matmul.dtype.itemsize > 2 * _CACHE_BYTES
    once = (*((right, left) if tiling.swapped else (left, right)), whole_lines, stores)
    return tuple(_EVICT_FIRST if flag else _EVICT_NORMAL for flag in once)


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
