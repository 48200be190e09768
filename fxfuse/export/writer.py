"""Writes the exported file: the user's source, the support code, the kernels, the graph and `ModelNew`.

Nothing of the user's reaches the generated code except through `_literal`, or as the name of a parameter of forward.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxfuse.export import cuda
from fxfuse.export.trace import Blank, Traced
from fxfuse.failure import UsageError
from fxfuse.ir.program import parse
from fxfuse.kernels.plan import Plan
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import VECTOR_BYTES, Gpu, Layout
from fxfuse.patterns import nodes
from fxfuse.runtime import op

_HEADER = """\
# Written by `fxfuse export`: the model's own file, and then ModelNew, which runs it in fused CUDA kernels.
# ModelNew is for inference, at the shapes and dtypes that it was exported with. It needs nvcc and ninja.

"""
_INDUCTORS_OWN = ("prims.inductor_", "prims._", "prims.fma", "prims.prepare_softmax")


def write(source: str, model: nn.Module, inputs: Sequence[Any], traced: Traced, gpu: Gpu) -> str:
    regions = _Regions(gpu)
    function = "\n".join(_graph_function(traced, regions))
    support = cuda.resource("support.py")
    parts = [
        _HEADER + source.rstrip(),
        "# " + " Generated ".center(118, "-") + "\n\n" + support[support.index("import torch") :].rstrip(),
        regions.kernels(),
        "\n\n".join(regions.definitions),
        function,
        "\n".join(_model_class(model, inputs, traced)),
    ]
    return "\n\n\n".join(parts) + "\n"


def foreign_imports(source: str) -> list[str]:
    """What the user's source, and so the exported file, imports besides torch and the standard library."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
    return sorted({name.partition(".")[0] for name in names} - {"torch", *sys.stdlib_module_names})


