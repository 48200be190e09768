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

from fxfuse.backend import backend, configure
from fxfuse.host import config, dynamo, inductor, watching
from fxfuse.in_place.compiler import as_compiled
from fxfuse.kernels.target import H100
from fxfuse.passes.exponentials.calls import describe_calls
from fxfuse.passes.judge import AsIfOn, Judge
from fxfuse.passes.low_memory.report import describe_chunks
from fxfuse.passes.pipeline import Pipeline, parse_options, uses_gpu
from fxfuse.patterns import nodes
from fxfuse.report.entry import GraphBreak
from fxfuse.report.measure import Measurement, differentiate
from fxfuse.report.report import Report

_GPUS = {"H100": H100}


def explain(
    model: Callable[..., Any],
    *,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    judge: Judge | None = None,
    gpu: str | None = None,
    measure: bool = False,
) -> Callable[..., Report]:
    """`explain(model)(*inputs)` runs the model once and reports on each matmul, forward and backward.

    Buffers, inputs, gradients and random generators are left as they were. Functions that are compiled already stay
    so. `judge` replaces the one that `options` imply. `gpu="H100"` predicts for that GPU, wherever the model is.
    `measure` also compiles the model with Inductor and with fxfuse, and times both.
    """
    # A wrong option fails here, and not from deep inside Dynamo.
    ours, theirs = parse_options(options, config.option_names())
    config.checked(None, theirs)
    if gpu not in (None, *_GPUS):
        raise ValueError(f"gpu must be {' or '.join(map(repr, _GPUS))} or None, not {gpu!r}")
    if (judge is not None) + (gpu is not None) + bool(measure) > 1:
        raise ValueError("give only one of judge, gpu and measure")

    def run(*args: Any, **kwargs: Any) -> Report:
        tracer = Tracer(options, AsIfOn(ours, _GPUS[gpu]) if gpu else judge)
        plain = dynamo.uncompiled(model)  # a compiled module would run its own backend
        given = tensors_in((args, kwargs))

        def compiled(**how: Any) -> Callable[[], Any]:
            return functools.partial(as_compiled(plain, torch.compile(plain, dynamic=dynamic, **how)), *args, **kwargs)

        with dynamo.fresh_dynamo(), _undone(model, given, tracer) as leaves:
            with tracer.watching():
                compiled(backend=tracer)()
            if measure:
                if not any(uses_gpu(gm.graph) for gm in tracer.graphs):
                    raise RuntimeError('measure=True needs the model on an NVIDIA GPU. gpu="H100" predicts without one')
                # A function that calls backward() is a whole step already.
                wanted = [] if "backward" in tracer.ran else list({*leaves, *(x for x in given if x.requires_grad)})
                calls = compiled(options=theirs), compiled(backend=backend, options=options)
                tracer.report.measured = Measurement.of(*(functools.partial(_step, call, wanted) for call in calls))
        tracer.graphs.clear()  # Dynamo keeps every backend for good
        return tracer.report

    return run


def _step(call: Callable[[], Any], wanted: Sequence[Tensor]) -> None:
    differentiate(tensors_in(call()), wanted)


class Tracer:
    """A backend that fuses as the real one does and keeps a report, but runs the graphs as they are."""

    def __init__(self, options: Mapping[str, Any] | None = None, judge: Judge | None = None) -> None:
        self.options, self.judge = options, judge
        self.report = Report()
        self.graphs: list[fx.GraphModule] = []  # after the rewrite
        self.ran: set[str] = set()  # the kinds of graph that have been called
        self.before_write: Callable[[Tensor], None] = lambda tensor: None  # sees each input that a graph changes
        self.before_read: Callable[[Sequence[Any]], None] = lambda inputs: None  # sees each new graph's inputs

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        pipeline, patches = configure(gm, None, self.options, self.judge, self.report)
        self.before_read(example_inputs)
        return inductor.trace_graph(gm, example_inputs, patches, functools.partial(self._finish, pipeline))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the graph breaks, and counts the matmuls that run outside the graphs."""

        def count() -> None:
            self.report.eager_matmuls += 1

        with dynamo.watching_breaks(self.note_break), watching.watching_matmuls(count):
            yield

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
                self.report.regions.extend(describe_calls(module.graph, kind, pipeline.job.judge.gpu))
                module.graph.lint()
                module.recompile()
        self.graphs.append(gm)
        inputs = gm.graph.find_nodes(op="placeholder")
        written = [i for i, x in enumerate(inputs) if nodes.is_overwritten(x)]

        def run(*args: Any) -> Any:
            self.ran.add(kind)
            for i in written:
                self.before_write(args[i])
            with torch.no_grad():
                return gm(*args)

        return watching.unwatched(run)


@contextlib.contextmanager
def _undone(model: object, given: Sequence[Tensor], tracer: Tracer) -> Iterator[Iterable[Tensor]]:
    """Yields the leaves that need gradients, which grow in number as graphs are traced."""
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
            yield gradients.keys()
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
