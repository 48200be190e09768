"""Gives a matmul's operands aligned rows without a pass of their own over memory.

Inductor pads an odd matmul by copying its operands. The kernels take any size in place, if each row starts at a
multiple of 16 bytes. So they read the tensor that Inductor padded, and where one of Inductor's kernels computes that
tensor, the kernel writes it with gaps between the rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import fx

from fxfuse.host import partitioner
from fxfuse.ir.program import ROW_PADDING
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.sizes import Size, Symbols, is_contiguous, shape_of, strides_of
from fxfuse.patterns.spaced import SPACED

_ALIGNMENT = 16  # bytes
_INDUCTOR_SPACES = 1024  # its `padding_stride_threshold`
_INDUCTOR_HOLDS = 1024  # the longest row that one of its reductions keeps in registers
_WIDE = 64 * ROW_PADDING  # from this width on, whole cache lines for each row cost under 2% of memory


def aligned(operand: Operand, may_pad: bool, shared: bool, stored: Mapping[fx.Node, Size | None]) -> Operand:
    """The operand, from where it is cheapest to read. A matrix that cannot be aligned keeps Inductor's padded copy.

    So does one whose copy is `shared` with other readers, such as the backward, as that copy is made in any case.
    `stored` is the Order's.
    """
    if (uncut := _uncut(operand)) is not operand:
        better = aligned(uncut, may_pad, shared, stored)
        return Operand(better.node, operand.shape, better.steps + operand.steps[len(uncut.steps) :])
    inner = _under_padding(operand)
    if inner is not None and all(_is_aligned(pitch, operand.dtype) for pitch in _pitches(inner)):
        return Operand.of(inner)
    if inner is not None and shared:
        return operand
    whole = inner or (None if operand.steps else operand.node)
    return (_respaced(whole, stored) if may_pad and whole is not None else None) or operand


def spared_passes(operand: Operand, better: Operand) -> int:
    """How many times Inductor would go over an operand's memory only to pad it, where a region reads `better`."""
    inner = _under_padding(_uncut(operand))
    if inner is None or better == operand:
        return 0
    source = nodes.under_views(inner)
    if not nodes.is_pointwise(source):
        return 2
    if is_contiguous(inner) and _is_spaced(inner) and shape_of(inner)[0] == shape_of(operand.node)[0]:
        return 0  # it only writes zeros into the gaps
    return int(len(list(nodes.readers(source))) > 1)  # for its only reader, it would be computed with the padding


def suits_cublas(matmul: fx.Node, symbols: Symbols) -> bool:
    """Whether the rows of the operands and of the result are all aligned, as cuBLAS's fast kernels need."""
    return not _unaligned(matmul, symbols)


def spaced_by_inductor(matmul: fx.Node, symbols: Symbols) -> bool:
    """Whether each unaligned tensor is one that Inductor computes, and would give aligned rows by itself."""
    return all(map(_is_spaced, _unaligned(matmul, symbols)))


def _is_spaced(tensor: fx.Node) -> bool:
    static = all(isinstance(size, int) for size in shape_of(tensor))
    computed = nodes.is_pointwise(source := nodes.under_views(tensor)) and strides_are_free(source)
    return static and computed and min(_pitches(tensor), default=0) > _INDUCTOR_SPACES


def _unaligned(matmul: fx.Node, symbols: Symbols) -> list[fx.Node]:
    tensors = (*nodes.operands(matmul), matmul)
    return [x for x in tensors if not all(_is_aligned(symbols.example(p), nodes.dtype_of(x)) for p in _pitches(x))]


def strides_are_free(node: fx.Node) -> bool:
    """Whether nothing depends on the tensor's strides: no caller sees it, and no op reads its raw memory."""
    stack = [node]
    while stack:
        tensor = stack.pop()
        for user in tensor.users:
            if user.op == "output":
                if partitioner.caller_sees(user, tensor):
                    return False
                # Where a saved tensor's strides are not eager's, the backward is compiled for those of the first call.
                if not all(isinstance(stride, int) for stride in strides_of(tensor)):
                    return False
            elif nodes.name(user) == "aten.as_strided":
                return False
            elif nodes.is_part(user):
                stack.append(user)
            elif not nodes.fuses_producers(user) and nodes.name(user) not in nodes.MATMULS:
                return False
    return True


