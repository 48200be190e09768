"""What the cost model is fitted to: the kernel tests' Programs, at round sizes and at sizes drawn at random."""

from __future__ import annotations

import dataclasses
import math
import random

import torch

from benchmarks import bare
from benchmarks.draws import draw_shape
from tests.kernels.harness import Case

_BF16, _F32 = torch.bfloat16, torch.float32
_LARGE = [(1024, 8192, 8192), (16384, 768, 3072), (8192, 2048, 8192), (32768, 1024, 4096), (16384, 256, 4096)]
_MEDIUM = [(16384, 768, 768), (2048, 2048, 2048), (3000, 1536, 5000), (512, 4096, 4096), (65536, 1024, 128)]
_SMALL = [(128, 16384, 16384), (64, 4096, 4096), (8, 2048, 2048), (2, 14336, 4096), (256, 768, 768), (256, 32768, 1024)]
_NARROW = [(65536, 1024, 128), (32768, 512, 512), (8192, 4096, 1024), (8192, 2048, 2048), (300, 384, 384)]
_BRIEF = [(32, 640, 6144), (96, 1024, 5120), (192, 6144, 3584), (768, 384, 3072), (1536, 768, 2816), (6144, 192, 6144)]
_LONG_ROWS = [(16384, 1024, 1024), (8192, 3072, 1152), (4096, 8192, 2048), (16384, 4096, 4096), (12608, 768, 1536)]
_ONE_WAVE = [(168, 3584, 3720), (256, 4096, 3072), (384, 8192, 2048), (817, 2560, 1024), (3584, 5120, 512)]
_HEAVY = ("logsumexp", "softmax", "add_norm", "saved_gelu", "dropout_add", "contrastive", "argmax")
_BACKWARD = ("gelu_backward", "swiglu_backward")

_ROUND = [
    *(Case(name, _BF16, shape) for name in ("bare", "gelu") for shape in _LARGE + _MEDIUM + _SMALL + _ONE_WAVE),
    *(Case(name, _BF16, shape) for name in (*_HEAVY, "swiglu", "saved_swiglu") for shape in _LARGE + _MEDIUM[:1]),
    *(Case(name, _BF16, shape) for name in _HEAVY[:3] for shape in _NARROW),
    *(Case(name, _BF16, shape, layout="rrr") for name in _BACKWARD for shape in _LARGE + _MEDIUM[:2]),
    *(Case(name, _BF16, shape) for name in ("gelu", "logsumexp") for shape in _BRIEF),
    *(Case("gelu", _F32, shape) for shape in _LARGE[:2] + _MEDIUM[:2] + _SMALL[:5]),
    *(Case(name, _BF16, shape) for name in ("softmax", "add_norm", "autocast_norm") for shape in _LONG_ROWS),
    *(Case(name, _F32, shape) for name in ("logsumexp", "softmax", "add_norm") for shape in _LARGE[:4:3] + _MEDIUM[:2]),
    *(case for case in bare.cases() if math.prod(case.shape) < 2e11),
    *(dataclasses.replace(case, dtype=_F32) for case in bare.cases() if math.prod(case.shape) < 2e10),
    *(Case("gelu", _BF16, shape, layout="oor") for shape in _MEDIUM[:2] + _SMALL[1:3]),
]

# Each Program, with its dtype and the layouts that a forward or a backward gives it.
_DRAWN = [
    *(Case("bare", dtype, (0, 0, 0), layout=layout) for dtype in (_BF16, _F32) for layout in ("rcr", "rrr", "crr")),
    *(Case(name, _BF16, (0, 0, 0)) for name in ("saved_gelu", "saved_relu", "dropout_add", "add_norm", "softmax")),
    *(Case(name, _BF16, (0, 0, 0)) for name in ("cross_entropy", "squared_error", "batch_norm")),
    *(Case(name, _BF16, (0, 0, 0)) for name in ("autocast_residual", "autocast_norm")),
    *(Case(name, _BF16, (0, 0, 0), layout="rrr") for name in ("gelu_backward", "norm_backward")),
    *(Case(name, _F32, (0, 0, 0)) for name in ("add_norm", "batch_norm")),
]
_SHAPES_EACH = 60


def cases() -> list[Case]:
    rng, drawn = random.Random("fit"), []
    for case in _DRAWN * _SHAPES_EACH:
        m, k, n = draw_shape(rng)
        # Inductor has mostly padded an odd K. A weight's gradient sums over the rows.
        k = k if rng.random() < 0.1 else -(-k // 8) * 8
        drawn.append(dataclasses.replace(case, shape=(k, m, n) if case.layout == "crr" else (m, k, n)))
    return _ROUND + drawn
