"""Every case is built small on the CPU and run eagerly, so that a mistake in one costs no GPU time."""

import pytest
import torch

from benchmarks import accuracy
from benchmarks.case import DTYPES
from benchmarks.cases import CASES, select
from benchmarks.trial import SMALL, step


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case_agrees_with_its_float64_answer(case):
    workload = case.build("cpu", SMALL)
    with case.settings():
        results = step(workload, case.train)()
        exact = accuracy.exact_results(workload, case.train)
        if workload.rival:
            assert accuracy.worst_error([workload.rival()], exact) < 0.02
    assert {parameter.dtype for parameter in workload.model.parameters()} <= {DTYPES[case.precision]}
    assert {tensor.dtype for tensor in exact} <= {torch.float64, torch.float32, torch.int64}
    assert len(results) == 1 + case.train * len(workload.leaves)
    assert accuracy.worst_error(results, exact) < {"fp32": 1e-4, "tf32": 1e-2, "bf16": 0.2}[case.precision]


def test_a_nan_is_an_infinite_error():
    assert accuracy.worst_error([torch.tensor([1.0, torch.nan])], [torch.ones(2)]) == torch.inf


def test_cases_are_chosen_by_whole_parts_of_their_names():
    def names(*patterns):
        return [case.name for case in select(patterns)]

    assert names("swiglu") == ["blocks/swiglu/bf16"]
    assert names("head-*-train", "lse-chain/tf32") == [
        "founding/lse-chain/tf32",
        "blocks/head-small-train/bf16",
        "blocks/head-large-train/bf16",
    ]
    assert names("family/*/bf16") == [name for name in names("family") if name.endswith("bf16")]
    assert names() == list(CASES)
    with pytest.raises(ValueError, match="no case matches 'swig'"):
        select(["swig"])
