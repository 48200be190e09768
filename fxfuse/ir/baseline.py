"""What the graph tells the cost model about Inductor's code for a region, beyond what the Program says."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Baseline:
    aligned: bool = True  # whether cuBLAS would get rows that start on 16-byte boundaries, perhaps after padding
    spaced: bool = False  # if not, whether it would all the same, as Inductor leaves gaps between a long tensor's rows
    absorbed: bool = False  # whether it would not store the region's tiles, but compute them where they are read
    demanded: tuple[int, ...] = ()  # the inputs that it would compute where they are used, and stores only for us
    updates: tuple[int, ...] = ()  # the outputs that it would write straight into a buffer, and copies there after us
    widened: tuple[int, ...] = ()  # the operands that it would first copy to a wider dtype
    padding: tuple[int, ...] = ()  # for each input, the passes over its memory that Inductor makes only to pad it
    elementwise: tuple[int, ...] = ()  # the outputs that only pointwise ops read