def wants_gaps(result: fx.Node, width: int, dtype: torch.dtype, readers: Iterable[fx.Node]) -> bool:
    """Whether a region had better store a tile with padded rows, given its `readers` outside the region."""
    if _is_aligned(width, dtype):
        return False
    # Gaps speed our 16-bit stores, but would outweigh a narrow row, and may stop Inductor from holding a short one.
    read = any(reader.op != "output" for reader in readers)
    return _feeds_matmul(result) or (dtype.itemsize <= 2 and width > (_INDUCTOR_HOLDS if read else ROW_PADDING))


def _feeds_matmul(node: fx.Node) -> bool:
    """Directly, or through Inductor's padded copy."""
    return any(
        nodes.name(reader) in nodes.MATMULS or (before_padding(reader) is not None and _feeds_matmul(reader))
        for reader in nodes.readers(node)
    )


def needs_its_gaps(node: fx.Node) -> bool:
    """Whether `_grouped_mm` reads a product or a slice, whose rows are aligned only by the gaps between them."""
    read = any(nodes.name(reader) == nodes.GROUPED_MM for reader in nodes.readers(node))
    if not read or nodes.is_pointwise(node) or is_contiguous(node):
        return False
    return not _is_aligned(shape_of(node)[-1], nodes.dtype_of(node))


def before_padding(node: fx.Node) -> fx.Node | None:
    """The tensor that this node extends with zeros at the ends of its axes."""
    if nodes.name(node) != "aten.constant_pad_nd":
        return None
    named = nodes.arguments(node)
    widths = named["pad"]
    if named["value"] != 0 or not all(isinstance(width, int) and width >= 0 for width in widths) or any(widths[::2]):
        return None
    return nodes.source(node)


def _uncut(operand: Operand) -> Operand:
    """The matrix as it was before it was cut into samples. Any other operand is returned as it is."""
    if len(operand.shape) != 3 or len(shape_of(operand.node)) != 2:
        return operand
    matrix = Operand.of(operand.node)
    for step in itertools.takewhile(lambda step: step[0] is torch.ops.aten.slice.Tensor, operand.steps):
        _, axis, start, end, stride = step
        shape = (*matrix.shape[:axis], (end - start + stride - 1) // stride, *matrix.shape[axis + 1 :])
        matrix = Operand(matrix.node, shape, (*matrix.steps, step))
    return matrix


def _under_padding(operand: Operand) -> fx.Node | None:
    """The tensor that Inductor padded, if the operand slices all of the padding off again."""
    inner = before_padding(operand.node)
    if inner is None or not operand.steps:
        return None
    shape = list(shape_of(operand.node))
    for view, *args in operand.steps:
        if view is not torch.ops.aten.slice.Tensor or (args[1], args[3]) != (0, 1):
            return None
        shape[args[0]] = args[2]
    return inner if tuple(shape) == shape_of(inner) else None


def _respaced(matrix: fx.Node, stored: Mapping[fx.Node, Size | None]) -> Operand | None:
    if len(shape_of(matrix)) != 2:
        return None
    order = [0, 1]
    while nodes.name(matrix) == "aten.permute":
        order = [nodes.arguments(matrix)["dims"][axis] % 2 for axis in order]
        matrix = nodes.source(matrix)
    shape, dtype = shape_of(matrix), nodes.dtype_of(matrix)
    if not isinstance(width := shape[1], int) or 1 in shape or _is_aligned(width, dtype):
        return None
    source = nodes.under_views(matrix)
    if not is_contiguous(matrix) or not nodes.is_pointwise(source) or not strides_are_free(matrix):
        return None
    if stored.get(source, width) != width:
        return None  # any other pitch than the one that an earlier region writes would take a copy
    if source not in stored and width < ROW_PADDING and len(list(nodes.readers(source))) > 1:
        return None  # with the gaps, its other readers may take twice as long, and so narrow a matrix is cheap to pack
    step = ROW_PADDING if width >= _WIDE or source in stored else _ALIGNMENT // dtype.itemsize
    return Operand(matrix, shape, ((SPACED, -(-width // step) * step),)).permute(order)


def _pitches(node: fx.Node) -> list[Size]:
    return [stride for stride, size in zip(strides_of(node), shape_of(node), strict=True) if size != 1 and stride != 1]


def _is_aligned(pitch: Size, dtype: torch.dtype) -> bool:
    return isinstance(pitch, int) and pitch * dtype.itemsize % _ALIGNMENT == 0
