"""A model -> one static ATen graph for a GPU, with its regions fused."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.traceback import preserve_node_meta

from fxfuse.export.remainder import tidy
from fxfuse.failure import UsageError
from fxfuse.host import provenance, tracing
from fxfuse.passes.job import Job
from fxfuse.passes.judge import Judge
from fxfuse.passes.pipeline import Pipeline
from fxfuse.report.report import Report
from fxfuse.runtime import op

_CUDA = torch.device("cuda", 0)
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Blank:
    """Stands for one of the graph's outputs in the model's result."""

    position: int


@dataclass(frozen=True)
class Traced:
    graph: fx.GraphModule  # takes the state, then those of the inputs that are tensors; returns a flat list
    state: tuple[str, ...]  # paths of attributes
    result: Any  # the model's, with a Blank for each tensor
    training: bool | None  # the mode that the graph holds for, or None if it holds for both
    report: Report


def trace(model: nn.Module, inputs: Sequence[Any], judge: Judge) -> Traced:
    for position, x in enumerate(inputs):
        if not isinstance(x, (Tensor, *_PLAIN)):
            raise UsageError(f"input {position} is a {type(x).__name__}; export takes tensors, numbers and strings")
    state = _state(model)
    gm, result = _capture(model, state, inputs)
    with _in_other_mode(model):
        training = None if _same_code(gm, model, state, inputs) else not model.training

    # Matching needs Inductor's decompositions, but run one by one they are far slower than the operators that they
    # came from. So match twice, the second time decomposing only the kinds of operator that a region took in.
    fused, report, untouched = _fuse(gm, judge)
    lean, _, _ = _fuse(gm, judge, keep=untouched)
    if _programs(lean) == _programs(fused):
        fused = lean
    tidy(fused.graph)
    return Traced(fused, tuple(state), result, training, report)


def _state(model: nn.Module) -> dict[str, tuple[Tensor, torch.device]]:
    """Each tensor of the model, and where it is after `model.cuda()`, which moves no plain attribute."""
    state = {name: (x, _CUDA) for name, x in itertools.chain(model.named_parameters(), model.named_buffers())}
    for path, module in model.named_modules():
        for name, x in vars(module).items():
            if isinstance(x, Tensor):
                state[f"{path}.{name}".lstrip(".")] = (x, _CUDA if x.is_cuda else x.device)
    return state


def _capture(
    model: nn.Module, state: dict[str, tuple[Tensor, torch.device]], inputs: Sequence[Any]
) -> tuple[fx.GraphModule, Any]:
    result = None

    def run(*tensors: Tensor) -> list[Tensor]:
        nonlocal result
        swapped, rest = dict(zip(state, tensors, strict=False)), iter(tensors[len(state) :])
        arguments = tuple(next(rest) if isinstance(x, Tensor) else x for x in inputs)
        returned = torch.func.functional_call(model, swapped, arguments)
        for (name, now), before in zip(swapped.items(), tensors, strict=False):
            if now is not before:
                raise UsageError(f"forward assigns to {name!r}; export can only update a tensor in place")
        outputs: list[Tensor] = []
        result = _with_blanks(returned, outputs)
        return outputs

    # An input is planned as dense, because the exported file copies one that arrives with other strides.
    given = [(torch.empty_like(x, device="meta"), _CUDA) for x in inputs if isinstance(x, Tensor)]
    if not given:
        raise UsageError("get_inputs() returns no tensor")
    like, devices = zip(*state.values(), *given, strict=True)
    return tracing.trace_on_fakes(run, like, devices), result


def _with_blanks(value: Any, outputs: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        outputs.append(value)
        return Blank(len(outputs) - 1)
    if isinstance(value, dict):
        return {key: _with_blanks(item, outputs) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_with_blanks(item, outputs) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, _PLAIN):
        return value
    raise UsageError(
        f"forward returns a value of type {type(value).__name__}; export takes tensors, tuples, lists and dicts"
    )


@contextlib.contextmanager
def _in_other_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.train(not model.training)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _same_code(gm: fx.GraphModule, *call: Any) -> bool:
    try:
        return _capture(*call)[0].code == gm.code
    except Exception:  # batch norm, for one, cannot train on a single row
        return False


def _fuse(gm: fx.GraphModule, judge: Judge, keep: Container[str] = ()) -> tuple[fx.GraphModule, Report, set[str]]:
    """Also names the operators, as they were before decomposition, of which no region took any part."""
    with preserve_node_meta():
        fused = tracing.decompose(gm, keep)
    _drop_round_trips(fused.graph)
    origins = {node: provenance.original_operator(node) for node in fused.graph.nodes}
    report = Report()
    Pipeline(Job(judge.options, judge, report, kind="inference"), fused.graph).run("final", fused.graph)
    left = set(fused.graph.nodes)
    return fused, report, set(origins.values()) - {origin for node, origin in origins.items() if node not in left}


def _drop_round_trips(graph: fx.Graph) -> None:
    """One 16-bit operator rounds its float32 result, and the next widens it again. Inductor does neither."""
    casts = graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default)
    implied = {node for node in casts if provenance.original_operator(node) != "aten._to_copy.default"}
    for node in casts:
        (narrow,) = node.all_input_nodes
        if {node, narrow} <= implied and narrow.meta["val"].is_floating_point():
            (wide,) = narrow.all_input_nodes
            if wide.meta["val"].dtype == node.meta["val"].dtype == torch.float32:
                node.replace_all_uses_with(wide)
    graph.eliminate_dead_code()


def _programs(gm: fx.GraphModule) -> list[Any]:
    return [node.args[2] for node in gm.graph.find_nodes(op="call_function", target=op.fused)]
