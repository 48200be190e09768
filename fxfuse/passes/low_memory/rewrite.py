"""Replaces each head of a joint graph by calls of the chunked op: one in the forward, and perhaps one after it."""

from __future__ import annotations

import contextlib
from collections.abc import Container

import networkx as nx
import torch
from torch import fx

from fxfuse.failure import warn_once
from fxfuse.host import partitioner, provenance
from fxfuse.ir.extent import ProgramError
from fxfuse.ir.ops import EXACT_IN_FLOAT
from fxfuse.passes.job import Job
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory import chunks
from fxfuse.passes.low_memory.calls import add_call, finish
from fxfuse.passes.low_memory.head import Exit, Head, Way, find, softmax_after
from fxfuse.passes.low_memory.seed import Seed, find_seed
from fxfuse.patterns import nodes
from fxfuse.patterns.matmul import recognise
from fxfuse.patterns.rewrite import Emitter, all_or_nothing, detach_sizes, erase_unused, rearrange, replace
from fxfuse.patterns.sizes import Symbols, shape_of, strides_of
from fxfuse.patterns.ties import find_ties


def run(joint: fx.Graph, job: Job) -> int:
    """A head that cannot be chunked is left as it was, with a warning. In an inference graph this does nothing."""
    if job.options.memory != "low" or not (gradients := partitioner.tangents(joint)):
        return 0
    detach_sizes(joint, late=gradients)
    symbols = Symbols(joint, late=gradients)
    backward = nodes.outside_forward(joint)
    heads = [node for node in joint.nodes if nodes.name(node) in nodes.MATMULS and _is_head(node, symbols, backward)]
    for node in filter(lambda node: node.users, heads):  # chunking one head may have erased another
        try:
            _chunk(find(recognise(node)), symbols, job.judge)
        except ProgramError as error:
            _warn(node, str(error))
    for node in joint.find_nodes(op="placeholder"):
        if not heads and _holds_logits(node, backward):
            _warn(node, "they come from outside the loss's graph; look for a graph break, as indexing by a mask makes")
    return len(joint.find_nodes(op="call_function", target=chunks.chunked))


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
    """With a seed, one call in the forward gives all the exits. Otherwise the backward has a call of its own."""
    matmul, graph = head.matmul, head.matmul.node.graph
    backward = nodes.backward_of(graph)
    early, late = ([out for out in head.exits if (out.node in backward) == side] for side in (False, True))
    if matmul.node in backward or not (late or head.refusal) or not (judge.options.force or _saves_memory(head)):
        return
    if head.refusal:
        raise ProgramError(head.refusal)
    if isinstance(matmul.n, int) and matmul.n > EXACT_IN_FLOAT:
        raise ProgramError(f"it has more than {EXACT_IN_FLOAT} classes")

    # Float16 is too narrow for gradients at any scale but the one that the user's GradScaler has chosen.
    if matmul.left.dtype != torch.float16 and (seed := find_seed([out.node for out in late], backward)):
        with contextlib.suppress(ProgramError):
            return _replace(head, [head.exits], symbols, judge, seed)
    repeated = nodes.ancestors(out.node for out in late)
    ties = find_ties(graph, nodes.outside_forward(graph))
    if any(tie.value in head.wide and tie.test in head.wide and tie.test in repeated for tie in ties):
        raise ProgramError("its backward looks for a winner among them, which computing them again could upset")
    _replace(head, [early, late], symbols, judge, None)


def _replace(head: Head, calls: list[list[Exit]], symbols: Symbols, judge: Judge, seed: Seed | None) -> None:
    """Puts one call in place of each list of exits. If this raises ProgramError, the graph is as it was."""
    graph, replacements = head.matmul.node.graph, {}
    backward = nodes.backward_of(graph)
    with all_or_nothing(graph) as made:
        for exits in calls:
            first = min(out.node for out in exits)
            with graph.inserting_before(first):
                results = add_call(head, exits, Emitter(graph, symbols, first, made), judge, seed)
            for out, result in zip(exits, results, strict=True):
                with graph.inserting_before(out.node):
                    replacements[out.node] = finish(out, result, Emitter(graph, symbols, out.node, made), seed)
    for node, origin in made.items():
        partitioner.assign_to_pass(node, backward=origin in backward)
    replace(graph, replacements)
    erase_unused(graph, [node for node in graph.nodes if node in made])
    # A call stands at its first exit, and may read later nodes. This delays it, and its users, until they are ready.
    network = nx.DiGraph({node: list(node.users) for node in graph.nodes})
    rearrange(list(nx.lexicographical_topological_sort(network, {node: i for i, node in enumerate(graph.nodes)}.get)))


def _saves_memory(head: Head) -> bool:
    """With few tokens, the float32 sum of the weight's gradient is larger than the logits."""
    (m, k), size = head.matmul.left.shape, head.matmul.left.dtype.itemsize
    if not isinstance(m, int) or not isinstance(k, int):
        return True
    summed = bool(head.refusal) or any(out.way is Way.SUMMED_PRODUCT for out in head.exits)
    return (m - chunks.tokens_at_once(m)) * size > summed * k * (chunks.SUM_BYTES - size)
