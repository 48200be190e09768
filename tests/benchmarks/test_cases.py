"""Every case is built small on the CPU and run eagerly, so that a mistake in one costs no GPU time."""

from dataclasses import replace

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
        call = step(workload, case.train)
        assert torch.equal(call()[0], call()[0]) != case.dropout
        if case.dropout:
            workload.model.eval()
        results = call()
        exact = accuracy.exact_results(workload, case.train)
        if workload.rival:
            assert accuracy.worst_error([workload.rival()], exact) < 0.02
    assert {each.dtype for each in workload.model.parameters() if each.requires_grad} <= {DTYPES[case.precision]}
    assert (case.precision == "autocast") == bool(workload.caller and workload.caller.autocast)
    assert {tensor.dtype for tensor in exact} <= {torch.float64, torch.float32, torch.int64}
    assert len(results) == 1 + case.train * len(workload.leaves)
    # The gradient of BERT's key bias is zero but for rounding, so its relative error means nothing.
    pairs = [pair for pair in zip(results, exact, strict=True) if not 0 < pair[1].double().norm() < 1e-12]
    assert accuracy.worst_error(*zip(*pairs, strict=True)) < {"fp32": 1e-4, "tf32": 1e-2}.get(case.precision, 0.2)


@pytest.mark.parametrize("label", ["llama-sft", "qwen-train"])
def test_the_float64_answer_is_the_same_in_pieces(label):
    (case,) = select([label])
    workload = case.build("cpu", SMALL)
    whole = accuracy.exact_results(replace(workload, pieces=1), train=True)
    assert workload.pieces > 1
    assert accuracy.worst_error(accuracy.exact_results(workload, train=True), whole) < 1e-5


def test_padding_is_spread_evenly_and_has_no_labels():
    _, mask, labels = CASES["transformers/llama-sft/bf16"].build("cpu", SMALL).inputs
    assert mask.sum(1).tolist() == [38, 47, 55, 64]
    assert torch.equal(labels == -100, mask == 0)


def test_decoding_stays_at_the_last_position_of_a_full_cache():
    case = CASES["transformers/llama-decode/bf16"]
    workload = case.build("cpu", SMALL)
    with case.settings():
        for _ in range(2):
            cache = workload.call(workload.model).past_key_values
            assert cache.get_seq_length() == SMALL
    assert all(layer.keys.any(-1).all() and layer.values.any(-1).all() for layer in cache.layers)


def test_a_nan_is_an_infinite_error():
    assert accuracy.worst_error([torch.tensor([1.0, torch.nan])], [torch.ones(2)]) == torch.inf


def test_cases_are_chosen_by_whole_parts_of_their_names():
    def names(*patterns):
        return [case.name for case in select(patterns)]

    assert names("swiglu") == ["blocks/swiglu/bf16"]
    assert names("blocks/head-*-train", "lse-chain/tf32") == [
        "founding/lse-chain/tf32",
        "blocks/head-small-train/bf16",
        "blocks/head-large-train/bf16",
    ]
    assert names("family/*/bf16") == [name for name in names("family") if name.endswith("bf16")]
    assert names() == list(CASES)
    with pytest.raises(ValueError, match="no case matches 'swig'"):
        select(["swig"])
