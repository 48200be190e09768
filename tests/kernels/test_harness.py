"""The kernel tests can fail. The reference interpreter stands in for the kernels, and is then made to go wrong."""

import math
from dataclasses import dataclass

import pytest
import torch

from fxfuse.ir import reference
from tests.kernels.cases import BF16, F16, F32
from tests.kernels.harness import Case
from tests.kernels.programs import COLUMN_MULTIPLE, PROGRAMS

SHAPE = (1100, 8, 1032)  # large enough for a norm to overlook a few wrong elements


@dataclass(frozen=True)
class Faulty(Case):
    """`fault` changes the outputs in place. It is also given the inputs."""

    fault: object = None

    def executable(self, program, inputs):
        def run(inputs):
            outputs = reference.run(program, inputs, self.sizes)
            if self.fault:
                self.fault(outputs, inputs)
            return outputs

        return run


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_right_results_pass(name, dtype):
    Faulty(name, dtype, (33, 40, math.lcm(96, COLUMN_MULTIPLE.get(name, 1)))).check(device="cpu")


def test_right_results_pass_in_tf32_where_gelu_turns():
    Faulty("gelu", F32, (33, 200, 96), precision="tf32").check(device="cpu")


def zeroed_strip(outputs, inputs):
    outputs[0][64:80, 128:192] = 0


def zeroed_corner(outputs, inputs):
    outputs[0][-4:, -8:] = 0


def one_element_a_tenth_off(outputs, inputs):
    outputs[0][700, outputs[0][700].argmax()] *= 1.1


def swapped_rows(outputs, inputs):
    outputs[0][[8, 9]] = outputs[0][[9, 8]]


def state_left_out(outputs, inputs):
    """One row's logsumexp lacks a tile of 128 columns."""
    left, right, bias = (each.float() for each in inputs)
    outputs[0][5] = torch.nn.functional.gelu((left[5] @ right + bias)[0, 128:].logsumexp(0))


def wrong_index(outputs, inputs):
    outputs[0][5] ^= 1


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gelu", zeroed_strip),
        ("gelu", zeroed_corner),
        ("softmax", zeroed_corner),
        ("gelu", one_element_a_tenth_off),
        ("add_norm", swapped_rows),
        ("logsumexp", state_left_out),
        ("argmax", wrong_index),
    ],
)
def test_a_local_fault_is_caught_by_the_ranges(name, fault):
    with pytest.raises(AssertionError, match=r"output 0 .* is off in"):
        Faulty(name, BF16, SHAPE, fault=fault).check(exact=False, device="cpu")


def test_a_loss_of_precision_within_the_ranges_is_caught_by_the_norm():
    case = Faulty("bare", F32, (64, 64, 64), fault=lambda outputs, inputs: outputs[0].mul_(1 + 2**-18))
    with pytest.raises(AssertionError, match="the relative error against float64"):
        case.check(exact=False, device="cpu")


@pytest.mark.parametrize("due", [0.0, 0.5, math.nan])
def test_an_unwritten_element_is_caught_whatever_is_due_there(due):
    def plant(inputs):
        inputs[0].fill_(due), inputs[1].fill_(1)

    def skip_one(outputs, inputs):
        unwritten = torch.empty(1, dtype=outputs[0].dtype)
        outputs[0][3, 4:5].view(torch.int16).copy_(unwritten.view(torch.int16))

    Faulty("bare", BF16, (8, 8, 8)).check(change=plant, device="cpu")
    with pytest.raises(AssertionError, match=r"in 1 elements, first at \[3, 4\]"):
        Faulty("bare", BF16, (8, 8, 8), fault=skip_one).check(change=plant, device="cpu")
