"""How a product is cut into tiles, and what that asks of a CTA. `geometry.cuh` explains the terms."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fxfuse.ir.dtypes import DTYPES, PRECISIONS
from fxfuse.kernels.plan import ceil_div, round_up
from fxfuse.kernels.target import Gpu, Layout

ROW_BYTES = 128  # of K, in one block
_BAND_BYTES = 16 << 20  # of the left operand, which L2 has to keep while a band is crossed
_BAND_ROWS = 2048
_LOW_BAND, _FEW_TILES, _MANY_WAVES, _LONG_BLOCKS = 3, 8, 8, 12  # see Schedule.band
_NEARLY_ALL = 0.96  # of the multiprocessors, as 128 are of 132
_PACE, _DRIFTING_BLOCKS = 256, 3072  # see Schedule.pace
_MAX_JOBS = 3  # for a tile, whose owner adds them one by one
_HANDOVER_BLOCKS = 5  # that take as long as handing over a job's sums
_QUICK_HANDOVER_BLOCKS = {128: 7, 192: 6}  # the same, in 16-bit tiles of these widths
MAX_EXPERTS = 1024  # as in PyTorch's own kernel


@dataclass(frozen=True)
class Matmul:
    """The operands as [M,K] and [N,K]."""

    lefts: tuple[Layout, ...]  # one for each term
    rights: tuple[Layout, ...]  # term by term, one for each product
    precision: str
    samples: int = 1  # of the call: they may share either operand, or both
    experts: int = 0  # if it is routed; live rows are one expert's
    live: str | None = None  # this and the next are as in its Program
    frugal: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """M and N, of one sample."""
        return self.lefts[0].shape[0], self.rights[0].shape[0]

    def under(self, tiling: Tiling) -> Matmul:
        """A tiling that shares out K needs all its tiles, so it computes the rows that are not live too."""
        return replace(self, experts=0) if self.live and tiling.shares_k else self

    @property
    def products(self) -> int:
        return len(self.rights) // len(self.lefts)

    @property
    def dtype(self) -> torch.dtype:
        return self.lefts[0].dtype

    @functools.cached_property
    def operand(self) -> str:
        """The CUDA type that the main loop takes the operands for."""
        return PRECISIONS[self.precision].operand if self.dtype == torch.float32 else DTYPES[self.dtype].cuda

    @property
    def tf32(self) -> bool:
        return self.operand == "tf32"

    @property
    def split(self) -> bool:
        return self.operand == "split_f32"

    @property
    def promote_every(self) -> int:
        return PRECISIONS[self.precision].promote_every

    @property
    def widened(self) -> bool:
        """Whether only the right operands have eight bits."""
        return self.rights[0].dtype.itemsize < self.dtype.itemsize

    @property
    def a_row_bytes(self) -> int:
        """In a bay. Only a swapped tile can widen."""
        return ROW_BYTES // 2 if self.widened else ROW_BYTES

    @functools.cached_property
    def ends(self) -> list[int]:
        """The blocks of K up to the end of each term. Each block fills a bay of the ring."""
        return [*itertools.accumulate(ceil_div(left.shape[1] * left.dtype.itemsize, ROW_BYTES) for left in self.lefts)]

    @property
    def blocks(self) -> int:
        return self.ends[-1]


@dataclass(frozen=True)
class Tiling:
    slabs: int
    width: int
    products: int = 1
    swapped: bool = False
    pingpong: bool = False
    multicast: int = 1
    k_ctas: int = 1  # so many CTAs share one tile, and divide K between them
    sweep_rows: bool = False  # see stages.cut
    row_ctas: int = 0  # if not 0, so many CTAs hold whole rows between them; see stages.cut_whole_rows
    portable: bool = False  # the kernel of portable.cuh, not that of gemm.cuh
    max_strip: int = 64  # along J; 32 halves the registers and the patches that an epilogue needs
    relayed: bool = False  # the `row_ctas` are no cluster, and exchange their states through global memory
    helped: bool = False  # clusters that the last wave leaves idle take a part of its K; see scheduler.cuh
    scaled: bool = False  # float32 as three float16 products, with a guard; see scaled.cuh
    prescaled: bool = False  # a scaled product that reads A from a copy too, which spares its main loop the work

    def __str__(self) -> str:
        flags = [
            "portable" if self.portable else "pingpong" if self.pingpong else "cooperative",
            *["swapped"] * self.swapped,
        ]
        flags += ["multicast"] * (self.multicast > 1) + [f"K in {self.k_ctas}"] * (self.k_ctas > 1)
        flags += ["rows swept"] * self.sweep_rows + [f"rows in {self.row_ctas}"] * bool(self.row_ctas)
        flags += ["relayed"] * self.relayed + ["narrow"] * (self.max_strip < 64)
        flags += ["helped"] * self.helped + ["prescaled" if self.prescaled else "scaled"] * self.scaled
        return f"{self.warpgroups * self.slabs * 64}x{self.width} {' '.join(flags)}"

    @property
    def warpgroups(self) -> int:
        """Those that share one tile."""
        return 1 if self.pingpong else 2

    @property
    def i(self) -> int:
        return 64 * self.slabs // (self.products if self.swapped else 1)

    @property
    def j(self) -> int:
        return self.width // (1 if self.swapped else self.products)

    @property
    def warpgroup_shape(self) -> tuple[int, int]:
        """The rows and columns that one warpgroup finishes."""
        return (self.j, self.i) if self.swapped else (self.i, self.j)

    @property
    def cluster_shape(self) -> tuple[int, int]:
        along_i = self.i * self.warpgroups * self.multicast
        return (self.j, along_i) if self.swapped else (along_i, self.j * max(self.row_ctas, 1))

    @property
    def cluster(self) -> int:
        """CTAs that share one tile."""
        return self.multicast * self.k_ctas * max(self.row_ctas, 1)

    @property
    def shares_k(self) -> bool:
        return self.k_ctas > 1 or self.helped

    @property
    def launched_cluster(self) -> int:
        """CTAs that the GPU places together."""
        return self.multicast if self.relayed else self.cluster

    @property
    def crowded(self) -> bool:
        """Whether the accumulators leave an epilogue only 48 registers."""
        return self.slabs * self.width > 256

    @property
    def letters_at_once(self) -> int:
        """That a thread of a relayed row has registers for."""
        return 4 if self.crowded else 8

    @property
    def strip_j(self) -> int:
        return math.gcd(self.j, self.max_strip)

    @property
    def strip_columns(self) -> int:
        return 16 if self.swapped else self.strip_j

    def holds(self, columns: int) -> bool:
        """Whether groups of so many columns lie whole in the rows of a warp."""
        return not self.swapped and self.j % columns == 0

    @property
    def has_patches(self) -> bool:
        return not (self.swapped or self.portable)

    @property
    def gathered_bytes(self) -> int:
        """What one warpgroup receives from the other CTAs, where K is divided."""
        return (self.k_ctas - 1) * self.slabs * 64 * self.width * 4


class Jobs(NamedTuple):
    tiles: int = 0  # that are helped
    each: int = 0  # for each of those
    blocks: int = 0  # in each job


@dataclass(frozen=True)
class Schedule:
    """A tiling at one size, on one GPU."""

    tiling: Tiling
    matmul: Matmul
    gpu: Gpu
    redoes: bool = False  # whether this is the split product that follows a scaled one, should that fail its guard

    @property
    def scaled(self) -> bool:
        return self.tiling.scaled and not self.redoes

    @property
    def prescaled(self) -> bool:
        return self.tiling.prescaled and not self.redoes

    @property
    def split(self) -> bool:
        return self.matmul.split and not self.scaled

    @property
    def blocks(self) -> int:
        """A scaled product takes two at a time."""
        return round_up(self.matmul.blocks, 2 if self.scaled else 1)

    @property
    def b_rows(self) -> int:
        """Of 128 bytes, in a bay."""
        return self.tiling.width * (2 if self.split else 1)

    @property
    def bay_bytes(self) -> int:
        return self.tiling.warpgroups * self.tiling.slabs * 64 * self.matmul.a_row_bytes + self.b_rows * ROW_BYTES

    @functools.cached_property
    def grid(self) -> tuple[int, int]:
        """Clusters' tiles in one sample, down and across."""
        (m, n), (rows, columns) = self.matmul.shape, self.tiling.cluster_shape
        # Only the device knows where each expert's rows end. On average that is in the middle of a tile.
        experts = min(self.matmul.experts, m)
        return max(ceil_div(m, rows) + experts // 2, experts), ceil_div(n, columns)

    @property
    def ragged(self) -> bool:
        """Whether the right edge cuts through a warpgroup's part of a tile."""
        return self.matmul.shape[1] % self.tiling.warpgroup_shape[1] > 0

    def trims(self, axis: int) -> bool:
        """Whether the loads stop where the product's rows (0) or columns (1) end within a tile; see `pipeline.cuh`.

        The guard of a scaled product needs zeros past the edge, and so do the rows that no expert has.
        """
        matmul = self.matmul
        if matmul.split or matmul.experts:
            return False
        return axis == 0 or matmul.shape[1] % self.tiling.cluster_shape[1] > 0  # the source does not depend on M

    @property
    def spare_strips(self) -> bool:
        """Whether it does so between strips of whole rows. Their CTAs need not wait for one that masks the edge."""
        return self.tiling.row_ctas > 0 and self.ragged and not self.masks_rows

    @property
    def masks_rows(self) -> bool:
        """Whether whole rows end within a strip."""
        return self.tiling.row_ctas > 0 and self.matmul.shape[1] % self.tiling.strip_j > 0

    @property
    def most_routes(self) -> int:
        """The tiles of a routed product, at worst: each expert ends in one of its own, and so do the rows left over."""
        return (self.matmul.shape[0] // self.tiling.cluster_shape[0] + self.matmul.experts + 1) * self.grid[1]

    @property
    def side_by_side(self) -> bool:
        """Whether samples are walked as if they lay side by side, and not one below the other; see `scheduler.cuh`."""
        return self.matmul.samples > 1 and not self.matmul.lefts[0].batched

    @property
    def whole_grid(self) -> tuple[int, int]:
        """The tiles of all samples, down and across."""
        (down, across), samples = self.grid, self.matmul.samples
        return (down, across * samples) if self.side_by_side else (down * samples, across)

    @functools.cached_property
    def tiles(self) -> int:
        return math.prod(self.whole_grid)

    @property
    def clusters(self) -> int:
        if self.tiling.k_ctas > 1:
            return self.tiles
        room = self.gpu.multiprocessors // self.tiling.cluster
        if self.tiling.helped:
            return room
        # Where slightly fewer need no more waves, they measure about 0.7% faster.
        even = ceil_div(self.tiles, ceil_div(self.tiles, room))
        return even if even >= _NEARLY_ALL * room and not self.matmul.experts else min(self.tiles, room)

    @functools.cached_property
    def jobs(self) -> Jobs:
        """How the last wave is helped. A redo has as many as the first try."""
        tiles, unit = self.tiles % self.clusters, 2 if self.tiling.scaled else 1
        if not (self.tiling.helped and tiles):
            return Jobs()
        helpers, blocks = self.clusters - tiles, round_up(self.matmul.blocks, unit)
        each = min(max(1, helpers // tiles), _MAX_JOBS)
        turns = ceil_div(tiles * each, helpers)
        quick = _QUICK_HANDOVER_BLOCKS if self.matmul.dtype.itemsize == 2 else {}
        handover = quick.get(self.tiling.width, _HANDOVER_BLOCKS)
        # An owner should not have to wait, so its helper's last job ends when its own part does, handovers included.
        length = (blocks - turns * handover) // (turns + each) // unit * unit
        return Jobs(tiles, each, length) if length >= handover else Jobs()

    @property
    def resident_clusters(self) -> int:
        """About how many run at once. Clusters of over two lie within sets of 16, and miss a tenth of the GPU."""
        size, count = self.tiling.cluster, self.gpu.multiprocessors
        sets, rest = divmod(count * 10 // 11, 16)
        return count // size if self.tiling.launched_cluster <= 2 else max(1, sets * (16 // size) + rest // size)

    @property
    def waves(self) -> int:
        return ceil_div(self.tiles, self.resident_clusters)

    @property
    def pace(self) -> int:
        """The blocks after which the CTAs wait for each other, or 0 if they never do; see `pacer.cuh`."""
        long = self.waves > 1 and self.waves * self.blocks >= _DRIFTING_BLOCKS  # one wave stays in step by itself
        return _PACE * (long and not (self.tiling.portable or self.redoes))

    @property
    def band(self) -> int:
        """The height of a band, in tiles."""
        (down, across), tiling, matmul, waves = self.whole_grid, self.tiling, self.matmul, self.waves
        # A low band can give the same CTAs every masked tile at the edge, which only a long main loop hides.
        if across < down and matmul.blocks >= _LONG_BLOCKS and matmul.samples == 1 and not matmul.experts:
            # The few tiles that share rows of the left operand should start together, on neighbouring multiprocessors.
            # That measures slower for one wave of clusters, and in ping-pong.
            if across <= _FEW_TILES and ((waves > 2 and not tiling.pingpong) or waves == tiling.cluster == 1):
                return 1
            # Where L2 keeps all the right operand, a band that fits in a wave spreads the reads of the left one evenly.
            kept = sum(right.bytes for right in matmul.rights) <= _BAND_BYTES // 2
            if kept and waves >= _MANY_WAVES and _FEW_TILES < across <= self.clusters // _LOW_BAND:
                return _LOW_BAND
        doubled = self.matmul.split and self.tiling.swapped and not self.tiling.scaled  # a redo keeps the same order
        row_bytes = self.matmul.blocks * ROW_BYTES * (2 if doubled else 1)
        rows = min(_BAND_ROWS, max(_BAND_ROWS // 2, _BAND_BYTES // row_bytes))
        shared = not any(right.batched for right in self.matmul.rights)  # if not, a band gains nothing by more samples
        return max(1, min((self.whole_grid if shared else self.grid)[0], rows // self.tiling.cluster_shape[0]))

    def slots(self, axis: str) -> int:
        """Partial states for each result of a reduction over this axis; see TileReduction in `reductions.cuh`."""
        (m, n), (rows, columns) = self.matmul.shape, self.tiling.warpgroup_shape
        if axis == "ROWS":
            return ceil_div(m, rows)
        # Along a row, tile numbers rise by the band's height, and a warpgroup takes every `workers`th number.
        workers = self.clusters * (2 if self.tiling.pingpong else 1)
        heights = (1,) if self.matmul.experts else (self.band, self.whole_grid[0] % self.band)  # routed ones have any
        period = workers // math.gcd(workers, *heights)
        return min(ceil_div(n, columns), period * self.tiling.cluster_shape[1] // columns)
