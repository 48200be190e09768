"""Whether a region pays: our time beside Inductor's, with a margin for what the model cannot know."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fxfuse.ir.baseline import Baseline
from fxfuse.ir.extent import TILE
from fxfuse.ir.program import Program
from fxfuse.ir.unfused import unfuse
from fxfuse.ir.value import Value
from fxfuse.kernels.cost.choice import alignments_of, check_limits, choose
from fxfuse.kernels.cost.durations import Dimensions, sweep_us
from fxfuse.kernels.cost.rates import Rates, rates_of, speeds_of
from fxfuse.kernels.cost.rival import TRITON_LAUNCH, copy_us, cublas_us, grouped_us, padding_us, result_dtype, triton_us
from fxfuse.kernels.schedule.lowering import lower, with_sums
from fxfuse.kernels.schedule.stages import cut
from fxfuse.kernels.target import VECTOR_BYTES, Gpu, Layout, is_empty, samples_of

# A region must win by more than the model can be wrong. These are shares of our time.
_MARGIN, _UNMEASURED_MARGIN = 0.01, 0.25  # on an H100, and on a GPU that is known only from its data sheet
_STRADDLING_MARGIN = 0.08  # more, if some rows do not start on lines of L2
_DIRECT_MARGIN = 0.12  # more, if the epilogue waits for the loads of a tile
_SHALLOW_MARGIN = 0.2  # more, if 16-bit operands are not aligned, and their K is less than one block
_RELAYED_MARGIN = 0.03  # more, if each epilogue waits for the slowest of its row
_WIDENED_MARGIN = 0.15  # more for 8-bit weights, whose wide copy costs Inductor little if they are small
_BATCHED_MARGIN = 0.04  # more for a batched or routed region, since the rates are fitted on single products
_RAGGED_MARGIN = 0.5  # more again, if tiles overhang each sample: 180 columns in 192 take 1.5 times the estimate
_TRITON_MARGIN = 0.15  # or this share of the time of Inductor's own kernels, if that is more
_NOISE, _NOISE_US = 0.03, 1.5  # a loss within either of these cannot be told from none
# cuBLAS's float32 call is quicker on the host than ours, which a tiny layer's gain on the device does not make up.
_FLOAT_HOST_US = 5.0
_HOST_BOUND_US = 100.0  # a longer kernel hides the host's time
_PLAIN = Baseline()


@dataclass(frozen=True)
class Estimate:
    ours_us: float
    inductor_us: float
    pays: bool
    may_lose: bool = False  # by more than noise; a region may neither pay nor lose
    unfused: bool = False  # whether the other fields are for an optional Program that leaves its products to cuBLAS
    slow_sweeps: bool = False  # whether only its sweeps keep it from paying


@dataclass(frozen=True)
class _Rival:
    """The microseconds of Inductor's code, by the kind of kernel."""

    cublas: float
    triton: float
    copies: float

    @property
    def total(self) -> float:
        return self.cublas + self.triton + self.copies

    @property
    def tolerable(self) -> float:
        return self.total + max(_NOISE * self.total, _NOISE_US)

    def doubted(self, ours: float, margin: float) -> float:
        """Our time, and the most by which the model may flatter it beside this one."""
        return ours + max(margin * ours, _TRITON_MARGIN * (self.triton + self.copies))


def estimate(
    program: Program, layouts: Sequence[Layout], sizes: Sequence[int], gpu: Gpu, baseline: Baseline = _PLAIN
) -> Estimate:
    """Raises ProgramError where the kernels cannot run the Program at all."""
    check_limits(program, layouts, sizes)
    if is_empty(layouts, sizes):
        return Estimate(0, 0, pays=False)
    size, rates = Dimensions(sizes[0], sizes[1], samples_of(program, layouts)), rates_of(gpu)
    demanded = sum(copy_us(layouts[position], 2, rates) for position in baseline.demanded)
    updates = (Layout.strided(*program.outputs[number].layout(size)) for number in baseline.updates)
    demanded += sum(copy_us(layout, 2, rates) for layout in updates)
    kernels, sweeps, margin = _our_us(program, layouts, size, gpu)
    ours, rival = demanded + kernels, _rival(program, layouts, size, gpu, baseline)
    if program.optional:
        # A call makes this choice again, and has no Baseline. So it must not depend on one.
        plain = _rival(program, layouts, size, gpu, Baseline(aligned=_suits_cublas(program, layouts, size)))
        apart = _unfused_us(program, layouts, size, gpu, plain.cublas)
        if plain.doubted(kernels, margin) > max(plain.total, apart):  # no loss is tolerated, as those of regions add up
            return Estimate(demanded + apart, rival.total, False, demanded + apart > rival.tolerable, unfused=True)

    at_worst, theirs, operands = rival.doubted(ours, margin), rival.total, _operands(program, layouts)
    host = _FLOAT_HOST_US * (theirs < _HOST_BOUND_US and any(left.dtype == torch.float32 for left, _ in operands))
    # A gain in the matmul must not hide sweeps that lose to Inductor's: a smaller region would have the gain alone.
    gains, keeps_up = at_worst + host < theirs, sweeps < 1.2 * rival.triton + 2 * rates.follow
    return Estimate(ours, theirs, gains and keeps_up, at_worst > rival.tolerable, slow_sweeps=gains and not keeps_up)


