"""Replaces each head of a joint graph by calls of the chunked op: one in the forward, and perhaps one after it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator

import torch
from torch import fx

from fxfuse.failure import warn_once
from fxfuse.host import partitioner, provenance
from fxfuse.ir.extent import ProgramError
from fxfuse.ir.ops import EXACT_IN_FLOAT
from fxfuse.passes.heads.exits import finish, splice
from fxfuse.passes.heads.head import Head, find, heads_in, joined, softmax_after
from fxfuse.passes.heads.seed import find_seed
from fxfuse.passes.job import Job
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory import chunks
from fxfuse.passes.low_memory.calls import add_call
from fxfuse.passes.low_memory.schemes import Scheme, ranked, share_held
from fxfuse.patterns import nodes
from fxfuse.patterns.matmul import recognise
from fxfuse.patterns.rewrite import Emitter, all_or_nothing, detach_sizes
from fxfuse.patterns.sizes import Symbols, shape_of
from fxfuse.patterns.ties import find_ties


def run(joint: fx.Graph, job: Job) -> int:
    """A head that cannot be chunked is left as it was, with a warning. In an inference graph this does nothing."""
    if job.options.memory != "low" or not (gradients := partitioner.tangents(joint)):
        return 0
    detach_sizes(joint, late=gradients)
    symbols = Symbols(joint, late=gradients)
    backward = nodes.outside_forward(joint)
    heads = heads_in(joint, symbols)
    for node in filter(lambda node: node.users, heads):  # chunking one head may have erased another
        try:
            found = _with_second(node, heads)
            _first_that_works(functools.partial(_chunk, head, symbols, job.judge) for head in found)
        except ProgramError as error:
            _warn(node, str(error))
    for node in joint.find_nodes(op="placeholder"):
        if not heads and _holds_logits(node, backward):
            _warn(node, "they come from outside the loss's graph; look for a graph break, as indexing by a mask makes")
    return len(joint.find_nodes(op="call_function", target=chunks.chunked))


def _warn(logits: fx.Node, reason: str) -> None:
    warn_once(f'with memory="low", a head of {shape_of(logits)[-1]} classes still holds all its logits: {reason}')


def _holds_logits(given: fx.Node, backward: Container[fx.Node]) -> bool:
    """Whether an input that needs a gradient is the logits of a loss. A plain softmax may be attention's."""
    if not getattr(given.meta.get("tensor_meta"), "requires_grad", False) or len(shape_of(given)) < 2:
        return False
    maximum = softmax_after(given, backward)
    return maximum is not None and "log" in provenance.original_operator(maximum)


def _with_second(node: fx.Node, others: Iterable[fx.Node]) -> Iterator[Head]:
    """The head of this matmul: first with each other one whose logits it meets, then alone."""
    head = find(recognise(node))
    for other in others:
        with contextlib.suppress(ProgramError):
            if other is not node and other.users and (both := joined(head, find(recognise(other)))):
                yield both
    yield head


def _first_that_works(attempts: Iterable[Callable[[], None]]) -> None:
    """If none does, raises the last one's ProgramError."""
    failure = None
    for attempt in attempts:
        try:
            return attempt()
        except ProgramError as error:
            failure = error
    if failure:
        raise failure


def _chunk(head: Head, symbols: Symbols, judge: Judge) -> None:
    matmul, graph = head.matmul, head.matmul.node.graph
    backward = nodes.backward_of(graph)
    early, late = ([out for out in head.exits if (out.node in backward) == side] for side in (False, True))
    if matmul.node in backward or not (late or head.refusal):
        return
    # Float16 is too narrow for gradients at any scale but the one that the user's GradScaler has chosen.
    seed = find_seed([out.node for out in late], backward) if late and matmul.left.dtype != torch.float16 else None
    schemes = ranked(head, early, late, seed, symbols)
    if not judge.options.force and all(isinstance(size, int) for size in matmul.left.shape):
        schemes = [scheme for scheme in schemes if share_held(head, scheme, symbols) < 1]
    if schemes and head.refusal:
        raise ProgramError(head.refusal)
    if isinstance(matmul.n, int) and matmul.n > EXACT_IN_FLOAT:
        raise ProgramError(f"it has more than {EXACT_IN_FLOAT} classes")
    _first_that_works(functools.partial(_replace, head, scheme, symbols, judge) for scheme in schemes)


def _replace(head: Head, scheme: Scheme, symbols: Symbols, judge: Judge) -> None:
    """Puts each call in place of its exits. If this raises ProgramError, the graph is as it was."""
    graph, replacements, seed = head.matmul.node.graph, {}, scheme.seed
    if not seed:
        repeated = nodes.ancestors(out.node for out in scheme.calls[-1].exits)
        ties = find_ties(graph, nodes.outside_forward(graph))
        if any(tie.value in head.wide and tie.test in head.wide and tie.test in repeated for tie in ties):
            raise ProgramError("its backward looks for a winner among them, which computing them again could upset")
    backward = nodes.backward_of(graph)
    with all_or_nothing(graph) as made:
        for call in scheme.calls:
            first = min(out.node for out in call.exits)
            with graph.inserting_before(first):
                results = add_call(head, call, Emitter(graph, symbols, first, made), judge, seed)
            for out, result in zip(call.exits, results, strict=True):
                with graph.inserting_before(out.node):
                    replacements[out.node] = finish(
                        out, result, Emitter(graph, symbols, out.node, made), seed, out.is_transposed
                    )
    splice(graph, replacements, made, backward)
