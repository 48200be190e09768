"""`explain`: what the backend would fuse in a model, and why not the rest.

A module named `explain` would, once imported, take the place of the function `fxfuse.explain`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxfuse.backend import configure
from fxfuse.host import config, dynamo, inductor
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory.report import describe_chunks
from fxfuse.passes.pipeline import Pipeline, parse_options
from fxfuse.patterns import nodes
from fxfuse.report.entry import GraphBreak
from fxfuse.report.report import Report


def explain(
    model: Callable[..., Any],
    *,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    judge: Judge | None = None,
) -> Callable[..., Report]:
    """`explain(model)(*inputs)` runs the model once and reports on each matmul, forward and backward.

    Buffers, inputs, gradients and random generators are left as they were. Functions that are compiled already stay
    so. `judge` replaces the one that `options` imply.
    """
    # A wrong option fails here, and not from deep inside Dynamo.
    config.checked(None, parse_options(options, config.option_names())[1])

    def run(*args: Any, **kwargs: Any) -> Report:
        tracer = Tracer(options, judge)
        plain = dynamo.uncompiled(model)  # a compiled module would run its own backend
        given = tensors_in((args, kwargs))
        with dynamo.fresh_dynamo(), dynamo.watching_breaks(tracer.note_break), _undone(model, given, tracer):
            torch.compile(plain, backend=tracer, dynamic=dynamic)(*args, **kwargs)
        tracer.graphs.clear()  # Dynamo keeps every backend for good
        return tracer.report

    return run


class Tracer:
    """A backend that fuses as the real one does and keeps a report, but runs the graphs as they are."""

    def __init__(self, options: Mapping[str, Any] | None = None, judge: Judge | None = None) -> None:
        self.options, self.judge = options, judge
        self.report = Report()
        self.graphs: list[fx.GraphModule] = []  # after the rewrite
        self.before_write: Callable[[Tensor], None] = lambda tensor: None  # sees each input that a graph changes
        self.before_read: Callable[[Sequence[Any]], None] = lambda inputs: None  # sees each new graph's inputs

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        pipeline, patches = configure(gm, None, self.options, self.judge, self.report)
        self.before_read(example_inputs)
        return inductor.trace_graph(gm, example_inputs, patches, functools.partial(self._finish, pipeline))

    def note_break(self, file: str, line: int, message: str) -> None:
        found = GraphBreak.of(file, line, message)
        if all(found.source != known.source for known in self.report.graph_breaks):
            self.report.graph_breaks.append(found)

    def _finish(self, pipeline: Pipeline, gm: fx.GraphModule, kind: str) -> Callable[..., Any]:
        pipeline.job.kind = kind
        for module in gm.modules():
            if isinstance(module, fx.GraphModule):
                pipeline.run("final", module.graph)
                self.report.regions.extend(describe_chunks(module.graph, kind))
                module.graph.lint()
                module.recompile()
        self.graphs.append(gm)
        inputs = gm.graph.find_nodes(op="placeholder")
        written = [i for i, x in enumerate(inputs) if any(nodes.mutates(use) and use.args[0] is x for use in x.users)]

        def run(*args: Any) -> Any:
            for i in written:
                self.before_write(args[i])
            with torch.no_grad():
                return gm(*args)

        return run


@contextlib.contextmanager
def _undone(model: object, given: Sequence[Tensor], tracer: Tracer) -> Iterator[None]:
    saved: list[tuple[Tensor, Tensor]] = []
    gradients: dict[Tensor, Tensor | None] = {}

    def set_gradients_aside(inputs: Iterable[Any]) -> None:  # the model may call backward() itself
        for x in inputs:
            if isinstance(x, Tensor) and x.is_leaf and x.requires_grad and x not in gradients:
                gradients[x], x.grad = x.grad, None

    tracer.before_read = set_gradients_aside
    tracer.before_write = lambda tensor: saved.append((tensor, tensor.detach().clone()))
    # Code that Dynamo does not trace may change these too.
    buffers, parameters = (model.buffers(), model.parameters()) if isinstance(model, nn.Module) else ((), ())
    set_gradients_aside([*given, *parameters])
    for tensor in [*buffers, *filter(_is_dense, given)]:
        tracer.before_write(tensor)
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        for tensor, before in reversed(saved):
            if not ((tensor == before) | (tensor.isnan() & before.isnan())).all():
                tensor.data.copy_(before)
        for tensor, gradient in gradients.items():
            tensor.grad = gradient
        saved.clear()
        gradients.clear()


def tensors_in(result: Any) -> list[Tensor]:
    leaves: list[Any] = []
    fx.node.map_aggregate(result, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
