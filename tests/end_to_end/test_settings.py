"""Each setting of PyTorch's and of Inductor's is honoured, or declines the region with a reason."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config, custom_graph_pass
from torch._inductor.utils import fresh_cache
from torch.utils.cpp_extension import CUDA_HOME

import fxfuse
from fxfuse.debug import verify
from fxfuse.debug.numerics import relative_error
from fxfuse.host.config import autotunes, option_names
from fxfuse.host.config import settings as settings_for
from fxfuse.ir.program import parse
from fxfuse.options import Options
from fxfuse.passes import caching, fusion
from fxfuse.runtime import op, settings
from tests.kernels.harness import Case
from tests.support.data import linear
from tests.support.losses import LOSSES, head, with_head
from tests.support.target import compare

REFERENCE = {"executor": "reference", "force": True}
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def layer(x, w, b):
    return F.linear(x, w, b).tanh()


def decide(dtype=F32, **options):
    (region,) = fxfuse.explain(layer, options=REFERENCE | options)(*linear(dtype)).regions
    return region


def programs_in(gm):
    return [parse(arg) for node in gm.graph.nodes for arg in node.args if str(arg).startswith("program ")]


def needs(option):
    if option not in option_names():
        pytest.skip(f"this PyTorch has no {option}")


def test_a_backward_is_judged_by_the_settings_of_its_forward(target, matmul_settings, monkeypatch):
    """It is cached under the forward's key, where a later process would find it."""
    seen, rewrite = [], fusion.rewrite
    monkeypatch.setattr(fusion, "rewrite", lambda *args: seen.extend(args[2]) or rewrite(*args))
    x, w, b = target.place(*linear())
    y = target.compile_with_inductor(layer, {"fx_graph_cache": False})(x, w.requires_grad_(), b)
    matmul_settings(fp32_precision="tf32")
    y.sum().backward()
    assert [region.program.precision for region in seen] == ["split", "split"]


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["gpu"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"fp32": "native"}, {"verify": True}, {"memory": "low"}], ids=str)
@pytest.mark.parametrize("forward", ["ieee", "tf32"])
def test_a_backward_follows_tf32_at_each_call(target, matmul_settings, options, forward):
    """Against one forward: the rounding of the backward's own product is all that differs between the calls."""
    x, w, b, labels = target.place(*head(F32))
    # Float16 values are exact in TF32, so the forward is exact either way.
    x, w = x.half().float(), w.half().float().requires_grad_()

    def model(x, w, b):
        return F.cross_entropy(F.linear(x, w, b), labels, reduction="none")

    scale = torch.rand(len(x), device="cuda")
    (exact,) = torch.autograd.grad(model(x.double(), wide := w.double(), b.double()), wide, scale.double())
    compiled, errors = target.compile_with_inductor(model, options), []
    with fresh_cache():
        for backward in ("tf32", "ieee", "tf32", "ieee"):
            if len(errors) == 2:
                torch.compiler.reset()  # both graphs now come from the cache
            matmul_settings(fp32_precision=forward)
            losses = compiled(x, w, b)
            matmul_settings(fp32_precision=backward)
            errors.append(relative_error(torch.autograd.grad(losses, w, scale)[0], exact))
    assert max(errors[1::2]) < 1e-5, errors
    assert "fp32" in options or min(errors[::2]) > 3e-5, errors  # cuBLAS is free not to use TF32


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"memory": "low"}], ids=str)
def test_fp32_native_marks_its_tf32_products_as_never_to_be_split(target, matmul_settings, options):
    matmul_settings(fp32_precision="tf32")
    x, w, b, labels = target.place(*head(F32))
    compiled, tracer = target.compile(with_head(LOSSES["mean"]), fp32="native", **options)
    compiled(x, w.requires_grad_(), b, labels).backward()
    assert {program.precision for gm in tracer.graphs for program in programs_in(gm)} == {"native"}


@pytest.mark.parametrize(("written", "setting", "passes"), [("split", "tf32", True), ("tf32", "ieee", False)])
def test_verify_allows_the_error_of_the_call(matmul_settings, monkeypatch, tmp_path, written, setting, passes):
    case = Case("bare", F32, (64, 64, 64), precision=written)
    (program, inputs), run = case.build("cpu", exact=False), op.IMPLEMENTATIONS["reference"]
    monkeypatch.setitem(op.IMPLEMENTATIONS, "reference", lambda *call: [y * (1 + 2**-11) for y in run(*call)])
    matmul_settings(fp32_precision=setting)
    call = (inputs, case.sizes, program.line, "reference", "layer", str(tmp_path))
    if passes:
        verify.verified(*call)
    else:
        with pytest.raises(fxfuse.VerificationError):
            verify.verified(*call)


