"""Finds a head in the joint graph: a product, every tensor of its size that follows from it, and the ways out."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Container
from dataclasses import dataclass, field

from torch import fx

from fxfuse.ir.extent import ProgramError
from fxfuse.passes.heads.rows import Rows, slice_of
from fxfuse.patterns import nodes
from fxfuse.patterns.growth import MAX_NODES
from fxfuse.patterns.matmul import Matmul
from fxfuse.patterns.reductions import OVER_AXES
from fxfuse.patterns.sizes import Symbols, shape_of, strides_of


class Way(enum.Enum):
    """How a result of the head comes from a tensor as large as the logits."""

    PER_TOKEN = enum.auto()  # a reduction over the vocabulary
    TOTAL = enum.auto()  # a sum or mean of everything
    PER_CLASS = enum.auto()  # a sum over the tokens, as the bias's gradient is
    PRODUCT = enum.auto()  # wide @ factor, as the input's gradient is
    SUMMED_PRODUCT = enum.auto()  # wide.T @ factor or its transpose, as the weight's gradient is


@dataclass(frozen=True)
class Exit:
    """A node that reads a wide tensor, and is not wide itself."""

    node: fx.Node
    way: Way
    wide: fx.Node
    rows: Rows  # the tokens that `wide` holds
    factor: fx.Node | None = None  # the other operand of a product

    @property
    def is_transposed(self) -> bool:
        """Whether the graph has factor @ wide."""
        return self.factor is self.node.args[0]


@dataclass
class Head:
    matmul: Matmul
    second: Matmul | None = None  # one of the same size whose result meets the logits: a teacher's, or an adapter's
    wide: dict[fx.Node, Rows] = field(default_factory=dict)  # the tensors of shape [..., N] that need the product
    exits: list[Exit] = field(default_factory=list)
    refusal: str | None = None  # the first use of the logits that needs them all at once

    @property
    def matmuls(self) -> list[Matmul]:
        return [self.matmul, self.second] if self.second else [self.matmul]


def heads_in(joint: fx.Graph, symbols: Symbols) -> list[fx.Node]:
    """The matmuls with more outputs than inputs that feed a softmax."""
    backward = nodes.outside_forward(joint)
    return [node for node in joint.nodes if nodes.name(node) in nodes.MATMULS and _is_head(node, symbols, backward)]


def _is_head(matmul: fx.Node, symbols: Symbols, backward: Container[fx.Node]) -> bool:
    right = nodes.arguments(matmul)["batch2" if nodes.name(matmul) == "aten.baddbmm" else "mat2"]
    *batch, k, n = shape_of(right)
    if batch not in ([], [1]) and strides_of(right)[0] != 0:  # attention's scores
        return False
    with contextlib.suppress(ProgramError):
        return symbols.example(n) > symbols.example(k) and softmax_after(matmul, backward) is not None
    return False


def softmax_after(tensor: fx.Node, backward: Container[fx.Node]) -> fx.Node | None:
    """The maximum that begins a softmax or a log-sum-exp of the tensor, with no product between them.

    It looks through ops that cannot be chunked too, so that such a head gets its warning.
    """
    queue, maximum = [tensor], None
    for node in itertools.islice(queue, MAX_NODES):
        if nodes.name(node) == "aten.amax":
            maximum = maximum or node
        elif maximum and nodes.name(node) == "aten.exp":
            return maximum
        if nodes.name(node) not in ("aten.sum", "aten.mean", "aten.sym_size"):  # what follows is not of its size
            forward = (user for user in node.users if user not in backward)
            queue += [user for user in forward if user not in queue and not nodes.is_product(user)]
    return None


def find(matmul: Matmul, second: Matmul | None = None) -> Head:
    """Follows the logits through the forward and the backward. Each user is wide too, an exit, or a refusal."""
    if matmul.b != 1:
        raise ProgramError("its matmul is a batch that does not fold into one product")
    head = Head(matmul, second)
    stack = [each.node for each in head.matmuls]
    head.wide.update(dict.fromkeys(stack, ()))
    while stack and len(head.wide) < MAX_NODES:
        wide = stack.pop()
        for user in (user for user in wide.users if user not in head.wide):
            try:
                if (rows := _rows_after(user, wide, head.wide[wide])) is None:
                    head.exits += _exits(user, wide, head.wide[wide])
                else:
                    head.wide[user] = rows
                    stack.append(user)
            except ProgramError as error:
                head.refusal = head.refusal or str(error)
    if stack:
        head.refusal = f"more than {MAX_NODES} tensors follow from its logits"
    return head


def joined(head: Head, other: Head) -> Head | None:
    """The two as one head, if their logits meet, and each can be chunked as the other is."""
    kinds = {(each.matmul.m, each.matmul.n, each.matmul.left.dtype) for each in (head, other)}
    if len(kinds) > 1 or head.refusal or other.refusal or head.wide.keys().isdisjoint(other.wide):
        return None
    return find(head.matmul, other.matmul)


def reduced_axes(node: fx.Node) -> set[int]:
    rank, axes = len(shape_of(nodes.source(node))), nodes.arguments(node).get("dim")
    return {axis % rank for axis in ([axes] if isinstance(axes, int) else axes or range(rank))}


def _rows_after(node: fx.Node, wide: fx.Node, rows: Rows) -> Rows | None:
    """The tokens of a user of `wide`, if it is wide too."""
    if not nodes.is_tensor(node) or shape_of(node)[-1:] != shape_of(wide)[-1:]:
        return None
    if nodes.reshaped(node) is wide or (nodes.is_pointwise(node) and shape_of(node) == shape_of(wide)):
        return rows
    if nodes.name(node) == "aten.slice":
        return (*rows, slice_of(node, wide=True))
    if nodes.name(node) == "aten.slice_scatter" and rows[-1:] == (slice_of(node, wide=True),):
        return rows[:-1]
    return None


def _exits(node: fx.Node, wide: fx.Node, rows: Rows) -> list[Exit]:
    """For a user of `wide` that is not wide. A transpose is no exit itself, but each matmul that reads it is."""
    name, last = nodes.name(node), len(shape_of(wide)) - 1
    if node.op == "output":
        raise ProgramError(
            "the compiled graph returns them. If your code returns only the loss, a graph break is the cause, and "
            "fxfuse.explain names it. If not, make it do so, as fxfuse.compile(model, loss_only=True) does"
        )
    if name == "fxfuse.chunked":
        raise ProgramError("another head reads them, and only two of one dtype can be chunked together")
    if name in (*OVER_AXES, "aten.gather") and nodes.is_tensor(node) and nodes.source(node) is wide:
        axes = reduced_axes(node)
        if axes == {last} and (name != "aten.gather" or shape_of(node) == (*shape_of(wide)[:-1], 1)):
            return [Exit(node, Way.PER_TOKEN, wide, rows)]
        if name in ("aten.sum", "aten.mean") and len(axes) == last + 1:
            return [Exit(node, Way.TOTAL, wide, rows)]
        if name == "aten.sum" and axes == {*range(last)} and not rows:
            return [Exit(node, Way.PER_CLASS, wide, rows)]
    if name == "aten.mm" and not rows and node.args[0] is not node.args[1]:
        (factor,) = (arg for arg in node.all_input_nodes if arg is not wide)
        return [Exit(node, Way.PRODUCT if node.args[0] is wide else Way.SUMMED_PRODUCT, wide, rows, factor)]
    transposes = name == "aten.permute" and list(nodes.arguments(node)["dims"]) == [1, 0]
    if transposes and not rows and all(nodes.name(use) == "aten.mm" and use.args[1] is not node for use in node.users):
        return [Exit(use, Way.SUMMED_PRODUCT, wide, rows, use.all_input_nodes[1]) for use in node.users]
    raise ProgramError(f"{name} reads them, and cannot be done a few tokens at a time")
