"""Every use of Inductor's, Dynamo's and AOTAutograd's private APIs."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import operator
import os
import re
import shutil
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, pgo, symbolic_convert
from torch._functorch import config as autograd_config
from torch._functorch.aot_autograd import get_aot_compilation_context, make_boxed_func
from torch._inductor import compile_fx as compiler
from torch._inductor import config, custom_graph_pass, ir, lowering
from torch._inductor.codecache import FxGraphCache
from torch._inductor.codegen.triton import FixedTritonConfig
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import reorder_for_locality, view_to_reshape
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V
from torch._logging._internal import trace_log, trace_structured
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuse.failure import warn_once

GraphPass = Callable[[fx.Graph], None]
Runner = Callable[[fx.GraphModule, str], Callable[..., Any]]

# The keys of a node's metadata that say where in the user's model it came from.
SOURCE = ("stack_trace", "nn_module_stack")
PROVENANCE = (*SOURCE, "fwd_nn_module_stack", "source_fn_stack", "seq_nr", "custom")

_WIDE = "fxfuse_wide"
_WIDE_LAUNCH = {"XBLOCK": 1024, "num_warps": 4, "num_stages": 1}  # eight elements for each thread
_uncacheable = ContextVar("uncacheable", default=False)
# The options that ask for eager's bits, or for the same bits in every batch. Not every release has each of them.
_EXACTING = (
    "batch_invariant",
    "emulate_precision_casts",
    "fallback_by_default",
    "strict_reduction",
    "eager_numerics.disable_ftz",
    "eager_numerics.division_rounding",
    "eager_numerics.use_pytorch_libdevice",
)
# Inductor tells a pass of this class whether the graph is for inference. Older releases tell no pass.
_AwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)


@dataclass
class _Pass(_AwarePass):
    """Runs the user's own passes, then ours."""

    theirs: Sequence[GraphPass]
    ours: GraphPass
    key: Callable[[], str]

    def __call__(self, graph: fx.Graph, **details: Any) -> None:
        for step in self.theirs:
            step(graph, **(details if isinstance(step, _AwarePass) else {}))
        self.ours(graph)

    def uuid(self) -> str | None:
        keys = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in self.theirs]
        return repr([self.key(), *keys]) if all(keys) else None  # None turns Inductor's caches off


@functools.cache
def option_names() -> frozenset[str]:
    return frozenset(config.get_config_copy())


