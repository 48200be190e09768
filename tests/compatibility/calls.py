"""A call of a saved Program, and a digest of its results. They use nothing of fxfuse, so cannot change with it."""

import re

import torch

M, K, N = 6, 16, 384


def _varied(shape, seed):
    """Whole numbers from 0 to 16, with no random generator, whose sequence a release of PyTorch may change."""
    index = torch.arange(shape[0] * shape[1]) + 1009 * seed
    return (index * index // 7 % 101 % 17).view(shape)


def inputs_of(text):
    inputs = {}
    for position, name, rows, columns in re.findall(r"input (\d+) : (\w+)\[(\w),(\S+?)\]", text):
        columns, _, group = columns.partition("/")
        shape = [{"M": M, "K": K, "N": N, "1": 1}[size] for size in (rows, columns)]
        values, dtype = _varied((shape[0], shape[1] // int(group or 1)), int(position)), getattr(torch, name)
        inputs[int(position)] = ((values - 8) / 16 if dtype.is_floating_point else values % 3).to(dtype)
    return [inputs[position] for position in range(len(inputs))]


def digest(output):
    """The layout, how many elements are not finite, and a weighted mean of the others."""
    finite = output.isfinite()
    mean = (output.double().where(finite, 0) * (1 + _varied(output.shape, 0))).mean()
    return f"{output.dtype} {tuple(output.shape)} {output.stride()} {int((~finite).sum())}", float(f"{mean:.6g}")
