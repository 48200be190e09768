"""Runs Inductor on a graph from Dynamo."""

from __future__ import annotations

import contextlib
import copy
import functools
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import fx

from fxfuse.failure import tolerated
from fxfuse.host import wide

Runner = Callable[[fx.GraphModule, str], Callable[..., Any]]
_Checks = list[Callable[[], object]]
_uncacheable = ContextVar("uncacheable", default=False)
_postponed: ContextVar[_Checks | None] = ContextVar("postponed", default=None)
_MAY_CACHE = "Inductor may cache a graph on which a pass failed"


def compile_graph(gm: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    _uncacheable.set(False)
    inner: dict[str, Any] = {}
    with tolerated(_MAY_CACHE):
        from torch._inductor.compile_fx import compile_fx_inner

        inner["inner_compile"] = functools.partial(_compile_one, compile_fx_inner)
    # As config_patches, and not under config.patch, the passes also reach the backward, which compiles later.
    return compile_fx(gm, inputs, config_patches=patches, **inner)  # type: ignore[return-value]


def keep_out_of_cache() -> None:
    """For the graph that is being compiled. A failure of ours may pass, and the next process should try again."""
    _uncacheable.set(True)


def postpone(checks: Sequence[Callable[[], object]]) -> bool:
    """Has these called once Inductor has generated the code of the graph in hand. Returns False if that cannot be.

    If one raises, that code is dropped. The graph is compiled again as it first was, and then nothing can be postponed.
    """
    if (postponed := _postponed.get()) is not None:
        postponed.extend(checks)
    return postponed is not None


def _compile_one(inner: Callable[..., Any], gm: fx.GraphModule, *args: Any, **details: Any) -> Any:
    with contextlib.ExitStack() as stack:
        with tolerated("Inductor writes and launches its own kernels as it would alone"):
            stack.enter_context(wide.applied(gm.graph))
        with tolerated(_MAY_CACHE):
            stack.enter_context(_saving_only_if_cacheable())
        with tolerated("Inductor waits while fxfuse's kernels are built"):
            stack.enter_context(_checking_generated_code())
        compiled = inner(gm, *args, **details)
    # If a joint pass failed, this graph may have been a hit. Without it, AOTAutograd's entry for the pair is void.
    if _uncacheable.get() and (key := getattr(compiled, "_fx_graph_cache_key", None)):
        with tolerated(_MAY_CACHE):
            from torch._inductor.codecache import FxGraphCache

            shutil.rmtree(FxGraphCache._get_tmp_dir_for_key(key), ignore_errors=True)
    _uncacheable.set(False)
    return compiled


def _saving_only_if_cacheable() -> contextlib.AbstractContextManager[object]:
    """Inductor chooses its caches before our pass runs, and nothing can be taken back out of a remote one."""
    from torch._inductor.codecache import FxGraphCache

    save = FxGraphCache._save_graph
    return mock.patch.object(FxGraphCache, "_save_graph", lambda *entry: _uncacheable.get() or save(*entry))


def _checking_generated_code() -> contextlib.AbstractContextManager[object]:
    """This step runs only on a miss, and before Inductor saves the code or tells AOTAutograd its results' strides."""
    from torch._inductor.compile_fx import fx_codegen_and_compile

    checked = functools.partial(_generate_and_check, fx_codegen_and_compile)
    return mock.patch("torch._inductor.compile_fx.fx_codegen_and_compile", checked)


def _generate_and_check(generate: Callable[..., Any], gm: fx.GraphModule, *args: Any, **details: Any) -> Any:
    if not any(gm.children()):  # Inductor also changes and deletes subgraphs, which a copy of the graph would not undo
        pristine = copy.deepcopy(gm.graph)
        with _postponing(checks := _Checks()):
            code = generate(gm, *args, **details)
        with contextlib.suppress(Exception):  # the pass meets the failure again, and reports it then
            for check in checks:
                check()
            return code
        gm.graph = pristine
    with _postponing(None):
        return generate(gm, *args, **details)


@contextlib.contextmanager
def _postponing(checks: _Checks | None) -> Iterator[None]:
    token = _postponed.set(checks)
    try:
        yield
    finally:
        _postponed.reset(token)


def trace_graph(gm: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any], runner: Runner) -> Any:
    """Like `compile_graph`, but generates no code, uses no cache and prepares the backward at once.

    `runner` gets each graph as our pass would find it, and "inference", "forward" or "backward". It returns the
    function that stands for the graph.
    """
    from torch._functorch import config as autograd_config
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, fake_tensor_prop
    from torch._inductor.fx_passes.post_grad import reorder_for_locality, view_to_reshape

    def inner(graph: fx.GraphModule, example_inputs: Sequence[Any], **details: Any) -> Any:
        inference = details.get("is_inference", False)
        view_to_reshape(graph)
        with torch.no_grad():
            fake_tensor_prop(graph, example_inputs)
        if inference and config.reorder_for_locality:
            reorder_for_locality(graph.graph)
        kind = "inference" if inference else "backward" if details.get("is_backward") else "forward"
        return make_boxed_func(runner(graph, kind))

    with autograd_config.patch(
        force_non_lazy_backward_lowering=True, enable_autograd_cache=False, enable_remote_autograd_cache=False
    ):
        return compile_fx(gm, inputs, inner_compile=inner, config_patches=patches)


def graph_kind() -> str:
    """Whether the graph that is being compiled is a "forward" or a "backward" one, or else for "inference"."""
    from torch._functorch.aot_autograd import get_aot_compilation_context

    names = "".join(get_aot_compilation_context()[0])
    return next((kind for kind in ("forward", "backward") if kind in names), "inference")


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        with tolerated("Inductor's CUDA graphs are not reset"):
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()
