"""The table of reasons, its uses, and the codes in reports."""

import ast
import copy
import json
import pickle
import string
from pathlib import Path

import pytest
import torch

import fxfuse
from fxfuse.ir.extent import ProgramError
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from fxfuse.reasons import Why, advice_for, code_of
from fxfuse.report.report import Report
from tests.support.graphs import fuse_traced, trace

EXAMPLES = {"nvrtc": (12, 8), "cuda": (12, 4)}  # every other blank takes a number


def blanks(row):
    return {name.partition("[")[0] for _, name, _, _ in string.Formatter().parse(row.words) if name is not None}


def entry_for(tail, judge=None):
    (entry,) = fuse_traced(trace(lambda x, w: tail(x @ w), torch.randn(8, 32), torch.randn(32, 16)), judge)
    return entry


def test_every_row_is_used_and_every_use_fills_its_blanks():
    used = set()
    for path in Path(fxfuse.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Call(func=ast.Attribute(value=ast.Name(id="Why"), attr=name)):
                    assert {keyword.arg for keyword in node.keywords} == blanks(Why[name]), f"{path}:{node.lineno}"
                    used.add(Why[name])
    assert used == set(Why)


def test_every_row_formats_and_leads_back_to_its_advice():
    for row in Why:
        reason = row(**{name: EXAMPLES.get(name, 1.5) for name in blanks(row)})
        assert "{" not in reason and advice_for(code_of(reason)) == (row.advice or "")


def test_what_fills_a_blank_is_only_text():
    reason = Why.BUILD_FAILED(error="{0} in {later matmul")
    assert reason == "its kernels could not be built: {0} in {later matmul"
    assert "doctor" in advice_for(code_of(reason))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_code(clone):
    reason = clone(ProgramError(Why.DTYPE(dtype=torch.float64))).reason
    assert (reason, code_of(reason)) == ("torch.float64 is not supported", "dtype")
    entry = entry_for(lambda y: y.relu().cumsum(1))
    assert clone(entry).to_dict() == entry.to_dict()


@pytest.mark.parametrize(
    ("tail", "options", "code", "stops"),
    [
        (torch.relu, Options(executor="reference"), "end_of_graph", []),
        (lambda y: y.relu().cumsum(1), Options(executor="reference"), "not_in_table", ["not_in_table"]),
        (lambda y: y.relu().cumsum(1), Options(), "not_on_gpu", ["not_in_table"]),
    ],
)
def test_reports_give_the_code(tail, options, code, stops):
    entry = entry_for(tail, Judge(options))
    (saved,) = json.loads(Report([entry]).to_json())["regions"]
    assert entry.code == saved["code"] == code and [stop["code"] for stop in saved["stops"]] == stops
    assert {type(each.reason) for each in (entry, *entry.stops)} == {str}


def test_a_judge_may_give_plain_text():
    class Mine(Judge):
        def refusal(self, region):
            return "not on {my} driver"

    entry = entry_for(torch.relu, Mine(Options(executor="reference")))
    assert (entry.reason, entry.code, entry.advice) == ("not on {my} driver", "other", ())
