"""The exported Python: all of it runs here but the kernels."""

import ast
import copy
import re

import pytest
import torch

from fxfuse.cli.console import show_errors
from fxfuse.cli.model_file import copied
from fxfuse.failure import UsageError
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import H100
from tests.support.exports import EXAMPLES, FOUNDING, Exported, model_file, source
from tests.support.fake import trace_on_cuda


@pytest.fixture
def exported(tmp_path, monkeypatch):
    def make(text=None, dtype=None, evaluate=False, name="model.py", **parts):
        return Exported(model_file(tmp_path, text, name, **parts), monkeypatch, dtype, evaluate)

    return make


def assert_accurate(export):
    with torch.no_grad():
        eager = copy.deepcopy(export.model)(*copied(export.inputs))
        results = {"eager": eager, "export": export.on_reference()(*copied(export.inputs))}
        assert show_errors(results, export.model, export.inputs)


def operators(export):
    return set(re.findall(r"torch\.ops\.\w+\.(\w+)", export.text)) - {"permute", "reshape", "t", "view"}


@pytest.mark.parametrize("name", FOUNDING)
def test_the_founding_models_leave_only_views_outside_their_kernels(name, exported):
    export = exported((EXAMPLES / f"{name}.py").read_text().replace("8192", "512"))
    assert not operators(export)
    assert_accurate(export)


@pytest.mark.parametrize("name", FOUNDING)
def test_a_founding_model_gets_the_region_of_the_backend_and_its_plan(name, exported):
    export = exported((EXAMPLES / f"{name}.py").read_text().replace("8192", "512"), torch.bfloat16)
    state = dict(export.model.named_parameters())

    def call(x, *parameters):
        return torch.func.functional_call(export.model, dict(zip(state, parameters, strict=True)), x)

    (region,) = trace_on_cuda(call, *export.inputs, *state.values(), force=True).report.regions
    ((program, _, _, planned),) = export.planned
    # Releases of Inductor differ in the casts between floats that they fold. Those compile to nothing.
    ours, theirs = ([value.op for value in each.values if value.op != "cast"] for each in (program, region.program))
    assert ours == theirs
    assert planned == plan(program, region.layouts, region.sizes, H100)


def test_no_rounding_is_left_between_two_operators(exported):
    export = exported((EXAMPLES / "gelu_softmax.py").read_text().replace("8192", "512"), torch.bfloat16)
    ((program, *_),) = export.planned
    assert [value for value in program.values if value.op == "cast"] == list(program.results)


def test_a_rounding_that_the_model_asks_for_is_kept(exported):
    forward, inputs = "return (x @ y).relu(), x.half().float()", "torch.randn(150, 72), torch.randn(72, 96)"
    export = exported(forward=forward, parameters="x, y", inputs=inputs)
    assert torch.equal(export.on_reference()(*export.inputs)[1], export.inputs[0].half().float())


def test_a_batch_of_products_is_exported_with_the_strides_of_its_samples(exported):
    forward, inputs = "return (x @ y.permute(1, 2, 0)).amax(2)", "torch.randn(5, 150, 72), torch.randn(90, 5, 72)"
    export = exported(forward=forward, parameters="x, y", inputs=inputs)
    ((_, layouts, _, _),) = export.planned
    assert [layout.sample_stride for layout in layouts] == [150 * 72, 72]
    assert_accurate(export)


