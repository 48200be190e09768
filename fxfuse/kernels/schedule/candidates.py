"""Lists the tilings that can run a product, and that are worth costing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fxfuse.ir.extent import ProgramError
from fxfuse.kernels.schedule.tiling import Matmul, Schedule, Tiling
from fxfuse.kernels.target import Gpu
from fxfuse.reasons import Why

_MIN_SCALED_BLOCKS = 16  # in a shorter sum, the guard's few partial sums may all be small by chance
_PRESCALED_BYTES = 256 << 20  # the most memory that a call spends on about a tenth of its time
MAX_CLUSTER = 8  # the largest that every Hopper GPU can launch


def candidates(matmul: Matmul, gpu: Gpu) -> Iterator[Tiling]:
    if matmul.experts or matmul.live:
        if not gpu.hopper:
            raise ProgramError(Why.EXPERTS_NEED_HOPPER())
        yield from (each for each in _plain(matmul, gpu) if each.has_patches and each.k_ctas == 1)
        # Otherwise K is always summed in one order, and two Programs with the same operands agree in every bit.
        if matmul.live == "rows" and matmul.lefts[0].shape[1] > matmul.shape[1]:
            yield from (each for each in candidates(replace(matmul, experts=0, live=None), gpu) if each.shares_k)
        return
    for tiling in _plain(matmul, gpu):
        yield from _with_helped(Schedule(tiling, matmul, gpu), shortest=1)
        may_scale = matmul.split and len(matmul.lefts) == 1  # the terms of a sum would each scale B's rows differently
        deep = matmul.blocks // tiling.k_ctas >= _MIN_SCALED_BLOCKS
        if may_scale and deep and tiling.width == 128 and not tiling.portable:
            for prescaled in (False, True) if _may_prescale(matmul, tiling) else (False,):
                scaled = replace(tiling, scaled=True, prescaled=prescaled)
                yield from _with_helped(Schedule(scaled, matmul, gpu), _MIN_SCALED_BLOCKS)


def _may_prescale(matmul: Matmul, tiling: Tiling) -> bool:
    """A must be the larger operand, and have aligned rows. Its copy is limited, and no larger than the product."""
    a, b = (matmul.rights[0], matmul.lefts[0]) if tiling.swapped else (matmul.lefts[0], matmul.rights[0])
    affordable = not matmul.frugal and b.shape[0] >= a.shape[1] and a.bytes <= _PRESCALED_BYTES
    return affordable and a.fits_tma and a.shape[0] >= b.shape[0]


def _with_helped(schedule: Schedule, shortest: int) -> Iterator[Tiling]:
    """The tiling, and its helped form if that has jobs of at least so many blocks."""
    yield (tiling := schedule.tiling)
    # In a single wave, multicast measures slower than none. A swapped 16-bit tile has an unswapped twin.
    better = (tiling.multicast > 1 and schedule.tiles == schedule.clusters) or (tiling.swapped and tiling.width > 128)
    if tiling.width >= 128 and tiling.k_ctas == 1 and not (tiling.pingpong or tiling.portable or better):
        helped = replace(tiling, helped=True)
        yield from [helped] * (replace(schedule, tiling=helped).jobs.blocks >= shortest)


def _plain(matmul: Matmul, gpu: Gpu) -> Iterator[Tiling]:
    products, operands = matmul.products, (*matmul.lefts, *matmul.rights)
    needs_hopper = matmul.rights[0].dtype.itemsize == 1 or matmul.promote_every
    if needs_hopper and not gpu.hopper:
        raise ProgramError(Why.NEEDS_HOPPER())
    for swapped in (False, True):
        if not (needs_hopper or (gpu.hopper and all(x.fits_tma or x.transposed.fits_tma for x in operands))):
            shapes = _portable_shapes(matmul, swapped)
            yield from filter(_is_legal, (Tiling(*shape, products, swapped, portable=True) for shape in shapes))
        for slabs, width, pingpong in _shapes(matmul, swapped) if gpu.hopper else ():
            tiling = Tiling(slabs, width, products, swapped, pingpong)
            if not _is_legal(tiling):
                continue
            yield tiling
            length = matmul.shape[1 if swapped else 0]
            if length > tiling.i * tiling.warpgroups and tiling.width >= 128:
                yield Tiling(slabs, width, products, swapped, pingpong, multicast=2)
            for k_ctas in (2, 3, 4, 6, MAX_CLUSTER):
                divided = Schedule(Tiling(slabs, width, products, swapped, k_ctas=k_ctas), matmul, gpu)
                if not pingpong and k_ctas <= matmul.blocks // 2 and divided.tiles <= divided.resident_clusters:
                    yield divided.tiling


def _is_legal(tiling: Tiling) -> bool:
    """A warpgroup's part is whole slabs, and only a swapped tile is narrower than a full strip."""
    return tiling.i % 64 == 0 and (tiling.j >= 64 or tiling.swapped)


def _portable_shapes(matmul: Matmul, swapped: bool) -> list[tuple[int, int]]:
    """Slabs and width."""
    if not swapped:
        return [(1, 128), (1, 64), *[(2, 128)] * (not matmul.split)]
    widths = (128, 64, 32, 16)
    return [(matmul.products, width) for width in widths if matmul.split or width < 2 * max(matmul.shape[0], 16) <= 128]


def _shapes(matmul: Matmul, swapped: bool) -> list[tuple[int, int, bool]]:
    """Slabs, width, and whether in ping-pong."""
    slabs = matmul.products if swapped else 1
    if matmul.split:  # the accumulators are held twice, and the warpgroups already alternate
        return [(slabs, width, False) for width in (128, 64, 32, 16) if slabs * width <= 128]
    if matmul.widened:  # only A can come from registers
        return [(slabs, width, False) for width in (128, 64, 32, 16)] * swapped
    if matmul.promote_every:  # as for a split, but no operand takes registers
        widths = [128, 64, 32, 16] if swapped else [192, 128, 64]
        return [(slabs, width, False) for width in widths if slabs * width <= 192]
    if swapped:
        widths = [width for width in (128, 64, 32, 16) if width < 2 * max(matmul.shape[0], 16) <= 512]
        shapes = [(slabs, width, pingpong) for width in widths for pingpong in (False, True)]
        # This one may fill a wave where the others do not, but only a long K makes up for its slow stores.
        return shapes + [(1, 192, False)] * (matmul.shape[0] % 192 == 0 and matmul.blocks >= 128)
    cooperative = [(1, width, False) for width in (256, 192, 128, 64)]
    return [*cooperative, (2, 192, True), (2, 128, True), (1, 256, True), (1, 128, True), (1, 64, True)]
