"""What the passes that rewrite a training head share: `low_memory` and `exponentials`.

The logits are a product of M tokens by N classes. A tensor with an element for each token and class is *wide*.
`head.py` finds the wide tensors and their *exits*, the smaller results that the rest of the graph reads. `lifting.py`
writes the exits as the Values of a Program, and `exits.py` puts what a call returns in their place.
"""
