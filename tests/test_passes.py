"""The list of passes: each can be turned off, fails alone, and shows in reports."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.backend import backend
from fxfuse.explainer import Tracer
from fxfuse.passes import embedding, pipeline, scales
from fxfuse.passes.caching import fingerprint
from fxfuse.passes.pipeline import parse_options
from fxfuse.passes.table import NAMES, PASSES
from tests.support.target import Target

CPU = Target("cpu", {"executor": "reference", "force": True, "shape_padding": False})
LENGTH, WIDTH = 8, 16
SHOWN = tuple(name for name in NAMES if name != "exponentials")  # `low_memory` takes its heads first
NEEDED_BY = {"ties": {"saving", "fusion", "exponentials"}, "fusion": {"ties", "saving", "exponentials"}}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(scales, "_MIN_BYTES", 0)
    monkeypatch.setattr(embedding, "_MIN_BYTES", 0)


def everything(x, w, head, other, labels, q):
    """Each pass finds something to change here, if the sizes of `x` and `labels` vary."""
    q = F.scaled_dot_product_attention(q, q, q, torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril())
    q = F.scaled_dot_product_attention(q, q, q, (torch.arange(LENGTH)[:, None] >= 0).expand(LENGTH, LENGTH))
    shared = q[:, :1].repeat_interleave(2, 1)
    visible = (torch.arange(LENGTH) <= torch.arange(LENGTH)[:, None]) & (q[:, :1, None, :, 0] > -9)
    q = F.scaled_dot_product_attention(q, shared, shared, visible)
    rows, labels = x.flatten(0, 1), labels.flatten()
    gate, up = (rows @ w.T).chunk(2, 1)
    losses = F.cross_entropy(rows @ head.T, labels) + F.cross_entropy((rows @ other.T).float(), labels)
    image = q.detach().bfloat16()
    losses = losses + F.conv2d(image, image[..., :8], stride=8).sum()
    losses = losses + (F.embedding(torch.tensor([3, 3, 1]), w)[:, None] * q.detach()[0, 0, 0, :1].cos()).sum()
    losses = losses + (q[0, 0] @ w.repeat(64, 1).T).topk(1).values.sum()
    losses = losses + rows[rows[:, 0].argsort()].sin().sum()
    losses = losses + (torch.cat((rows, rows.sin()), 1).masked_fill(rows[:, :1] > 0, 0) @ w).sum()
    losses = losses + (rows.detach().cos().softmax(1) * rows.log_softmax(1)).sum()
    more = rows.repeat(4, 1)
    losses = losses + (more @ w.T + (more @ head[:2].T) @ w[:, :2].T * 0.5).sin().mean()
    return losses + (F.silu(gate) * up).sum() + (rows @ other.T).tanh().amax(1).sum() + q.sum()


def inputs():
    torch.manual_seed(0)
    x, q = torch.randn(3, 5, WIDTH), torch.randn(2, 2, LENGTH, WIDTH)
    w, head, other = (torch.randn(n, WIDTH) / 4 for n in (32, 40, 12))
    labels = torch.randint(12, (3, 5))
    for tensor in (x, labels):
        torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
    return [tensor.requires_grad_(tensor.is_floating_point()) for tensor in (x, w, head, other, labels, q)]


def gradients(function):
    given = inputs()
    return torch.autograd.grad(function(*given), [tensor for tensor in given if tensor.requires_grad])


def report_of(**options):
    """Also checks the gradients."""
    compiled, tracer = CPU.compile(everything, memory="low", **options)
    torch.testing.assert_close(gradients(compiled), gradients(everything), atol=1e-4, rtol=1e-4)
    return tracer.report


def names_in(report):
    return {each.name for each in report.passes}


def test_each_pass_shows_in_each_form_of_the_report():
    report = report_of()
    assert tuple(each.name for each in report.passes) == SHOWN
    assert json.loads(report.to_json())["passes"] == [vars(each) for each in report.passes]
    assert all(str(each) in str(report) and str(each) in report._repr_html_() for each in report.passes)


def test_a_pass_that_changes_nothing_is_not_shown():
    x = torch.randn(8, WIDTH)
    assert names_in(fxfuse.explain(lambda x: (x @ x.T).relu(), options=CPU.options)(x)) == {"fusion"}


def test_without_sizes_the_labels_seem_not_to_fit_the_logits():
    with pytest.warns(fxfuse.FxfuseWarning, match="still holds all its logits"):
        assert names_in(report_of(disable=["sizes"])) == set(SHOWN) - {"sizes", "low_memory", "one_hot"}


APART = [name for name in NAMES if name not in ("sizes", *NEEDED_BY)]


@pytest.mark.parametrize("names", [APART[::2], APART[1::2], *([name] for name in NEEDED_BY)], ids=str)
def test_a_disabled_pass_takes_with_it_only_those_that_need_it(names):
    report, off = report_of(disable=names), {*names, *NEEDED_BY.get(names[0], ())}
    assert set(report.disabled) == off and all(f"{name}: disabled" in str(report) for name in names)
    assert names_in(report) == set(SHOWN) - off


@pytest.mark.parametrize("name", ["causal", "ties"])
def test_a_pass_that_fails_takes_with_it_only_those_that_need_it(name, monkeypatch):
    passes = [dataclasses.replace(each, run=lambda *_: 1 / 0) if each.name == name else each for each in PASSES]
    monkeypatch.setattr(pipeline, "PASSES", passes)
    with pytest.warns(fxfuse.FxfuseWarning, match=f"the pass '{name}' is skipped.*ZeroDivisionError"):
        assert names_in(report_of()) == set(SHOWN) - {name, *NEEDED_BY.get(name, ())}


def test_on_the_cpu_no_pass_changes_a_graph():
    def graphs(**options):
        torch.compiler.reset()
        tracer = Tracer({"shape_padding": False, **options})
        gradients(torch.compile(everything, backend=tracer))
        assert not tracer.report.passes
        return [gm.code for gm in tracer.graphs]

    assert graphs() == graphs(disable=NAMES)


def test_on_the_cpu_inductor_gets_its_own_graph():
    def final_graph(backend):
        def stop(graph):
            seen.append(graph.python_code("self").src)
            raise RuntimeError("seen")  # generating the code would take most of a minute

        seen, options = [], {"post_grad_custom_post_pass": stop, "shape_padding": False}
        torch.compiler.reset()
        with pytest.raises(Exception, match="seen"):
            torch.compile(everything, backend=backend, options=options)(*inputs())
        return seen[0]

    assert final_graph(backend) == final_graph("inductor")


def test_the_variable_and_the_option_say_the_same_and_reach_the_cache_key(monkeypatch):
    plain, given = (parse_options(options)[0] for options in (None, {"disable": ["causal", "attention"]}))
    monkeypatch.setenv("FXFUSE_DISABLE", "attention, causal")
    assert parse_options(None)[0] == given and parse_options({"disable": []})[0] == plain
    assert fingerprint(given) != fingerprint(plain)


def test_a_wrong_name_is_an_error_that_lists_the_names(monkeypatch):
    with pytest.raises(ValueError, match=f"Did you mean 'causal'. The passes are {', '.join(NAMES)}"):
        fxfuse.explain(everything, options={"disable": ["casual"]})
    with pytest.raises(ValueError, match="must be a list"):
        parse_options({"disable": True})
    monkeypatch.setenv("FXFUSE_DISABLE", "all")
    with pytest.raises(ValueError, match="FXFUSE_DISABLE names an unknown pass"):
        parse_options(None)


def test_fuse_graph_obeys_the_option():
    program = torch.export.export(torch.nn.Linear(WIDTH, WIDTH), (torch.randn(8, WIDTH),))
    assert "fxfuse" not in fxfuse.fuse_graph(program, {"executor": "reference", "disable": ["fusion"]}).code


def test_the_docs_list_each_pass_with_its_graph():
    text = (Path(__file__).parents[1] / "docs" / "passes.md").read_text()
    assert re.findall(r"^\| `(\w+)` \| ([\w ]+) \|", text, re.M) == [(each.name, each.graph) for each in PASSES]