def checked(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a mode stands for, then the given ones. A wrong one raises Inductor's own error."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def exacting_option() -> str | None:
    """The name of an option of the compile in progress that forbids other roundings or another order of sums."""
    return next((name for name in _EXACTING if getattr(config, name, False)), None)


def settings(
    mode: str | None, options: Mapping[str, Any], passes: Mapping[str, GraphPass], key: Callable[[], str]
) -> dict[str, Any]:
    """Inductor's configuration for one compile. `passes` maps the names of its hooks to what we hang on them."""
    patches = checked(mode, options)
    if patches.get("fx_wrapper", config.fx_wrapper):  # torch 2.11 cannot put its checks of our outputs into FX
        patches |= {"size_asserts": False, "alignment_asserts": False}
    for hook, ours in passes.items():
        theirs = patches.get(hook, getattr(config, hook)) or []
        patches[hook] = _Pass(theirs if isinstance(theirs, list | tuple) else [theirs], ours, key)
    return patches


def compile_graph(gm: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Callable[..., Any]:
    _uncacheable.set(False)
    # As config_patches, and not under config.patch, the passes also reach the backward, which compiles later.
    return compiler.compile_fx(gm, inputs, _compile_one, config_patches=patches)  # type: ignore[return-value]


def keep_out_of_cache() -> None:
    """For the graph that is being compiled. A failure of ours may pass, and the next process should try again."""
    _uncacheable.set(True)


def _compile_one(gm: fx.GraphModule, *args: Any, **details: Any) -> Any:
    wide = any(_WIDE in node.meta for node in gm.graph.nodes)
    save = FxGraphCache._save_graph
    with (
        V.set_choices_handler(cast(Any, _WideChoices(V.choices))) if wide else contextlib.nullcontext(),
        # Inductor chooses its caches before our pass runs, and nothing can be taken back out of a remote one.
        mock.patch.object(FxGraphCache, "_save_graph", lambda *entry: _uncacheable.get() or save(*entry)),
    ):
        compiled = compiler.compile_fx_inner(gm, *args, **details)
    # If a joint pass failed, this graph may have been a hit. Without it, AOTAutograd's entry for the pair is void.
    if _uncacheable.get() and (key := getattr(compiled, "_fx_graph_cache_key", None)):
        shutil.rmtree(FxGraphCache._get_tmp_dir_for_key(key), ignore_errors=True)
    _uncacheable.set(False)
    return compiled


def launch_wide(node: fx.Node) -> None:
    """Settles the launch of the flat pointwise kernel that will compute a node, so that Inductor times no other.

    When a kernel overwrites a large input, each timed run includes restoring that input from the host. The copy
    takes tens of times as long as the kernel, so its noise picks the winner.
    """
    node.meta[_WIDE] = True


@dataclass
class _WideChoices:
    """Inductor's heuristics, or the user's own, with `launch_wide` applied."""

    theirs: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.theirs, name)

    def triton_kernel_kwargs(self, kind: Any, features: Any, groups: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = self.theirs.triton_kernel_kwargs(kind, features, groups, arguments)
        try:
            origins = [origin for each in features.scheduler_nodes() for origin in each.node.get_origins()]
            flat = not features.is_reduction() and "y" not in groups[0]
            if flat and any(_WIDE in origin.meta for origin in origins):
                return {"fixed_config": FixedTritonConfig(dict(_WIDE_LAUNCH)), **arguments}
        except Exception as error:
            warn_once(f"Inductor picks the launch of a loss's gradient, because settling it failed: {error}")
        return arguments


def trace_graph(gm: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any], runner: Runner) -> Any:
    """Like `compile_graph`, but generates no code, uses no cache and prepares the backward at once.

    `runner` gets each graph as our pass would find it, and "inference", "forward" or "backward". It returns the
    function that stands for the graph.
    """

    def inner(graph: fx.GraphModule, example_inputs: Sequence[Any], **details: Any) -> Any:
        inference = details.get("is_inference", False)
        view_to_reshape(graph)
        with torch.no_grad():
            compiler.fake_tensor_prop(graph, example_inputs)
        if inference and config.reorder_for_locality:
            reorder_for_locality(graph.graph)
        kind = "inference" if inference else "backward" if details.get("is_backward") else "forward"
        return make_boxed_func(runner(graph, kind))

    with autograd_config.patch(
        force_non_lazy_backward_lowering=True, enable_autograd_cache=False, enable_remote_autograd_cache=False
    ):
        return compiler.compile_fx(gm, inputs, inner_compile=inner, config_patches=patches)


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    """For a compile that is thrown away: it neither sees nor changes what Dynamo has learnt about dynamic sizes.

    Dynamo's entries count against a function's limit on recompiles, and cannot be dropped one by one. So a function
    that was compiled before keeps its entries and ours, until they fill half of that limit.
    """

    def entries() -> dict[int, tuple[Any, int]]:
        codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
        return {id(code): (code, len(_debug_get_cache_entry_list(code))) for code in codes}

    before, sizes, limit = entries(), pgo._CODE_STATE, dynamo_config.recompile_limit
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        with dynamo_config.patch(recompile_limit=limit + max((count for _, count in before.values()), default=0)):
            yield
    finally:
        pgo._CODE_STATE = sizes
        for key, (code, count) in entries().items():
            theirs = before[key][1] if key in before else 0
            if not theirs or count > max(theirs, limit // 2):
                reset_code(code)


@contextlib.contextmanager
def watching_breaks(seen: Callable[[str, int, str], None]) -> Iterator[None]:
    """Calls `seen` with the file, line and message of each graph break. Only Dynamo's log has those in loops."""
    log = symbolic_convert.graph_break_log
    level, shown = log.level, log.isEnabledFor(logging.DEBUG)

    def note(record: logging.LogRecord) -> bool:
        if found := re.search(r"in user code at (.+):(\d+)\nGraph Break Reason: ((?s:.*))", record.getMessage()):
            seen(found[1], int(found[2]), found[3])
        return shown

    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    try:
        yield
    finally:
        log.removeFilter(note)
        log.setLevel(level)


def break_after(gm: fx.GraphModule) -> tuple[str, int, str] | None:
    """The file, line and message of the graph break that ended a graph from Dynamo, if one did."""
    why = getattr(gm, "compile_subgraph_reason", None)
    if why is None or not why.graph_break or not why.user_stack:
        return None
    return why.user_stack[-1].filename, why.user_stack[-1].lineno, why.reason


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module inside one that `torch.compile` returned. Anything else comes back as it is."""
    return getattr(model, "_orig_mod", model)


def module_path(node: fx.Node) -> str:
    """The path of the innermost module that a node came from, such as "layers.0.mlp". Empty outside any submodule."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = list(stack.values())[-1][0]  # Dynamo's spelling, such as L['self']._modules['layers'][0].mlp
    path = re.sub(r"^[LG]\[[^\]]*\]|\._modules|\._orig_mod", "", path)
    return re.sub(r"\['?([^'\]]*)'?\]", r".\1", path).lstrip(".")


def dynamo_example(node: fx.Node) -> object:
    """The fake result of a node in Dynamo's graph."""
    return node.meta.get("example_value")


def original_operator(node: fx.Node) -> str:
    """What the node was decomposed from."""
    return str(node.meta.get("original_aten"))


def tangents(joint: fx.Graph) -> list[fx.Node]:
    """The gradients that come into a joint graph."""
    return [node for node in joint.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def is_checkpointed(node: fx.Node) -> bool:
    """Whether the partitioner has been told either to save the node or to compute it again."""
    return "recompute" in node.meta


def is_recomputed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def save_for_backward(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def assign_to_pass(node: fx.Node, backward: bool) -> None:
    """Tells the partitioner which half of the joint graph a new node belongs to."""
    node.meta["partitioner_tag"] = "is_backward" if backward else "is_forward"


def caller_sees(output: fx.Node, tensor: fx.Node) -> bool:
    """Whether an argument of the graph's output node goes to the caller, and not only to the backward."""
    visible = output.meta.get("user_visible_output_idxs")
    results = output.args[0] if isinstance(output.args[0], list | tuple) else [output.args[0]]
    return visible is None or any(results[i] is tensor for i in visible)


def graph_kind() -> str:
    """Whether the graph that is being compiled is a "forward" or a "backward" one, or else for "inference"."""
    names = "".join(get_aot_compilation_context()[0])
    return next((kind for kind in ("forward", "backward") if kind in names), "inference")


def is_tracing() -> bool:
    """Whether TORCH_TRACE is set, or something else reads the structured trace."""
    readers = (getattr(handler, "root_dir", True) or os.environ.get("TORCH_TRACE") for handler in trace_log.handlers)
    return not trace_log.disabled and any(readers)


def trace_artifact(name: str, text: Callable[[], str]) -> None:
    metadata = {"name": name, "encoding": "string"}
    trace_structured("artifact", lambda: metadata, payload_fn=text, expect_trace_id=False)


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each error that they raise, such as a model's mismatched shapes."""
    log = logging.getLogger(FakeTensor.__module__)
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def lower_to_row_stride(op: Any) -> None:
    """Makes `op(matrix, pitch)` no kernel of its own: the one that computes the matrix writes it with that stride."""

    def lower(matrix: Any, pitch: int) -> Any:
        return ir.ExternKernel.require_exact_strides(matrix, [pitch, 1])

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def decompose(gm: fx.GraphModule, keep: Container[str] = ()) -> fx.GraphModule:
    """An ATen graph in the form that Inductor gives its passes: functional, decomposed, with fake tensors.

    The result is called as `gm` is, and holds the same parameters and buffers. `keep` names operators to leave whole.
    """
    inputs = gm.graph.find_nodes(op="placeholder")
    attributes = {node: operator.attrgetter(str(node.target))(gm) for node in gm.graph.find_nodes(op="get_attr")}
    state = {node: tensor for node, tensor in attributes.items() if isinstance(tensor, torch.Tensor)}
    mode, examples = _in_one_fake_mode([node.meta.get("val") for node in inputs], list(state.values()))

    def run(*args: Any) -> Any:
        known = dict(zip([*inputs, *state], args, strict=True))
        return fx.Interpreter(gm).run(initial_env=known, enable_io_processing=False)

    table = {op: rule for op, rule in select_decomp_table().items() if str(op) not in keep}
    # The state goes in as inputs, because functionalization follows the mutations of nothing else.
    with mode, enable_python_dispatcher(), torch.no_grad():
        traced = make_fx(torch.func.functionalize(run), table)(*examples)
    root = {str(node.target): getattr(traced, str(node.target)) for node in traced.graph.find_nodes(op="get_attr")}
    graph = fx.Graph()
    graph.output(graph.graph_copy(traced.graph, {}))
    for new, old in zip(list(graph.find_nodes(op="placeholder")), [*inputs, *state], strict=True):
        with graph.inserting_before(new):
            copy = graph.create_node(old.op, old.target, old.args, name=old.name)
        copy.meta = new.meta
        new.replace_all_uses_with(copy)
        graph.erase_node(new)
    graph.set_codegen(gm.graph._codegen)
    if isinstance(gm.graph.output_node().args[0], fx.Node):  # make_fx has put the one result into a list
        graph.output_node().args = (graph.output_node().all_input_nodes[0],)
    graph.eliminate_dead_code()
    result = fx.GraphModule(root | {str(node.target): tensor for node, tensor in state.items()}, graph)
    view_to_reshape(result)
    return result


def trace_on_fakes(
    function: Callable[..., Any], like: Sequence[torch.Tensor], devices: Sequence[torch.device]
) -> fx.GraphModule:
    """The ATen graph of an inference call, on tensors with these layouts and devices. It needs no GPU."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode, enable_python_dispatcher(), torch.no_grad():
        pairs = zip(like, devices, strict=True)
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x, device in pairs]
        try:
            return make_fx(function)(*inputs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            message = "a branch, a number or a shape depends on a tensor's values, which a fixed graph cannot follow"
            raise ValueError(message).with_traceback(error.__traceback__) from None


def _in_one_fake_mode(inputs: list[Any], state: list[torch.Tensor]) -> tuple[FakeTensorMode, list[Any]]:
    modes = {x.fake_mode for x in inputs if isinstance(x, FakeTensor)}
    if not modes:
        raise ValueError("the graph's inputs carry no meta['val']; trace it with torch.export or make_fx")
    mode = modes.pop() if len(modes) == 1 else FakeTensorMode()  # tracing real tensors gives each a mode of its own

    def fake(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or getattr(x, "fake_mode", None) is mode:
            return x
        with mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    return mode, [fake(x) for x in (*inputs, *state)]


def autotunes() -> bool:
    """Whether the compile in progress was asked to time its choices, and may: a tiling sets the order of sums."""
    return bool(config.max_autotune or config.max_autotune_gemm) and not config.deterministic


def lower_to_call(operator: Any, function: Callable[..., Any] | None = None) -> None:
    """Teaches Inductor to call an operator that returns a list of new tensors.

    Its Python code calls `function` instead, if there is one, which saves the dispatcher's round trip through C++.
    """
    name = operator.name().replace("::", "_")
    if function:
        setattr(extern_kernels, name, function)
    single = _returning_one(operator)

    @register_lowering(operator, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        # The C++ wrapper of torch 2.11 takes a list of one tensor for the tensor itself, and follows a null pointer.
        if V.graph.cpp_wrapper and not V.graph.aot_mode and len(V.graph.current_node.meta["val"]) == 1:
            outputs = [fallback_handler(single, add_to_fallback_set=False)(*args, **kwargs)]
        else:
            outputs = fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        for output in outputs:  # they are new tensors, so aligned even where an input is not
            V.graph.unaligned_buffers.discard(output.get_name())
        if function and not (V.graph.cpp_wrapper or V.graph.fx_wrapper):
            outputs[0].data.data.inputs[0].set_python_kernel_name(f"extern_kernels.{name}")
        return outputs


def _returning_one(operator: Any) -> Any:
    """Defines a twin of an operator, for the calls whose list has one tensor. It returns that tensor."""
    name = f"{operator.name()}_one"

    def first(*args: Any, **kwargs: Any) -> Any:
        return operator(*args, **kwargs)[0]

    parameters = str(operator._schema).removeprefix(operator.name()).removesuffix(" -> Tensor[]")
    torch.library.define(name, f"{parameters} -> Tensor", tags=operator.tags)
    torch.library.impl(name, "default", first)
    torch.library.register_fake(name, first)
    return getattr(torch.ops.fxfuse, name.removeprefix("fxfuse::")).default