def test_it_stands_alone_and_is_constructed_as_the_model_is(exported):
    export = exported()
    imports = [node for node in ast.walk(ast.parse(export.text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports} == {"torch"}
    torch.manual_seed(0)
    state = export.module.ModelNew(72, 264).state_dict()
    torch.testing.assert_close(state, export.model.state_dict(), rtol=0, atol=0)


def test_unfused_operators_stay_whole(exported):
    init = "self.conv = nn.Conv2d(3, 8, 3)\nself.norm = nn.LayerNorm(72)"
    forward = "return self.linear(self.norm(F.max_pool2d(self.conv(x), 2).flatten(1))).relu().cumsum(1)"
    export = exported(init=init, forward=forward, inputs="torch.randn(40, 3, 8, 8)")
    assert operators(export) == {"convolution", "max_pool2d_with_indices", "native_layer_norm", "cumsum"}
    assert_accurate(export)


def test_structures_constants_attributes_and_plain_inputs(exported):
    forward = """\
        y = (self.linear(x) * scale * self.plain).tanh()
        floor = torch.tensor([float("-inf"), 0.0], device=x.device)
        return {"it's": [y, None], "pair": (y[:, :2].maximum(floor), 3)}
    """
    parts = {"init": "self.plain = torch.rand(())", "parameters": "x, scale", "inputs": "torch.randn(150, 72), 0.5"}
    export = exported(forward=forward, **parts)
    assert_accurate(export)
    result = export.new(scale=0.5, x=export.inputs[0])
    assert (list(result), result["it's"][1], result["pair"][1]) == (["it's", "pair"], None, 3)
    with pytest.raises(ValueError, match=r"scale is 2, but was exported as 0\.5"):
        export.new(export.inputs[0], 2)


def test_buffers_are_updated_and_the_mode_is_checked(exported):
    export = exported(init="self.norm = nn.BatchNorm1d(n)", forward="return self.norm(self.linear(x))")
    assert_accurate(export)
    export.model(*export.inputs)
    torch.testing.assert_close(export.new.state_dict(), export.model.state_dict())
    with pytest.raises(ValueError, match=r"self\.training is False, but was exported as True"):
        export.new.eval()(*export.inputs)


def test_a_copy_that_is_returned_stays_and_a_write_reaches_the_callers_tensor(exported):
    export = exported(forward="before = x.clone()\nreturn self.linear(x.mul_(2)).relu(), before")
    x = torch.randn(72, 150).T
    original = x.clone()
    _, before = export.on_reference()(x)
    assert torch.equal(before, original) and torch.equal(x, 2 * original)


def test_other_strides_and_alignment_give_the_same_result(exported):
    export = exported(dtype=torch.bfloat16)
    new, (x,) = export.on_reference().eval(), export.inputs  # the mode does not matter to this model
    wanted = new(x)
    shifted = torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view_as(x).copy_(x)
    new.linear.weight.data = new.linear.weight.data.T.contiguous().T
    for other in (x.T.contiguous().T, shifted, torch.cat([x, x], 1)[:, :72]):
        assert torch.equal(new(other), wanted)
    assert not wanted.requires_grad


def test_wrong_tensors_are_refused(exported):
    export = exported()
    (x,) = export.inputs
    with pytest.raises(ValueError, match="x is on cpu, but must be on a CUDA device"):
        export.new(x)
    with pytest.raises(TypeError, match="x must be a tensor, not list"):
        export.new([x])
    new = export.on_reference()
    with pytest.raises(ValueError, match=r"x is torch.float32\[149, 72\], but was exported as torch.float32\[150, 72"):
        new(x[1:])
    with pytest.raises(ValueError, match="x is on meta, but must be on cpu"):
        new(x.to("meta"))
    with pytest.raises(ValueError, match=r"linear\.weight is torch\.float16"):
        new.half()(x)


def test_awkward_names_and_docstrings_stay_text(exported):
    awkward = "a'''\"\"\"\\\n1/0 #é"
    head = f"# coding: utf-8\n{awkward!r}\nfrom __future__ import annotations\n"
    parts = {"init": f"self.add_module({awkward!r}, nn.Linear(k, n))"}
    text = head + source(forward=f"return getattr(self, {awkward!r})(x).relu()", **parts)
    export = exported(text, name="coding: utf-7\n1 + '.py")
    assert export.module.__doc__ == awkward
    assert "utf-7" not in export.text
    assert_accurate(export)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"forward": "return x.relu()"}, "nothing is fused"),
        ({"forward": "return self.linear(x) if x.sum() > 0 else x"}, r"model\.py:13: tracing Model as one graph"),
        ({"inputs": "[torch.randn(150, 72)]"}, "input 0 is a list"),
        ({"forward": "return object()"}, "forward returns a value of type object"),
        (
            {"init": "self.register_buffer('last', torch.ones(1))", "forward": "self.last = self.linear(x)"},
            "forward assigns to 'last'",
        ),
    ],
)
def test_what_cannot_be_exported_says_why(parts, message, exported):
    with pytest.raises(UsageError, match=message):
        exported(**parts)
