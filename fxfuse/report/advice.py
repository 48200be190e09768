"""What a user can do about each reason that ends or declines a region."""

from __future__ import annotations

import re

GRAPH_BREAK = "Remove the break or move it past the matmul's consumers. torch.compile(fullgraph=True) explains it."
LOGITS = (
    "The compiled function returns the logits, so they are stored. "
    "Compiling a function that returns only the loss would save them."
)

FORCE = 'options={"force": True} fuses it anyway.'
_NOTHING = "There is no remedy: Inductor takes the rest."
# The first pattern that a reason matches gives its advice.
_ADVICE = {
    "starts a region|earlier region|later matmul|through ops outside it|that held it|nothing reads|is empty": "",
    "Inductor can compute it|Inductor finishes|the bare product": "",
    "tensors are on": 'Move the model to an NVIDIA GPU. options={"executor": "reference"} shows the regions anywhere.',
    "need sm_80": "Run on an Ampere GPU or a later one.",
    "NVRTC|driver|could not be built": "Run `fxfuse doctor`, which says what to fix.",
    "not pay": f"Small products gain little, so try a larger batch. {FORCE}",
    "might lose": f"Bound the size, as in mark_dynamic(x, 0, min=1024), or compile with dynamic=False. {FORCE}",
    "no memory traffic": f"Nothing is lost. {FORCE}",
    'fp32="native"': "Drop that option, allow TF32, or use bfloat16.",
    r"\bsetting\b": "If that setting is not needed here, turn it off. See docs/settings.md.",
    "across samples|some of the leading axes": "Put the axes that are kept first, and those that are reduced last.",
    "not in the table": 'Use ops from the tables in docs/patterns.md, or see "Adding an op" there.',
    r"torch\.\w+.* is not supported|not supported on": "Compute it in float32, bfloat16 or float16.",
    "in place": "Move the in-place change after the matmul's consumers, or make it out of place.",
    "depends on the data": "Pad or mask to a size that does not depend on the data.",
    "Python float": "Pass the number as a tensor.",
    "changes between calls|not a constant": "Make it a constant, or compile with dynamic=False.",
    "nodes after the matmul|far from its slice": "Use the product nearer to where it is computed.",
    "besides its slice|sliced in several|used apart": "If an activation follows a part, give it its own linear layer.",
    "copied to line up|does not line up": "Expand that operand to the product's shape and make it contiguous.",
    "not adjacent|regroups|different places": "Order the layer's outputs so that those combined are adjacent.",
    "windows": "Pools fuse if the stride equals the window, the window divides the features and there is no padding.",
    "dimensions up to": "Split the batch.",
}


def advice_for(reason: str) -> str:
    """Empty where the reason is no loss at all."""
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), _NOTHING)
