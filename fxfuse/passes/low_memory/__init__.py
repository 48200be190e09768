"""`memory="low"`: a training head works through its tokens or classes in chunks, and never holds all its logits.

The logits are a product of M tokens by N classes. A tensor with an element for each token and class is *wide*.
`head.py` finds the wide tensors and their *exits*, the smaller results that the rest of the graph reads. `lifting.py`
writes the exits as a Program, and `calls.py` puts a call of the operator of `chunks.py` in their place. `schemes.py`
ranks the ways to do that, and `rewrite.py` takes the first that works.
"""
