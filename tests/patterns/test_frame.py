"""Frames, held against tensors that carry their own row and column numbers."""

import math
import random

import pytest
import sympy
import torch

from fxfuse.ir.extent import ProgramError
from fxfuse.patterns.frame import COLUMNS, ROWS, Frame
from fxfuse.patterns.sizes import quotient


def positions(frame, along):
    """The row or the column of each element, as the frame has it."""
    total = torch.zeros((), dtype=torch.long)
    for factor in frame.factors:
        total = total[..., None] + torch.arange(factor.size) * (factor.step if factor.along == along else 0)
    return total.reshape(frame.shape)


def random_shape(rng, count):
    shape = []
    while count > 1:
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return tuple(shape)


def test_a_frame_follows_any_views_that_it_accepts():
    rng, followed = random.Random(0), 0
    for _ in range(200):
        frame, where = Frame.of_product(8, 12), torch.meshgrid(torch.arange(8), torch.arange(12), indexing="ij")
        for _ in range(4):
            shape = random_shape(rng, math.prod(frame.shape))
            order = rng.sample(range(len(shape)), len(shape))
            try:
                frame = frame.reshape(shape).permute(order)
            except ProgramError:
                break
            where = [numbers.reshape(shape).permute(order) for numbers in where]
            if rng.random() < 0.2:
                frame, where = frame.expand((2, *frame.shape)), [numbers.expand(2, *numbers.shape) for numbers in where]
            assert torch.equal(positions(frame, ROWS), where[0]) and torch.equal(positions(frame, COLUMNS), where[1])
            followed += 1
    assert followed > 200


def test_symbolic_sizes_split_only_where_they_must_divide():
    batch, length = sympy.symbols("batch length", integer=True, positive=True)
    assert quotient(sympy.expand(batch * (length - 1)), batch) == length - 1
    assert quotient(4 * batch, 2) == 2 * batch
    assert quotient(batch, 2) is quotient(batch, length) is quotient(batch + 1, batch) is None
    frame = Frame.of_product(batch * length, 8)
    assert frame.reshape((batch, length, 2, 4)).reshape((batch * length, 8)) == frame
    with pytest.raises(ProgramError):
        frame.reshape((8, batch * length))