def test_nvidias_variable_vetoes_tf32(matmul_settings, monkeypatch):
    matmul_settings(fp32_precision="tf32")
    key = caching.fingerprint(Options())
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert decide().program.precision == "split"
    assert caching.fingerprint(Options()) != key


def test_bfx9_stays_with_cublas(monkeypatch):
    monkeypatch.setattr(settings, "fp32_precision", lambda: "bfx9")
    assert not (region := decide()).fused and "bfx9" in region.reason
    assert decide(BF16).fused


@pytest.mark.parametrize(
    ("name", "value", "declined", "reason"),
    [
        ("allow_fp16_accumulation", True, F16, "allow_fp16_accumulation"),
        ("allow_fp16_reduced_precision_reduction", (False, False), F16, "splitting K"),
        ("allow_bf16_reduced_precision_reduction", (False, False), BF16, "splitting K"),
        ("allow_bf16_reduced_precision_reduction", False, None, ""),
    ],
)
def test_a_setting_of_cublas_declines_only_its_dtype(matmul_settings, name, value, declined, reason):
    key = caching.fingerprint(Options())
    matmul_settings(**{name: value})
    for dtype in (F16, BF16):
        region = decide(dtype)
        assert region.fused == (dtype != declined)
        assert region.fused or (reason in region.reason and "settings.md" in region.advice[0])
    assert (caching.fingerprint(Options()) != key) == bool(declined)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("batch_invariant", True),
        ("emulate_precision_casts", True),
        ("fallback_by_default", True),
        ("eager_numerics.division_rounding", True),
        ("numerics", "strict_pointwise"),
        ("numerics", "strict_reduction"),
    ],
)
def test_an_option_that_asks_for_particular_bits_declines_every_region(option, value):
    needs(option)
    region = decide(**{option: value})
    assert not region.fused and "Inductor's setting" in region.reason


def test_emulate_precision_casts_keeps_eagers_roundings(target):
    def lost(x, w):
        y = F.linear(x, w).sigmoid()
        return y - y.bfloat16().float()

    options, inputs = {"emulate_precision_casts": True}, target.place(*linear()[:2])
    got = target.compile_with_inductor(lost, options)(*inputs)
    torch.testing.assert_close(got, torch.compile(lost, options=options)(*inputs))


def test_nothing_is_tuned_in_inductors_deterministic_mode():
    with config.patch(max_autotune=True):
        assert autotunes()
        with config.patch(deterministic=True):
            assert not autotunes()


@pytest.mark.parametrize("option", ["freezing", "fx_wrapper", "fallback_random", "deterministic"])
def test_options_that_leave_regions_alone(target, option):
    (model,) = target.place(torch.nn.Sequential(torch.nn.Linear(72, 264), torch.nn.ReLU()).eval())
    compare(model, target.compile_with_inductor(model, {option: True}), target.place(linear()[0]))


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"memory": "low"}], ids=str)
def test_cpp_wrapper(target, options):
    """Each of our operators, with one output. A failure here is a segmentation fault."""
    if target.device == "cuda" and not Path(CUDA_HOME or "", "include", "cuda.h").exists():
        pytest.skip("on a GPU, Inductor's C++ needs the headers of a CUDA toolkit")
    x, w, b, labels = target.place(*head(F32))
    model = with_head(LOSSES["per-token"]) if "memory" in options else layer
    compiled = target.compile_with_inductor(model, {"cpp_wrapper": True, **options})
    if model is layer:
        compare(layer, compiled, [x, w, b])
    else:
        got, wanted = (torch.autograd.grad(f(x, w.requires_grad_(), b, labels).sum(), w) for f in (compiled, model))
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def test_a_backward_is_compiled_with_the_settings_that_cpp_wrapper_needs():
    assert settings_for(None, {"cpp_wrapper": True})["triton.store_cubin"]
    assert "triton.store_cubin" not in settings_for(None, {})


def test_a_users_pass_is_told_whether_the_graph_is_for_inference(target):
    if not hasattr(custom_graph_pass, "CustomInferenceAwareGraphPass"):
        pytest.skip("this PyTorch tells no pass")
    seen = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    passes = [Aware(), lambda graph: seen.append("plain")]
    compiled = target.compile_with_inductor(layer, {"post_grad_custom_pre_pass": passes})
    x, w, b = target.place(*linear())
    compiled(x, w, b)
    compiled(x, w.requires_grad_(), b)
    assert seen == [True, "plain", False, "plain"]


def test_an_option_of_the_wrong_type_gets_inductors_error(target):
    message, options = "Unexpected type of attr epilogue_fusion, got str should be bool", {"epilogue_fusion": "no"}
    with pytest.raises(Exception, match=message):
        target.compile_with_inductor(layer, options)(*target.place(*linear()))
    with pytest.raises(RuntimeError, match=message):
        fxfuse.explain(layer, options=options)
