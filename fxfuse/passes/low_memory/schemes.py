"""Chooses how a head is chunked: by tokens or by classes, and in one call or in two.

One call needs a seed, and whole rows. It sums the weight's gradient in float32, which outweighs the logits unless
there are many tokens. With two calls the backward computes the logits again. It then knows each row's statistics
already, so it can go through the classes, and only the input's gradient has to be summed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxfuse.passes.heads.head import Exit, Head, Way
from fxfuse.passes.heads.seed import Seed
from fxfuse.passes.low_memory.chunks import Chunking
from fxfuse.patterns.sizes import Symbols

# Each chunk reads and writes a whole float32 sum, which takes as long as its product with about 1000 tokens or classes.
TOKENS, CLASSES = 4096, 6144
FEW_TOKENS = 1024  # where nothing is summed, or there are two tiles; with fewer, reading the weight would set the pace
ELEMENTS = 48 << 20  # of a chunk by classes, if there are few tokens. A head with no more is not worth a fourth matmul
_GOOD_ENOUGH = 1 / 4  # nor is one whose single call holds only this share of its logits


class Call(NamedTuple):
    exits: Sequence[Exit]
    chunking: Chunking


class Scheme(NamedTuple):
    calls: tuple[Call, ...]
    seed: Seed | None = None


def ranked(head: Head, early: list[Exit], late: list[Exit], seed: Seed | None, symbols: Symbols) -> list[Scheme]:
    """The best comes first. `early` are the forward's exits, and `late` the backward's."""
    m, n = symbols.example(head.matmul.m), symbols.example(head.matmul.n)
    sums = any(out.way is Way.SUMMED_PRODUCT for out in late)
    by_token = Chunking(False, FEW_TOKENS if head.second or not sums else TOKENS)
    forward = Call(early, Chunking(False, FEW_TOKENS if head.second else TOKENS))  # one head alone stores no tile
    schemes = [Scheme((Call(head.exits, by_token),), seed)] if seed else []
    schemes.append(Scheme((forward, Call(late, by_token))))
    if m * n > ELEMENTS:
        longest = max(CLASSES, ELEMENTS // m) if isinstance(head.matmul.m, int) else CLASSES
        schemes.append(Scheme((forward, Call(late, Chunking(True, longest)))))

    def rank(scheme: Scheme) -> float:
        share = share_held(head, scheme, symbols)
        return 0 if scheme.seed and (share <= _GOOD_ENOUGH or not sums) else share

    return sorted(schemes, key=rank)


def share_held(head: Head, scheme: Scheme, symbols: Symbols) -> float:
    """The memory that its last call needs beyond the gradients, over that of the logits."""
    m, n = symbols.example(head.matmul.m), symbols.example(head.matmul.n)
    (exits, chunking), size = scheme.calls[-1], head.matmul.left.dtype.itemsize
    summed = Way.PRODUCT if chunking.by_class else Way.SUMMED_PRODUCT
    gradients = sum(symbols.bytes(out.node) for out in exits if out.way is summed)
    sums = gradients / size * 4 * (1 + 1 / chunking.slabs)
    return math.prod(chunking.shape(m, n)) / (m * n) + (sums - gradients) / (m * n * size * len(head.matmuls))
