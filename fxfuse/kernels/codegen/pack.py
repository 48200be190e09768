"""Writes the kernels before a matmul: those that copy an operand, clear its mailboxes, or list its routes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fxfuse.kernels.codegen.source import Source, size_check
from fxfuse.kernels.plan import Address, Launch, Struct, View, Workspace, ceil_div, round_up
from fxfuse.kernels.schedule.sides import Side
from fxfuse.kernels.schedule.tiling import MAX_EXPERTS, Schedule
from fxfuse.kernels.target import Gpu, Layout

_SQUARE, _THREADS, _MAX_THREADS = 64, 256, 1024
_SPLIT_BLOCK, _STRETCH = 32, 64  # elements of K; see `pack.cuh` and `scaled.cuh`
_HELD = 32  # elements, by each thread that scales a row
_SECTOR_ROWS = 8  # that must be read together if they are not contiguous
_ROUTE_BYTES, _COUNTS_BYTES = 16, 8  # see `routes.cuh`


def prepare(
    side: Side, views: Sequence[View], workspace: Workspace, gpu: Gpu, failed: Address | None = None
) -> tuple[list[Launch], list[View]]:
    """The launches that pack a side, and the matrices that the main loop then reads, row by row.

    With `failed`, they do nothing unless that flag is set.
    """
    launches, matrices = [], []
    for view, packed in zip(views, side.packed, strict=True):
        if packed:
            launch, view = _pack(view, side.split, workspace, failed)
            launches.append(replace(launch, ctas=min(launch.ctas, 4 * gpu.multiprocessors)) if failed else launch)
        matrices.append(view if side.k_major else view.transposed)
    return launches, matrices


def _pack(view: View, split: bool, workspace: Workspace, failed: Address | None) -> tuple[Launch, View]:
    (length, depth), strides = view.layout.shape, view.layout.strides
    copies, squares = view.layout.copies, ceil_div(length, _SQUARE) * ceil_div(depth, _SQUARE)
    columns = 2 * round_up(depth, _SPLIT_BLOCK) if split else depth
    packed = workspace.tensor((length, columns), view.layout.dtype, copies)
    source = Source("pack.cuh", sample="number / squares")
    tensors = source.tensor("from", view), source.tensor("to", packed, aligned=True)
    sizes = source.integer("length", length), source.integer("depth", depth)
    square = f"number % {source.integer('squares', squares)}" if copies > 1 else "number"
    flags = ", ".join(str(flag).lower() for flag in (split, 0 < strides[0] < strides[1]))
    verdict = source.pointer("failed", "int", failed) if failed else "nullptr"
    with source.braces(f"each_square({source.integer('count', copies * squares)}, {verdict}, [&](u32 number)", "});"):
        source.line(f"pack_operand<{flags}>({', '.join((*tensors, *sizes, square))});")
    return source.launch("fxfuse_split" if split else "fxfuse_pack", copies * squares, _THREADS), packed


def scale(view: View, place: Address, workspace: Workspace, failed: Address) -> tuple[Launch, View, Struct]:
    """The launch that makes B for a scaled product at `place`, that matrix, and its Scales."""
    layout = view.layout
    (length, depth), copies, pitch = layout.shape, layout.copies, round_up(layout.shape[1], _STRETCH)
    scaled = View(place, Layout.strided((copies, length, pitch), (length * pitch, pitch, 1), layout.dtype))
    scales = Struct("Qq", (workspace.reserve(4 * copies * length), length * (copies > 1)))
    turned = 0 < layout.strides[0] < layout.strides[1]
    size = min(max(1 << (ceil_div(depth, _HELD) - 1).bit_length(), 8), _MAX_THREADS // (_SECTOR_ROWS if turned else 1))
    threads = max(size * (_SECTOR_ROWS if turned else 1), _THREADS)
    size = max(size, threads // _SECTOR_ROWS) if turned else size

    source = Source("pack_scaled.cuh", sample="team.sample")
    counts = f"{source.integer('length', length)}, 1" + (f", {source.integer('samples', copies)}" if copies > 1 else "")
    source.line(f"const Team<{size}, {threads}, {str(turned).lower()}> team({counts});")
    arguments = (
        source.tensor("from", view, aligned=layout.vectorizable),
        source.tensor("to", scaled, aligned=True),
        source.parameter("scales", "Scales", scales),
        source.integer("depth", depth),
        source.pointer("failed", "int", failed),
    )
    source.line(f"scale_row(team, {', '.join(arguments)});")
    return source.launch("fxfuse_scale", ceil_div(copies * length, threads // size), threads), scaled, scales


def prescale(view: View, workspace: Workspace) -> tuple[Launch, View, View]:
    """The launch that makes A for a scaled product, that matrix, and its tops."""
    (length, depth), copies = view.layout.shape, view.layout.copies
    stretches = ceil_div(depth, _STRETCH)
    scaled = workspace.tensor((length, stretches * _STRETCH), torch.float32, copies)
    tops = workspace.tensor((length, stretches), torch.bfloat16, copies)
    source = Source("pack_scaled.cuh", sample="team.sample")
    counts = [source.integer("length", length), source.integer("stretches", stretches)]
    counts += [source.integer("samples", copies)] if copies > 1 else []
    source.line(f"const Team<{_STRETCH // 8}, {_THREADS}, false> team({', '.join(counts)});")
    tensors = source.tensor("from", view, True), source.tensor("to", scaled, True), source.tensor("tops", tops)
    source.line(f"scale_stretch(team, {', '.join(tensors)}, {source.integer('depth', depth)});")
    ctas = ceil_div(copies * length * stretches, _THREADS // (_STRETCH // 8))
    return source.launch("fxfuse_prescale", ctas, _THREADS), scaled, tops


def list_routes(ends: View, schedule: Schedule, workspace: Workspace) -> tuple[Launch, Struct]:
    """The launch that lists the tiles of a routed product, and those Routes."""
    lists = workspace.reserve(_COUNTS_BYTES), workspace.reserve(_ROUTE_BYTES * schedule.most_routes)
    routes, matmul = Struct("QQQ", (*lists, 0)), schedule.matmul
    source, (rows, columns) = Source("pack.cuh"), schedule.tiling.cluster_shape
    source.preamble += [size_check("Route", _ROUTE_BYTES), size_check("Routes::Counts", _COUNTS_BYTES)]
    sizes = (matmul.experts, matmul.shape[0], rows, columns, schedule.grid[1], schedule.band, int(not matmul.live))
    arguments = (
        source.parameter("routes", "Routes", routes),
        source.parameter("ends", "Tensor<int>", Struct("Qqq", (ends.address, *ends.layout.strides))),
        source.parameter("routing", "Routing", Struct("7i", sizes)),
    )
    source.line(f"list_routes<{MAX_EXPERTS}>({', '.join(arguments)});")
    return source.launch("fxfuse_routes", ceil_div(schedule.most_routes, _THREADS), _THREADS), routes


def clear(spans: Sequence[tuple[Address, int]], gpu: Gpu) -> Launch:
    """At each address, zeroes so many words of 16 bytes."""
    source, longest = Source("pack.cuh"), max(count for _, count in spans)
    for i, (address, count) in enumerate(spans):
        source.line(f"clear({source.pointer(f'words{i}', 'uint4', address)}, {source.integer(f'count{i}', count)});")
    return source.launch("fxfuse_clear", min(ceil_div(longest, 4 * _THREADS), gpu.multiprocessors), _THREADS)