def may_be_optional(program: Program, layouts: Sequence[Layout], sizes: Sequence[int], baseline: Baseline) -> bool:
    """Whether we could make the call of cuBLAS that Inductor would. Any other may be much slower."""
    if baseline.aligned and not _suits_cublas(program, layouts, sizes):
        return False  # Inductor's padded copies are gone
    parts, late = unfuse(program, len(layouts)), [program.outputs[number] for number in baseline.elementwise]
    biased = [each.output for each in parts.products if each.bias is not None] if parts else []
    if any(output.padded for output in biased):
        return False  # `addmm` would first copy the bias to each row
    # Inductor would add a float32 bias in the kernel that reads the sum, where we would need `addmm` to return it.
    return not any(output in late and output.value.dtype == torch.float32 for output in biased)


def _rival(program: Program, layouts: Sequence[Layout], size: Dimensions, gpu: Gpu, baseline: Baseline) -> _Rival:
    operands, rates = _operands(program, layouts), rates_of(gpu)
    if program.routed:
        cublas = sum(grouped_us(*pair, layouts[-1], gpu) for pair in operands)
    else:
        cublas = sum(cublas_us(*pair, program.precision, gpu, baseline.aligned, baseline.spaced) for pair in operands)
    products = sum(result_dtype(left.dtype).itemsize for left, _ in operands) * math.prod(size) / 1e6
    triton = triton_us(program, products, size, rates)
    if baseline.absorbed:  # it saves a launch, a write and a read
        tiles = size.megabytes(value for value in program.results if value.extent == TILE)
        triton = max(0.0, triton - TRITON_LAUNCH - 2 * rates.memory * tiles)
    copies = sum(padding_us(*pair, rates) for pair in zip(layouts, baseline.padding, strict=False))
    copies += sum(copy_us(layouts[position], 3, rates) for position in baseline.widened)  # it writes twice the bytes
    return _Rival(cublas, triton, copies)


def _operands(program: Program, layouts: Sequence[Layout]) -> list[tuple[Layout, Layout]]:
    """Of each product that Inductor would compute, after its casts."""

    def as_cast(value: Value, left: Value) -> Layout:
        return replace(layouts[value.position], dtype=torch.float32 if program.precision == "promoted" else left.dtype)

    return [(as_cast(left, left), as_cast(right, left)) for left, right in program.terms]


def _our_us(program: Program, layouts: Sequence[Layout], size: Dimensions, gpu: Gpu) -> tuple[float, float, float]:
    """In all; for the sweeps that follow a matmul; and the share by which the first may be too low."""
    (lowered, sums), rates = lower(program, len(layouts)), rates_of(gpu)
    read = sum(layouts[operand.position].bytes for value in sums for operand in value.args[:2])
    time = 3 * rates.follow * len(sums) + rates.memory * read / 1e6
    margin = _MARGIN if speeds_of(gpu).measured else _UNMEASURED_MARGIN
    if not lowered.products:
        return time + rates.launch + _sweeps_us(*with_sums(program, layouts, size), size, rates), 0.0, margin
    choice = choose(*with_sums(program, layouts, size), gpu)
    margin += _STRADDLING_MARGIN * choice.straddles + _DIRECT_MARGIN * choice.loads_directly + choice.doubt
    margin += _WIDENED_MARGIN * choice.schedule.matmul.widened + _BATCHED_MARGIN * program.routed
    margin += _SHALLOW_MARGIN * choice.has_short_odd_rows + _RELAYED_MARGIN * choice.schedule.tiling.relayed
    if size.samples > 1:
        rows, columns = choice.schedule.tiling.warpgroup_shape
        margin += _BATCHED_MARGIN + _RAGGED_MARGIN * bool(size.m % rows or size.n % columns)
    return time + choice.microseconds(), choice.sweeps_us(rates), margin


def _unfused_us(program: Program, layouts: Sequence[Layout], size: Dimensions, gpu: Gpu, cublas: float) -> float:
    """With cuBLAS for the products and sweeps for the rest. Infinite where that is not a way to run the Program."""
    parts, rates = unfuse(program, len(layouts)), rates_of(gpu)
    if parts is None:
        return math.inf
    # Each further term of a sum reads what the others have stored.
    reread = sum((len(each.terms) - 1) * size.megabytes([each.output.value]) for each in parts.products)
    stored = [Layout.strided(*product.output.layout(size)) for product in parts.products]
    sweeps = _sweeps_us(parts.rest, [*layouts, *stored], size, rates) if parts.rest else 0
    return cublas + rates.memory * reread + sweeps


def _suits_cublas(program: Program, layouts: Sequence[Layout], sizes: Sequence[int]) -> bool:
    return all(
        (_in_vectors(each) or _in_vectors(each.transposed)) and sizes[1] * each.dtype.itemsize % VECTOR_BYTES == 0
        for pair in _operands(program, layouts)
        for each in pair
    )


def _in_vectors(layout: Layout) -> bool:
    """cuBLAS's fast kernels need rows that also end on 16-byte boundaries, so gaps between odd rows are not enough."""
    return layout.vectorizable and layout.shape[1] * layout.dtype.itemsize % VECTOR_BYTES == 0


def _sweeps_us(program: Program, layouts: Sequence[Layout], size: Dimensions, rates: Rates) -> float:
    """For a Program with no matmul."""
    alignments = alignments_of(program, layouts, size)
    return sum(sweep_us(sweep, size, alignments, rates) for sweep in cut(program, 1).sweeps)
