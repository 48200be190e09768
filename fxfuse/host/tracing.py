"""Makes ATen graphs without torch.compile."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx


def decompose(gm: fx.GraphModule, keep: Container[str] = ()) -> fx.GraphModule:
    """An ATen graph in the form that Inductor gives its passes: functional, decomposed, with fake tensors.

    The result is called as `gm` is, and holds the same parameters and buffers. `keep` names operators to leave whole.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch.fx.experimental.proxy_tensor import make_fx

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
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode, enable_python_dispatcher(), torch.no_grad():
        pairs = zip(like, devices, strict=True)
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x, device in pairs]
        try:
            return make_fx(function)(*inputs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            message = "a branch, a number or a shape depends on a tensor's values, which a fixed graph cannot follow"
            raise ValueError(message).with_traceback(error.__traceback__) from None


def _in_one_fake_mode(inputs: list[Any], state: list[torch.Tensor]) -> tuple[Any, list[Any]]:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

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