class _Regions:
    """Plans each call of the fused op. Calls that are alike, as in a stack of layers, share a Plan."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.plans: list[Plan] = []
        self.definitions: list[str] = []
        self._names: dict[object, str] = {}

    def name(self, call: fx.Node) -> str:
        arguments: Any = fx.map_arg(call.args, lambda node: node.meta["val"])
        inputs, sizes, text = arguments
        layouts = tuple(map(Layout.of_example, inputs))
        if (key := (text, layouts, tuple(sizes))) not in self._names:
            number = len(self.plans)
            self._names[key] = f"_fxfuse_region{number}"
            self.plans.append(plan(parse(text), layouts, sizes, self.gpu))
            lines = [f"# {line}" for line in str(parse(text)).splitlines()]
            lines += [f"{self._names[key]} = _FxfuseRegion(", "    _fxfuse_kernels,", f"    plan={number},"]
            for role, tensors in (("inputs", inputs), ("outputs", call.meta["val"])):
                lines += [f"    {role}=[", *(f"        {_layout(x)}," for x in tensors), "    ],"]
            self.definitions.append("\n".join([*lines, f"    workspace_bytes={self.plans[-1].workspace_bytes},", ")"]))
        return self._names[key]

    def kernels(self) -> str:
        flags, binding = cuda.flags(self.gpu), cuda.resource("binding.cpp")
        source = cuda.translation_unit(self.plans, self.gpu)
        # PyTorch keeps one build for each name.
        name = "fxfuse_" + hashlib.sha256(repr((flags, binding, source)).encode()).hexdigest()[:16]
        fields = [f"name={name!r}", f"capability={self.gpu.capability}", f"flags={flags}"]
        fields += [f"binding={_block(binding)}", f"source={_block(source)}"]
        return "_fxfuse_kernels = _FxfuseKernels(\n" + "".join(f"    {field},\n" for field in fields) + ")"


def _graph_function(traced: Traced, regions: _Regions) -> Iterator[str]:
    graph = traced.graph.graph
    inputs = graph.find_nodes(op="placeholder")
    names = {node: f"x{number}" for number, node in enumerate(inputs)}
    last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
    yield from ["_fxfuse_layouts = [", *(f"    {_layout(node.meta['val'])}," for node in inputs), "]\n\n"]
    yield "def _fxfuse_forward(device, names, given):"
    for number, node in enumerate(inputs):
        if node.users:
            where = _literal(node.meta["val"].device, names)
            yield f"    x{number} = _fxfuse_layouts[{number}].conform(given[{number}], names[{number}], {where})"
    for node in graph.nodes:
        if node.op == "output":
            results: Any = node.args[0]
            yield f"    return {_literal(traced.result, names | {Blank(i): names[x] for i, x in enumerate(results)})}"
        elif node.op != "placeholder":
            names[node] = f"v{len(names) - len(inputs)}"
            if nodes.mutates(node) and node.args[0] in inputs:  # the caller's tensor, and not a copy that conforms
                code = _expression(node, names | {node.args[0]: f"given[{inputs.index(node.args[0])}]"}, regions)
            else:
                code = _expression(node, names, regions)
            yield f"    {names[node]} = {code}"
            if dead := [names[used] for used in node.all_input_nodes if last_use[used] is node and used not in inputs]:
                yield f"    del {', '.join(dead)}"


def _expression(node: fx.Node, names: dict[Any, str], regions: _Regions) -> str:
    if node.op == "get_attr":
        constant = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if not isinstance(constant, Tensor):
            raise UsageError("the model has control flow or another subgraph, which export cannot write")
        values, shape, device = (_literal(x, names) for x in (constant.tolist(), [*constant.shape], constant.device))
        return f"torch.tensor({values}, dtype={constant.dtype}, device={device}).reshape({shape})"
    args = [_literal(arg, names) for arg in node.args]
    if node.target is op.fused:
        return f"{regions.name(node)}(device, {args[0][1:-1]})"
    if node.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    if nodes.name(node) == nodes.CAST:
        return f"{args[0]}.to({args[1]})"
    if not nodes.name(node).startswith(("aten.", "prims.")) or nodes.name(node).startswith(_INDUCTORS_OWN):
        raise UsageError(f"the model needs the operator {nodes.name(node)}, which plain PyTorch does not have")
    keywords = [f"{key}={_literal(value, names)}" for key, value in node.kwargs.items()]
    return f"torch.ops.{node.target}({', '.join([*args, *keywords])})"


def _model_class(model: nn.Module, inputs: Sequence[Any], traced: Traced) -> Iterator[str]:
    parameters = _parameter_names(model, len(inputs))
    tensors = [name for name, x in zip(parameters, inputs, strict=True) if isinstance(x, Tensor)]
    yield "class ModelNew(Model):"
    yield "    @torch.no_grad()"
    yield f"    def forward(self, {', '.join(parameters)}):"
    if traced.training is not None:
        yield f"        _fxfuse_expect('self.training', self.training, {traced.training})"
    for name, x in zip(parameters, inputs, strict=True):
        if name not in tensors:
            yield f"        _fxfuse_expect({name!r}, {name}, {_literal(x, {})})"
    yield f"        _fxfuse_device = _fxfuse_kernels.device_of({tensors[0]}, {tensors[0]!r})"
    yield f"        _fxfuse_paths = {_literal(traced.state, {})}"
    yield "        _fxfuse_state = [_fxfuse_attribute(self, path) for path in _fxfuse_paths]"
    yield f"        _fxfuse_names = (*_fxfuse_paths, {', '.join(map(repr, tensors))})"
    yield f"        return _fxfuse_forward(_fxfuse_device, _fxfuse_names, (*_fxfuse_state, {', '.join(tensors)}))"


def _parameter_names(model: nn.Module, count: int) -> list[str]:
    """Those of the model's own forward, so that callers can pass keywords."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names[:count] if len(names) >= count else [f"input{number}" for number in range(count)]


def _literal(value: Any, names: dict[Any, str]) -> str:
    if isinstance(value, fx.Node | Blank):
        return names[value]
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(item, names) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k, names)}: {_literal(v, names)}" for k, v in value.items()) + "}"
    if isinstance(value, torch.device):
        return "device" if value.type == "cuda" else f"torch.device({value.type!r})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{float(value)}')"
    plain: Any
    for plain in (bool, int, float, complex, str, type(None)):
        if isinstance(value, plain):
            return plain.__repr__(value)  # a subclass may print anything
    raise UsageError(f"the model uses a {type(value).__name__}, which export cannot write")


def _layout(x: Tensor) -> str:
    aligned = x.storage_offset() * x.dtype.itemsize % VECTOR_BYTES == 0  # of any rank, unlike a Layout
    return f"_FxfuseLayout({tuple(x.shape)}, {x.stride()}, {x.dtype}{', aligned=False' * (not aligned)})"


def _block(text: str) -> str:
    """A string literal that keeps the text's lines."""
    return repr(text) if "'''" in text else f"r'''\n{text}\n'''"
