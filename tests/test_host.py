"""A private name that a release of PyTorch removes costs one pass at most, and the model still runs."""

import ast
import builtins
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fxfuse
from fxfuse.backend import backend
from fxfuse.host import cuda
from fxfuse.host.config import settings
from fxfuse.passes import fusion
from tests.support.data import linear

PACKAGE = Path(fxfuse.__file__).parent


@pytest.fixture
def hide(monkeypatch):
    """Hides a name from fxfuse alone, as PyTorch's own code would go on under a new one."""

    def hide(hidden, real=builtins.__import__):
        def importing(name, globals=None, locals=None, fromlist=(), level=0):
            if hidden in (fromlist or ()) and (globals or {}).get("__name__", "").startswith("fxfuse"):
                raise ImportError(f"cannot import name {hidden!r} from {name!r}")
            return real(name, globals, locals, fromlist, level)

        monkeypatch.setattr(builtins, "__import__", importing)

    return hide


def is_fused():
    def model(x, w):
        return x @ w.T

    inputs = linear()[:2]
    compiled = torch.compile(model, backend=backend, options={"executor": "reference", "fx_graph_cache": False})
    got, (code,) = run_and_get_code(compiled, *inputs)
    torch.testing.assert_close(got, model(*inputs), atol=1e-4, rtol=1e-4)
    return "program split" in code


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("trace_log", True),
        ("FxGraphCache", True),
        ("compile_fx_inner", True),
        ("fx_codegen_and_compile", True),
        ("fallback_handler", True),
        ("enable_python_dispatcher", False),
        ("get_aot_compilation_context", False),
        ("CustomGraphPass", False),
    ],
)
def test_a_missing_name_is_one_warning(hide, name, fused, monkeypatch):
    if name == "fallback_handler":  # it is needed once in a process
        monkeypatch.setattr("fxfuse.backend.teach_inductor", fusion.teach_inductor.__wrapped__)
    hide(name)
    with pytest.warns(fxfuse.FxfuseWarning, match=name) as caught:
        assert is_fused() == fused
    assert [warning.category for warning in caught].count(fxfuse.FxfuseWarning) == 1


def test_a_name_that_only_explain_needs_is_not_missed(hide):
    hide("reset_code")
    assert is_fused()


def test_the_settings_are_read_without_their_private_names(monkeypatch):
    expected = settings("reduce-overhead", {"epilogue_fusion": False})
    monkeypatch.delattr(torch, "_TorchCompileInductorWrapper")
    assert settings("reduce-overhead", {"epilogue_fusion": False}) == expected
    monkeypatch.delattr(torch._C, "_get_sm_carveout_experimental")
    assert cuda.reserved_multiprocessors() is None


def test_private_names_are_imported_only_in_the_functions_of_host():
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in tree.body if path.parent.name == "host" else ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"\btorch(\.\w+)*(\.| import )_", ast.unparse(node)), f"{path}:{node.lineno}"


def test_the_backend_loads_without_inductor(pytestconfig):
    script = """
import sys, torch, fxfuse
for name in "fused", "tuned", "reference", "verified", "chunked", "mend", "spaced":
    getattr(torch.ops.fxfuse, name)
import fxfuse.backend, fxfuse.explainer
assert callable(fxfuse.explain) and "torch._inductor" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
