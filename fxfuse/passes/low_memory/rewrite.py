"""Replaces each head of a joint graph by calls of the chunked op: one in the forward, and perhaps one after it."""

from __future__ import annotations

import contextlib
from collections.abc import Container

import torch
from torch import fx

from fxfuse.failure import warn_once
from fxfuse.host import partitioner, provenance
from fxfuse.ir.extent import ProgramError
from fxfuse.ir.ops import EXACT_IN_FLOAT
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory import chunks
from fxfuse.passes.low_memory.calls import Call, emit, plan_call
from fxfuse.passes.low_memory.head import Head, Way, find, softmax_after
from fxfuse.passes.low_memory.seed import find_seed
from fxfuse.patterns import nodes
from fxfuse.patterns.matmul import recognise
from fxfuse.patterns.rewrite import detach_sizes, erase_unused, rearrange
from fxfuse.patterns.sizes import Symbols, shape_of, strides_of
from fxfuse.patterns.ties import find_ties


def chunk_heads(joint: fx.Graph, judge: Judge) -> None:
    """A head that cannot be chunked is left as it was, with a warning. In an inference graph this does nothing."""
    if not (gradients := partitioner.tangents(joint)):
        return
    detach_sizes(joint, late=gradients)
    symbols = Symbols(joint, late=gradients)
    backward = nodes.outside_forward(joint)
    heads = [node for node in joint.nodes if nodes.name(node) in nodes.MATMULS and _is_head(node, symbols, backward)]
    for node in filter(lambda node: node.users, heads):  # chunking one head may have erased another
        try:
            _chunk(find(recognise(node)), symbols, judge)
        except ProgramError as error:
            _warn(node, str(error))
    for node in joint.find_nodes(op="placeholder"):
        if not heads and _holds_logits(node, backward):
            _warn(node, "they come from outside the loss's graph; look for a graph break, as indexing by a mask makes")


def _warn(logits: fx.Node, reason: str) -> None:
    warn_once(f'with memory="low", a head of {shape_of(logits)[-1]} classes still holds all its logits: {reason}')


def _is_head(matmul: fx.Node, symbols: Symbols, backward: Container[fx.Node]) -> bool:
    right = nodes.arguments(matmul)["batch2" if nodes.name(matmul) == "aten.baddbmm" else "mat2"]
    *batch, k, n = shape_of(right)
    if batch not in ([], [1]) and strides_of(right)[0] != 0:  # attention's scores
        return False
    with contextlib.suppress(ProgramError):
        return symbols.example(n) > symbols.example(k) and softmax_after(matmul, backward) is not None
    return False


def _holds_logits(given: fx.Node, backward: Container[fx.Node]) -> bool:
    """Whether an input that needs a gradient is the logits of a loss. A plain softmax may be attention's."""
    if not getattr(given.meta.get("tensor_meta"), "requires_grad", False) or len(shape_of(given)) < 2:
        return False
    maximum = softmax_after(given, backward)
    return maximum is not None and "log" in provenance.original_operator(maximum)


def _chunk(head: Head, symbols: Symbols, judge: Judge) -> None:
    matmul, graph = head.matmul, head.matmul.node.graph
    backward = nodes.backward_of(graph)
    early, late = ([out for out in head.exits if (out.node in backward) == side] for side in (False, True))
    if matmul.node in backward or not (late or head.refusal) or not (judge.options.force or _saves_memory(head)):
        return
    if head.refusal:
        raise ProgramError(head.refusal)
    if isinstance(matmul.n, int) and matmul.n > EXACT_IN_FLOAT:
        raise ProgramError(f"it has more than {EXACT_IN_FLOAT} classes")

    calls: list[Call] = []
    # Float16 is too narrow for gradients at any scale but the one that the user's GradScaler has chosen.
    if matmul.left.dtype != torch.float16 and (seed := find_seed([out.node for out in late], backward)):
        with contextlib.suppress(ProgramError):
            calls = [plan_call(head, head.exits, symbols, judge, seed)]
    if not calls:
        calls = [plan_call(head, exits, symbols, judge) for exits in (early, late)]
        repeated = nodes.ancestors(out.node for out in late)
        ties = find_ties(graph, nodes.outside_forward(graph))
        if any(tie.value in head.wide and tie.test in head.wide and tie.test in repeated for tie in ties):
            raise ProgramError("its backward looks for a winner among them, which computing them again could upset")

    replacements: dict[fx.Node, fx.Node] = {}
    made: dict[fx.Node, fx.Node] = {}
    try:
        for call in calls:
            replacements |= emit(call, symbols, judge, made)
    except BaseException:
        for node in reversed(made):
            node.graph.erase_node(node)
        raise
    for node, origin in made.items():
        partitioner.assign_to_pass(node, backward=origin in backward)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    erase_unused(graph, [*replacements, *replacements.values()])
    _sort(graph)


def _saves_memory(head: Head) -> bool:
    """With few tokens, the float32 sum of the weight's gradient is larger than the logits."""
    (m, k), size = head.matmul.left.shape, head.matmul.left.dtype.itemsize
    if not isinstance(m, int) or not isinstance(k, int):
        return True
    summed = bool(head.refusal) or any(out.way is Way.SUMMED_PRODUCT for out in head.exits)
    return (m - chunks.tokens_at_once(m)) * size > summed * k * (chunks.SUM_BYTES - size)


def _sort(graph: fx.Graph) -> None:
    """Moves each node that stands before one of its arguments to just after the last of them."""
    order: dict[fx.Node, None] = {}
    met = set()
    for first in graph.nodes:
        met.add(first)
        stack = [first]
        while stack:
            node = stack.pop()
            if node in met and node not in order and all(arg in order for arg in node.all_input_nodes):
                order[node] = None
                stack.extend(reversed(node.users))
    rearrange(list(order))
