"""`fxfuse.compile`: the backend, with what training libraries need around it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx, nn

from fxfuse.backend import backend
from fxfuse.failure import tolerated, warn_once
from fxfuse.host import config, dynamo, modules, watching
from fxfuse.in_place import hooks
from fxfuse.in_place.outputs import dropping_logits
from fxfuse.in_place.patch import Forward, Patch, own_code
from fxfuse.passes.pipeline import parse_options
from fxfuse.report.entry import GraphBreak

Model = TypeVar("Model", bound=nn.Module)
_MAY_BREAK = "fxfuse.compile cannot keep the graph whole"
_UNWATCHED = "fxfuse.compile cannot tell whether matmuls run eagerly"


def compile(
    model: Model,
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    loss_only: bool = False,
) -> Model:
    """Compiles a module in place with the fxfuse backend, and returns it. A second call replaces the first.

    `mode`, `options` and `dynamic` are those of `torch.compile`, but `mode` and `options` may be given together. With
    `loss_only`, a call in training mode that has `labels` returns `logits=None`. Copies and pickles are not compiled.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'expected an nn.Module, not {type(model).__name__}. Use torch.compile(..., backend="fxfuse")')
    if dynamo.uncompiled(model) is not model:
        raise TypeError("expected the module itself, not what torch.compile returned for it")
    if not isinstance(dynamic, bool | None):
        raise ValueError(f"dynamic must be True, False or None, not {dynamic!r}")
    if not isinstance(loss_only, bool):
        raise ValueError(f"loss_only must be True or False, not {loss_only!r}")
    config.checked(mode, parse_options(options, config.option_names())[1])

    compiler = Compiler(mode, dict(options or {}), dynamic)
    # peft's wrapper only passes calls on. Tracing from there would take in what trl puts over the model's forward.
    root = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    modules.undo_compile(model)
    for module in root.modules():
        # Some callers go past the outer forward to a Hugging Face model inside: `generate` to an encoder, and trl to
        # the layers under the head.
        if module is root or hasattr(type(module), "base_model_prefix"):
            modules.undo_compile(module)
            Patch(module, functools.partial(compiler.wrap, module, loss_only and module is root))
    return model


def as_compiled(model: object, function: Callable[..., Any]) -> Callable[..., Any]:
    """If `model` went through `compile`, has Dynamo trace `function` as it does the model's own calls."""
    if isinstance(model, nn.Module) and any(map(Patch.of, model.modules())):
        return _whole_graphs(model)(function)
    return function


@contextlib.contextmanager
def _whole_graphs(module: nn.Module, on_break: Callable[[str, int, str], None] | None = None) -> Iterator[None]:
    def compiling() -> contextlib.ExitStack:
        """Runs before each compile, so it sees what was done to the model after `compile`."""
        stack = contextlib.ExitStack()
        with tolerated(_MAY_BREAK):
            hooks.make_traceable(module)
            stack.enter_context(watching.whole_graph_settings())
        if on_break:
            with tolerated(_UNWATCHED):
                stack.enter_context(dynamo.watching_breaks(on_break))
        return stack

    with contextlib.ExitStack() as stack:
        with tolerated(_MAY_BREAK):
            stack.enter_context(watching.around_compiles(compiling))
        yield


class Compiler:
    """One call of `compile`. It is also the backend that Dynamo sees."""

    reset = staticmethod(backend.reset)  # type: ignore[attr-defined]

    def __init__(self, mode: str | None, options: dict[str, Any], dynamic: bool | None) -> None:
        self.mode, self.options, self.dynamic = mode, options, dynamic
        self.breaks: dict[str, GraphBreak] = {}
        # To watch a call slows it, so we watch only the first, and the next one after a new break.
        self.suspicious, self.warned = True, False

    def __call__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = backend(gm, inputs, mode=self.mode, options=self.options)
        with tolerated(_UNWATCHED, self._stop_watching):
            compiled = watching.unwatched(compiled)
        return compiled

    def wrap(self, module: nn.Module, loss_only: bool, plain: Forward) -> tuple[Forward, Forward]:
        traced = dropping_logits(plain) if loss_only else plain

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return traced(module, *args, **kwargs)

        compiled = torch.compile(own_code(call, module), backend=self, dynamic=self.dynamic)

        @torch.compiler.disable  # after a graph break, Dynamo would trace this too
        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            try:
                with _whole_graphs(module, self._note_break), self._watched():
                    return compiled(module, *args, **kwargs)
            except RuntimeError as error:
                if not watching.is_tracing_error(error):
                    raise
                failure = error
            with torch.compiler.set_stance("force_eager"):
                plain(module, *args, **kwargs)  # bad input gets eager's error, which is the clearer
            raise failure

        return traced, run

    def _note_break(self, file: str, line: int, message: str) -> None:
        found = GraphBreak.of(file, line, message)
        self.breaks.setdefault(found.source, found)
        self.suspicious = True

    def _stop_watching(self) -> None:
        self.warned = True

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        eager: list[bool] = []
        with contextlib.ExitStack() as stack:
            if self.suspicious and not self.warned:
                self.suspicious = False
                with tolerated(_UNWATCHED, self._stop_watching):
                    stack.enter_context(watching.watching_matmuls(lambda: eager.append(True)))
            yield
        if eager and self.breaks and not self.warned:  # with no break, the user has turned Dynamo off
            self._stop_watching()
            places = " and at ".join(map(str, list(self.breaks.values())[:3]))
            warn_once(f"{len(eager)} of the model's matmuls ran eagerly and unfused. The graph breaks at {places}")
