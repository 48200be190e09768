"""The operator that leaves gaps between a matrix's rows. It stands alone so that `import fxfuse` stays quick."""

import torch
from torch import Tensor


def _allocate(matrix: Tensor, pitch: int) -> Tensor:
    return matrix.new_empty_strided(matrix.shape, (pitch, 1))


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define("spaced(Tensor matrix, int pitch) -> Tensor")
_library.impl("spaced", lambda matrix, pitch: _allocate(matrix, pitch).copy_(matrix), "CompositeExplicitAutograd")
torch.library.register_fake("fxfuse::spaced", _allocate, lib=_library)
SPACED = torch.ops.fxfuse.spaced.default  # the same matrix, with its rows `pitch` elements apart
